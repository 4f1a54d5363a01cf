// The form that asks for a key, and the button that forgets it.

import { byId } from "./dom.js";
import { getAdminKey, getKey, setAdminKey, setKey } from "./server.js";

const [keyForm, keyInput, forgetKey] = ["key-form", "key", "forget-key"].map(byId);

let numRefused = 0;

export function showKeyControls(isLocked) {
  forgetKey.hidden = isLocked || !(getKey() || getAdminKey());
  const hadFocus = keyForm.contains(document.activeElement);
  keyForm.hidden = !isLocked;
  if (hadFocus && !isLocked) byId("message").focus({ preventScroll: true });
}

export function askForKey() {
  numRefused = getKey() ? numRefused + 1 : 0;
  const refusal = `That key was refused${numRefused > 1 ? ` too (attempt ${numRefused})` : ""}.`;
  byId("key-label").textContent = numRefused ? refusal : "This server needs a key.";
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
  setAdminKey("");
  location.reload();
});
