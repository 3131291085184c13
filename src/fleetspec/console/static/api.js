// Calls the API with the signed-in token. Paths are relative, so a proxy may add a prefix.

import {notice} from "./dom.js";

const ROLES = ["viewer", "operator", "admin"];
const ANSWER_SECONDS = 20;
// A browser opens six connections. A call that waited for one would time out as if its host had.
const AT_ONCE = 4;

export const session = {token: "", operator: null};  // An approver has no `operator`.
export const hasRole = least => ROLES.indexOf(session.operator?.role) >= ROLES.indexOf(least);

export class ApiError extends Error {
  constructor(message, status = 0, code = "") {
    super(message);
    Object.assign(this, {status, code});
  }
}

export async function send(path, body, seconds = ANSWER_SECONDS) {
  let reply, answer;
  try {
    reply = await fetch(`v1/${path}`, {
      method: body ? "POST" : "GET",
      headers: {Authorization: `Bearer ${session.token}`},
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(seconds * 1000),
    });
    answer = await reply.json();
  } catch (error) {
    const cause = reply ? `it answered with status ${reply.status}, and not as fleetspec does`
      : error.name === "TimeoutError" ? `no answer came within ${seconds} s` : "the connection failed";
    throw new ApiError(cause, reply?.status);
  }
  if (!reply.ok) throw new ApiError(answer.message, reply.status, answer.code);
  return answer;
}

export const call = (host, name, body = {}, seconds = undefined) =>
  send(`hosts/${encodeURIComponent(host)}/control/${name}`, body, seconds);

// Returns the replies and the errors, by host. It throws only if the token no longer works.
export async function callAll(name, body, seconds) {
  const {hosts} = session.operator, waiting = [...hosts], replies = new Map(), errors = new Map();
  await Promise.all(Array.from({length: AT_ONCE}, async () => {
    for (let host; (host = waiting.shift());) {
      await call(host, name, body, seconds).then(r => replies.set(host, r), e => errors.set(host, e));
    }
  }));
  for (const error of errors.values()) if (error.status === 401) throw error;
  const sorted = found => new Map([...found].sort(([a], [b]) => a.localeCompare(b)));
  return {replies: sorted(replies), errors: sorted(errors)};
}

export const missingHosts = (errors, effect) => [...errors].map(
  ([host, error]) => notice(`${host} is missing, so ${effect}: ${error.message}`, "bad"));

// Returns the instance as its owner describes it.
export async function locate(name, likelyHost) {
  const asked = {instance: name};
  const there = likelyHost && await call(likelyHost, "instance", asked).catch(() => null);
  if (there?.declared) return there;
  const {replies, errors} = await callAll("instance", asked);
  const found = [...replies.values()].sort((a, b) => b.declared - a.declared)[0];
  if (found) return found;
  const silent = [...errors].find(([, error]) => !["unknown", "misdirected"].includes(error.code));
  if (silent?.[1].status === 403) throw silent[1];
  throw new ApiError(silent ? `it may be on ${silent[0]}, which is missing: ${silent[1].message}`
    : "no host has this instance, so it may have been erased");
}
