// The chat box. The conversation lives in this tab only.

import { byId, choicesOf, el } from "./dom.js";
import { Reply } from "./reply.js";
import { events, explain, request } from "./server.js";

const NEAR_END_PX = 40;

const [log, input, composer] = ["log", "message", "composer"].map(byId);
const [modelMenu, sendButton, stopButton] = ["chat-model", "send", "stop"].map(byId);
const setModels = choicesOf(modelMenu);

let history = [];
let running = null; // the AbortController of the reply under way

export function update({ models }) {
  const ofRole = (role) => models.filter((model) => model.role === role);
  setModels([...ofRole("chat"), ...ofRole("infill")].map(({ name }) => [name, name]));
}

export function setOnline(isOnline) {
  sendButton.disabled = !isOnline;
}

async function send(text) {
  const conversation = history; // "New chat" may replace it meanwhile
  const question = { role: "user", content: text };
  const reply = new Reply();
  log.append(el("article.user", text), reply.node);
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    await stream([...conversation, question], reply);
  } catch (error) {
    if (running.signal.aborted) reply.stop();
    else keepingEndInView(() => reply.fail(explain(error)));
  }
  keepingEndInView(() => reply.draw());
  reply.node.ariaBusy = null;
  setRunning(null);
  // Templates want turns to alternate, so a question with no answer goes back into the box.
  if (reply.content) conversation.push(question, { role: "assistant", content: reply.content });
  else if (conversation === history) input.value ||= text;
}

async function stream(messages, reply) {
  const options = { stream: true, stream_options: { include_usage: true } };
  const body = { model: modelMenu.value, messages, ...options };
  const response = await request("v1/chat/completions", { body, signal: running.signal });
  let frame;
  for await (const event of events(response)) {
    reply.take(event);
    cancelAnimationFrame(frame); // However fast the tokens come, draw once per frame.
    frame = requestAnimationFrame(() => keepingEndInView(() => reply.draw()));
  }
}

/** Keeps the end of the conversation in view, unless the reader has scrolled up. */
function keepingEndInView(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  if ([sendButton, stopButton].includes(document.activeElement)) input.focus();
  sendButton.hidden = Boolean(running);
  stopButton.hidden = !running;
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = input.value;
  if (running || sendButton.disabled || !text.trim()) return;
  input.value = "";
  send(text);
});

input.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});

stopButton.addEventListener("click", () => running?.abort());

byId("new-chat").addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  input.focus();
});
