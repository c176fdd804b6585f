// Text enters the page through `textContent`. The one exception is markdown.js.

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

/** Make `nodes` the children. Those already in place are not moved, so they keep their focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** Setting an equal value would move the caret. */
export function setValue(field, value) {
  if (field.type === "checkbox") field.checked = value;
  else if (field.value !== value) field.value = value;
}

export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

/** Enter sends and Shift-Enter adds a line. A touch keyboard has no Shift-Enter, so there Enter adds the line. */
export function sendOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || hasTouchKeyboard()) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export async function copy(text, button) {
  let copied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // On plain HTTP to another machine there is no `navigator.clipboard`.
    const field = document.body.appendChild(Object.assign(element("textarea", "unseen", ""), { value: text }));
    field.select();
    copied = document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.textContent = copied ? "Copied" : "Could not copy";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
