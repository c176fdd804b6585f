// One card for each engine or upstream in the reply of GET /fleet.

import { byId, fill, fromTemplate } from "./dom.js";

const cards = new Map(); // by name: its node, and its last count of tokens with the time of it
let serving = [];

const count = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;

export function showFleet({ strategy, queued, engines }) {
  const up = engines.filter((engine) => engine.state === "up").length;
  fill(byId("fleet"), { summary: `${up} of ${engines.length} up · ${strategy} · ${queued} queued` });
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

/** Outline the engines of the latest reply. */
export function markServing(names) {
  serving = names;
  for (const [name, card] of cards) card.node.classList.toggle("served", names.includes(name));
}

function showEngine(card, engine) {
  const { node } = card;
  const status = ["down", "starting"].includes(engine.state) ? null : engine.status; // their last one is stale
  node.dataset.state = engine.state;
  node.querySelector(".kv").hidden = !status;
  fill(node, {
    name: engine.name,
    role: engine.role === "both" ? "prefill + decode" : (engine.role ?? engine.kind),
    state: engine.state,
    backend: engine.backend ?? engine.models.join(", "),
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
