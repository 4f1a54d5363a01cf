// One reply in the chat: its reasoning, its text and its speed, as the stream brings them.

import { el } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { count, dotted, rate, whole } from "./units.js";

const MIN_TIMED_S = 0.5; // Over less, a burst of tokens would pass for the speed.

export class Reply {
  content = "";
  #reasoning = "";
  #numPieces = 0; // Nearly always one for each token. The last event has the true count.
  #firstAt = 0;
  #lastAt = 0;
  #totals = {};
  #remark = "";

  #thought = el("p");
  #thoughts = el("details.reasoning", el("summary", "Reasoning"), this.#thought);
  #body = el("div.body");
  #footer = el("footer");
  node = el("article.assistant", this.#thoughts, this.#body, this.#footer);

  constructor() {
    this.node.ariaBusy = "true"; // A screen reader waits for the whole.
    this.#thoughts.open = true;
    this.draw();
  }

  take({ choices, usage, timings }) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    const text = delta?.content ?? "";
    const thought = delta?.reasoning_content ?? delta?.reasoning ?? "";
    if (text && !this.content) this.#thoughts.open = false;
    this.content += text;
    this.#reasoning += thought;
    if (text || thought) {
      this.#numPieces += 1;
      this.#lastAt = performance.now();
      this.#firstAt ||= this.#lastAt;
    }
    if (usage) this.#totals = { usage, timings };
    if (finish_reason === "length") this.#remark = "cut off at the length limit";
  }

  stop() {
    this.#remark = "stopped";
  }

  fail(message) {
    this.node.append(Object.assign(el("p.error", message), { role: "alert" }));
  }

  draw() {
    this.#thoughts.hidden = !this.#reasoning;
    if (this.#thought.textContent !== this.#reasoning) this.#thought.textContent = this.#reasoning;
    drawMarkdown(this.#body, this.content);
    this.#footer.textContent = this.#summary();
  }

  #summary() {
    const { usage, timings } = this.#totals;
    const numTokens = usage?.completion_tokens ?? this.#numPieces;
    const seconds = (this.#lastAt - this.#firstAt) / 1000;
    const measured = seconds > MIN_TIMED_S && (numTokens - 1) / seconds;
    const speed = timings?.predicted_per_second ?? measured;
    const numCached = usage?.prompt_tokens_details?.cached_tokens;
    return dotted(
      numTokens && count(numTokens, "token"),
      speed && `${rate(speed)} tokens/s`,
      numCached && `${whole(numCached)} of ${count(usage.prompt_tokens, "prompt token")} cached`,
      this.#remark,
    );
  }
}
