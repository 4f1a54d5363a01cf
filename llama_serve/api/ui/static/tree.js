// Draws the tree that /page/markdown gives. Elements are changed in place, so a click or a
// selection survives while a reply grows.

import { codeBlock } from "./code.js";
import { el } from "./dom.js";

// None of these can load or run anything.
const TAGS = new Set(
  "a blockquote code em hr li ol p s span strong table tbody td th thead tr ul".split(" "),
);
const HEADINGS = { h1: "h3", h2: "h4", h3: "h5", h4: "h6", h5: "h6", h6: "h6" }; // below the page's

const tagOf = new WeakMap();

/** Makes the children of `parent` show `nodes`, and leaves its first `numKept` as they are. */
export function drawNodes(parent, nodes, numKept = 0) {
  const olds = [...parent.childNodes].slice(numKept);
  nodes.forEach((node, index) => {
    const [old, tag] = [olds[index], node.tag ?? "#text"];
    const target = tagOf.get(old) === tag ? old : create(tag);
    tagOf.set(target, tag);
    fill(target, node);
    if (!old) parent.append(target);
    else if (old !== target) old.replaceWith(target);
  });
  for (const old of olds.slice(nodes.length)) old.remove();
}

function create(tag) {
  if (tag === "#text") return new Text();
  if (tag === "pre") return codeBlock("", "");
  return el(HEADINGS[tag] ?? (TAGS.has(tag) ? tag : "span"));
}

function fill(target, node) {
  if (typeof node === "string") {
    if (node.startsWith(target.data)) target.appendData(node.slice(target.length));
    else target.data = node;
  } else if (node.tag === "pre") {
    drawNodes(target.querySelector("figcaption span"), [node.title]);
    drawNodes(target.querySelector("code"), node.children);
  } else {
    const { kind, align, number, href, children } = node;
    target.className = kind || align || "";
    if (number !== undefined) target.value = number;
    if (/^https?:\/\//.test(href)) {
      Object.assign(target, { href, title: href, target: "_blank", rel: "noreferrer" });
    }
    drawNodes(target, children);
  }
}
