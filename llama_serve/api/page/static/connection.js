// Asks for the server's status every second, says how it stands, and asks for a key if need be.

import { byId } from "./dom.js";
import { getKey, request, setKey } from "./server.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const LABELS = { ready: "Ready", loading: "Loading", locked: "Key needed", gone: "Not answering" };

const [keyForm, keyInput, forgetKey] = ["key-form", "key", "forget-key"].map(byId);

/** Calls `onStatus` for ever, with null while there is no status to be had. */
export async function watchServer(onStatus) {
  for (;;) {
    const { state, notice, status = null } = await ask();
    show(state, notice);
    onStatus(status);
    await (state === "locked" ? askForKey() : new Promise((wake) => setTimeout(wake, POLL_MS)));
  }
}

async function ask() {
  try {
    const response = await request("page/status", { signal: AbortSignal.timeout(PATIENCE_MS) });
    return { state: "ready", status: await response.json() };
  } catch (error) {
    if (error.status === 401) return { state: "locked" };
    if (error.message === "Loading model") {
      return { state: "loading", notice: "The model is loading. This page will go on by itself." };
    }
    const cause = error.status ? error.message : "The server does not answer";
    return { state: "gone", notice: `${cause}. This page keeps trying.` };
  }
}

function show(state, notice = "") {
  if (document.body.dataset.state !== state) byId("state").textContent = LABELS[state];
  document.body.dataset.state = state;
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  forgetKey.hidden = state === "locked" || !getKey();
  keyForm.hidden = state !== "locked";
}

function askForKey() {
  byId("key-label").textContent = getKey() ? "That key was refused." : "This server needs a key.";
  setKey("");
  keyInput.focus();
  return new Promise((resolve) => keyForm.addEventListener("submit", resolve, { once: true }));
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(keyInput.value.trim());
  keyForm.reset();
});

forgetKey.addEventListener("click", () => {
  setKey("");
  location.reload(); // The conversation goes with it.
});
