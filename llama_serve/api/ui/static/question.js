// One of the user's turns: its files and its text.

import { el, quietButton } from "./dom.js";
import { edit } from "./editor.js";

/** `onEdit` gets the new text, and returns whether it was taken. */
export function questionNode({ content, files }, onEdit) {
  const shown = files.map(({ name, text }) =>
    el("details.file", el("summary", name), el("pre", text)),
  );
  const editor = quietButton("Edit", () => edit(node, content, "Send again", onEdit));
  const actions = el("div.actions.changes", editor);
  const node = el("article.question", ...shown, content && el("div.user", content), actions);
  return node;
}
