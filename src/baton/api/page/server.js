// Calls to the server. Addresses are relative, so the page also works under a proxy's path.

const STORED_KEY = "baton-api-key";
let key = "";
try {
  key = sessionStorage.getItem(STORED_KEY) ?? "";
} catch {} // the browser forbids storage, so the key lasts until a reload

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(STORED_KEY, value);
  } catch {}
}

/** Failures are errors with what the server told: `status`, `code`, `param`, `retryAfter` and its own message. */
function failure(said, more) {
  const message = typeof said === "string" ? said : String(said?.message ?? "");
  return Object.assign(new Error(message), { code: said?.code, param: said?.param }, more);
}

async function call(path, options) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw failure({ code: "unreachable" });
  });
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null);
  const retryAfter = Number(response.headers.get("retry-after"));
  throw failure(body?.error ?? `HTTP status ${status}`, { status, retryAfter });
}

const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10000) })).json();

export const fleetState = () => get("fleet");
export const modelList = async () => (await get("v1/models")).data;

/** Yields the chunks of a chat completion, after one that holds only the `engines` on which it starts. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  yield { engines: response.headers.get("x-baton-engine")?.split(", ") ?? [] };
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let finished = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw failure(chunk.error);
      finished ||= Boolean(chunk.choices?.[0]?.finish_reason);
      yield chunk;
    }
  }
  if (!finished) throw failure({ code: "broke_off" });
}
