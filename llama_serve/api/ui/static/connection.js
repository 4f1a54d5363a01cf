// Polls the server's status every second, and shows whether the server is reachable.

import { byId } from "./dom.js";
import { askForKey, showKeyControls } from "./key.js";
import { request } from "./server.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const LABELS = { ready: "Ready", loading: "Loading", locked: "Key needed", gone: "Not answering" };

/** Calls `onStatus` for ever with the status, or null while there is none, and the state. */
export async function watchServer(onStatus) {
  for (;;) {
    const { state, notice, status = null } = await ask();
    show(state, notice);
    onStatus(status, state);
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
  showKeyControls(state === "locked");
}
