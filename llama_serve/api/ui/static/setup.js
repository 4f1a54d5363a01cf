// Shows the chosen client's recipe, with this server's address and models filled in.

import { codeBlock } from "./code.js";
import { button, byId, el, whenChanged } from "./dom.js";
import { factsOf, RECIPES } from "./recipes.js";
import { address } from "./server.js";

const KEY = "YOUR_KEY"; // The real key stays off the screen.

let client = Object.keys(RECIPES)[0];
let facts = null;
let isLocked = false;

const draw = whenChanged(({ note, blocks }) => {
  const aboutKey = facts?.key && ` Put your key in place of ${KEY}.`;
  const code = blocks.map(({ title, text }) => codeBlock(title, text));
  byId("recipe").replaceChildren(el("p.hint", note, aboutKey), ...code);
});

export function update(status, state) {
  isLocked = state === "locked";
  if (isLocked) facts = null;
  if (status) facts = factsOf(address, status.models, status.needs_key ? KEY : null);
  choose(client);
}

function choose(name) {
  client = name;
  for (const chip of byId("clients").children) chip.ariaPressed = chip.textContent === client;
  const note = isLocked
    ? "The recipes name this server's models, so they need the key. Give it above."
    : "The recipes will show once the server is ready.";
  draw(facts ? RECIPES[client](facts) : { note, blocks: [] });
}

byId("clients").append(...Object.keys(RECIPES).map((name) => button(name, () => choose(name))));
