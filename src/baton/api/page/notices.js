// What the page has to say about saved chats. A notice stays until it is dismissed or is no longer true.

import { byId, fill, fromTemplate } from "./dom.js";
import { storageState } from "./store.js";

const DISABLED = "This browser does not let the page save chats. Export them before you close it.";
const FULL = "The browser's storage is full, so the latest changes are not saved. Export them, or delete a chat.";
const UNREADABLE = "Some saved chats or messages are damaged, or from a newer Baton. They are kept, but not shown.";

export function tell(words, undo) {
  const notice = byId("told").appendChild(fromTemplate("notice-template"));
  fill(notice, { words });
  for (const button of notice.querySelectorAll("button")) button.addEventListener("click", () => notice.remove());
  const button = notice.querySelector(".undo");
  button.hidden = !undo;
  if (!undo) return;
  button.addEventListener("click", undo);
  button.focus();
}

export function showStorage() {
  const { disabled, unsaved, unreadable } = storageState();
  const words = [];
  if (disabled) words.push(DISABLED);
  else if (unsaved) words.push(FULL);
  if (unreadable) words.push(UNREADABLE);
  byId("storage").hidden = words.length === 0;
  fill(byId("storage"), { words: words.join(" ") });
}
