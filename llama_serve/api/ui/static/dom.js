// Building elements. A string always becomes a text node, so no text is ever read as markup.

export const byId = (id) => document.getElementById(id);

/** Makes an element: el("p.hint", "Some ", el("b", "text")). Falsy children are skipped. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(label, onclick) {
  return Object.assign(el("button", label), { type: "button", onclick });
}

export function quietButton(label, onclick) {
  return Object.assign(button(label, onclick), { className: "quiet" });
}

/** Lets a button show and hide a panel. Returns the function that does so. */
export function toggles(opener, panel) {
  const setShown = (isShown) => {
    panel.hidden = !isShown;
    opener.ariaExpanded = isShown;
  };
  opener.addEventListener("click", () => setShown(panel.hidden));
  setShown(false);
  return setShown;
}

/**
 * Returns a function that draws a list of items. Each keeps its row, and so its button's focus.
 * `makeRow` gets the item's field `keyName`, and returns a `node` and the function to `fill` it.
 */
export function keyedRows(list, keyName, makeRow) {
  const rows = new Map();
  return (items) => {
    const byKey = new Map(items.map((item) => [item[keyName], item]));
    for (const [key, { node }] of rows) {
      if (!byKey.has(key) && rows.delete(key)) node.remove();
    }
    for (const [key, item] of byKey) {
      if (!rows.has(key)) list.append(rows.set(key, makeRow(key)).get(key).node);
      rows.get(key).fill(item);
    }
  };
}

/** Call `draw` only for new data, since drawing again would take away a selection or the focus. */
export function whenChanged(draw) {
  let last;
  return (data) => {
    const text = JSON.stringify(data);
    if (text !== last) draw(data);
    last = text;
  };
}

/** Returns a function that sets the choices, as [label, value], and keeps the selected one. */
export function choicesOf(select) {
  return whenChanged((choices) => {
    const chosen = select.value;
    select.replaceChildren(
      ...choices.map(([label, value]) => new Option(label, value, false, value === chosen)),
    );
  });
}

/** Enter submits a text box's form. A touch keyboard has no Shift+Enter, so there it does not. */
export function submitsOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
}
