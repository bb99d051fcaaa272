// The table of all runs.

import { byId, el, fill, note, table } from "./dom.js";
import { amount, count, percent, whole } from "./format.js";

const MOST_ROWS = 200;
const SEVERITIES = ["critical", "warning", "info"];

export const isLive = (run) => run.state === "running" || run.state === "stalled";

export const badges = (run) => [
  el("span", { class: `pill ${run.state}` }, run.state),
  run.simulated && el("span", { class: "pill" }, "simulated"),
];

/** Live runs before ended ones, and then by their worst finding. Names break ties. */
export function worstFirst(runs) {
  const worst = (run) => (run.findings.length ? SEVERITIES.indexOf(run.findings[0].severity) : 2);
  return [...runs].sort((a, b) => isLive(b) - isLive(a) || worst(a) - worst(b));
}

export function showRuns({ runs, cluster_mfu }, chosen) {
  const live = runs.filter(isLive);
  const ranks = live.reduce((sum, run) => sum + run.world_size, 0);
  fill(
    byId("runs-note"),
    `${whole(live.length)} live of ${whole(runs.length)}, on ${count(ranks, "rank")}`,
    cluster_mfu != null && ` · cluster MFU ${percent(cluster_mfu)}`,
  );
  const wanted = byId("filter").value.trim().toLowerCase();
  const found = worstFirst(runs).filter((run) =>
    [run.run, run.info.model, run.info.owner].some((text) => text.toLowerCase().includes(wanted)),
  );
  const headings = {
    Run: "name",
    State: "",
    MFU: "number",
    "Tokens/s": "number",
    Ranks: "number wide",
    "Worst finding": "rest wide",
  };
  const rows = found.slice(0, MOST_ROWS).map((run) => ({
    "aria-current": run.run === chosen ? "true" : null,
    cells: [
      el("a", { href: `#run=${encodeURIComponent(run.run)}`, title: run.run }, run.run),
      badges(run),
      percent(run.mfu),
      amount(run.tokens_per_second),
      whole(run.world_size),
      run.findings
        .slice(0, 1)
        .map(({ severity, title, message }) =>
          el("span", { class: `marked ${severity}`, title: message }, `${title}: ${message}`),
        ),
    ],
  }));
  fill(
    byId("runs-table"),
    found.length ? table(headings, rows) : note("No run matches the filter."),
    found.length > MOST_ROWS && note(`${whole(found.length - MOST_ROWS)} more: use the filter.`),
  );
}
