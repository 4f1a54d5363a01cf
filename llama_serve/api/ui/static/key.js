// The form that asks for a key, and the button that forgets it.

import { byId } from "./dom.js";
import { getKey, setKey } from "./server.js";

const [keyForm, keyInput, forgetKey] = ["key-form", "key", "forget-key"].map(byId);

export function showKeyControls(isLocked) {
  forgetKey.hidden = isLocked || !getKey();
  keyForm.hidden = !isLocked;
}

export function askForKey() {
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
  location.reload(); // This also clears the conversation.
});
