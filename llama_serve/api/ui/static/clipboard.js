// A button that copies text.

import { el, quietButton } from "./dom.js";

const SAY_MS = 1500;

/** `getText` is called at the click, since a reply may have grown by then. */
export function copyButton(label, getText) {
  const copier = quietButton(label, async () => {
    copier.textContent = (await copy(getText())) ? "Copied" : "The browser refused";
    setTimeout(() => (copier.textContent = label), SAY_MS);
  });
  return copier;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain http, browsers offer navigator.clipboard to localhost only.
    const [focused, box] = [document.activeElement, el("textarea.unseen", text)];
    document.body.append(box);
    box.select();
    const isCopied = document.execCommand("copy");
    box.remove();
    focused.focus({ preventScroll: true });
    return isCopied;
  }
}
