// Tokens by day and key, from /admin/usage, as stacked bars with the figures in a table.

import { el } from "./dom.js";
import { count, whole } from "./units.js";

const DAY_MS = 86_400_000;
const NUM_DAYS = 31; // as many as /admin/usage gives
const NUM_COLOURS = 6; // The keys beyond these share the last colour.

const nameOf = (key) => key ?? "shared keys"; // --api_key and --admin_key
const tokensOf = (rows) => rows.reduce((sum, row) => sum + row.total_tokens, 0);

export function drawUsage(container, { since, usage }) {
  if (!usage.length) return container.replaceChildren(el("p.hint", "Nothing has been used yet."));
  const keys = [...Map.groupBy(usage, (row) => row.key)]
    .map(([key, rows]) => ({ key, numTokens: tokensOf(rows) }))
    .sort((a, b) => b.numTokens - a.numTokens);
  const ranks = new Map(keys.map(({ key }, rank) => [key, rank]));
  const colour = (key) => `series-${Math.min(ranks.get(key), NUM_COLOURS - 1)}`;
  const byDay = Map.groupBy(usage, (row) => row.day);
  const peak = Math.max(...[...byDay.values()].map(tokensOf));
  const days = Array.from({ length: NUM_DAYS }, (_, index) =>
    new Date(Date.parse(since) + index * DAY_MS).toISOString().slice(0, 10),
  );
  const piece = ({ day, key, total_tokens }) => {
    const node = el(`span.${colour(key)}`);
    node.title = `${day}, ${nameOf(key)}: ${count(total_tokens, "token")}`;
    node.style.height = `${(100 * total_tokens) / (peak || 1)}%`;
    return node;
  };
  const inOrder = (rows = []) => rows.toSorted((a, b) => ranks.get(a.key) - ranks.get(b.key));
  const bar = (day) => el("div", ...inOrder(byDay.get(day)).map(piece));
  const bars = el("div.days", ...days.map(bar));
  Object.assign(bars, { role: "img", ariaLabel: "Tokens by day and key" });
  const legend = keys.map(({ key, numTokens }) =>
    el(`span.key.${colour(key)}`, `${nameOf(key)} ${whole(numTokens)}`),
  );
  container.replaceChildren(
    el("p.hint", `Tokens a day (UTC), at most ${whole(peak)}`),
    bars,
    el("p.legend.axis", el("span", days[0]), el("span", days.at(-1))),
    el("p.legend", ...legend),
    el("details", el("summary", "As a table"), table(usage)),
  );
}

function table(usage) {
  const line = (tag, cells) => el("tr", ...cells.map((cell) => el(tag, cell)));
  const lines = usage.toReversed().map(({ day, key, requests, prompt_tokens, completion_tokens }) =>
    line("td", [day, nameOf(key), ...[requests, prompt_tokens, completion_tokens].map(whole)]),
  );
  return el("table", line("th", ["Day", "Key", "Requests", "Prompt", "Reply"]), ...lines);
}
