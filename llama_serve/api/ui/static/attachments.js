// Text files for the next question, which are pasted, dropped or chosen.

import { byId, el, quietButton } from "./dom.js";
import { whole } from "./units.js";

const MAX_BYTES = 2 ** 20;

const [tray, refusals, chooser] = ["attachments", "refusals", "file-chooser"].map(byId);

let files = []; // each with a name and a text

export const attachedFiles = () => files;

export function setFiles(given) {
  files = given;
  tray.replaceChildren(...files.map(chip));
  refusals.textContent = "";
}

function chip(file) {
  const remover = quietButton("×", () => {
    setFiles(files.filter((other) => other !== file));
    byId("message").focus();
  });
  remover.ariaLabel = `Remove ${file.name}`;
  return el("li", file.name, remover);
}

async function attach(given) {
  const results = await Promise.all([...given].map(read));
  setFiles([...files, ...results.filter((result) => !result.problem)]);
  const refused = results.filter((result) => result.problem);
  refusals.textContent = refused.map(({ name, problem }) => `${name} ${problem}.`).join(" ");
}

const isPicture = ({ type }) => type.startsWith("image/") && type !== "image/svg+xml";

async function read(file) {
  const { name, size } = file;
  if (isPicture(file)) return { name, problem: "is a picture; only text files can be attached" };
  if (size > MAX_BYTES) return { name, problem: `is over ${whole(MAX_BYTES / 2 ** 20)} MiB` };
  try {
    const bytes = new Uint8Array(await file.arrayBuffer());
    const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? "utf-8";
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return { name, text };
  } catch {
    // It is in another encoding, or is a folder.
  }
  return { name, problem: "is not a text file in UTF-8 or UTF-16" };
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", async () => {
  await attach(chooser.files);
  chooser.value = ""; // so that the same file can be chosen again
});

byId("message").addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside the text.
  if (!pasted.length || (types.includes("text/plain") && [...pasted].every(isPicture))) return;
  event.preventDefault();
  attach(pasted);
});

// Anywhere on the page, since the browser would otherwise leave the page to show the file.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type !== "drop") return;
    if (byId("chat-view").hidden) location.hash = "#chat";
    attach(event.dataTransfer.files);
  });
}
