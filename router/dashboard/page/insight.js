// The causes of misses, and the tree of prefixes.
import { bar, el, empty, key, titled } from "./dom.js";
import { address, count, exact, percent, plural, words } from "./format.js";

const MOST_ROWS = 9;
const COLOURS = {
  prompt_changed: "bad",
  evicted: "new",
  routed_away: "disk",
  block_rounding: "host",
  index_wrong: "odd",
  new_content: "plain",
};

export function misses({ misses: report }) {
  if (!report.prompt_tokens) return empty("Once prompts have been served, each recomputed token gets a cause here.");
  const all = [...report.causes, report.unavoidable];
  const missed = all.reduce((sum, cause) => sum + cause.tokens, 0);
  const colour = (cause) => COLOURS[cause.cause] ?? "odd";
  const rows = all.map((cause) =>
    el(
      "li",
      "",
      titled(cause.advice ?? "", key(colour(cause), words(cause.cause), cause.alarm && el("em", "", "worth fixing"))),
      titled("Of all prompt tokens", el("b", "", percent(cause.share))),
      el("span", "soft", `${count(cause.tokens)} tokens`),
      el("span", "soft", `${count(cause.gpu_seconds)} GPU s`),
      cause.alarm && el("small", "soft", place(cause), cause.changes?.[0]?.advice ?? cause.advice),
    ),
  );
  return [
    el("p", "soft note", `${count(missed)} of ${count(report.prompt_tokens)} prompt tokens were computed.`, sampling(report)),
    el("div", "shares", bar(...all.map((cause) => [colour(cause), cause.tokens / missed]))),
    el("ul", "causes", rows),
  ];
}

function sampling({ sampled }) {
  if (sampled === 0) return " No request was studied, so their causes are not known.";
  return sampled < 0.95 && ` The causes are from a sample of ${percent(sampled)}.`;
}

function place({ kind, where, offset }) {
  const at = offset == null ? "" : `, character ${exact(offset)}`;
  return kind && [el("b", "", words(kind), where && [" in ", el("code", "", where), at], "."), " "];
}

export function prefixes({ prefixes: roots, models, model }) {
  if (!roots.length) return empty("Prefixes that several requests share appear here, as a tree.");
  roots = roots.toSorted((a, b) => b.requests - a.requests);
  const shown = hottest(roots);
  const most = Math.max(1, ...roots.map((node) => node.requests));
  const namesModel = model == null && models.length > 1;
  const branch = (nodes, parent) => {
    const items = nodes.filter((node) => shown.has(node)).map((node) => {
      const owner = parent ? [] : [namesModel && node.model, node.tenant];
      const label = [...owner, node.text, node.where && `forks in ${node.where}`].filter(Boolean).join(" · ");
      const holders = node.replicas.filter((replica) => replica.cached_tokens > (parent?.tokens ?? 0));
      const line = el(
        "div",
        "",
        el(
          "span",
          "what",
          el("b", "", parent ? `+${exact(node.tokens - parent.tokens)}` : `${exact(node.tokens)} tokens`),
          titled(label, el("span", "soft", label)),
        ),
        el("span", "heat", bar(["gpu", node.requests / most]), el("b", "", count(node.requests))),
        titled(holders.map((replica) => address(replica.name)).join("\n"), el("span", "soft", plural(holders.length, "replica"))),
      );
      return el("li", "", line, branch(node.children, node));
    });
    return items.length && el("ul", "", items);
  };
  const heads = el("div", "heads", el("span", "", "Shared length"), el("span", "", "Requests"), el("span", "", "Cached on"));
  return el("div", "tree", heads, branch(roots));
}

/** The most requested nodes that fit, each with its parent. */
function hottest(roots) {
  const shown = new Set();
  const waiting = [...roots];
  while (waiting.length && shown.size < MOST_ROWS) {
    const node = waiting.sort((a, b) => a.requests - b.requests).pop();
    shown.add(node);
    waiting.push(...node.children);
  }
  return shown;
}
