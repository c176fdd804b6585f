// The list of chats: search, open, rename and delete.

import { stop } from "./answer.js";
import { deleteChat, listChats, newChat, openChat, restore } from "./chats.js";
import { focusPrompt } from "./composer.js";
import { byId, fill, fromTemplate, setChildren } from "./dom.js";
import { tell } from "./notices.js";
import { returnToChat } from "./panels.js";
import { all, changed, find, save } from "./store.js";

let rows = new Map(); // by chat

export function showSidebar(current) {
  const entries = listChats();
  const words = byId("search").value.trim().toLowerCase();
  const holds = (text) => text.toLowerCase().includes(words);
  const hits = new Set(words ? all("message").filter(({ content }) => holds(content)).map(({ chat }) => chat) : []);
  const found = entries.filter(({ chat, title }) => holds(title) || hits.has(chat.id));
  rows = new Map(found.map(({ chat }) => [chat.id, rows.get(chat.id) ?? newRow(chat.id)]));
  for (const { chat, title, isDraft } of found) {
    const row = rows.get(chat.id);
    fill(row, { title, draft: isDraft ? "Draft" : "" });
    row.querySelector("a").ariaCurrent = chat.id === current.id ? "page" : null;
  }
  setChildren(byId("chat-list"), [...rows.values()]);
  byId("no-chats").textContent = found.length ? "" : words ? "No chat has those words." : "Your chats will be here.";
  const title = entries.find(({ chat }) => chat.id === current.id)?.title;
  document.title = title ? `${title} · Baton` : "Baton";
}

function newRow(id) {
  const row = fromTemplate("chat-template");
  const [link, field] = [row.querySelector("a"), row.querySelector("input")];
  const title = () => row.querySelector(".title").textContent;
  link.href = `#${id}`;
  link.addEventListener("click", returnToChat);

  row.querySelector(".rename").addEventListener("click", () => {
    Object.assign(field, { hidden: false, value: title() });
    field.focus();
    field.select();
  });
  field.addEventListener("keydown", (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (event.key === "Escape") field.value = title();
    link.focus();
  });
  field.addEventListener("blur", () => {
    field.hidden = true;
    if (field.value !== title() && find("chat", id)) save(find("chat", id), { title: field.value.trim() });
  });

  row.querySelector(".delete").addEventListener("click", ({ detail }) => {
    if (detail > 1) return; // the next row has moved under a double click
    stop({ id });
    const records = deleteChat(find("chat", id));
    tell(`Deleted “${title()}”.`, () => {
      restore(records);
      openChat(id);
    });
  });
  return row;
}

export function startSidebar() {
  byId("search").addEventListener("input", changed);
  addEventListener("hashchange", changed);
  byId("new-chat").addEventListener("click", () => {
    newChat();
    returnToChat();
    focusPrompt();
  });
}
