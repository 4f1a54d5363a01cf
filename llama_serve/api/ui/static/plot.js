// A small chart of stacked steps, under a title and a figure.

import { el } from "./dom.js";
import { whole } from "./units.js";

const HEADROOM = 1.1;

function svg(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export class Plot {
  #figure = el("span.figure", "–");
  #top = el("span.top");
  #areas;
  #unit;

  constructor(name, title, seriesNames, unit = "") {
    this.#unit = unit;
    this.#areas = seriesNames.map((_, index) => svg("path", { class: `series-${index}` }));
    const chart = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", role: "img" });
    chart.ariaLabel = `${title} over the last minute`;
    chart.append(...this.#areas.toReversed()); // Each hides the lower part of the one behind it.
    const keys = seriesNames.map((text, index) => el(`span.key.series-${index}`, text));
    const caption = el("figcaption", el("span", title), this.#figure);
    this.node = el(`figure.plot.${name}`, caption, chart, el("p.legend", ...keys, this.#top));
  }

  /** A point has `x`, from 0 to 1, and `values`, which have held since the point before. */
  draw(points, ...figure) {
    const height = ({ values }, depth) => values.slice(0, depth).reduce((a, b) => a + b);
    const peak = Math.max(...points.map((point) => height(point)));
    this.#areas.forEach((area, index) => {
      const y = (point) => 1 - height(point, index + 1) / (HEADROOM * peak || 1);
      const steps = points.map((point) => `V${y(point)}H${point.x}`);
      area.setAttribute("d", `M${points[0].x} 1${steps.join("")}V1Z`);
    });
    this.#figure.replaceChildren(...figure);
    this.#top.textContent = peak ? `peak ${whole(peak)} ${this.#unit}` : "";
  }
}
