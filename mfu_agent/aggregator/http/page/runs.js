// The table of all runs.

import { byId, el, fill, note, table } from "./dom.js";
import { count, date, isLive, percent, typeset, whole } from "./format.js";

const MOST_ROWS = 200;

let scrolledTo = null;

export const linkTo = (run) => `#run=${encodeURIComponent(run.run)}`;

export const badges = (run) => [
  el("span", { class: `pill ${run.state}` }, run.state),
  run.simulated && el("span", { class: "pill" }, "simulated"),
];

export const worstFirst = (runs) => [...runs].sort((a, b) => a.wording.urgency - b.wording.urgency);

const searchable = (run) => [
  run.run,
  run.state,
  run.info.model,
  run.info.owner,
  ...Object.entries(run.labels).map(([name, text]) => `${name}=${text}`),
  ...(run.standing ?? []).flatMap(({ kind, title }) => [kind, title]),
];

function remark(run) {
  const worst = (run.standing ?? []).slice(0, 1).map(({ severity, title, message, ...finding }) => {
    const text = `${title}${finding.earlier_attempt ? " (earlier attempt)" : ""}: ${message}`;
    return el("span", { class: `marked ${severity}`, title: message }, text);
  });
  return [run.recorded && el("span", { class: "quiet" }, `recorded ${date(run.updated_at)} `), worst];
}

/** Once for each run that is chosen, so that the reader can then scroll away. */
function scrollToChosen(chosen) {
  const list = byId("runs-table");
  const row = list.querySelector("[aria-current]");
  if (!row?.offsetHeight || scrolledTo === chosen) return;
  scrolledTo = chosen;
  const [box, own] = [list.getBoundingClientRect(), row.getBoundingClientRect()];
  if (own.top < box.top + own.height || own.bottom > box.bottom) {
    list.scrollTop += own.top - box.top - (box.height - own.height) / 2;
  }
}

export function showRuns({ runs, cluster_mfu }, recorded, chosen) {
  const live = runs.filter(isLive);
  const ranks = live.reduce((sum, run) => sum + run.world_size, 0);
  fill(
    byId("runs-note"),
    `${whole(live.length)} live of ${whole(runs.length)}, on ${count(ranks, "rank")}`,
    cluster_mfu != null && ` · cluster MFU ${percent(cluster_mfu)}`,
    recorded.runs.length && ` · ${whole(recorded.runs.length + recorded.older)} more recorded`,
  );
  const wanted = byId("filter").value.trim().toLowerCase();
  const found = worstFirst([...runs, ...recorded.runs]).filter((run) =>
    searchable(run).some((text) => text?.toLowerCase().includes(wanted)),
  );
  const headings = {
    Run: "name",
    State: "",
    MFU: "number",
    "Tokens/s": "number",
    Ranks: "number wide",
    "Worst finding": "rest",
  };
  const shown = found.filter((run, index) => index < MOST_ROWS || run.run === chosen);
  const rows = shown.map((run) => ({
    "aria-current": run.run === chosen ? "true" : null,
    cells: [
      el("a", { href: linkTo(run) }, run.run),
      badges(run),
      typeset(run.wording.mfu),
      typeset(run.wording.rate),
      whole(run.world_size),
      remark(run),
    ],
  }));
  fill(
    byId("runs-table"),
    found.length ? table(headings, rows) : note("No run matches the filter."),
    found.length > shown.length && note(`${whole(found.length - shown.length)} more: use the filter.`),
    recorded.older > 0 && note(el("code", {}, "mfu-agent runs"), " lists the older records."),
  );
  if (recorded.isLoaded) scrollToChosen(chosen); // Until then, rows may come in above it.
}
