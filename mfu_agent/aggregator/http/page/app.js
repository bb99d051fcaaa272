// Polls the aggregator, and decides which parts of the page show.

import { TokenNeeded, getCluster, getRun, hasToken, setToken } from "./api.js";
import { byId, el, fill } from "./dom.js";
import { percent, timeOfDay } from "./format.js";
import { showRun } from "./run.js";
import { showRuns, worstFirst } from "./runs.js";

let cluster = null;
let run = null;
let heardAt = null;
let timer = null;
let turn = 0;

const askedName = () => new URLSearchParams(location.hash.slice(1)).get("run");

/** The run in the address, else the one on view, else the one most in need of a look. */
function chooseName(runs) {
  const stays = runs.some((each) => each.run === run?.run);
  return askedName() ?? (stays ? run.run : worstFirst(runs)[0]?.run);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++turn;
  let answer;
  try {
    const all = await getCluster();
    const name = chooseName(all.runs);
    answer = { all, one: all.runs.some((each) => each.run === name) ? await getRun(name) : null };
  } catch (error) {
    answer = { error };
  }
  if (mine !== turn) return;
  const locked = answer.error instanceof TokenNeeded;
  if (!locked) {
    // Large runs report seldom, and cost the aggregator more to describe.
    const seconds = Math.min(Math.max((answer.one?.report_interval_seconds ?? 1) / 2, 1), 5);
    timer = setTimeout(() => document.hidden || poll(), seconds * 1000);
  }
  byId("login").hidden = !locked;
  if (locked) askForToken();
  else if (answer.error) sayLost(answer.error);
  else {
    [cluster, run, heardAt] = [answer.all, answer.one, Date.now() / 1000];
    setConnection("live");
    draw();
  }
}

function setConnection(state) {
  document.body.dataset.connection = state;
  fill(byId("connection"), state);
  byId("lost").hidden = state !== "lost";
}

function askForToken() {
  cluster = run = heardAt = null;
  setConnection("locked");
  draw();
  byId("refused").hidden = !hasToken();
  byId("token").focus();
}

function sayLost(error) {
  setConnection("lost");
  document.title = "Lost · mfu-agent";
  const status = error.message.startsWith("HTTP") ? ` (${error.message})` : "";
  fill(
    byId("lost"),
    el("strong", {}, `${heardAt ? "Lost" : "Can't reach"} the aggregator${status}. `),
    heardAt && `What you see is from ${timeOfDay(heardAt)}. `,
    "Trying again. An aggregator that a job hosts for itself ends with that job.",
  );
}

function draw() {
  const runs = cluster?.runs ?? [];
  const gone = cluster !== null && run === null && askedName() !== null;
  byId("empty").hidden = !cluster || runs.length > 0 || gone;
  byId("runs").hidden = runs.length < (gone ? 1 : 2);
  byId("gone").hidden = !gone;
  byId("run").hidden = !run;
  fill(byId("version"), cluster?.version);
  if (gone) {
    fill(
      byId("gone"),
      el("h1", {}, "No run is called ", el("code", {}, askedName())),
      el("p", {}, "It has not reported yet, or it ended a while ago and was forgotten."),
      el("a", { href: "#" }, "Show what there is"),
    );
  }
  if (cluster) showRuns(cluster, run?.run);
  if (run) showRun(run, cluster.window_seconds);
  if (document.body.dataset.connection !== "lost") {
    document.title = [run?.mfu != null && percent(run.mfu), run?.run, "mfu-agent"]
      .filter(Boolean)
      .join(" · ");
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  byId("token").value = "";
  poll();
});
byId("filter").addEventListener("input", draw);
addEventListener("resize", draw);
addEventListener("themechange", draw);
addEventListener("hashchange", poll);
document.addEventListener("visibilitychange", () => document.hidden || poll());
fill(byId("example"), `MFU_AGENT_ADDRESS=${location.hostname}:9470 torchrun train.py`);
poll();
