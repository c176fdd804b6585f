// The body of a chat completion, from a chat's settings and messages.

/** Leaves out the first `omitted` questions with their answers. Many templates need the roles to alternate. */
function conversation(messages, omitted) {
  const kept = [];
  let questions = 0;
  for (const { role, content } of messages) {
    if (role === "user") questions += 1;
    if (questions <= omitted || !content) continue;
    if (kept.at(-1)?.role === role) kept.at(-1).content += `\n\n${content}`;
    else kept.push({ role, content });
  }
  return kept;
}

export const schemaOf = (chat) => (chat.useSchema ? chat.schema.trim() : "");

export function requestBody(chat, model, messages, omitted) {
  const number = (text) => (text === "" ? undefined : Number(text));
  const system = chat.system.trim() ? [{ role: "system", content: chat.system.trim() }] : [];
  const body = JSON.stringify({
    model: model || undefined,
    messages: [...system, ...conversation(messages, omitted)],
    temperature: number(chat.temperature),
    max_tokens: number(chat.maxTokens),
    seed: number(chat.seed),
    stream: true,
    stream_options: { include_usage: true },
  });
  const schema = schemaOf(chat);
  if (!schema) return body;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw Object.assign(error, { code: "schema_not_json" });
  }
  // It goes as it was typed: parsing would round large integers and reorder keys that look like numbers.
  const format = `{"type": "json_schema", "json_schema": {"name": "reply", "schema": ${schema}}}`;
  return `${body.slice(0, -1)}, "response_format": ${format}}`;
}
