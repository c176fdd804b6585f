// One card for each engine or upstream in the reply of GET /fleet.

import { byId, fill, fromTemplate } from "./dom.js";

const cards = new Map(); // by name: its node, and its last count of tokens with the time of it
let serving = ""; // the engine that wrote the end of the last answer

const EXPLANATIONS = {
  starting: "It is not ready for requests yet.",
  paused: "It is paused, so new requests wait.",
  draining: "It is handing its requests over, and takes no new ones.",
  down: "It is not answering, and gets no requests until it does.",
};

const count = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;

export function showFleet({ strategy, queued, engines }) {
  const up = engines.filter((engine) => engine.state === "up").length;
  const summary = `${up} of ${engines.length} up · ${strategy} · ${queued} queued`;
  fill(byId("fleet"), { summary: engines.length ? summary : "No engine is running." });
  byId("fleet-toggle").dataset.state = up === engines.length ? "up" : up ? "partly" : "down";
  for (const [name, card] of cards) {
    if (engines.some((engine) => engine.name === name)) continue;
    card.node.remove();
    cards.delete(name);
  }
  for (const engine of engines) {
    if (!cards.has(engine.name)) {
      cards.set(engine.name, { node: byId("engines").appendChild(fromTemplate("engine-template")) });
    }
    showEngine(cards.get(engine.name), engine);
  }
  markServing(serving);
}

/** What was last heard may no longer be true, so none of it stays. */
export function showNoFleet(summary, state) {
  showFleet({ engines: [] });
  fill(byId("fleet"), { summary });
  byId("fleet-toggle").dataset.state = state;
}

export function markServing(engine) {
  serving = engine;
  for (const [name, { node }] of cards) node.classList.toggle("served", name === engine && node.dataset.state === "up");
}

function showEngine(card, engine) {
  const { node } = card;
  const status = ["down", "starting"].includes(engine.state) ? null : engine.status; // their last one is stale
  node.dataset.state = engine.state;
  node.querySelector(".kv").hidden = !status;
  node.querySelector("details").hidden = !engine.trouble;
  fill(node, {
    name: engine.name,
    role: engine.role === "both" ? "prefill + decode" : (engine.role ?? engine.kind),
    state: engine.state,
    models: engine.models.join(", "),
    backend: engine.backend ?? "",
    explanation: EXPLANATIONS[engine.state] ?? "",
    trouble: engine.trouble,
    running: status?.running ?? engine.load,
    waiting: status?.waiting ?? "–",
    speed: speed(card, status?.generated_tokens),
  });
  if (!status) return;
  const [inUse, cached] = [status.pages_in_use, status.pages_cached].map((pages) => pages / (status.pages || 1));
  node.querySelector(".in-use").style.width = `${100 * inUse}%`;
  node.querySelector(".cached").style.width = `${100 * cached}%`;
  const tokens = (share) => count(Math.round(share * engine.kv_tokens));
  const totals = {
    generated: status.generated_tokens,
    reused: status.cached_tokens,
    sent: status.kv_sent_tokens,
    received: status.kv_received_tokens,
  };
  const parts = Object.entries(totals).flatMap(([label, total]) => (total ? `${count(total)} ${label}` : []));
  fill(node, {
    cache: `KV cache: ${tokens(inUse)} in use, ${tokens(cached)} cached, of ${tokens(1)}`,
    totals: parts.length ? `Tokens: ${parts.join(", ")}` : "",
  });
}

function speed(card, generated) {
  const now = performance.now();
  const rate = (1000 * (generated - card.generated)) / (now - card.time);
  Object.assign(card, { generated, time: now });
  return rate >= 0 ? count(Math.round(rate)) : "–"; // unknown at first, and negative after a restart
}
