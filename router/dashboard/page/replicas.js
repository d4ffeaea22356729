import { bar, el, empty, key, titled } from "./dom.js";
import { address, count, exact, percent } from "./format.js";

const MOST_ROWS = 12;
const TIERS = { gpu: "GPU", host: "Host", disk: "Disk" };
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** A row each, or in a large fleet a tile each. Within a model, those in trouble come first. */
export function replicas(state) {
  if (!state.replicas.length) return empty("There are no replicas. Add one with --worker-urls or POST /workers.");
  const isWell = (each) => !(each.trouble || each.doubt);
  const group = (each) => each.model || "Model not known";
  const sorted = state.replicas.toSorted(
    (a, b) => byName(a.model ?? "", b.model ?? "") || isWell(a) - isWell(b) || byName(a.name, b.name),
  );
  const most = (read) => Math.max(1, ...sorted.map((each) => (each.tiers ? read(each) : 0)));
  const scale = {
    load: Math.max(4, most((each) => each.load)),
    tokens: most((each) => Math.max(each.capacity_tokens, each.tiers.gpu) + each.tiers.host + each.tiers.disk),
  };
  const tiers = Object.keys(TIERS).filter((tier) => tier === "gpu" || sorted.some((each) => each.tiers?.[tier]));
  const namesModel = state.model == null && state.models.length > 1;
  const heads = el(
    "li",
    "heads",
    el("span", "who"),
    el("span", "load", key("plain", "In flight")),
    el("span", "backlog", "To prefill"),
    el("span", "rate", "Req/s"),
    el("span", "hit", "Hit rate"),
    el("span", "cache", "Cached tokens", tiers.map((tier) => key(tier, TIERS[tier]))),
  );
  const rows = sorted.map((each, n) => [
    namesModel && group(each) !== (n ? group(sorted[n - 1]) : null) && el("li", "group", group(each)),
    row(each, scale, tiers),
  ]);
  return el("ul", rows.length > MOST_ROWS ? "fleet tiles" : "fleet rows", heads, rows);
}

function row(replica, scale, tiers) {
  const problem = replica.trouble || (replica.doubt && `index in doubt: ${replica.doubt}`);
  const light = !replica.available ? "bad" : problem ? "new" : "gpu";
  const who = el(
    "span",
    "who",
    titled(replica.name, key(`dot ${light}`, el("span", "", address(replica.name)))),
    problem ? titled(problem, el("small", "alarm", problem)) : !replica.exact && el("small", "soft", "no events seen"),
  );
  if (!replica.tiers) return el("li", "", who);

  const held = (tier) => replica.tiers[tier];
  const free = Math.max(0, replica.capacity_tokens - held("gpu"));
  const parts = tiers.map((tier) => [tier, held(tier) / scale.tokens]);
  parts.splice(1, 0, ["free", free / scale.tokens]);
  const detail = [
    ...tiers.map((tier) => `${TIERS[tier]}: ${exact(held(tier))} tokens`),
    `GPU capacity: ${exact(replica.capacity_tokens || null)}, ${percent(replica.in_use)} in use by requests`,
  ];
  const amounts = tiers.length > 1 ? tiers.map((tier) => count(held(tier))).join(" + ") : fullness(replica);
  return el(
    "li",
    "",
    who,
    titled("Requests in flight", el("span", "load", bar(["plain", replica.load / scale.load]), el("b", "", exact(replica.load)))),
    el("span", "backlog", count(replica.backlog_tokens)),
    el("span", "rate", count(replica.request_rate)),
    titled("Hit rate in the last minute", el("span", "hit", percent(replica.hit))),
    titled(detail.join("\n"), el("span", "cache", bar(...parts), el("b", "", amounts))),
  );
}

const fullness = ({ tiers, capacity_tokens }) => count(tiers.gpu) + (capacity_tokens ? ` of ${count(capacity_tokens)}` : "");
