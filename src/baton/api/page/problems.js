// Why an answer failed, in plain words. They are saved with it, so they speak of the past.

const BY_CODE = {
  unreachable: "The server could not be reached.",
  broke_off: "The connection was lost before the answer was finished.",
  schema_not_json: "The schema in Settings is not JSON.",
  model_not_found: "The server did not have this model. Choose another at the top of the page.",
  overloaded: "The server was too busy to take this message.",
};
const BY_STATUS = {
  400: "The server refused this message or its settings.",
  401: "The server did not accept the API key.",
  403: "This API key was not allowed to do that.",
  413: "This chat is larger than the server accepts. Shorten the message, or start a new chat.",
  429: "Too many requests had been sent, so the server refused this one.",
  502: "A proxy on the way got no proper answer from the server behind it.",
  503: "No engine was ready to answer.",
  504: "A proxy on the way gave up waiting for the server behind it.",
};

export function explain({ code, status, param, retryAfter, message }) {
  if (code === "context_length_exceeded") {
    const problem =
      param === "max_tokens"
        ? "The model has no room for an answer as long as Max tokens. Lower it in Settings, or leave it empty."
        : "This message is too long for the model, even without the earlier ones. Shorten it, or the system message.";
    return { problem, detail: "" };
  }
  const cause = BY_CODE[code] ?? BY_STATUS[status] ?? "The server could not finish this answer.";
  const advice = retryAfter > 1 ? ` It asked for a wait of ${retryAfter} seconds.` : "";
  return { problem: cause + advice, detail: message };
}
