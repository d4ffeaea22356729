import { present } from "./dom.js";
import { plural } from "./format.js";
import { misses, prefixes } from "./insight.js";
import { replicas } from "./replicas.js";
import { hits, queue, throughput, tokens, ttft } from "./trends.js";

const POLL_MS = 2000, TIMEOUT_MS = 15000;
const PANELS = { hits, ttft, queue, throughput, replicas, tokens, misses, prefixes };
const choices = document.getElementById("choices");
// Relative, for a proxy that serves the page under a path; and with no password, which `fetch` would refuse.
const base = location.origin + location.pathname;

let state, timer, asked = 0;

async function poll() {
  clearTimeout(timer);
  const turn = ++asked;
  const url = new URL("dashboard/state", base);
  for (const [name, value] of new FormData(choices)) if (value) url.searchParams.set(name, value);
  const answer = await ask(url);
  if (turn !== asked) return;
  if (!document.hidden) timer = setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", Boolean(answer.problem));
  if (answer.problem) return showStatus("bad", answer.problem);
  state = answer;
  showHeader();
  draw();
}

async function ask(url) {
  try {
    const reply = await fetch(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return reply.ok ? await reply.json() : { problem: `The router answers ${reply.status}` };
  } catch {
    return { problem: "The router does not answer" };
  }
}

function draw() {
  if (!state) return;
  const selection = getSelection();
  for (const [id, panel] of Object.entries(PANELS)) {
    const body = document.querySelector(`#${id} > div`);
    const isBeingCopied = !selection.isCollapsed && body.contains(selection.anchorNode);
    if (!isBeingCopied) body.replaceChildren(...present([panel(state, body.clientWidth)]));
  }
}

function showHeader() {
  const up = state.replicas.filter((replica) => replica.available).length;
  const all = state.replicas.length;
  if (state.unready) showStatus("bad", `Not ready: ${state.unready}`);
  else if (up < all) showStatus("new", `${up} of ${all} replicas up`);
  else showStatus("gpu", `${plural(up, "replica")} up`);

  const redis = state.redis_up != null && (state.redis_up ? "Redis up" : "Redis is unreachable");
  const routers = state.routers > 1 && `one of ${state.routers} routers`;
  const facts = [state.models.length === 1 && state.models[0], state.policy, redis, routers];
  document.getElementById("facts").textContent = facts.filter(Boolean).join(" · ");

  const menu = choices.elements.model;
  const values = ["", ...state.models.filter(Boolean)];
  if (values.join("\n") !== [...menu.options].map((option) => option.value).join("\n") || !menu.length) {
    menu.replaceChildren(...values.map((value) => new Option(value || "All models", value)));
    menu.value = state.model ?? "";
    menu.hidden = values.length < 3;
  }
}

function showStatus(colour, text) {
  const status = document.getElementById("status");
  status.className = `pill ${colour}`;
  if (status.textContent !== text) status.textContent = text;
}

choices.onchange = poll;
document.onvisibilitychange = poll;
window.onresize = draw;
poll();
