// A box that stands in for a turn while it is edited.

import { button, el, submitsOnEnter } from "./dom.js";
import { Tray } from "./tray.js";

/** `onDone` gets the new `content`, `files` and `images`, and returns whether they were taken. */
export function edit(article, turn, label, onDone) {
  const opener = document.activeElement;
  const box = Object.assign(el("textarea"), { value: turn.content, ariaLabel: "Edited text" });
  const tray = new Tray(box);
  tray.node.addEventListener("change", () => (box.required = tray.isEmpty));
  tray.set(turn);
  const close = () => {
    form.remove();
    opener.focus();
  };
  const buttons = el("div.actions", button("Cancel", close), el("button.primary", label));
  const form = el("form.editor", tray.node, box, buttons);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (onDone({ content: box.value, files: tray.files, images: tray.images })) close();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation(); // It would also stop a reply.
    close();
  });
  submitsOnEnter(box);
  article.append(form);
  form.scrollIntoView({ block: "nearest" });
  box.focus();
}
