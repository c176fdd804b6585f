// The choice of model, among those of GET /v1/models that can chat.

import { updateChat } from "./chats.js";
import { byId } from "./dom.js";
import { modelList } from "./server.js";
import { changed } from "./store.js";

let models = [];

/** The chat's own model if the server has it, and otherwise the first. */
export const chosenModel = (chat) => models.find(({ id }) => id === chat.model) ?? models[0] ?? { id: chat.model };

export async function refreshModels() {
  const listed = await modelList();
  const chatting = listed.filter(({ task }) => (task ?? "generate") === "generate");
  byId("no-model").hidden = chatting.length > 0 || listed.length === 0;
  if (JSON.stringify(chatting.map(({ id }) => id)) !== JSON.stringify(models.map(({ id }) => id))) {
    byId("model").replaceChildren(...chatting.map(({ id }) => new Option(id, id)));
  }
  models = chatting;
  changed();
}

export function showModel(chat) {
  const select = byId("model");
  if (select.value !== chosenModel(chat).id) select.value = chosenModel(chat).id;
  select.hidden = models.length === 0;
  select.disabled = models.length === 1;
}

export function startModels() {
  byId("model").addEventListener("change", ({ target }) => updateChat({ model: target.value }));
}
