// The aggregator's records of runs. They are asked for seldom, since each answer reads a folder.

import { Refusal, getRecord, getRecords } from "./api.js";

const FRESH_MS = 30_000;
const MOST_LISTED = 500;

let listing = { runs: [], total: 0, skipped: [] };
let state = { isLoaded: false };
let listed = { at: -Infinity, held: 0 };
let opened = { name: null };

/** The runs that are recorded and no longer held, how many older ones are left out, and faults. */
export function recordedRuns(held) {
  const names = new Set(held.map((run) => run.run));
  const runs = listing.runs
    .filter((head) => !names.has(head.run))
    .map((head) => ({ ...head, recorded: true }));
  const [first, ...others] = listing.skipped;
  const skipped = first && `${first}${others.length ? `, and ${others.length} more can't be read` : ""}.`;
  return { runs, older: listing.total - listing.runs.length, problem: skipped, ...state };
}

/** Nothing waits for the list, so a slow folder can't hold up the live runs. */
export function refreshRecords(held, whenChanged) {
  const isStale = performance.now() - listed.at > FRESH_MS || held.length < listed.held;
  listed = { at: isStale ? performance.now() : listed.at, held: held.length };
  if (!isStale) return;
  getRecords(MOST_LISTED)
    .then(
      (answer) => ([listing, state] = [answer, { isLoaded: true }]),
      (error) => (state = { isLoaded: true, problem: explain(error) }),
    )
    .then(whenChanged);
}

const explain = (error) =>
  error instanceof Refusal ? error.message : "The aggregator did not answer for its records.";

/** `run` is null if there is no such record, or if it can't be read, which `problem` then says. */
export async function openRecord(name) {
  if (opened.name !== name || opened.problem || performance.now() - opened.at > FRESH_MS) {
    const found = await getRecord(name).then(
      (record) => ({ run: record && asRun(record) }),
      (error) => ({ run: null, problem: explain(error) }),
    );
    opened = { name, at: performance.now(), ...found };
  }
  return opened;
}

/** A record has the findings of every attempt, with their times. */
export function asRun(record) {
  const last = record.attempt_log.at(-1);
  const closed = record.attempt_log.flatMap((attempt) =>
    attempt.findings
      .filter((finding) => finding.closed_at || attempt !== last)
      .map((finding) => ({
        ...finding,
        earlier_attempt: attempt !== last,
        closed_seconds_ago: Date.now() / 1000 - (finding.closed_at ?? attempt.seen_at),
      })),
  );
  return { ...record, closed_findings: closed.reverse(), recorded: true };
}
