// The messages of the open chat, and what can be done with each.

import { ask, isAnswering, isArriving, regenerate } from "./answer.js";
import { branchOf, currentChat, updateChat } from "./chats.js";
import { readyToAsk } from "./composer.js";
import { byId, copy, fill, fromTemplate, sendOnEnter, setChildren, setValue } from "./dom.js";
import { markServing } from "./fleet.js";
import { followEnd } from "./follow.js";
import { lastEngine, showReply } from "./reply.js";

let views = new Map(); // by message: its node, and the message and versions that the node shows
let shownChat = "";

export function showTranscript(chat) {
  const branch = branchOf(chat);
  const old = views;
  views = new Map(branch.map(({ message }) => [message.id, old.get(message.id) ?? newView(message)]));
  for (const { message, versions } of branch) show(views.get(message.id), message, versions, chat);
  setChildren(byId("messages"), [...views.values()].map(({ node }) => node));
  byId("welcome").hidden = branch.length > 0;
  markServing(branch.length ? lastEngine(branch.at(-1).message) : "");
  if (shownChat !== chat.id) followEnd();
  shownChat = chat.id;
}

function show(view, message, versions, chat) {
  const { node } = view;
  const part = (name) => node.querySelector(`.${name}`);
  if (view.message !== message) {
    if (message.role === "user") fill(node, { text: message.content });
    else showReply(node, message, isArriving(message));
  }
  Object.assign(view, { message, versions });
  part("versions").hidden = versions.length === 1;
  fill(node, { position: `${versions.indexOf(message) + 1} / ${versions.length}` });
  if (message.role === "assistant") {
    part("regenerate").disabled = isAnswering(chat) || !views.has(message.parent);
    return;
  }
  const editing = Object.hasOwn(chat.edits, message.id);
  part("editor").hidden = !editing;
  part("text").hidden = part("actions").hidden = editing;
  part("resend").disabled = isAnswering(chat);
  if (editing) setValue(node.querySelector("textarea"), chat.edits[message.id]);
}

function newView({ id, role }) {
  const node = fromTemplate(`${role}-template`);
  const view = { node };
  node.querySelector(".actions").prepend(fromTemplate("versions-template"));
  const on = (name, action) => node.querySelector(`.${name}`)?.addEventListener("click", action);
  const field = node.querySelector("textarea");

  async function turn(step, button) {
    const { versions, message } = view;
    const next = versions.at((versions.indexOf(message) + step) % versions.length);
    await updateChat({ shown: next.id }); // the page is drawn before this goes on
    views.get(next.id).node.querySelector(`.${button}`).focus();
  }
  on("previous", () => turn(-1, "previous"));
  on("next", () => turn(1, "next"));
  on("copy-message", ({ target }) => copy(view.message.content, target));
  on("regenerate", ({ detail }) => detail < 2 && readyToAsk() && regenerate(view.message));
  on("edit", async () => {
    await setEdit(id, view.message.content);
    field.focus();
  });
  on("cancel", async () => {
    await setEdit(id, null);
    node.querySelector(".edit").focus();
  });
  if (field) {
    sendOnEnter(field);
    field.addEventListener("input", () => setEdit(id, field.value));
    field.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!field.value.trim() || !readyToAsk()) return;
      ask(field.value, view.message.parent);
      setEdit(id, null);
    });
  }
  return view;
}

function setEdit(id, text) {
  const { [id]: _, ...others } = currentChat().edits;
  updateChat({ edits: text === null ? others : { ...others, [id]: text } });
}
