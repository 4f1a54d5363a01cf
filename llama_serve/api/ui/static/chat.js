// The open chat: draws its turns, sends its questions, and saves it when a reply has ended.

import { markCurrent, startList, uncoverChat } from "./chats.js";
import * as composer from "./composer.js";
import { button, byId, choicesOf, el } from "./dom.js";
import { followEnd } from "./follow.js";
import { generate } from "./generate.js";
import { messagesOf } from "./messages.js";
import { questionNode } from "./question.js";
import { Reply } from "./reply.js";
import { explain } from "./server.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import { count, whole } from "./units.js";

const OPEN_ITEM = "llama_serve.open_chat"; // in session storage, so each tab has its own

const [log, modelMenu, note] = ["turns", "chat-model", "chat-note"].map(byId);
const setModels = choicesOf(modelMenu);
const views = new WeakMap(); // by turn

let models = [];
let chat;
let shown = []; // the chat's turns, or with a reply under way those that it will leave
let running = null; // that reply's `abort` and `keep`

export function update(status) {
  const isFirst = !modelMenu.options.length;
  const ofRole = (role) => status.models.filter((model) => model.role === role);
  models = [...ofRole("chat"), ...ofRole("infill")];
  setModels(models.map(({ name }) => [name, name]));
  if (isFirst) chooseModel();
  showContext();
}

const chosenModel = () => models.find(({ name }) => name === modelMenu.value);

function chooseModel() {
  if (models.some(({ name }) => name === chat.data.model)) modelMenu.value = chat.data.model;
}

function open(next) {
  const isSame = next.id === chat?.id;
  running?.keep();
  setRunning(null);
  chat = next;
  note.textContent = "";
  settings.showSettings(chat.data.settings);
  chooseModel();
  draw(chat.data.turns);
  if (!isSame) followEnd();
  remember();
}

function startAnew() {
  open(store.newChat({ model: modelMenu.value, settings: settings.readSettings() }));
  uncoverChat();
  composer.focusMessage();
}

function remember() {
  sessionStorage.setItem(OPEN_ITEM, chat.id);
  markCurrent(chat);
}

function save() {
  chat.data.settings = settings.readSettings();
  if (store.save(chat)) note.textContent = "Another tab changed this chat, so this is now a copy.";
  remember();
}

function draw(turns) {
  shown = turns;
  const nodes = turns.map((turn) => viewOf(turn).node);
  const numSame = nodes.filter((node, index) => node === log.children[index]).length;
  while (log.children.length > numSame) log.lastChild.remove();
  log.append(...nodes.slice(numSame));
  showContext();
}

function viewOf(turn) {
  const askAt = (index, question) => ask(shown.slice(0, index), question);
  if (views.has(turn)) return views.get(turn);
  if (turn.role === "user") {
    const onEdit = (content) => askAt(shown.indexOf(turn), { ...turn, content });
    return views.set(turn, { node: questionNode(turn, onEdit) }).get(turn);
  }
  const onAgain = () => askAt(shown.indexOf(turn) - 1, shown[shown.indexOf(turn) - 1]);
  const onEdit = (content) => {
    Object.assign(turn, { content, remark: "edited" });
    views.get(turn).draw();
    if (chat.data.turns.includes(turn)) save();
    return true;
  };
  return views.set(turn, new Reply(turn, { onEdit, onAgain })).get(turn);
}

function showContext() {
  const last = shown.findLast((turn) => turn.prompt_tokens);
  const numTokens = last ? last.prompt_tokens + (last.completion_tokens ?? 0) : 0;
  composer.showContext(numTokens, chosenModel()?.max_seq_len);
}

function setRunning(reply) {
  running = reply;
  composer.setRunning(Boolean(reply));
  log.classList.toggle("running", Boolean(reply));
}

/** Asks `question` after the turns `before`. Returns false if nothing can be sent now. */
function ask(before, question) {
  if (!composer.canSend() || !settings.checkSettings()) return false;
  composer.focusMessage();
  note.textContent = "";
  exchange(before, question);
  return true;
}

async function exchange(before, question) {
  const answer = { role: "assistant", content: "", reasoning: "" };
  const controller = new AbortController();
  const [model, given] = [chosenModel(), settings.readSettings()];
  const isNew = before.length === chat.data.turns.length;
  const fields = {
    ...settings.requestFields(given),
    model: modelMenu.value,
    messages: messagesOf(given.system, [...before, question]),
    ...(!model?.upstreams && { return_progress: true }), // Another server may refuse the field.
  };
  /** Ends the reply because its chat is being left. */
  const keep = () => {
    controller.abort();
    answer.remark = "stopped";
    if (answer.content) commit([...before, question, answer], fields.model);
    else if (isNew) commit([...before, question], fields.model);
  };
  const own = { abort: () => controller.abort(), keep };
  draw([...before, question, answer]);
  followEnd();
  setRunning(own);
  const reply = viewOf(answer);
  reply.node.ariaBusy = "true"; // A screen reader waits for the whole reply.
  let frame, failure;
  try {
    await generate(answer, fields, controller.signal, (progress) => {
      cancelAnimationFrame(frame); // However fast the tokens come, draw once per frame.
      frame = requestAnimationFrame(() => (reply.draw(progress), showContext()));
    });
  } catch (error) {
    if (controller.signal.aborted) answer.remark = "stopped";
    else failure = error;
  }
  cancelAnimationFrame(frame);
  reply.draw();
  reply.node.ariaBusy = null;
  if (running !== own) return;
  setRunning(null);
  if (answer.content) {
    commit(shown, fields.model);
  } else {
    // Templates want turns to alternate, so a question with no answer is not kept.
    if (!chat.data.turns.includes(question)) composer.giveBack(question);
    if (isNew) viewOf(question).node.classList.add("unanswered");
    else draw(chat.data.turns);
    shown = chat.data.turns;
  }
  if (failure) (reply.node.isConnected ? reply.node : log).append(failureNode(failure));
  showContext();
}

/** Only the last exchange is ever replaced. A change further back goes on as a new chat. */
function commit(turns, model) {
  const isFarBack = turns.length < chat.data.turns.length;
  if (isFarBack) {
    chat = store.newChat();
    note.textContent = "This goes on as a new chat. The earlier one is still in the list.";
  }
  Object.assign(chat.data, { turns, model });
  save();
}

function failureNode(error) {
  const { type, n_prompt_tokens, n_ctx } = error.details ?? {};
  const isFull = type === "exceed_context_size_error" && n_ctx;
  const text = isFull
    ? `This chat has ${count(n_prompt_tokens, "token")}, which leaves no room for a reply in the ` +
      `model's context of ${whole(n_ctx)}. Shorten the message, or start a new chat.`
    : explain(error);
  const alert = Object.assign(el("p.error", text), { role: "alert" });
  return el("div.failure", alert, isFull && button("Start a new chat", startAnew));
}

// A tab that is busy keeps its own version, which becomes a copy when it is saved.
store.changes.addEventListener("elsewhere", ({ detail: id }) => {
  if (id !== chat.id || running || log.querySelector(".editor") || store.isUnsaved(chat)) return;
  const theirs = store.load(id);
  if (!theirs) note.textContent = "Another tab deleted this chat. Going on with it saves it again.";
  else if (theirs.data?.revision > chat.data.revision) open(theirs);
  else if (theirs.stored !== chat.stored) save(); // Both wrote at once, or theirs is unreadable.
});

// The browser may restore this page as it is, so the reply's end must not save it a second time.
addEventListener("pagehide", () => {
  if (!running) return;
  running.keep();
  setRunning(null);
  draw(chat.data.turns);
});

byId("new-chat").addEventListener("click", startAnew);
modelMenu.addEventListener("change", showContext);
settings.onSettingsChange(() => chat.data.turns.length && save());

composer.startComposer({
  onSend: (question) => ask(chat.data.turns, question),
  onStop: () => running?.abort(),
});

startList({
  onOpen(chosen) {
    if (chosen.id !== chat.id) open(chosen);
    uncoverChat();
    composer.focusMessage();
  },
  onDelete({ id }) {
    if (id !== chat.id) return;
    running?.abort();
    setRunning(null);
    open(store.newChat(chat.data));
  },
});

const last = store.load(sessionStorage.getItem(OPEN_ITEM));
open(last?.data ? last : store.newChat(store.listChats()[0]?.data));
