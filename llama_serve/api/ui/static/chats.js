// The list of chats beside the conversation, with search, export and deletion.

import { button, byId, el, quietButton, toggles } from "./dom.js";
import { documentOf, searchTextOf, titleOf, withUrls } from "./messages.js";
import { changes, hasUnsaved, isUnsaved, listChats, remove } from "./store.js";

const DAY_FORMAT = { month: "short", day: "numeric" };
const DOWNLOAD_MS = 60_000; // for the browser to begin on a file, before its memory is freed

const [list, search] = ["chat-list", "chat-search"].map(byId);
const isWide = matchMedia("(min-width: 69em)");
const setShown = toggles(byId("show-chats"), byId("chats"));

let handlers;
let currentId;

/** `onOpen` and `onDelete` are called with the chat. */
export function startList(given) {
  handlers = given;
  setShown(isWide.matches);
}

export function markCurrent({ id }) {
  currentId = id;
  draw();
}

/** On a narrow screen the list covers the conversation. */
export function uncoverChat() {
  if (!isWide.matches) setShown(false);
}

function draw() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const all = listChats();
  const found = words.length ? all.filter((chat) => holds(chat, words)) : all;
  const none = el("li.hint", all.length ? "No chat matches." : "Chats are kept in this browser.");
  const focused = document.activeElement.dataset.place;
  list.replaceChildren(...(found.length ? found.map(row) : [none]));
  [...list.querySelectorAll("button")].find(({ dataset }) => dataset.place === focused)?.focus();
  byId("export-all").hidden = !all.length;
  byId("storage-full").hidden = !hasUnsaved();
}

function holds({ data }, words) {
  const text = data ? searchTextOf(data).toLowerCase() : "";
  return words.every((word) => text.includes(word));
}

function row(chat) {
  const { id, data, problem, stored } = chat;
  const title = data ? titleOf(data) : problem;
  const opener = button(title, () => handlers.onOpen(chat));
  Object.assign(opener, { className: "title", title, disabled: !data });
  const exporter = quietButton("Export", async () =>
    data ? download(`${title}.md`, await documentOf(data)) : download(`${id}.json`, stored),
  );
  const deleter = quietButton("Delete", () => {
    if (!confirm(`Delete “${title}”? This cannot be undone.`)) return;
    remove(chat);
    handlers.onDelete(chat);
    search.focus();
  });
  // The list is drawn anew at each save, and the focus must find its button again.
  [opener, exporter, deleter].forEach((each, index) => (each.dataset.place = `${id} ${index}`));
  const day = data && new Date(data.updated_at).toLocaleDateString([], DAY_FORMAT);
  const state = isUnsaved(chat) ? el("span.error", "Not saved") : el("span.hint", day);
  const node = el("li", opener, el("div.actions", state, exporter, deleter));
  node.ariaCurrent = id === currentId ? "true" : null;
  return node;
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  Object.assign(el("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

byId("export-all").addEventListener("click", async () => {
  const whole = async ({ data, stored }) =>
    data ? { ...data, turns: await withUrls(data.turns) } : stored;
  const chats = await Promise.all(listChats().map(whole));
  download("llama_serve-chats.json", JSON.stringify(chats, null, 2));
});
search.addEventListener("input", draw);
changes.addEventListener("change", draw);
isWide.addEventListener("change", () => setShown(isWide.matches));
