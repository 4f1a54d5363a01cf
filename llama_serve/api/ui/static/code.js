// A block of code with a button that copies it.

import { button, el } from "./dom.js";

const SAY_MS = 1500;

export function codeBlock(title, text) {
  const code = el("code", text);
  const copier = button("Copy", async () => {
    copier.textContent = (await copy(code)) ? "Copied" : "Selected: press Ctrl+C";
    setTimeout(() => (copier.textContent = "Copy"), SAY_MS);
  });
  copier.className = "quiet";
  return el("figure.code", el("figcaption", el("span", title), copier), el("pre", code));
}

async function copy(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // Over plain http, browsers offer navigator.clipboard to localhost only.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}
