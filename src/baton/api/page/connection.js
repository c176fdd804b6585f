// Polls the fleet, which also tells whether the server is there, whether it needs a key, and when its models change.

import { noteLostEngines } from "./answer.js";
import { focusPrompt } from "./composer.js";
import { byId } from "./dom.js";
import { showFleet, showNoFleet } from "./fleet.js";
import { refreshModels } from "./models.js";
import { fleetState, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;
const MODELS_MS = 60000; // the server logs each listing, and an adapter can come without a change in the fleet

let listed = null; // the fleet's models at the last listing, and the time of it

async function poll() {
  try {
    const state = await fleetState().catch(unlessForbidden);
    if (state) showFleet(state);
    else showNoFleet("This key may not see the fleet.", "unknown");
    const engines = state?.engines ?? [];
    noteLostEngines(engines.filter(({ state }) => ["down", "starting"].includes(state)).map(({ name }) => name));
    const names = JSON.stringify(engines.map(({ models }) => models));
    if (listed?.names !== names || performance.now() - listed.time > MODELS_MS) {
      await refreshModels();
      listed = { names, time: performance.now() };
    }
    byId("offline").hidden = true;
  } catch (error) {
    listed = null;
    if (error.status === 401) return askForKey();
    if (error.status !== 429) {
      byId("offline").hidden = false;
      showNoFleet("Unknown while the server cannot be reached.", "down");
    }
  }
  if (byId("main").hidden) {
    showMain(true);
    focusPrompt();
  }
  setTimeout(pollWhenVisible, POLL_MS);
}

function unlessForbidden(error) {
  if (error.status !== 403) throw error;
}

function pollWhenVisible() {
  if (document.hidden) document.addEventListener("visibilitychange", pollWhenVisible, { once: true });
  else poll();
}

function showMain(shown) {
  byId("main").hidden = !shown;
  byId("unlock").hidden = shown;
  byId("forget-key").hidden = !hasKey();
}

/** Polling rests until a key is given, so there is only ever one loop. */
function askForKey() {
  byId("key-problem").textContent = hasKey() ? "That key is wrong." : "";
  byId("offline").hidden = true;
  showMain(false);
  byId("key").focus();
  const unlock = () => {
    setKey(byId("key").value.trim());
    byId("key").value = "";
    poll();
  };
  byId("unlock").addEventListener("submit", unlock, { once: true });
}

export function startConnection() {
  byId("unlock").addEventListener("submit", (event) => event.preventDefault());
  byId("forget-key").addEventListener("click", () => setKey("")); // the next poll asks for one
  addEventListener("focus", () => (listed = null));
  poll();
}
