// The message box, with Send and Stop, and the measure of the context below it.

import { attachedFiles, setFiles } from "./attachments.js";
import { byId } from "./dom.js";
import { count, whole } from "./units.js";

const [input, form, sendButton, stopButton] = ["message", "composer", "send", "stop"].map(byId);

/** `onSend` gets the question, and returns whether it was taken. */
export function startComposer({ onSend, onStop }) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const question = { role: "user", content: input.value, files: attachedFiles() };
    if (!(question.content.trim() || question.files.length) || !onSend(question)) return;
    input.value = "";
    setFiles([]);
  });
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

/** Puts a question back into the box, unless something else has been written there. */
export function giveBack({ content, files }) {
  if (input.value || attachedFiles().length) return;
  input.value = content;
  setFiles(files);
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

input.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    form.requestSubmit();
  }
});
