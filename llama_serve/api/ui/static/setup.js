// Shows the chosen client's recipe, with this server's address and models filled in.

import { codeBlock } from "./code.js";
import { button, byId, el, whenChanged } from "./dom.js";
import { RECIPES } from "./recipes.js";
import { address } from "./server.js";

const KEY = "YOUR_KEY"; // The real key stays off the screen.

let client = Object.keys(RECIPES)[0];
let facts = { address, models: [], chat: "MODEL", key: null };

const draw = whenChanged(({ note, title, text }) => {
  const aboutKey = facts.key && ` Put your key in place of ${KEY}.`;
  byId("recipe").replaceChildren(el("p.hint", note, aboutKey), codeBlock(title, text));
});

export function update({ models, needs_key }) {
  const chat = models.find(({ role }) => role === "chat") ?? models[0];
  facts = { address, models, chat: chat?.name ?? "MODEL", key: needs_key ? KEY : null };
  choose(client);
}

function choose(name) {
  client = name;
  for (const chip of byId("clients").children) chip.ariaPressed = chip.textContent === client;
  draw(RECIPES[client](facts));
}

byId("clients").append(...Object.keys(RECIPES).map((name) => button(name, () => choose(name))));
