// Polls the aggregator, and decides which parts of the page show.

import {
  Refusal,
  TokenNeeded,
  getCluster,
  getFinalRuns,
  getRun,
  getText,
  hasToken,
  setToken,
} from "./api.js";
import { byId, el, fill } from "./dom.js";
import { isLive, percent, timeOfDay } from "./format.js";
import { openRecord, recordedRuns, refreshRecords } from "./records.js";
import { showRun } from "./run.js";
import { linkTo, showRuns, worstFirst } from "./runs.js";

const EXIT_MS = 6000; // A job's own aggregator has gone this long after its final answer.

let cluster = null;
let run = null;
let problem = null; // Why the run that was asked for can't be shown.
let heardAt = null;
let timer = null;
let turn = 0;
let isListening = false; // For the final answer of a job's own aggregator.
let finalRuns = null;

const askedName = () => new URLSearchParams(location.hash.slice(1)).get("run");

/** The run in the address. With none there, the one most in need of a look is put there. */
async function fetchRun(runs) {
  if (askedName() === null && runs.length) {
    history.replaceState(null, "", linkTo(worstFirst(runs)[0]));
  }
  const name = askedName();
  const held = runs.some((each) => each.run === name) ? await getRun(name) : null;
  return held || name === null ? { run: held } : openRecord(name);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++turn;
  let answer;
  try {
    const all = await getCluster();
    answer = { ...(await fetchRun(all.runs)), all };
  } catch (error) {
    answer = { error };
  }
  if (mine !== turn) return;
  const locked = answer.error instanceof TokenNeeded;
  if (!locked) {
    // Large runs report seldom, and cost the aggregator more to describe.
    pollIn(Math.min(Math.max((answer.run?.report_interval_seconds ?? 1) / 2, 1), 5) * 1000);
  }
  byId("login").hidden = !locked;
  if (locked) askForToken();
  else if (answer.error) showLastKnown(answer.error);
  else {
    ({ all: cluster, run, problem } = answer);
    [heardAt, finalRuns] = [Date.now() / 1000, null];
    setConnection("live");
    draw();
    refreshRecords(cluster.runs, draw);
    if (cluster.embedded && !isListening) listenForTheEnd();
  }
}

function pollIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || poll(), milliseconds);
}

async function listenForTheEnd() {
  isListening = true;
  const runs = await getFinalRuns().catch(() => null); // The next poll says what is wrong.
  isListening = false;
  if (!runs || !cluster) return;
  [cluster, heardAt, finalRuns] = [{ ...cluster, runs }, Date.now() / 1000, runs];
  turn += 1; // A poll that is under way may be older than this answer.
  pollIn(EXIT_MS);
  showLastKnown(new Error());
}

/** An aggregator that ends after its job has ended is not lost. */
function showLastKnown(error) {
  const known = [...(finalRuns ?? []), run];
  run = known.find((each) => each?.run === askedName()) ?? null;
  if (finalRuns?.length && !finalRuns.some(isLive)) setConnection("ended");
  else sayLost(error);
  draw();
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
  if (error instanceof Refusal) return fill(byId("lost"), error.message);
  const status = error.message.startsWith("HTTP") ? ` (${error.message})` : "";
  fill(
    byId("lost"),
    el("strong", {}, `${heardAt ? "Lost" : "Can't reach"} the aggregator${status}. `),
    heardAt && `What you see is from ${timeOfDay(heardAt)}. `,
    "Trying again. An aggregator that a job hosts for itself ends with that job.",
  );
}

function explainAbsence(name, connection) {
  const card = (heading, ...text) => [
    el("h1", {}, heading, el("code", {}, name)),
    el("p", {}, text),
  ];
  if (connection !== "live") {
    const how = connection === "ended" ? "has ended with its job" : "is out of reach";
    const command = el("code", {}, `mfu-agent report ${name}`);
    return card("This page can't open ", `Its aggregator ${how}. `, command, " shows the record.");
  }
  if (problem) return card("The record can't be read for ", problem);
  return [
    card("No run is called ", "It has not reported yet, or it ended long ago and has no record here."),
    el("a", { href: "#" }, "Show what there is"),
  ];
}

function draw() {
  const runs = cluster?.runs ?? [];
  const recorded = recordedRuns(runs);
  const { connection } = document.body.dataset;
  const listed = runs.length + recorded.runs.length;
  const gone = Boolean(cluster) && run === null && askedName() !== null;
  byId("empty").hidden = !cluster || !recorded.isLoaded || listed > 0 || gone || recorded.problem;
  byId("records-problem").hidden = !cluster || !recorded.problem || (gone && problem);
  byId("runs").hidden = !cluster || listed < (run ? 2 : 1);
  byId("runs").classList.toggle("alone", !run && !gone);
  byId("gone").hidden = !gone;
  byId("run").hidden = !run;
  fill(byId("version"), cluster?.version);
  fill(byId("records-problem"), el("b", {}, "Records"), el("span", {}, recorded.problem));
  if (gone) fill(byId("gone"), explainAbsence(askedName(), connection));
  if (cluster) showRuns(cluster, recorded, askedName());
  if (run) showRun(run);
  if (connection !== "lost") {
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
for (const link of document.querySelectorAll("nav a")) {
  // A link can't carry the token, so the page fetches what the link leads to.
  link.addEventListener("click", async (event) => {
    if (!hasToken()) return;
    event.preventDefault();
    try {
      const text = new Blob([await getText(link.href)], { type: "text/plain;charset=utf-8" });
      location.assign(URL.createObjectURL(text));
    } catch {
      poll();
    }
  });
}
byId("filter").addEventListener("input", draw);
addEventListener("resize", draw);
addEventListener("themechange", draw);
addEventListener("hashchange", poll);
document.addEventListener("visibilitychange", () => document.hidden || poll());
fill(byId("example"), `MFU_AGENT_ADDRESS=${location.hostname}:9470 mfu-agent run torchrun train.py`);
poll();
