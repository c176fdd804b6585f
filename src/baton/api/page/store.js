// Records in the browser's localStorage, one to a key, and kept alike in all tabs.
// Only the tab that made a message writes it, so two tabs never overwrite each other's messages.

import { checked } from "./format.js";

const PREFIX = "baton:";
const keyOf = ({ kind, id }) => `${PREFIX}${kind}:${id}`;

const records = new Map(); // by key. A record is replaced, never changed
const unsaved = new Map(); // by key: the fields that storage has refused, which live in this tab alone
const unreadable = new Set(); // keys whose values are left as they are
const listeners = [];
let disabled = false;
let announced = false;

export const find = (kind, id) => records.get(keyOf({ kind, id }));
export const all = (kind) => [...records.values()].filter((record) => record.kind === kind);
export const storageState = () => ({ disabled, unsaved: unsaved.size, unreadable: unreadable.size });
export const onChange = (listener) => listeners.push(listener);

/** Tell the listeners, once for all the changes of this task. */
export function changed() {
  if (announced) return;
  announced = true;
  queueMicrotask(() => {
    announced = false;
    for (const listener of listeners) listener();
  });
}

/** Add a record, or change some fields of it. Fields that another tab has changed meanwhile are kept. */
export function save(record, fields = record) {
  const key = keyOf(record);
  unsaved.set(key, { ...unsaved.get(key), ...fields });
  records.set(key, { ...record, ...fields });
  writeUnsaved();
  changed();
}

export function remove(record) {
  const key = keyOf(record);
  records.delete(key);
  unsaved.delete(key);
  if (!disabled) localStorage.removeItem(key);
  writeUnsaved();
  changed();
}

/** In order, and no further than the first refusal, so that no message is stored without its chat. */
function writeUnsaved() {
  if (disabled) return;
  for (const key of unsaved.keys()) {
    read(key);
    if (unreadable.has(key)) continue;
    try {
      localStorage.setItem(key, JSON.stringify(records.get(key)));
    } catch {
      return;
    }
    unsaved.delete(key);
  }
}

function read(key) {
  const text = localStorage.getItem(key);
  unreadable.delete(key);
  if (text === null) return unsaved.has(key) || records.delete(key);
  try {
    const record = checked(JSON.parse(text));
    if (keyOf(record) !== key) throw new Error("it is under another's key");
    records.set(key, { ...record, ...unsaved.get(key) });
  } catch {
    unreadable.add(key);
  }
}

function refresh(keys = [...records.keys(), ...Object.keys(localStorage)]) {
  for (const key of new Set(keys)) if (key.startsWith(PREFIX)) read(key);
  writeUnsaved(); // another tab may have made room
  changed();
}

export function startStore() {
  addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
  try {
    refresh();
  } catch {
    disabled = true;
    return;
  }
  addEventListener("storage", ({ key }) => refresh(key === null ? undefined : [key]));
  addEventListener("pageshow", ({ persisted }) => persisted && refresh()); // a page in the back cache hears nothing
}
