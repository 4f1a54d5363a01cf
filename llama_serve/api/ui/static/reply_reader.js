// The inspector's view of a raw reply: the reasoning, text and calls that the server reads from it.

import { byId, el } from "./dom.js";
import { Refusal } from "./server.js";

const MAX_PARTS = 1000;

/** The fields of /page/read_reply, but for the model. */
export function replyFields() {
  const [tools, thinking] = [byId("reply-tools").value.trim(), byId("reply-thinking").value];
  const enable_thinking = { on: true, off: false }[thinking];
  const fields = { reply: byId("raw-reply").value, enable_thinking };
  try {
    return tools ? { ...fields, tools: JSON.parse(tools) } : fields;
  } catch (error) {
    throw new Refusal(400, `The tools are not JSON: ${error.message}`);
  }
}

export function describeReply(result) {
  const { model, tool_syntax, begins_in_reasoning, parts, has_unfinished_call } = result;
  const row = ({ kind, name, text }) => [el("dt", name ? `call of ${name}` : kind), el("dd", text)];
  const section = el(
    "section.reading",
    el("h3", "Read with the tool syntax ", el("span.tag", tool_syntax)),
    el("dl", ...parts.slice(0, MAX_PARTS).flatMap(row)),
    parts.length > MAX_PARTS && el("p.hint", "There are more parts than are shown."),
    has_unfinished_call && el("p.error", "A call is unfinished, so its arguments are not whole."),
    begins_in_reasoning &&
      el("p.hint", `The template of ${model} opens the reasoning, so a reply begins inside it.`),
  );
  return [section];
}
