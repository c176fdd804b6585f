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

async function call(path, options) {
  // A header holds bytes, and the server compares them with its key's UTF-8.
  const token = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function fleetState() {
  return (await call("fleet", { signal: AbortSignal.timeout(20000) })).json();
}

/** Yields the chunks of a chat completion. `onEngines` hears who serves it: at the start, and in full at the end. */
export async function* streamChat(body, signal, onEngines) {
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  onEngines(response.headers.get("x-baton-engine")?.split(", ") ?? []);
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
      if (chunk.error) throw new Error(chunk.error.message ?? String(chunk.error));
      if (chunk.engines) onEngines(chunk.engines);
      finished ||= Boolean(chunk.choices?.[0]?.finish_reason);
      yield chunk;
    }
  }
  if (!finished) throw new Error("The reply broke off.");
}
