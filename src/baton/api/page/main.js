// Polls the fleet, which also tells whether a key is needed and which models there are.

import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { showFleet } from "./fleet.js";
import { fleetState, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;

async function poll() {
  try {
    const state = await fleetState();
    showFleet(state);
    showModels([...new Set(state.engines.flatMap((engine) => engine.models))]);
    byId("offline").textContent = "";
    if (byId("main").hidden) {
      byId("unlock").hidden = true;
      byId("main").hidden = false;
      byId("prompt").focus();
    }
  } catch (error) {
    if (error.status === 401) return askForKey();
    byId("offline").textContent = `${error.message} Trying again.`;
  }
  setTimeout(pollWhenVisible, POLL_MS);
}

function pollWhenVisible() {
  if (document.hidden) document.addEventListener("visibilitychange", pollWhenVisible, { once: true });
  else poll();
}

function showModels(names) {
  const select = byId("model");
  if (!names.length || names.join("\n") === [...select.options].map((option) => option.value).join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  select.hidden = false;
  select.disabled = names.length === 1;
}

/** Polling rests until a key is given, so there is only ever one loop. */
function askForKey() {
  byId("key-problem").textContent = hasKey() ? "That key is wrong." : "";
  byId("offline").textContent = "";
  byId("main").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  const unlock = () => {
    setKey(byId("key").value.trim());
    byId("key").value = "";
    poll();
  };
  byId("unlock").addEventListener("submit", unlock, { once: true });
}

byId("unlock").addEventListener("submit", (event) => event.preventDefault());
startChat();
poll();
