// The conversation, and the form that adds to it.

import { byId, element, fill, fromTemplate } from "./dom.js";
import { markServing } from "./fleet.js";
import { streamChat } from "./server.js";

const EXAMPLE_PROMPT = "Describe the capital of France as JSON.";
const EXAMPLE_SCHEMA = `{"type": "object", "additionalProperties": false,
 "required": ["city", "river", "sights"],
 "properties": {"city": {"type": "string", "maxLength": 30},
  "river": {"type": "string", "maxLength": 30},
  "sights": {"type": "array", "maxItems": 3, "items": {"type": "string", "maxLength": 40}}}}`;

let turns = [];
let running = null; // the AbortController of the reply that is arriving

export function startChat() {
  const composer = byId("composer");
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && byId("prompt").value.trim()) send(byId("prompt").value);
  });
  composer.addEventListener("invalid", () => openPanel("settings", true), true); // a hidden field cannot complain
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  for (const name of ["schema", "settings"]) {
    byId(`${name}-toggle`).addEventListener("click", () => openPanel(name, byId(`${name}-panel`).hidden));
  }
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    turns = [];
    byId("messages").replaceChildren();
    byId("problem").textContent = "";
    markServing([]);
  });
  byId("example").addEventListener("click", () => {
    byId("schema").value = EXAMPLE_SCHEMA;
    byId("prompt").value = EXAMPLE_PROMPT;
    openPanel("schema", true);
    composer.requestSubmit();
  });
}

function openPanel(name, open) {
  byId(`${name}-panel`).hidden = !open;
  byId(`${name}-toggle`).setAttribute("aria-expanded", open);
}

function schemaText() {
  return byId("schema-panel").hidden ? "" : byId("schema").value.trim();
}

function requestBody(messages) {
  const number = (id) => (byId(id).value === "" ? undefined : Number(byId(id).value));
  const system = byId("system").value.trim();
  const body = JSON.stringify({
    model: byId("model").value || undefined,
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    seed: number("seed"),
    stream: true,
    stream_options: { include_usage: true },
  });
  const schema = schemaText();
  if (!schema) return body;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
  // It goes as it was typed: parsing would round large integers and reorder keys that look like numbers.
  const format = `{"type": "json_schema", "json_schema": {"name": "reply", "schema": ${schema}}}`;
  return `${body.slice(0, -1)}, "response_format": ${format}}`;
}

/** A reply that is stopped or breaks off is kept as far as it came. With nothing, the message returns to the form. */
async function send(content) {
  const history = turns; // Clear replaces `turns`, and this reply then stays out of the new chat
  const asked = { role: "user", content };
  const question = element("p", "message user", content);
  const view = fromTemplate("reply-template");
  const reply = { sent: performance.now(), chunks: 0, text: "" };
  view.classList.toggle("json", schemaText() !== "");
  byId("prompt").value = byId("problem").textContent = "";
  byId("messages").append(question, view);
  view.scrollIntoView({ block: "nearest" });
  setRunning(new AbortController(), view);
  let problem = "";
  try {
    const chunks = streamChat(requestBody([...history, asked]), running.signal, (names) => showRoute(view, names));
    for await (const chunk of chunks) keepAtEnd(() => take(chunk, reply, view));
  } catch (error) {
    if (running.signal.aborted) reply.ending = "stopped";
    else problem = error.message;
  }
  setRunning(null, view);
  if (reply.chunks || reply.ending === "stop" || reply.ending === "length") {
    history.push(asked, { role: "assistant", content: reply.text });
    keepAtEnd(() => fill(view, { problem, figures: figures(reply) }));
  } else {
    question.remove();
    view.remove();
    byId("problem").textContent = problem;
    byId("prompt").value ||= content;
  }
}

function setRunning(controller, view) {
  if (["send", "stop", "example"].includes(document.activeElement.id)) byId("prompt").focus();
  running = controller;
  view.setAttribute("aria-busy", Boolean(controller));
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function take(chunk, reply, view) {
  const choice = chunk.choices?.[0];
  const text = choice?.delta?.content;
  const reasoning = choice?.delta?.reasoning_content ?? choice?.delta?.reasoning;
  if (reasoning) {
    view.querySelector("details").hidden = false;
    view.querySelector(".reasoning").append(reasoning);
  }
  if (text) {
    reply.text += text;
    view.querySelector(".text").append(text);
  }
  if (text || reasoning) {
    reply.chunks += 1;
    reply.last = performance.now();
    reply.first ??= reply.last;
  }
  reply.ending = choice?.finish_reason ?? reply.ending;
  reply.tokens = chunk.usage?.completion_tokens ?? reply.tokens;
}

function showRoute(view, names) {
  view.querySelector(".route").replaceChildren(...names.map((name) => element("span", "tag", name)));
  markServing(names);
}

function figures({ sent, first, last, chunks, tokens, ending }) {
  const count = tokens ?? chunks;
  const parts = [`${tokens === undefined ? "about " : ""}${count} token${count === 1 ? "" : "s"}`];
  if (last > first) parts.push(`${((1000 * (count - 1)) / (last - first)).toFixed(1)} tokens/s`);
  if (first) parts.push(`first after ${((first - sent) / 1000).toFixed(2)} s`);
  if (ending === "length") parts.push("cut at the token limit");
  if (ending === "stopped") parts.push("stopped");
  return parts.join(" · ");
}

/** Follow the growing reply, unless the reader has scrolled away from it. */
function keepAtEnd(change) {
  const list = byId("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
}
