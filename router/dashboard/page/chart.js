import { el, key, svg } from "./dom.js";
import { span } from "./format.js";

const HEIGHT = 118, TOP = 7, BOTTOM = 18, LEFT = 44;
const LEAST_SECS = 60;

/** Where the pointer is, so that a chart that is drawn anew keeps its reading. */
let pointer = null;

/**
 * A line is {name, colour, value(point), stacked?, fill?, dashed?}. A stacked one is drawn on top of the
 * one before. `top` fixes the scale, and `least` keeps an idle chart from magnifying nothing.
 */
export function chart(id, width, points, lines, { format, top, least = 1 }) {
  const heights = [];
  for (const line of lines) {
    const below = line.stacked && heights.at(-1);
    heights.push(points.map((point, n) => (below ? line.value(point) + below[n] : line.value(point))));
  }
  top ??= roundUp(Math.max(least, ...heights.flat()));
  const secs = Math.max(LEAST_SECS, points[0]?.age ?? 0);
  const x = (n) => (LEFT + (width - LEFT) * (1 - points[n].age / secs)).toFixed(1);
  const y = (value) => (TOP + (HEIGHT - TOP - BOTTOM) * (1 - value / top)).toFixed(1);

  const marks = lines.map((line, l) =>
    unbroken(heights[l]).map((run) => {
      const path = run.map((n) => `${x(n)},${y(heights[l][n])}`).join("L");
      const floor = run.toReversed().map((n) => `${x(n)},${y(line.stacked ? heights[l - 1][n] : 0)}`);
      return [
        line.fill && svg("path", { class: `area ${line.colour}`, d: `M${path}L${floor.join("L")}Z` }),
        svg("path", { class: `line ${line.colour}${line.dashed ? " dashed" : ""}`, d: `M${path}h0` }),
      ];
    }),
  );
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 6, y: y(value), dy: "0.33em", "text-anchor": "end" }, format(value)),
  ]);
  const rule = svg("line", { class: "rule", y1: TOP, y2: HEIGHT - BOTTOM });
  const when = svg("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" });
  const start = svg("text", { x: LEFT, y: HEIGHT - 3 }, `${span(secs)} ago`);
  const label = `${lines.map((line) => line.name).join(", ")}, over the last ${span(secs)}`;
  const plot = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label }, grid, marks, rule, start, when);
  const legend = el("p", "legend");

  function read() {
    const pointed = pointer?.id === id && points.length > 0;
    const age = pointed ? secs * (1 - (pointer.x - LEFT) / (width - LEFT)) : 0;
    const at = pointed ? points.findIndex((point) => point.age <= Math.max(age, 0)) : -1;
    const reading = (line) => pointed && el("b", "", format(line.value(points[at])));
    legend.replaceChildren(...lines.map((line) => key(line.colour, line.name, reading(line))));
    when.textContent = pointed && points[at].age ? `at ${span(points[at].age)} ago` : "now";
    for (const end of ["x1", "x2"]) rule.setAttribute(end, pointed ? x(at) : -10);
  }
  plot.onpointermove = (event) => {
    pointer = { id, x: event.clientX - plot.getBoundingClientRect().left };
    read();
  };
  plot.onpointerleave = () => {
    pointer = null;
    read();
  };
  read();
  return [plot, legend];
}

/** The indexes of each run of values. Where there was nothing to measure, the line has a gap. */
function unbroken(values) {
  const runs = [[]];
  values.forEach((value, n) => (value == null ? runs.push([]) : runs.at(-1).push(n)));
  return runs.filter((run) => run.length);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value * 0.9999);
}
