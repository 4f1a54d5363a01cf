// One of the model's turns: its reasoning, its text and its speed.

import { copyButton } from "./clipboard.js";
import { el, quietButton } from "./dom.js";
import { edit } from "./editor.js";
import { Markdown } from "./markdown.js";
import { drawNodes } from "./tree.js";
import { count, dotted, rate, whole } from "./units.js";

export class Reply {
  #turn;
  #detailsText = el("p");
  #details = el("details.reasoning", el("summary", "Reasoning"), this.#detailsText);
  #isThinking = false;
  #body = new Markdown();
  #bar = Object.assign(el("progress"), { ariaLabel: "Prompt read" });
  #footer = el("footer");
  #actions;
  #awaited = "";

  /** `onEdit` gets the changed fields, and returns whether they were taken. */
  constructor(turn, { onEdit, onAgain }) {
    this.#turn = turn;
    const changes = el(
      "span.changes",
      quietButton("Edit", () => edit(this.node, turn, "Save", onEdit)),
      quietButton("Ask again", onAgain),
    );
    this.#actions = el("div.actions", copyButton("Copy reply", () => turn.content), changes);
    const end = el("div.end", this.#bar, this.#footer, this.#actions);
    this.node = el("article.assistant", this.#details, this.#body.node, end);
    this.draw();
  }

  /** Until `end`, says what is `awaited` whenever there is nothing else to say. */
  begin(awaited) {
    this.#awaited = awaited;
    this.node.ariaBusy = "true"; // A screen reader waits for the whole reply.
    this.draw();
  }

  end() {
    this.#awaited = "";
    this.node.ariaBusy = null;
    this.draw();
  }

  /** `progress` is the stream's last `prompt_progress`, while the prompt is being read. */
  draw(progress) {
    const { content, reasoning = "" } = this.#turn;
    const isThinking = Boolean(reasoning) && !content;
    if (isThinking !== this.#isThinking) this.#details.open = this.#isThinking = isThinking;
    this.#details.hidden = !reasoning;
    drawNodes(this.#detailsText, [reasoning]);
    this.#body.show(content);
    this.#actions.hidden = !content;
    this.#bar.hidden = !progress;
    if (progress) Object.assign(this.#bar, { max: progress.total, value: progress.processed });
    this.#footer.textContent = progress
      ? `Reading the prompt: ${whole(progress.processed)} of ${count(progress.total, "token")}`
      : summary(this.#turn) || this.#awaited;
  }
}

function summary({ prompt_tokens, cached_tokens, completion_tokens, tokens_per_s, remark }) {
  return dotted(
    completion_tokens && count(completion_tokens, "token"),
    tokens_per_s && `${rate(tokens_per_s)} tokens/s`,
    cached_tokens && `${whole(cached_tokens)} of ${count(prompt_tokens, "prompt token")} cached`,
    remark,
  );
}
