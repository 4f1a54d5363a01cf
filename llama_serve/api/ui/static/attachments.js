// Images and text files for the next question, which are pasted, dropped or chosen.

import { byId } from "./dom.js";
import { newImage } from "./images.js";
import { Tray } from "./tray.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_IMAGE_MIB = 32; // as on the server
const MAX_TEXT_MIB = 1;

const [refusals, chooser, view] = ["refusals", "file-chooser", "chat-view"].map(byId);

export const tray = new Tray(byId("message"));

let reading = Promise.resolve();

/** Resolves when all the files given so far are in the tray, or refused. */
export const whenAttached = () => reading;

function attach(given) {
  const pending = Promise.all([...given].map(read));
  reading = reading.then(async () => {
    const results = await pending;
    const all = (field) => results.flatMap((result) => result[field] ?? []);
    tray.add({ images: all("image"), files: all("file") });
    refusals.textContent = all("problem").join(" ");
  });
}

/** Gives an `image`, a text `file` or a `problem`. */
async function read(file) {
  const { name, type, size } = file;
  const isImage = IMAGE_TYPES.includes(type);
  const maxMib = isImage ? MAX_IMAGE_MIB : MAX_TEXT_MIB;
  const isOtherImage = !isImage && type.startsWith("image/") && type !== "image/svg+xml";
  if (isOtherImage) return { problem: `${name} is not a PNG, JPEG, WebP or GIF image.` };
  if (size > maxMib * 2 ** 20) return { problem: `${name} is over ${maxMib} MiB.` };
  try {
    if (isImage) return { image: newImage(name, await readImage(file)) };
    return { file: { name, text: await readText(file) } };
  } catch {
    const cause = isImage ? "is damaged" : "is not a text file in UTF-8 or UTF-16";
    return { problem: `${name} ${cause}.` };
  }
}

/** The file as a data: URL, if the browser can show it. */
function readImage(file) {
  return new Promise((resolve, reject) => {
    const [reader, probe] = [new FileReader(), new Image()];
    reader.onload = () => (probe.src = reader.result);
    probe.onload = () => resolve(reader.result);
    reader.onerror = probe.onerror = reject;
    reader.readAsDataURL(file);
  });
}

async function readText(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  if (text.includes("\0")) throw new TypeError("binary");
  return text;
}

byId("composer").before(tray.node);
tray.node.addEventListener("change", () => (refusals.textContent = ""));

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach(chooser.files);
  chooser.value = ""; // so that the same file can be chosen again
});

addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put an image of the copied text beside the text.
  const isRichText = types.includes("text/plain") && types.includes("text/html");
  if (view.hidden || !files.length || isRichText) return;
  event.preventDefault();
  attach(files);
});

// Anywhere on the page, since the browser would otherwise leave the page to show the file.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type !== "drop") return;
    if (view.hidden) location.hash = "#chat";
    attach(event.dataTransfer.files);
  });
}
