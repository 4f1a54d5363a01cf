// The open chat: draws its turns, sends its questions, and saves it when a reply has ended.

import { tray } from "./attachments.js";
import { markCurrent, startList, uncoverChat } from "./chats.js";
import * as composer from "./composer.js";
import { byId, choicesOf } from "./dom.js";
import { failureNode } from "./failure.js";
import { followEnd } from "./follow.js";
import { generate } from "./generate.js";
import { keepImages } from "./images.js";
import { imagesOf, messagesOf } from "./messages.js";
import { questionNode } from "./question.js";
import { Reply } from "./reply.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import { dotted } from "./units.js";

const OPEN_ITEM = "llama_serve.open_chat"; // in session storage, so each tab has its own

const [log, modelMenu, note] = ["turns", "chat-model", "chat-note"].map(byId);
const blindNote = byId("blind-note");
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
  const labelOf = ({ name, sees_images }) => dotted(name, sees_images && "sees images");
  setModels(models.map((model) => [labelOf(model), model.name]));
  if (isFirst) chooseModel();
  showFit();
}

const chosenModel = () => models.find(({ name }) => name === modelMenu.value);

// Only a loaded model is known not to see. Any other gets the images, and may refuse them.
const isBlind = (model) => Boolean(model?.local) && !model.sees_images;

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
  showFit();
}

function viewOf(turn) {
  const askAt = (index, question) => ask(shown.slice(0, index), question);
  if (views.has(turn)) return views.get(turn);
  if (turn.role === "user") {
    const onEdit = (changed) => askAt(shown.indexOf(turn), { ...turn, ...changed });
    return views.set(turn, { node: questionNode(turn, onEdit) }).get(turn);
  }
  const onAgain = () => askAt(shown.indexOf(turn) - 1, shown[shown.indexOf(turn) - 1]);
  const onEdit = ({ content }) => {
    Object.assign(turn, { content, remark: "edited" });
    views.get(turn).draw();
    if (chat.data.turns.includes(turn)) save();
    return true;
  };
  return views.set(turn, new Reply(turn, { onEdit, onAgain })).get(turn);
}

/** Shows how the chat suits the chosen model: in its length, and in its images. */
function showFit() {
  const model = chosenModel();
  const last = shown.findLast((turn) => turn.prompt_tokens);
  const numTokens = last ? last.prompt_tokens + (last.completion_tokens ?? 0) : 0;
  composer.showContext(numTokens, model?.max_seq_len);
  const warning = isBlind(model) ? blindWarning(model.name) : "";
  if (blindNote.textContent !== warning) blindNote.textContent = warning; // or it is read out again
}

function blindWarning(name) {
  const seeing = models.find((model) => model.sees_images);
  const cure = seeing ? `Remove them, or choose ${seeing.name}.` : "Remove them to send the rest.";
  if (tray.images.length) return `${name} cannot see images. ${cure}`;
  return imagesOf(shown).length ? `${name} cannot see this chat's images, only its text.` : "";
}

function setRunning(reply) {
  running = reply;
  composer.setRunning(Boolean(reply));
  log.classList.toggle("running", Boolean(reply));
}

/** Asks `question` after the turns `before`. Returns false if nothing can be sent now. */
function ask(before, question) {
  if (!composer.canSend() || !settings.checkSettings()) return false;
  if (question.images?.length && isBlind(chosenModel())) {
    note.textContent = "Not sent, since the message has an image.";
    return false;
  }
  composer.focusMessage();
  note.textContent = "";
  exchange(before, question);
  return true;
}

/** What happens before the stream tells of any progress. */
function awaitedOf(model, { images = [] }) {
  if (model && model.status.value !== "loaded") return "Waiting for the model to load and begin…";
  if (!images.length) return "Waiting for the first token…";
  return `Waiting for the model to read the ${images.length > 1 ? "images" : "image"}…`;
}

async function exchange(before, question) {
  const answer = { role: "assistant", content: "", reasoning: "" };
  const controller = new AbortController();
  const [model, given] = [chosenModel(), settings.readSettings()];
  const isNew = before.length === chat.data.turns.length;
  const fields = {
    ...settings.requestFields(given),
    model: modelMenu.value,
    ...(model?.reports_progress && { return_progress: true }),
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
  reply.begin(awaitedOf(model, question));
  keepImages(imagesOf([question])); // A tab that closes in mid-reply has no time for this.
  let frame, failure;
  try {
    fields.messages = await messagesOf(given.system, [...before, question]);
    await generate(answer, fields, controller.signal, (progress) => {
      cancelAnimationFrame(frame); // However fast the tokens come, draw once per frame.
      frame = requestAnimationFrame(() => (reply.draw(progress), showFit()));
    });
  } catch (error) {
    if (controller.signal.aborted) answer.remark = "stopped";
    else failure = error;
  }
  cancelAnimationFrame(frame);
  reply.end();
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
    store.releaseImages(JSON.stringify(question));
    if (!failure && !controller.signal.aborted) note.textContent = "The model wrote no answer.";
  }
  const place = reply.node.isConnected ? reply.node : log;
  if (failure) place.append(failureNode(failure, question, startAnew));
  showFit();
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
for (const node of [modelMenu, tray.node]) {
  node.addEventListener("change", () => {
    note.textContent = "";
    showFit();
  });
}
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
