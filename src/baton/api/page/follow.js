// Keeps the end of the chat in view while it grows or its frame shrinks, until the reader scrolls up.

import { byId } from "./dom.js";

const frame = byId("scroller");
let following = true;
let lastTop = 0;

export function followEnd() {
  following = true;
  adjust();
}

function adjust() {
  if (following) frame.scrollTop = frame.scrollHeight;
  lastTop = frame.scrollTop;
  byId("to-end").hidden = following;
}

function noteScroll() {
  if (frame.scrollHeight - frame.scrollTop - frame.clientHeight < 4) following = true;
  else if (frame.scrollTop < lastTop) following = false;
  lastTop = frame.scrollTop;
  byId("to-end").hidden = following;
}

export function startFollowing() {
  frame.addEventListener("scroll", noteScroll);
  // Unfolded reasoning is read from its top.
  frame.addEventListener("click", ({ target }) => {
    if (target.closest("details:not([open]) > summary") && frame.scrollTop > 0) following = false;
  });
  const observer = new ResizeObserver(adjust);
  observer.observe(frame);
  observer.observe(byId("messages"));
  byId("to-end").addEventListener("click", followEnd);
}
