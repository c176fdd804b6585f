// Markdown into the page. HTML in it stays text, and an image becomes a link, so nothing is fetched.

import { copy, fill, fromTemplate, setChildren } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.esm.min.mjs";
import DOMPurify from "./vendor/purify.es.mjs";

const TAGS = "p br hr h1 h2 h3 h4 h5 h6 em strong s a code pre blockquote ul ol li table thead tbody tr th td";
DOMPurify.setConfig({
  ALLOWED_TAGS: TAGS.split(" "),
  ALLOWED_ATTR: ["href", "title", "start", "align", "class"],
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
});

const markdown = new MarkdownIt({ html: false, linkify: true, breaks: true });
markdown.linkify.set({ fuzzyLink: false }); // or "main.py" would be a link to Paraguay
const { escapeHtml } = markdown.utils;
const { rules } = markdown.renderer;

rules.image = (tokens, index) => {
  const address = tokens[index].attrGet("src");
  return `<a href="${escapeHtml(address)}">Image: ${escapeHtml(tokens[index].content || address)}</a>`;
};
// The Content-Security-Policy forbids `style`, which is how columns are aligned by default.
rules.th_open = rules.td_open = (tokens, index) => {
  const side = tokens[index].attrGet("style")?.split(":")[1];
  return `<${tokens[index].tag}${side ? ` align="${side}"` : ""}>`;
};

const drawn = new WeakMap(); // by container: its blocks, as HTML and as nodes

/** Only the blocks that changed are built again, so the rest of a growing answer can be selected and clicked. */
export function showMarkdown(container, text) {
  const old = drawn.get(container) ?? [];
  const blocks = htmlBlocks(text).map((html, at) => (old[at]?.html === html ? old[at] : { html, nodes: build(html) }));
  drawn.set(container, blocks);
  setChildren(container, blocks.flatMap(({ nodes }) => nodes));
}

/** Text as one block of code, whatever backticks it holds. */
export function fenced(text, language) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}${language}\n${text}\n${fence}`;
}

function htmlBlocks(text) {
  const blocks = [];
  let tokens = [];
  for (const token of markdown.parse(text, {})) {
    tokens.push(token);
    if (token.level > 0 || token.nesting > 0) continue;
    blocks.push(markdown.renderer.render(tokens, markdown.options, {}));
    tokens = [];
  }
  return blocks;
}

function build(html) {
  const fragment = DOMPurify.sanitize(html);
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const pre of fragment.querySelectorAll("pre")) {
    const block = fromTemplate("code-template");
    const button = block.querySelector("button");
    fill(block, { language: pre.firstElementChild.className.replace("language-", "") });
    button.addEventListener("click", () => copy(pre.textContent.replace(/\n$/, ""), button));
    pre.replaceWith(block);
    block.append(pre);
  }
  return [...fragment.children];
}
