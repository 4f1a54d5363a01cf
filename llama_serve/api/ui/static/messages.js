// A chat for others to read: the messages that the model gets, a title, and what is exported.

import { urlOf } from "./images.js";

const MAX_TITLE_CHARS = 80;
const LOST_IMAGE = "[image omitted]";

/** A question's files come first, each in a fence longer than any that the file holds. */
function textOf({ content, files = [] }) {
  const quoted = files.map(({ name, text }) => {
    const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...quoted, content].filter(Boolean).join("\n\n");
}

export const imagesOf = (turns) => turns.flatMap((turn) => turn.images ?? []);

export function searchTextOf({ turns }) {
  return [...turns.map(textOf), ...imagesOf(turns).map(({ name }) => name)].join("\n");
}

export function titleOf({ turns: [first] }) {
  const attached = first?.files?.[0] ?? first?.images?.[0];
  const text = first?.content.trim() || attached?.name || "Untitled";
  return text.slice(0, MAX_TITLE_CHARS).replace(/\s+/g, " ");
}

/** Copies of the turns in which each image has its `url`, unless the browser has lost it. */
export function withUrls(turns) {
  const withUrl = async (image) => ({ ...image, url: await urlOf(image) });
  const copy = async (turn) => ({ ...turn, images: await Promise.all(turn.images.map(withUrl)) });
  return Promise.all(turns.map((turn) => (turn.images ? copy(turn) : turn)));
}

const withSystem = (system, turns) =>
  system ? [{ role: "system", content: system }, ...turns] : turns;

export async function messagesOf(system, turns) {
  const textPart = (text) => ({ type: "text", text });
  const imagePart = ({ url }) =>
    url ? { type: "image_url", image_url: { url } } : textPart(LOST_IMAGE);
  return withSystem(system, await withUrls(turns)).map((turn) => {
    const { role, images = [] } = turn;
    const text = textOf(turn);
    if (!images.length) return { role, content: text };
    return { role, content: [...images.map(imagePart), ...(text ? [textPart(text)] : [])] };
  });
}

/** The chat in Markdown, with its images inside. */
export async function documentOf(data) {
  const link = ({ name, url }) =>
    url ? `![${name.replace(/[\\[\]<`]/g, "\\$&")}](${url})` : LOST_IMAGE;
  const sections = withSystem(data.settings.system, await withUrls(data.turns)).map((turn) =>
    [`## ${turn.role}`, ...imagesOf([turn]).map(link), textOf(turn)].filter(Boolean).join("\n\n"),
  );
  return `${[`# ${titleOf(data)}`, ...sections].join("\n\n")}\n`;
}
