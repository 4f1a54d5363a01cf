// A box that stands in for a turn while its text is edited.

import { button, el } from "./dom.js";

/** `onDone` gets the new text, and returns whether it was taken. */
export function edit(article, text, label, onDone) {
  const opener = document.activeElement;
  const box = Object.assign(el("textarea"), { value: text, required: true });
  box.ariaLabel = "Edited text";
  const close = () => {
    form.remove();
    opener.focus();
  };
  const buttons = el("div.actions", button("Cancel", close), el("button.primary", label));
  const form = el("form.editor", box, buttons);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (onDone(box.value)) close();
  });
  box.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") {
      event.stopPropagation(); // It would also stop a reply.
      close();
    } else if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  article.append(form);
  box.focus();
}
