// Chats to and from files: all of them as JSON, which can be imported, or the open one as Markdown.

import { branchOf, currentChat, listChats, messagesOf, openChat, restore } from "./chats.js";
import { byId } from "./dom.js";
import { readFile, writeFile } from "./format.js";
import { fenced } from "./markdown.js";
import { tell } from "./notices.js";

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

function exportAll() {
  const records = listChats().flatMap(({ chat }) => [chat, ...messagesOf(chat.id)]);
  download(`baton-chats-${new Date().toISOString().slice(0, 10)}.json`, writeFile(records), "application/json");
}

function exportMarkdown() {
  const chat = currentChat();
  const title = listChats().find((entry) => entry.chat.id === chat.id)?.title ?? "New chat";
  const parts = [`# ${title}`, ...(chat.system ? ["## System", chat.system] : [])];
  for (const { role, model, reasoning, content, json } of branchOf(chat).map(({ message }) => message)) {
    parts.push(`## ${role === "user" ? "You" : model || "Answer"}`);
    parts.push(reasoning && reasoning.trim().replace(/^/gm, "> "), json ? fenced(content, "json") : content);
  }
  download(`${title.slice(0, 60)}.md`, `${parts.filter(Boolean).join("\n\n")}\n`, "text/markdown");
}

async function importFile(file) {
  let records;
  try {
    records = readFile(await file.text());
  } catch (error) {
    return tell(`Nothing was imported from ${file.name}: ${error.message}.`);
  }
  const added = restore(records);
  const count = (kind) => {
    const number = added.filter((record) => record.kind === kind).length;
    return `${number} ${kind}${number === 1 ? "" : "s"}`;
  };
  const rest = added.length < records.length ? " What was already here is unchanged." : "";
  tell(`Imported ${count("chat")} and ${count("message")}.${rest}`);
  if (added.length) openChat(added[0].chat ?? added[0].id);
}

export function startFiles() {
  for (const button of document.querySelectorAll(".export-all")) button.addEventListener("click", exportAll);
  byId("export-markdown").addEventListener("click", exportMarkdown);
  byId("import").addEventListener("click", () => byId("import-file").click());
  byId("import-file").addEventListener("change", async ({ target }) => {
    for (const file of target.files) await importFile(file);
    target.value = "";
  });
}
