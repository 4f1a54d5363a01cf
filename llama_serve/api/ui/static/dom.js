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
