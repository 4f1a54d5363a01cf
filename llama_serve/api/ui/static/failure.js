// Why a question got no reply, in the user's terms, with a way on.

import { button, el } from "./dom.js";
import { explain } from "./server.js";
import { count, whole } from "./units.js";

const REFUSED_IMAGE = /^messages\[\d+\]\.content: image (\d+) (.*)/s;

export function failureNode(error, question, onNewChat) {
  const { type, n_prompt_tokens, n_ctx } = error.details ?? {};
  const isFull = type === "exceed_context_size_error" && n_ctx;
  const text = isFull
    ? `This chat has ${count(n_prompt_tokens, "token")}, which leaves no room for a reply in the ` +
      `model's context of ${whole(n_ctx)}. Shorten the message, or start a new chat.`
    : namingImage(explain(error), question);
  const alert = Object.assign(el("p.error", text), { role: "alert" });
  return el("div.failure", alert, isFull && button("Start a new chat", onNewChat));
}

/** The server knows an image only by its place in the request. */
function namingImage(message, { images }) {
  const [, number, cause] = message.match(REFUSED_IMAGE) ?? [];
  const image = images?.[number - 1];
  return image ? `${image.name} ${cause}. Remove it, and send the message again.` : message;
}
