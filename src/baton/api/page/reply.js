// One answer: its reasoning, its text, how it ended, and who wrote it.

import { element, fill } from "./dom.js";
import { fenced, showMarkdown } from "./markdown.js";

const ENDINGS = {
  "": "This answer is unfinished. Another tab is still writing it, or its tab was closed.",
  length: "The answer reached its token limit. You can raise Max tokens in Settings.",
  full: "The model ran out of room for this chat. Your next message will leave out the oldest ones.",
  stopped: "You stopped this answer.",
  interrupted: "The page was closed or reloaded before this answer was finished.",
};

const isComplete = ({ ending }) => !["", "stopped", "interrupted", "failed"].includes(ending);

/** The engine that wrote the latest words, or "" if that is not known. */
export function lastEngine(reply) {
  const name = reply.engines.at(-1) ?? "";
  return isComplete(reply) || !reply.lost.includes(name) ? name : "";
}

export function showReply(node, reply, arriving) {
  const { content, reasoning, ending, omitted } = reply;
  const part = (name) => node.querySelector(`.${name}`);
  node.setAttribute("aria-busy", arriving);
  node.classList.toggle("json", reply.json);
  showMarkdown(part("text"), reply.json && content ? fenced(content, "json") : content);
  showMarkdown(part("reasoning"), reasoning);
  part("thought").hidden = !reasoning;
  part("failure").hidden = !reply.problem;
  part("copy-message").hidden = !content;
  part("regenerate").classList.toggle("quiet", ending !== "failed");
  node.querySelector("footer").hidden = !content && !reasoning && !isComplete(reply);
  const silent = ending === "stop" && !content.trim() ? "The model gave an empty answer." : "";
  const questions = omitted === 1 ? "first question and its answer" : `first ${omitted} questions and their answers`;
  fill(node, {
    "thought-title": arriving && !content ? "Reasoning…" : "Reasoning",
    omitted: omitted ? `This chat is longer than the model can read, so it did not see the ${questions}.` : "",
    ending: arriving ? (content || reasoning ? "" : "Waiting for the model…") : (ENDINGS[ending] ?? silent),
    problem: reply.problem,
    detail: reply.detail,
    regenerate: ending === "failed" ? "Try again" : "Regenerate",
    figures: figures(reply),
  });
  part("route").replaceChildren(...route(reply));
}

/** Only a complete answer has the full list. For the others, the page knows where they started. */
function route(reply) {
  const tags = reply.engines.map((name, index) => {
    const lost = reply.lost.includes(name) && !(isComplete(reply) && index === reply.engines.length - 1);
    return element("span", lost ? "tag lost" : "tag", lost ? `${name} (lost)` : name);
  });
  return tags.length && !isComplete(reply) ? [element("span", "faint", "started on"), ...tags] : tags;
}

function figures({ model, tokens, speed, wait }) {
  const parts = [
    model.split("/").at(-1),
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    speed && `${speed.toFixed(1)} tokens/s`,
    wait && `first after ${wait.toFixed(2)} s`,
  ];
  return parts.filter(Boolean).join(" · ");
}
