// The last minute of tokens/s, queue and cache hits, from the growth of each model's totals.

import { byId, el } from "./dom.js";
import { Plot } from "./plot.js";
import { writesText } from "./roles.js";
import { rate, whole } from "./units.js";

const WINDOW_S = 60;
const SPEED_S = 3; // The figure for tokens/s is a mean over this long.

const speed = new Plot("speed", "Tokens/s", ["generated"]);
const queue = new Plot("queue", "Queue", ["running", "waiting"]);
const cache = new Plot("cache", "Cache hits", ["cached", "computed"], "tokens");
byId("plots").append(speed.node, queue.node, cache.node);

let samples = [];
let previous = null;

export function update(status) {
  if (status) {
    const isRecent = ({ time }) => time <= status.time_s && time > status.time_s - WINDOW_S;
    samples = [...samples.filter(isRecent), measure(status, previous ?? status)];
    draw(samples.at(-1));
  }
  previous = status; // After a gap the server may have restarted, resetting its totals.
}

function measure(now, before) {
  const old = new Map(before.models.map((model) => [model.name, model.totals]));
  const writers = now.models.filter(writesText);
  const change = ({ name, totals }, field) => totals[field] - (old.get(name) ?? totals)[field];
  // A gateway's estimate for a reply under way may be corrected downwards.
  const growth = (field) => sum(writers, (model) => Math.max(change(model, field), 0));
  const cached = growth("cached_tokens");
  return {
    time: now.time_s,
    seconds: now.time_s - before.time_s,
    generated: growth("completion_tokens"),
    cached,
    computed: Math.max(growth("prompt_tokens") - cached, 0),
    running: sum(now.models, ({ totals }) => totals.running ?? 0), // absent while unloaded
    waiting: sum(now.models, ({ totals }) => totals.queued ?? 0),
  };
}

function draw(last) {
  const points = (valuesOf) =>
    samples.map((each) => ({ x: 1 - (last.time - each.time) / WINDOW_S, values: valuesOf(each) }));

  const latest = samples.filter(({ time }) => time > last.time - SPEED_S);
  speed.draw(points((each) => [speedOf([each])]), rate(speedOf(latest)));

  queue.draw(
    points(({ running, waiting }) => [running, waiting]),
    whole(last.running), el("small", " running, "), whole(last.waiting), el("small", " waiting"),
  );

  const numCached = sum(samples, ({ cached }) => cached);
  const numAll = numCached + sum(samples, ({ computed }) => computed);
  const share = numAll ? `${whole((100 * numCached) / numAll)}%` : "–";
  cache.draw(points(({ cached, computed }) => [cached, computed]), share);
}

function speedOf(some) {
  const seconds = sum(some, (each) => each.seconds);
  return seconds > 0 ? sum(some, (each) => each.generated) / seconds : 0;
}

const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
