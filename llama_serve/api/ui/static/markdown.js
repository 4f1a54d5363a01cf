// Shows Markdown, which the server parses. Text that it cannot parse is shown as written.

import { el } from "./dom.js";
import { isPassing, request } from "./server.js";
import { drawNodes } from "./tree.js";

const MIN_PAUSE_MS = 100;
const PAUSE_FACTOR = 3; // A streaming reply takes at most a quarter of the renderer's time.
const PATIENCE_MS = 10_000;
const NUM_OPEN_BLOCKS = 2; // The last block may yet join the one before it, as a list's item does.

const failed = new Set();
let queue; // One request at a time, even when a long chat is opened.

/** Call it whenever the server answers. Texts that failed while it did not are sent again. */
export function resumeMarkdown() {
  // The server starts its renderer at the first text, which a reply should not have to wait for.
  queue ??= parse("").catch(() => {});
  for (const view of [...failed]) view.retry();
}

async function parse(text) {
  const [body, signal] = [{ text }, AbortSignal.timeout(PATIENCE_MS)];
  return (await (await request("page/markdown", { body, signal })).json()).blocks;
}

export class Markdown {
  node = el("div.body");
  #text = "";
  #numSettled = 0; // blocks that further text cannot change, and that are not sent again
  #numSettledLines = 0;
  #isParsed = false; // Until then, the text grows as written.
  #isBusy = false;

  show(text) {
    if (text === this.#text) return;
    const isFirst = !this.#text || !text.startsWith(this.#text);
    this.#text = text;
    if (isFirst) [this.#numSettled, this.#numSettledLines, this.#isParsed] = [0, 0, false];
    if (!this.#isParsed) this.#drawAsWritten();
    if (!failed.has(this)) this.#catchUp();
  }

  retry() {
    failed.delete(this);
    if (this.node.isConnected) this.#catchUp();
  }

  async #catchUp() {
    if (this.#isBusy) return;
    this.#isBusy = true;
    for (let sent; sent !== this.#text && !failed.has(this); ) {
      queue = Promise.resolve(queue).then(() => this.#render((sent = this.#text)));
      const tookMs = await queue;
      await new Promise((wake) => setTimeout(wake, Math.max(PAUSE_FACTOR * tookMs, MIN_PAUSE_MS)));
    }
    this.#isBusy = false;
  }

  /** Returns how many milliseconds that took. */
  async #render(text) {
    const start = performance.now();
    try {
      const blocks = await parse(this.#openText());
      if (this.#text.startsWith(text)) this.#draw(blocks);
    } catch (error) {
      if (isPassing(error)) failed.add(this);
      this.#drawAsWritten();
    }
    return performance.now() - start;
  }

  #draw(blocks) {
    this.#isParsed = true;
    drawNodes(this.node, blocks, this.#numSettled);
    if (blocks.length <= NUM_OPEN_BLOCKS) return;
    this.#numSettled += blocks.length - NUM_OPEN_BLOCKS;
    this.#numSettledLines += blocks.at(-NUM_OPEN_BLOCKS).line;
  }

  #drawAsWritten() {
    this.#isParsed = false;
    drawNodes(this.node, [{ tag: "p", children: [this.#openText()] }], this.#numSettled);
  }

  #openText() {
    return this.#text.split(/\r\n?|\n/).slice(this.#numSettledLines).join("\n");
  }
}
