// The message box, with Send and Stop, and the measure of the context below it.

import { tray, whenAttached } from "./attachments.js";
import { byId, submitsOnEnter } from "./dom.js";
import { count, whole } from "./units.js";

const [input, form, sendButton, stopButton] = ["message", "composer", "send", "stop"].map(byId);

/** `onSend` gets the question, and returns whether it was taken. */
export function startComposer({ onSend, onStop }) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await whenAttached();
    const question = { role: "user", content: input.value, files: tray.files, images: tray.images };
    if ((!question.content.trim() && tray.isEmpty) || !onSend(question)) return;
    input.value = "";
    tray.set({});
  });
  submitsOnEnter(input);
  // Send and Stop take each other's place, so a double click's second half would undo its first.
  sendButton.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  stopButton.addEventListener("click", (event) => event.detail > 1 || onStop());
  addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && onStop());
  focusMessage();
}

export const focusMessage = () => input.focus({ preventScroll: true });

export const canSend = () => !sendButton.disabled && !sendButton.hidden;

export function setOnline(isOnline) {
  sendButton.disabled = !isOnline;
}

export function setRunning(isRunning) {
  if ([sendButton, stopButton].includes(document.activeElement)) focusMessage();
  sendButton.hidden = isRunning;
  stopButton.hidden = !isRunning;
}

/** Puts a question back into the box, before whatever has been written there since. */
export function giveBack(question) {
  input.value = [question.content, input.value].filter(Boolean).join("\n\n");
  tray.add(question);
}

/** `maxTokens` is null where the context length is unknown. */
export function showContext(numTokens, maxTokens) {
  byId("context").hidden = !numTokens;
  const meter = byId("context-meter");
  meter.hidden = !maxTokens;
  meter.value = maxTokens ? numTokens / maxTokens : 0;
  byId("context-text").textContent = maxTokens
    ? `Context: ${whole(numTokens)} of ${count(maxTokens, "token")}`
    : `Context: ${count(numTokens, "token")}`;
}
