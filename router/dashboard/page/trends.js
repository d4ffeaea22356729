// The four charts, and the table of tokens. Their large figures cover the whole span.
import { chart } from "./chart.js";
import { el, empty, key } from "./dom.js";
import { count, exact, percent, plural, seconds, span } from "./format.js";

const headline = (figure, ...remark) => el("p", "headline", el("strong", "", figure), el("span", "soft", remark));

export function hits({ whole, points }, width) {
  const isEstimate = whole?.reported_tokens < 0.5 * whole?.prompt_tokens;
  const possible = whole?.possible == null ? "of prompt tokens" : `of ${percent(whole.possible)} possible`;
  const lines = [
    { name: isEstimate ? "Expected hit" : "Hit", colour: "gpu", value: (p) => p.hit, fill: true },
    { name: "Possible", colour: "plain", value: (p) => p.possible, dashed: true },
  ];
  return [
    headline(percent(whole?.hit), whole?.hit == null ? "no prompts yet" : possible),
    chart("hits", width, points, lines, { format: percent, top: 1 }),
  ];
}

export function ttft({ whole, points }, width) {
  const remark = whole?.ttft_p50 == null ? "no streams yet" : `median, ${seconds(whole.ttft_p95)} at p95`;
  const lines = [
    { name: "Median", colour: "host", value: (p) => p.ttft_p50, fill: true },
    { name: "p95", colour: "disk", value: (p) => p.ttft_p95 },
  ];
  return [
    headline(seconds(whole?.ttft_p50), remark),
    chart("ttft", width, points, lines, { format: seconds, least: 0.1 }),
  ];
}

export function queue({ held, in_flight, points }, width) {
  const lines = [
    { name: "Held", colour: "new", value: (p) => p.held, fill: true },
    { name: "In flight", colour: "host", value: (p) => p.in_flight },
  ];
  return [
    headline(exact(held), `now, with ${exact(in_flight)} in flight`),
    chart("queue", width, points, lines, { format: count, least: 2 }),
  ];
}

export function throughput({ whole, points }, width) {
  const lines = [
    { name: "Decode", colour: "disk", value: (p) => p.decode_rate, fill: true },
    { name: "New", colour: "new", value: (p) => p.new_rate, fill: true, stacked: true },
    { name: "Cached", colour: "gpu", value: (p) => p.cached_rate, fill: true, stacked: true },
  ];
  const total = whole ? whole.cached_rate + whole.new_rate + whole.decode_rate : 0;
  return [
    headline(count(total), `from ${count(whole?.request_rate ?? 0)} requests/s`),
    chart("throughput", width, points, lines, { format: count, least: 100 }),
  ];
}

export function tokens({ whole, replicas }) {
  if (!whole?.requests) return empty("No requests have ended yet.");
  const serving = replicas.filter((replica) => replica.available).length;
  const row = (name, amount) => {
    const rate = amount / whole.seconds;
    const cells = [amount, rate, serving ? rate / serving : null].map((n) => el("td", "", count(n)));
    return el("tr", "", el("th", "", name), cells);
  };
  const heads = ["", "Sum", "Per s", "Per replica"].map((text) => el("th", "", text));
  heads[3].title = "A second, for each replica in service";
  const troubles = [whole.refused && `${exact(whole.refused)} refused`, whole.failed && `${exact(whole.failed)} failed`];
  return [
    el(
      "table",
      "",
      el("thead", "", el("tr", "", heads)),
      el(
        "tbody",
        "",
        row(key("gpu", "Cached"), whole.cached_tokens),
        row(key("new", "New"), whole.prompt_tokens - whole.cached_tokens),
        row(key("disk", "Decode"), whole.output_tokens),
      ),
      el("tfoot", "", row("Total", whole.prompt_tokens + whole.output_tokens)),
    ),
    el(
      "p",
      "soft note",
      `${plural(whole.requests, "request")} in ${span(whole.seconds)}`,
      troubles.map((text) => text && [", ", el("span", "alarm", text)]),
    ),
  ];
}
