// The stored format. A record is a chat or a message; the browser's storage and an exported file hold the same records.
// To change a record, raise VERSION, keep reading the old one, and commit a fixture beside chats-v1.json.

export const VERSION = 1;
const FILE_FORMAT = "baton-chats";

// Settings are kept as they were typed.
export const SETTINGS = {
  model: "",
  system: "",
  temperature: "0.7",
  maxTokens: "",
  seed: "",
  schema: "",
  useSchema: false,
};

const FIELDS = {
  chat: {
    created: 0, // milliseconds since 1970
    title: "", // empty until it is renamed
    draft: "",
    edits: {}, // by message: the text of an edit that has not been sent
    shown: "", // a message on the branch that is shown
    ...SETTINGS,
  },
  message: {
    created: 0,
    chat: "",
    parent: "", // the message that it follows. Messages with one parent are versions of each other
    role: "user",
    content: "",
    reasoning: "",
    model: "",
    json: false, // it followed a schema
    ending: "", // the server's finish_reason, or "full", "stopped", "interrupted" or "failed"; empty while it arrives
    problem: "",
    detail: "", // the server's own words for the problem
    engines: [],
    lost: [], // engines that went down while it arrived
    omitted: 0, // how many of the first questions were left out, with their answers, to fit the context
    room: 0, // the context less Max tokens, for which `omitted` was found
    tokens: 0,
    speed: 0, // tokens a second
    wait: 0, // seconds until the first token
  },
};

export const isId = (value) => typeof value === "string" && /^[a-z0-9]{1,64}$/.test(value);

// `crypto.randomUUID` is missing on plain HTTP, which is how a phone reaches a server at home.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");

export function newRecord(kind, fields) {
  return { version: VERSION, kind, id: newId(), ...FIELDS[kind], created: Date.now(), ...fields };
}

const typeOf = (value) => (Array.isArray(value) ? "array" : value === null ? "null" : typeof value);

/** The record with its missing fields filled in. Throws if it is not one that this version can read. */
export function checked(value) {
  checkVersion(value?.version);
  if (!Object.keys(FIELDS).includes(value.kind) || !isId(value.id)) throw new Error("a record has no kind or no id");
  const record = { ...FIELDS[value.kind], ...value };
  for (const [name, usual] of Object.entries(FIELDS[value.kind])) {
    const items = typeof usual === "object" ? Object.values(record[name] ?? {}) : [];
    if (typeOf(record[name]) !== typeOf(usual) || items.some((item) => typeof item !== "string")) {
      throw new Error(`the field "${name}" of ${value.kind} ${value.id} has the wrong type`);
    }
  }
  if (record.kind === "message" && !(isId(record.chat) && ["user", "assistant"].includes(record.role))) {
    throw new Error(`message ${value.id} has no chat or no role`);
  }
  return record;
}

function checkVersion(version) {
  if (!Number.isInteger(version) || version < 1) throw new Error("it has no version");
  if (version > VERSION) throw new Error("a newer version of Baton saved it");
}

export const writeFile = (records) => JSON.stringify({ format: FILE_FORMAT, version: VERSION, records }, null, 1);

export function readFile(text) {
  let file;
  try {
    file = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON, or it is cut short");
  }
  if (file?.format !== FILE_FORMAT) throw new Error("it is not an export of Baton's chats");
  checkVersion(file.version);
  if (!Array.isArray(file.records)) throw new Error("it has no records");
  const records = file.records.map(checked);
  const chats = new Set(records.filter((record) => record.kind === "chat").map((chat) => chat.id));
  const stray = records.find((record) => record.kind === "message" && !chats.has(record.chat));
  if (stray) throw new Error(`the chat of message ${stray.id} is missing`);
  return records;
}
