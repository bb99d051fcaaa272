// Asks the aggregator for JSON, with the token that the user gave.

const TOKEN_KEY = "mfu-agent-token";
const TIMEOUT_MS = 10_000;
const HELD_TIMEOUT_MS = 40_000; // The aggregator holds a request for 25 s.

export class TokenNeeded extends Error {}
/** Its message is the aggregator's own. */
export class Refusal extends Error {}

let token = "";
try {
  token = sessionStorage.getItem(TOKEN_KEY) ?? "";
} catch {
  // Storage is blocked, so the token is asked for at each load.
}

export const hasToken = () => token !== "";

export function setToken(text) {
  // A header can't hold other characters, and no token has them.
  token = text.trim().replace(/[^ -~]/g, "?");
  try {
    sessionStorage.setItem(TOKEN_KEY, token);
  } catch {
    // As above.
  }
}

export const getCluster = () => getJson("api/v1/runs");

/** Null if the run is no longer held. */
export const getRun = (name) =>
  getJson(`api/v1/run?name=${encodeURIComponent(name)}`, { mayBeAbsent: true });

export const getRecords = (limit) => getJson(`api/v1/records?limit=${limit}`);

export const getRecord = (name) =>
  getJson(`api/v1/record?name=${encodeURIComponent(name)}`, { mayBeAbsent: true });

/** Waits until a job's own aggregator is about to exit, and gives its runs in detail. */
export async function getFinalRuns() {
  for (;;) {
    const answer = await getJson("api/v1/final", { timeoutMs: HELD_TIMEOUT_MS });
    if (answer) return answer.runs;
  }
}

export const getText = async (path) => (await get(path)).text();

const getJson = async (path, options) => (await get(path, options))?.json() ?? null;

async function get(path, { mayBeAbsent = false, timeoutMs = TIMEOUT_MS } = {}) {
  const response = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (response.status === 401) throw new TokenNeeded();
  if (response.status === 404 && mayBeAbsent) return null;
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // A proxy's answer is no JSON.
  throw error ? new Refusal(error) : new Error(`HTTP ${response.status}`);
}
