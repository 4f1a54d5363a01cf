// The images of chats. A turn holds only an image's id and name. Its data: URL is in IndexedDB,
// since a few photos would fill the local storage and leave no room for any chat.

import { el } from "./dom.js";

const DATABASE = "llama_serve";
const TABLE = "images";

// An image that this tab has read can be stored again, whatever another tab has deleted.
const urls = new WeakMap(); // promises, by image
let database;

export function newImage(name, url) {
  const image = { id: `image-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`, name };
  urls.set(image, Promise.resolve(url));
  return image;
}

/** The ids in a chat's JSON. A damaged chat, or a newer release's, gives them too. */
export const imageIdsIn = (text) => text.match(/image-\d+-\d+/g) ?? [];

/** Gives nothing for an image that the browser has lost. */
export function urlOf(image) {
  if (!urls.has(image)) {
    urls.set(image, transact("readonly", (table) => table.get(image.id)).catch(() => null));
  }
  return urls.get(image);
}

/** Stores those that are not stored yet. Returns false if there was no room. */
export async function keepImages(images) {
  try {
    for (const image of images) {
      const url = await urlOf(image);
      const isMissing = url && !(await transact("readonly", (table) => table.count(image.id)));
      if (isMissing) await transact("readwrite", (table) => table.put(url, image.id));
    }
    return true;
  } catch {
    return false;
  }
}

export function deleteImages(ids) {
  return Promise.allSettled(ids.map((id) => transact("readwrite", (table) => table.delete(id))));
}

export function imageNode(image) {
  const node = Object.assign(el("img"), { alt: image.name, title: image.name, draggable: false });
  urlOf(image).then((url) => {
    if (url) node.src = url;
    else node.replaceWith(el("span.error", `${image.name} is no longer in this browser`));
  });
  return node;
}

/** The result of the request that `ask` makes, once it is committed. A full disk shows only then. */
async function transact(mode, ask) {
  const transaction = (await (database ??= open())).transaction(TABLE, mode);
  const request = ask(transaction.objectStore(TABLE));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE);
    request.onupgradeneeded = () => request.result.createObjectStore(TABLE);
    request.onerror = () => reject(request.error);
    request.onsuccess = () => {
      request.result.onclose = () => (database = null); // The site's data was cleared.
      resolve(request.result);
    };
  });
}
