// Everything that comes from a model or a server enters the page through `textContent`.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** Set texts by class name. One that has not changed is left alone, so that it can be selected. */
export function fill(root, texts) {
  for (const [className, text] of Object.entries(texts)) {
    const node = root.querySelector(`.${className}`);
    if (node.textContent !== String(text)) node.textContent = text;
  }
}
