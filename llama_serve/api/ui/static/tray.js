// The images and text files of a question that is being written, each with a button to remove it.

import { el, quietButton } from "./dom.js";
import { imageNode } from "./images.js";

export class Tray {
  node = Object.assign(el("ul.tray"), { ariaLabel: "Attached files" });
  images = [];
  files = []; // each with a name and a text
  #box;

  /** `box` is the question's text box. It takes the focus from a button that has gone. */
  constructor(box) {
    this.#box = box;
  }

  get isEmpty() {
    return !this.images.length && !this.files.length;
  }

  /** `node` fires "change". */
  set({ images = [], files = [] }) {
    Object.assign(this, { images, files });
    this.node.replaceChildren(
      ...images.map((image) => el("li.thumbnail", imageNode(image), this.#remover(image))),
      ...files.map((file) => el("li", file.name, this.#remover(file))),
    );
    this.node.dispatchEvent(new Event("change"));
  }

  add({ images = [], files = [] }) {
    const joined = (own, more) => [...new Set([...own, ...more])];
    this.set({ images: joined(this.images, images), files: joined(this.files, files) });
  }

  #remover(item) {
    const others = (items) => items.filter((other) => other !== item);
    const remover = quietButton("×", () => {
      this.set({ images: others(this.images), files: others(this.files) });
      this.#box.focus();
    });
    return Object.assign(remover, { ariaLabel: `Remove ${item.name}` });
  }
}
