// One of the user's turns: its images, its files and its text.

import { el, quietButton } from "./dom.js";
import { edit } from "./editor.js";
import { imageNode } from "./images.js";

/** `onEdit` gets the changed fields, and returns whether they were taken. */
export function questionNode(turn, onEdit) {
  const { content, files, images = [] } = turn;
  const editor = quietButton("Edit", () => edit(node, turn, "Send again", onEdit));
  const node = el(
    "article.question",
    images.length && el("div.images", ...images.map(imageNode)),
    ...files.map(({ name, text }) => el("details.file", el("summary", name), el("pre", text))),
    content && el("div.user", content),
    el("div.actions.changes", editor),
  );
  return node;
}
