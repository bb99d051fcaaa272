// One run: its figures, findings, losses and precision.

import { makeChart } from "./chart.js";
import { byId, el, fill, note } from "./dom.js";
import { age, amount, count, date, isLive, percent, short, typeset } from "./format.js";
import { showGpus } from "./gpus.js";
import { badges } from "./runs.js";
import { showStacks } from "./stacks.js";

const FINDINGS_ON_VIEW = 3;
// The first part is blue, and what is left over grey. The others take these in turn.
const COLOURS = ["amber", "gold", "violet", "teal", "red", "green", "quiet"];

const drawMfu = makeChart(byId("mfu-chart"), percent, (v) => `${+(v * 100).toFixed(3)}%`);
const drawTokens = makeChart(byId("tokens-chart"), amount, short);

export function showRun(run) {
  showTitle(run);
  showFigures(run);
  showVerdict(run);
  showFindings(run);
  showStacks(run);
  showHistory(run);
  showLosses(run);
  showStepParts(run);
  showPrecision(run);
  showProfile(run);
  showGpus(run);
}

function showTitle(run) {
  fill(
    byId("title"),
    el("h1", {}, run.run),
    badges(run),
    run.phase && el("span", { class: "pill" }, `in ${run.phase}`),
    run.recorded && el("span", { class: "pill" }, `recorded ${date(run.updated_at)}`),
    el("span", { class: "quiet period" }, run.wording.period),
    el("p", { class: "quiet" }, typeset(run.wording.facts)),
    run.notes?.length > 0 && el("p", { class: "quiet" }, `Notes: ${run.notes.join("; ")}.`),
  );
}

function showFigures({ wording }) {
  const card = ([id, { label, value, meaning, remarks }]) =>
    el(
      "div",
      { class: "card figure", id },
      el("span", {}, label),
      el("b", {}, typeset(value)),
      el("small", {}, remarks.join(", ") || meaning),
    );
  fill(byId("figures"), Object.entries(wording.figures).map(card));
}

const loss = ({ label, cost, advice }, index) =>
  el(
    "div",
    { class: "finding loss" },
    el("b", {}, `${index + 1}. ${label}`),
    el("span", {}, advice),
    el("small", {}, `costs ${percent(cost)}`),
  );

function showVerdict({ verdict, wording: { unexplained } }) {
  byId("verdict-section").hidden = !verdict?.length && !unexplained;
  fill(
    byId("verdict"),
    (verdict ?? []).map(loss),
    unexplained && el("p", { id: "unexplained", class: "quiet" }, unexplained),
  );
}

function showProfile({ profile, wording }) {
  byId("profile").hidden = !profile;
  fill(byId("profile-note"), wording.profile);
  fill(byId("profile-verdict"), profile?.verdict.map(loss));
  fill(byId("profile-account"), wording.account.length && shares(wording.account));
}

function showFindings(run) {
  const item = ({ severity, title, message, advice, blame }, remark) =>
    el(
      "div",
      { class: `finding ${severity}` },
      el("b", {}, title),
      el("span", {}, message, " ", el("em", {}, run.wording.blames[blame], " ", advice)),
      el("small", {}, remark),
    );
  const open = (finding) => {
    if (finding.earlier_attempt) return item(finding, "from an earlier attempt");
    if (run.state === "unknown") return item(finding, `${finding.severity}, when last seen`);
    const when = isLive(run) ? `for ${age(finding.age_seconds)}` : "open at the end";
    return item(finding, `${finding.severity}, ${when}`);
  };
  const cleared = (finding) =>
    item(finding, [
      finding.earlier_attempt ? "from an earlier attempt, " : "cleared ",
      `${age(finding.closed_seconds_ago)} ago`,
    ]);
  const lasted = (finding) => finding.open_at_end && !finding.earlier_attempt;
  const { findings } = run.wording;
  const closed = run.closed_findings.filter((finding) => !lasted(finding));
  const { reason } = run;
  const allClear = closed.length ? "Those that were found have cleared." : "Nothing was found wrong.";
  const isUnsaid = reason && !run.findings.some((finding) => finding.message === reason);
  const isWell = !findings.length && !reason && !run.verdict?.length && run.state !== "failed";
  byId("findings-section").hidden = !findings.length && !isUnsaid && !isWell;
  fill(
    byId("findings"),
    findings.slice(0, FINDINGS_ON_VIEW).map(open),
    isUnsaid && item({ severity: "info", title: "No MFU", message: reason }),
    isWell && item({ severity: "fine", title: "No findings", message: allClear }),
  );
  const more = findings.slice(FINDINGS_ON_VIEW);
  byId("more").hidden = !more.length;
  fill(byId("more-count"), count(more.length, "more finding"));
  fill(byId("more-list"), more.map(open));
  byId("closed").hidden = !closed.length;
  fill(byId("closed-list"), closed.map(cleared));
}

function showHistory(run) {
  const { history } = run;
  const lines = [];
  for (const [name, label] of Object.entries(run.wording.lines)) {
    const values = history[name] ?? [];
    const repeats = (line) =>
      values.every((v, i) => v === null || Math.abs(v - line.values[i]) < 1e-6);
    if (values.some((v) => v !== null) && !lines.some(repeats))
      lines.push({ name, label, values });
  }
  fill(
    byId("mfu-key"),
    lines.map(({ name, label }) => el("span", { class: `marked ${name}` }, label)),
  );
  drawMfu(history.time, lines, "No MFU so far.");
  const rate = run.wording.figures.tokens_per_second.label;
  const tokens = { name: "tokens", label: rate.toLowerCase(), values: history.tokens_per_second };
  fill(byId("tokens-heading"), rate);
  drawTokens(history.time, [tokens], `No ${run.unit ?? "tokens"} so far.`);
}

/** A stacked bar, and a row for each part. */
function shares(parts) {
  const title = ({ label, value }) => `${label}: ${value}`;
  const colour = ({ part }, index) =>
    `--colour: var(--${part === "rest" ? "grey" : index ? COLOURS[index % COLOURS.length] : "blue"})`;
  return [
    el(
      "div",
      { class: "bar" },
      parts.map((p, i) =>
        el("i", { style: `flex-grow: ${p.ratio}; ${colour(p, i)}`, title: title(p) }),
      ),
    ),
    el(
      "ul",
      { class: "shares" },
      parts.map((p, i) =>
        el(
          "li",
          {},
          el("span", { class: "marked", style: colour(p, i) }, p.label),
          el("small", {}, p.hint),
          el("b", {}, p.value),
        ),
      ),
    ),
  ];
}

function showLosses(run) {
  const parts = run.wording.losses;
  const why =
    run.state === "stalled"
      ? "All of it is lost while the run is stalled."
      : run.mfu_at_least != null
        ? "It needs all the model's FLOPs, and this run has only a lower bound."
        : "This shows once the run has an MFU of at most 100%.";
  const unmeasured =
    run.tensor_reason && el("p", { class: "quiet" }, `No tensor activity: ${run.tensor_reason}`);
  fill(byId("losses"), parts.length ? shares(parts) : note(why), unmeasured);
}

function showStepParts({ step_parts_reason: reason, wording: { step_parts: parts } }) {
  fill(byId("step-parts"), parts.length ? shares(parts) : note(reason ?? "No step was timed."));
}

function showPrecision({ wording: { precision: parts, precision_remarks: remarks } }) {
  fill(
    byId("precision"),
    parts.length
      ? shares(parts)
      : note("Not known: it needs the model's FLOPs, and a precision that can be seen."),
    el("p", { class: "quiet" }, remarks),
  );
}
