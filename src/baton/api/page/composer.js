// The box for the next message, the settings above it, and the examples. Each keystroke is saved with the chat.

import { ask, isAnswering, stop } from "./answer.js";
import { currentChat, updateChat } from "./chats.js";
import { byId, hasTouchKeyboard, sendOnEnter, setValue } from "./dom.js";
import { followEnd } from "./follow.js";
import { schemaOf } from "./request.js";

const EXAMPLE_SCHEMA = `{"type": "object", "additionalProperties": false,
 "required": ["city", "river", "sights"],
 "properties": {"city": {"type": "string", "maxLength": 30},
  "river": {"type": "string", "maxLength": 30},
  "sights": {"type": "array", "maxItems": 3, "items": {"type": "string", "maxLength": 40}}}}`;

const composer = byId("composer");
const fields = [...composer.querySelectorAll("[name]")]; // each is named after the chat's field that it edits

export function showComposer(chat) {
  for (const field of fields) setValue(field, chat[field.name]);
  // Stop has a place of its own, so the second half of a double click on either button meets nothing.
  byId("send").disabled = isAnswering(chat);
  if (!isAnswering(chat) && document.activeElement === byId("stop")) focusPrompt();
  byId("stop").hidden = !isAnswering(chat);
  byId("schema").hidden = !chat.useSchema;
  byId("example").hidden = !["", EXAMPLE_SCHEMA].includes(chat.schema.trim()); // it would replace the user's own
  const active = [chat.system.trim() && "system message", schemaOf(chat) && "JSON Schema"].filter(Boolean);
  byId("active").textContent = active.length ? `With ${active.join(" and ")}` : "";
}

/** On a phone, focus would raise the keyboard over the answer. */
export function focusPrompt() {
  if (!hasTouchKeyboard()) byId("prompt").focus();
}

/** Whether the open chat can take a question now. If so, the page turns to where the answer will come. */
export function readyToAsk() {
  if (isAnswering(currentChat()) || !composer.reportValidity()) return false;
  followEnd();
  focusPrompt();
  return true;
}

function openSettings(open) {
  byId("settings-panel").hidden = !open;
  byId("settings-toggle").setAttribute("aria-expanded", open);
}

export function startComposer() {
  for (const field of fields) {
    const value = () => (field.type === "checkbox" ? field.checked : field.value);
    field.addEventListener("input", () => updateChat({ [field.name]: value() }));
  }
  sendOnEnter(byId("prompt"));
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!byId("prompt").value.trim() || !readyToAsk()) return;
    ask(byId("prompt").value);
    updateChat({ draft: "" });
  });
  composer.addEventListener("mousedown", (event) => {
    if (!event.target.matches("#composer, #composer > .row, #active")) return;
    event.preventDefault(); // the frame around the box counts as the box
    focusPrompt();
  });
  composer.addEventListener("invalid", () => openSettings(true), true); // a hidden field cannot complain
  byId("settings-panel").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches("input")) event.preventDefault(); // it would send the draft
  });
  byId("settings-toggle").addEventListener("click", () => openSettings(byId("settings-panel").hidden));
  byId("stop").addEventListener("click", () => stop(currentChat()));
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing || event.defaultPrevented) return;
    if (isAnswering(currentChat())) return stop(currentChat());
    if (byId("settings-panel").contains(document.activeElement)) byId("settings-toggle").focus();
    openSettings(false);
  });
  for (const button of byId("welcome").querySelectorAll("button")) {
    button.addEventListener("click", () => {
      if (!readyToAsk()) return;
      if (button.id === "example") updateChat({ schema: EXAMPLE_SCHEMA, useSchema: true });
      ask(button.querySelector("span").textContent);
    });
  }
}
