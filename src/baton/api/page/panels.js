// The list of chats and the fleet. Each stands beside the chat if there is room, and on a phone takes its place.

import { byId } from "./dom.js";

const ROOM = { chats: matchMedia("(min-width: 821px)"), fleet: matchMedia("(min-width: 1240px)") };

function open(name, shown) {
  byId(name).hidden = !shown;
  byId(`${name}-toggle`).setAttribute("aria-expanded", shown);
}

export function returnToChat() {
  if (!ROOM.chats.matches) for (const name in ROOM) open(name, false);
}

export function startPanels() {
  for (const [name, room] of Object.entries(ROOM)) {
    open(name, room.matches);
    room.addEventListener("change", () => {
      open(name, room.matches);
      returnToChat();
    });
    byId(`${name}-toggle`).addEventListener("click", () => {
      const shown = byId(name).hidden;
      returnToChat();
      open(name, shown);
    });
  }
  addEventListener("keydown", (event) => event.key === "Escape" && !event.defaultPrevented && returnToChat());
}
