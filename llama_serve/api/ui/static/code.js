// A block of code with a button that copies it.

import { copyButton } from "./clipboard.js";
import { el } from "./dom.js";

export function codeBlock(title, text) {
  const code = el("code", text);
  const caption = el("figcaption", el("span", title), copyButton("Copy", () => code.textContent));
  return el("figure.code", caption, el("pre", code));
}
