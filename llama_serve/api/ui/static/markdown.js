// The little of Markdown that a reply needs: fenced code, `code`, **bold** and headings.
// Links, images and HTML stay as they were written.

import { codeBlock } from "./code.js";
import { el } from "./dom.js";

const FENCE = /^( *)(`{3,})([^`]*)$/;
const INLINE = /`([^`\n]+)`|\*\*([^*\n]+)\*\*|^#{1,6} +([^#\n].*)$/gm;

const drawnFrom = new WeakMap();

/** Draws a reply. Unchanged blocks stay in place, so they can be selected while it grows. */
export function drawMarkdown(container, text) {
  const blocks = split(text);
  blocks.forEach((block, index) => {
    const [old, source] = [container.children[index], JSON.stringify(block)];
    if (drawnFrom.get(old) === source) return;
    const body = block.lines.join("\n");
    const node = block.fence ? codeBlock(block.language, body) : el("p", ...inline(body.trim()));
    drawnFrom.set(node, source);
    if (old) old.replaceWith(node);
    else container.append(node);
  });
  while (container.children.length > blocks.length) container.lastChild.remove();
}

/** Splits text into blocks of prose and code. An unclosed fence takes the rest of the text. */
function split(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split(/\r?\n/)) {
    const block = blocks.at(-1);
    const [, indent, fence = "", language] = line.match(FENCE) ?? [];
    if (!block.fence && fence) {
      blocks.push({ lines: [], fence, indent, language: language.trim() });
    } else if (block.fence && fence.startsWith(block.fence) && !language.trim()) {
      blocks.push({ lines: [] });
    } else {
      const margin = block.indent ?? ""; // Code in a list item is indented along with its fence.
      block.lines.push(line.startsWith(margin) ? line.slice(margin.length) : line);
    }
  }
  return blocks.filter((block) => block.fence || block.lines.some((line) => line.trim()));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const [all, code, bold, heading] = match;
    nodes.push(text.slice(end, match.index));
    nodes.push(code ? el("code", code) : el("strong", ...inline(bold ?? heading)));
    end = match.index + all.length;
  }
  return [...nodes, text.slice(end)];
}
