// One reply in the chat: its reasoning, its text and its speed, as the stream brings them.

import { el } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { count, dotted, rate, whole } from "./units.js";

const MIN_TIMED_S = 0.5; // Over a shorter time, a burst of tokens would distort the speed.

export class Reply {
  content = "";
  #reasoning = "";
  #numPieces = 0; // Nearly always one for each token. The last event has the true count.
  #firstAt = 0;
  #lastAt = 0;
  #totals = {};
  #remark = "";

  #detailsText = el("p");
  #details = el("details.reasoning", el("summary", "Reasoning"), this.#detailsText);
  #body = el("div.body");
  #footer = el("footer");
  node = el("article.assistant", this.#details, this.#body, this.#footer);

  constructor() {
    this.node.ariaBusy = "true"; // A screen reader waits for the whole reply.
    this.#details.open = true;
    this.draw();
  }

  take({ choices, usage, timings }) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    const text = delta?.content ?? "";
    const reasoning = delta?.reasoning_content ?? delta?.reasoning ?? "";
    if (text && !this.content) this.#details.open = false;
    this.content += text;
    this.#reasoning += reasoning;
    if (text || reasoning) {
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
    this.#details.hidden = !this.#reasoning;
    if (this.#detailsText.textContent !== this.#reasoning) {
      this.#detailsText.textContent = this.#reasoning;
    }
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
