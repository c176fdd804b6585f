// Gets answers from the server, and saves each as it arrives. An answer goes on while another chat is open.

import { addMessage, branchOf, currentChat } from "./chats.js";
import { chosenModel, refreshModels } from "./models.js";
import { explain } from "./problems.js";
import { requestBody, schemaOf } from "./request.js";
import { streamChat } from "./server.js";
import { find, remove, save } from "./store.js";

const SAVE_MS = 60; // saving is also what draws it

const running = new Map(); // by chat: the answer that this tab is receiving

export const isAnswering = (chat) => running.has(chat.id);
export const isArriving = (message) => running.get(message.chat)?.reply.id === message.id;
export const stop = (chat) => running.get(chat.id)?.end("stopped");

/** Add a question after the message `parent`, and answer it. */
export function ask(content, parent = branchOf(currentChat()).at(-1)?.message.id ?? "") {
  answer(addMessage({ role: "user", content, parent }));
}

export function regenerate(old) {
  answer(find("message", old.parent), old);
  if (old.ending && !old.content && !old.reasoning) remove(old);
}

/** A stream names its engines only at its start and its end. In between, the fleet tells which of them died. */
export function noteLostEngines(names) {
  for (const run of running.values()) {
    const lost = run.reply.engines.filter((name) => names.includes(name) && !run.reply.lost.includes(name));
    if (lost.length) run.update({ lost: [...run.reply.lost, ...lost] });
  }
}

addEventListener("pagehide", () => running.forEach((run) => run.end("interrupted")));

async function answer(question, old) {
  const chat = currentChat();
  const model = chosenModel(chat);
  const shown = branchOf(chat).map(({ message }) => message);
  const messages = shown.slice(0, shown.findIndex(({ id }) => id === question.id) + 1);
  const earlier = messages.filter(({ role }) => role === "user").length - 1;
  // A quarter at a time leaves room for answers, and keeps one prefix in the cache for the next turns.
  const more = (omitted) => omitted + Math.ceil((earlier - omitted) / 4);
  const room = (model.max_model_len ?? 0) - Number(chat.maxTokens);
  const before = [...messages, old].findLast((it) => it?.tokens && it.model === model.id && it.room === room);
  let omitted = Math.min(before?.omitted ?? 0, earlier);
  if (before?.ending === "full") omitted = more(omitted);

  const json = schemaOf(chat) !== "";
  const run = new Run(addMessage({ role: "assistant", parent: question.id, model: model.id, json, room }));
  for (;;) {
    try {
      const body = requestBody(chat, model.id, messages, omitted);
      for await (const chunk of streamChat(body, run.signal)) run.take(chunk, omitted);
      return run.end(run.finish ?? "stop");
    } catch (error) {
      if (error.code === "model_not_found") refreshModels().catch(() => {}); // polling reports a server that is away
      if (error.code !== "context_length_exceeded" || omitted === earlier) return run.end("failed", explain(error));
      omitted = more(omitted);
    }
  }
}

class Run {
  #controller = new AbortController();
  #sent = performance.now();
  #first;
  #last;
  #timer;
  signal = this.#controller.signal;

  constructor(reply) {
    this.reply = reply;
    running.set(reply.chat, this);
  }

  take({ choices, usage, engines }, omitted) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    const content = delta?.content ?? "";
    const reasoning = delta?.reasoning_content ?? delta?.reasoning ?? "";
    if (content || reasoning) {
      this.#last = performance.now();
      this.#first ??= this.#last;
    }
    this.finish ??= finish_reason;
    const context = chosenModel(this.reply).max_model_len; // not listed until the model has loaded
    if (this.finish === "length" && usage?.total_tokens >= context) this.finish = "full";
    this.update({
      omitted,
      content: this.reply.content + content,
      reasoning: this.reply.reasoning + reasoning,
      engines: engines ?? this.reply.engines,
      tokens: usage?.completion_tokens ?? this.reply.tokens,
    });
  }

  update(fields) {
    if (this.signal.aborted) return;
    this.reply = { ...this.reply, ...fields };
    this.#timer ??= setTimeout(() => this.#save(), SAVE_MS);
  }

  end(ending, fields) {
    if (this.signal.aborted) return;
    const seconds = (this.#last - this.#first) / 1000;
    const speed = seconds > 0 ? Math.max(this.reply.tokens - 1, 0) / seconds : 0;
    this.update({ ...fields, ending, speed, wait: ((this.#first ?? this.#sent) - this.#sent) / 1000 });
    this.#controller.abort();
    running.delete(this.reply.chat);
    this.#save();
  }

  #save() {
    this.#timer = clearTimeout(this.#timer);
    if (find("chat", this.reply.chat)) return save(this.reply);
    this.end("stopped"); // another tab has deleted the chat
    remove(this.reply);
  }
}
