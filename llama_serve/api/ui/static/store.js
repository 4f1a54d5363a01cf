// Chats in the browser's local storage, one item each. docs/page.md describes the format, which
// every later release must open. An item is overwritten only by a tab that has seen it as it is.

import { deleteImages, imageIdsIn, keepImages } from "./images.js";
import { imagesOf } from "./messages.js";

const PREFIX = "llama_serve.chat.";
const VERSION = 1;

const unsaved = new Set(); // chats for whose text or images the browser had no room

/** Fires "change" after any write, and "elsewhere", with the chat's id, after another tab's. */
export const changes = new EventTarget();

const announce = (type, detail) => changes.dispatchEvent(new CustomEvent(type, { detail }));
const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const isUnsaved = (chat) => unsaved.has(chat);
export const hasUnsaved = () => unsaved.size > 0;

/** A chat has an `id`, its `data`, and the item's text as this tab last saw it, as `stored`. */
export function newChat({ model = "", settings = {} } = {}) {
  const data = { version: VERSION, revision: 0, updated_at: "", model, settings, turns: [] };
  return { id: newId(), data, stored: null };
}

/** Returns null if there is no such chat. One that cannot be opened has a `problem` for `data`. */
export function load(id) {
  const stored = localStorage.getItem(PREFIX + id);
  return stored === null ? null : { id, stored, ...parse(stored) };
}

function parse(stored) {
  try {
    const data = JSON.parse(stored);
    if (data.version > VERSION) return { problem: "Saved by a newer release" };
    const isWhole = data.settings && typeof data.updated_at === "string";
    if (data.version === VERSION && isWhole && data.turns.every(isTurn)) return { data };
  } catch {
    // It is not JSON, or has no list of turns.
  }
  return { problem: "Damaged" };
}

const isFile = ({ name, text }) => typeof name === "string" && typeof text === "string";
const isImage = ({ id, name }) => typeof id === "string" && typeof name === "string";
const isTurn = ({ role, content, files, images = [] }) =>
  typeof content === "string" &&
  images.every(isImage) &&
  (role === "assistant" || (role === "user" && files.every(isFile)));

/** All chats, the latest first. */
export function listChats() {
  const ids = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  const chats = [...ids.map((key) => load(key.slice(PREFIX.length))).filter(Boolean), ...unsaved];
  const timeOf = (chat) => chat.data?.updated_at ?? "";
  const byId = new Map(chats.map((chat) => [chat.id, chat]));
  return [...byId.values()].sort((a, b) => timeOf(b).localeCompare(timeOf(a)));
}

/** Returns true if the chat had to become a copy, because another tab has changed its item. */
export function save(chat) {
  chat.data.revision += 1;
  chat.data.updated_at = new Date().toISOString();
  const isCopy = write(chat);
  announce("change");
  return isCopy;
}

function write(chat) {
  const found = localStorage.getItem(PREFIX + chat.id);
  const isCopy = found !== null && found !== chat.stored;
  if (isCopy) chat.id = newId();
  try {
    const text = JSON.stringify(chat.data);
    localStorage.setItem(PREFIX + chat.id, text);
    chat.stored = text;
  } catch {
    unsaved.add(chat);
    return isCopy;
  }
  unsaved.delete(chat);
  releaseImages(found ?? "");
  keepImages(imagesOf(chat.data.turns)).then((hadRoom) => {
    if (hadRoom) return;
    unsaved.add(chat);
    announce("change");
  });
  return isCopy;
}

/** Deletes the images that some JSON names, unless a chat has them. Chats may share an image. */
export async function releaseImages(text) {
  const ids = imageIdsIn(text);
  if (!ids.length) return;
  const texts = listChats().map(({ data, stored }) => (data ? JSON.stringify(data) : stored));
  const used = new Set(texts.flatMap(imageIdsIn));
  await deleteImages(ids.filter((id) => !used.has(id)));
}

export async function remove({ id, data, stored }) {
  localStorage.removeItem(PREFIX + id);
  for (const chat of unsaved) if (chat.id === id) unsaved.delete(chat);
  announce("change");
  await releaseImages(stored + JSON.stringify(data));
  for (const chat of [...unsaved]) write(chat); // There may be room now.
  announce("change");
}

addEventListener("storage", ({ key }) => {
  if (key !== null && !key.startsWith(PREFIX)) return; // null: the storage was cleared
  for (const chat of [...unsaved]) write(chat);
  announce("elsewhere", key?.slice(PREFIX.length));
  announce("change");
});

addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});
