// The inspector: what a pasted prompt is recognised as and what the model then sees, or what the
// server reads from a pasted reply.

import { button, byId, choicesOf, el } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { describeReply, replyFields } from "./reply_reader.js";
import { writesText } from "./roles.js";
import { explain, isPassing, request } from "./server.js";
import { count, whole } from "./units.js";

const TYPING_MS = 300;
const MAX_PIECES = 5000; // More elements than this would make the page crawl.

const [input, modelMenu, output] = ["prompt", "inspector-model", "inspection"].map(byId);
const setModels = choicesOf(modelMenu);

const MODES = {
  prompt: {
    box: input,
    path: "page/inspect",
    fields: () => ({ prompt: input.value }),
    describe: (result) => [recognised(result), seen(result)],
  },
  reply: {
    box: byId("raw-reply"),
    path: "page/read_reply",
    fields: replyFields,
    describe: describeReply,
  },
};

let mode = MODES.prompt;
let mustRetry = false; // The last request found no server, or had no key.
let latest = null; // the AbortController of the last request
let timer;

export function update({ models }) {
  const able = models.filter((model) => model.local && writesText(model));
  const choices = able.map(({ name }) => [name, name]);
  setModels(able.length === 1 ? choices : [["The server's choice", ""], ...choices]);
  if (mustRetry) inspect();
}

async function inspect() {
  latest?.abort();
  mustRetry = false;
  const { box, path, fields, describe } = mode;
  if (!box.value) return output.replaceChildren();
  const { signal } = (latest = new AbortController());
  try {
    const body = { model: modelMenu.value, ...fields() };
    output.replaceChildren(...describe(await (await request(path, { body, signal })).json()));
  } catch (error) {
    if (signal.aborted) return;
    mustRetry = isPassing(error);
    output.replaceChildren(el("p.error", explain(error)));
  }
}

function recognised({ format, messages, infill }) {
  const heading = el("h3", "Recognised as ", el("span.tag", format));
  if (!messages && !infill) {
    return el("section.reading", heading, el("p.hint", "Plain text, which runs as written."));
  }
  const parts = messages?.map(({ role, content }) => [role, content]) ?? [
    ...infill.extra.map(([name, text]) => [name || "other file", text]),
    ["prefix", infill.prefix],
    ["suffix", infill.suffix],
  ];
  const row = ([name, text]) => [el("dt", name), el("dd", text)];
  return el("section.reading", heading, el("dl", ...parts.slice(0, MAX_PIECES).flatMap(row)));
}

function seen({ model, pieces, num_tokens, max_seq_len }) {
  const isCut = pieces.length > MAX_PIECES;
  const nodes = pieces
    .slice(0, MAX_PIECES)
    .map(({ text, id }) =>
      id === undefined ? text : Object.assign(el("mark", text), { title: `Control token ${id}` }),
    );
  return el(
    "section.seen",
    el("h3", "The model sees ", el("span.tag", count(num_tokens, "token"))),
    el("pre", ...nodes),
    el("p.hint", `${model} ${isCut ? "sees more than is shown" : "goes on from the caret"}.`),
    num_tokens >= max_seq_len &&
      el("p.error", `That leaves no room for a reply in a context of ${whole(max_seq_len)}.`),
  );
}

for (const [label, prompt] of Object.entries(EXAMPLES)) {
  const choose = () => {
    input.value = prompt;
    inspect();
  };
  byId("examples").append(button(label, choose));
}

modelMenu.addEventListener("change", inspect);

for (const chip of byId("inspector-modes").children) {
  chip.addEventListener("click", () => {
    mode = MODES[chip.value];
    for (const other of byId("inspector-modes").children) {
      other.ariaPressed = other === chip;
      byId(`${other.value}-fields`).hidden = other !== chip;
    }
    output.replaceChildren();
    inspect();
  });
}

output.parentElement.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(inspect, TYPING_MS);
});
