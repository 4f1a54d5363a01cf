// Each model, and where it runs: on the ranks, in a transformers worker, or on other servers.

import { byId, el, whenChanged } from "./dom.js";
import { bytes, count, dotted, span, whole } from "./units.js";

const draw = whenChanged((models) => {
  const none = el("p.hint", "No server has registered a model yet.");
  byId("models").replaceChildren(...(models.length ? models.map(describe) : [none]));
});

export function update({ models }) {
  draw(models.map(({ totals, ...model }) => ({ ...model, numHeld: totals.kv_cache_tokens })));
}

function describe({ name, role, status, sees_images, max_seq_len, local, upstreams, numHeld }) {
  const facts = dotted(
    local?.backend,
    local?.quantization ?? local?.dtype,
    local?.num_stages > 1 && count(local.num_stages, "stage"),
    max_seq_len && `context ${whole(max_seq_len)}`,
    sees_images && "sees images",
  );
  const heading = el("h3", el("span", name), el("span.tag", role));
  const place = local ? here(local, numHeld) : [upstreams ? elsewhere(upstreams) : away(status)];
  return el("article.model", heading, facts && el("p.hint", facts), ...place);
}

function away({ value, error }) {
  const text = { unloaded: "Not loaded", loading: "Loading", unloading: "Unloading" }[value];
  return error ? el("p.error", `${text}: ${error}`) : el("p.hint", text);
}

function elsewhere({ up, all }) {
  const text = `On other servers: ${up} of ${all} up`;
  return el(up ? "p.hint" : "p.error", text);
}

function here({ slices, kv_cache_tokens, num_stages, device }, numHeld) {
  if (!slices.length) return [el("p.hint", dotted("In a transformers worker", device))];
  const largest = Math.max(...slices.map((slice) => slice.weight_bytes + slice.kv_bytes));
  const part = (kind, numBytes) => {
    const node = el(`span.${kind}`);
    node.style.width = `${(100 * numBytes) / largest}%`;
    return node;
  };
  const ranks = slices.map(({ rank, stage, device, layers, num_heads, weight_bytes, kv_bytes }) => {
    const heldBytes = (kv_bytes * numHeld) / kv_cache_tokens;
    const share = dotted(
      device,
      num_stages > 1 && `stage ${stage}`,
      `layers ${span(layers[0], layers[1] - 1)}`,
      `${span(...num_heads)} heads`,
    );
    return el(
      "li",
      el("p", el("b", `Rank ${rank}`), el("span", share)),
      el(
        "div.bar",
        part("weights", weight_bytes),
        part("held", heldBytes),
        part("free", kv_bytes - heldBytes),
      ),
      el(
        "p.legend",
        el("span.key.weights", `weights ${bytes(weight_bytes)}`),
        el("span.key.free", `KV cache up to ${bytes(kv_bytes)}`),
      ),
    );
  });
  const size = `the cache's ${count(kv_cache_tokens, "token")}`;
  const use = `Requests hold ${numHeld === null ? "a part" : whole(numHeld)} of ${size}`;
  return [el("ul.ranks", ...ranks), el("p.legend", el("span.key.held", use))];
}
