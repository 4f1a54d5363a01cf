// Keeps the end of the conversation in view, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_END_PX = 40;

const log = byId("log");
let isFollowing = true;
let isPressed = false;
let lastTop = 0;

export function followEnd() {
  isFollowing = true;
  keepUp();
}

function keepUp() {
  if (!isFollowing || isPressed) return;
  log.scrollTop = log.scrollHeight;
  lastTop = log.scrollTop;
}

// Only a move upwards stops it. The end also leaves the view when the message box grows.
log.addEventListener("scroll", () => {
  if (!log.clientHeight) return; // Another view is shown.
  const gap = log.scrollHeight - log.scrollTop - log.clientHeight;
  if (log.scrollTop < lastTop && gap > 1) isFollowing = false;
  else if (gap < NEAR_END_PX) isFollowing = true;
  lastTop = log.scrollTop;
});

// What is being clicked or selected must not move from under the pointer.
byId("turns").addEventListener("pointerdown", ({ button }) => (isPressed = button === 0));
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, () => (isPressed = false));
}

const sizes = new ResizeObserver(keepUp);
for (const node of [log, byId("turns")]) sizes.observe(node);
