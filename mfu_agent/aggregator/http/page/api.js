// Asks the aggregator for JSON, with the token that the user gave.

const TOKEN_KEY = "mfu-agent-token";
const TIMEOUT_MS = 10_000;

export class TokenNeeded extends Error {}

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

export const getCluster = () => get("api/v1/runs");

/** Null if the run is no longer held. */
export const getRun = (name) => get(`api/v1/run?name=${encodeURIComponent(name)}`, true);

async function get(path, mayBeAbsent = false) {
  const response = await fetch(path, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status === 401) throw new TokenNeeded();
  if (response.status === 404 && mayBeAbsent) return null;
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}
