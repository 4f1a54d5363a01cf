// Shows the view that the address names after its #, so that links and the Back button work.

import { byId } from "./dom.js";

const links = [...document.querySelectorAll("nav a")];

function showView() {
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    byId(`${link.hash.slice(1)}-view`).hidden = link !== current;
  }
}

addEventListener("hashchange", showView);
showView();
