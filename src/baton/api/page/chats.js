// Chats as trees of messages. An edit or a new answer is a sibling of the old one, which therefore stays.

import { isId, newId, newRecord, SETTINGS } from "./format.js";
import { all, changed, find, remove, save } from "./store.js";

let blank = null; // the open chat, while nothing has been typed into it

const byAge = (a, b) => a.created - b.created || a.id.localeCompare(b.id);

export const messagesOf = (chatId) => all("message").filter((message) => message.chat === chatId).sort(byAge);

/** Each chat with its title, the most recently used first. */
export function listChats() {
  const messages = Map.groupBy(all("message").sort(byAge), (message) => message.chat);
  const entries = all("chat").map((chat) => {
    const own = messages.get(chat.id) ?? [];
    const words = (own[0]?.content ?? chat.draft).trim().slice(0, 200).replace(/\s+/g, " ").slice(0, 80);
    const title = chat.title || words || "New chat";
    return { chat, title, isDraft: !own.length && chat.draft !== "", used: (own.at(-1) ?? chat).created };
  });
  return entries.sort((a, b) => b.used - a.used);
}

/** The address names the open chat, so each tab has its own and a reload returns to it. */
export function currentChat() {
  if (!isId(location.hash.slice(1))) history.replaceState(null, "", `#${listChats()[0]?.chat.id ?? newId()}`);
  const id = location.hash.slice(1);
  if (find("chat", id)) return find("chat", id);
  if (blank?.id !== id) blank = blankChat(id, listChats()[0]?.chat);
  return blank;
}

function blankChat(id, like = SETTINGS) {
  const settings = Object.fromEntries(Object.keys(SETTINGS).map((name) => [name, like[name]]));
  return newRecord("chat", { ...settings, id, useSchema: false });
}

export function updateChat(fields) {
  const chat = currentChat();
  save(chat, chat === blank ? { ...chat, ...fields } : fields);
}

export function openChat(id) {
  location.hash = id;
  changed();
}

export function newChat() {
  const chat = currentChat();
  if (!chat.draft && !messagesOf(chat.id).length) return;
  blank = blankChat(newId(), chat);
  openChat(blank.id);
}

/** Returns the records that were removed. */
export function deleteChat(chat) {
  const records = [chat, ...messagesOf(chat.id)];
  const wasOpen = currentChat().id === chat.id;
  records.toReversed().forEach(remove);
  if (wasOpen) history.replaceState(null, "", "#");
  return records;
}

/** Add the records that are not here. Returns them. */
export function restore(records) {
  const missing = records.filter((record) => !find(record.kind, record.id));
  for (const kind of ["chat", "message"]) for (const record of missing) if (record.kind === kind) save(record);
  return missing;
}

export function addMessage(fields) {
  const message = newRecord("message", { chat: currentChat().id, ...fields });
  // It is younger than all before it, even within one millisecond or after the clock was set back.
  message.created = Math.max(message.created, (messagesOf(message.chat).at(-1)?.created ?? 0) + 1);
  updateChat({ shown: message.id });
  save(message);
  return message;
}

/** The messages that are shown, each with its versions: up from `chat.shown`, and down by the newest. */
export function branchOf(chat) {
  const messages = messagesOf(chat.id);
  const order = new Map(messages.map((message, index) => [message.id, index]));
  // A parent is older than its child. A message whose parent is not starts a branch, so nothing hides or loops.
  const parentOf = (message) => (order.get(message.parent) < order.get(message.id) ? message.parent : "");
  const children = Map.groupBy(messages, parentOf);
  const chosen = new Set();
  for (let id = chat.shown; order.has(id); id = parentOf(messages[order.get(id)])) chosen.add(id);
  const branch = [];
  for (let versions = children.get(""); versions; versions = children.get(branch.at(-1).message.id)) {
    branch.push({ message: versions.find(({ id }) => chosen.has(id)) ?? versions.at(-1), versions });
  }
  return branch;
}
