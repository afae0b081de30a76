// The JSON API. The key is in this tab's session storage, and travels only in headers.

import { idsOf, keep } from "./kept.js";

const STORED = "fumehood.key";
const REASON = "fumehood.reason";
const PATIENCE_SECONDS = 30;
const UNREACHABLE = "The server cannot be reached";

export const key = () => sessionStorage.getItem(STORED);

export async function signIn(secret) {
  if (!/^[ -~]+$/.test(secret)) throw new Error("That is not a key; copy it again.");
  await send("GET", "key", { secret });
  sessionStorage.setItem(STORED, secret);
}

/** The reload forgets all that was shown. */
export function signOut() {
  sessionStorage.clear();
  location.reload();
}

/** What the user typed stays for the next sign-in. What the key was shown does not. */
function lockOut() {
  sessionStorage.removeItem(STORED);
  for (const id of idsOf("cells")) keep("cells", id, null);
  const code = idsOf("draft").length ? " Your unsaved code is kept in this tab." : "";
  sessionStorage.setItem(REASON, `The key was revoked or replaced; sign in with another.${code}`);
  location.reload();
}

/** Why the last key stopped working. It is told once. */
export function takeReason() {
  const reason = sessionStorage.getItem(REASON);
  sessionStorage.removeItem(REASON);
  return reason;
}

const urlOf = (path, query) => `/v1/${path}?${new URLSearchParams(query)}`;

export async function send(method, path, { query = {}, body, secret, signal } = {}) {
  const headers = { Authorization: `Bearer ${secret ?? key()}` };
  let response;
  try {
    response = await fetch(urlOf(path, query), { method, headers, body, signal, redirect: "error" });
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? "The server does not answer" : UNREACHABLE);
  }
  if (response.ok) return response;
  if (response.status === 401 && secret) throw new Error("The key is unknown, or was revoked.");
  const refusal = await response.json().catch(() => ({}));
  throw errorOf(response.status, refusal, +response.headers.get("Retry-After"));
}

function errorOf(status, refusal, retryAfter) {
  if (status === 401 && key()) lockOut();
  const error = new Error(refusal?.message ?? `The server answered ${status}`);
  return Object.assign(error, { kind: refusal?.error, retryAfter });
}

export async function get(path, query, seconds = PATIENCE_SECONDS) {
  return (await send("GET", path, { query, signal: AbortSignal.timeout(seconds * 1000) })).json();
}

export const remove = (path, query) => send("DELETE", path, { query });

export async function post(path, body = {}) {
  return (await send("POST", path, { body: JSON.stringify(body) })).json();
}

/** Posts to a route that streams. Gives `onOutput` each piece, and returns the result. */
export async function stream(path, body, signal, onOutput) {
  const response = await send("POST", path, { body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw errorOf(0, { error: "lost", message: "The connection was lost" });
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const { output, result, error } of lines.map((it) => JSON.parse(it))) {
      if (error) throw errorOf(error.code, error);
      if (result) return result;
      if (output) onOutput(output);
    }
  }
}

/** Not with `fetch`, which says nothing of how much it has sent. */
export function upload(path, query, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", urlOf(path, query));
    request.setRequestHeader("Authorization", `Bearer ${key()}`);
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / (total || 1));
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onload = () =>
      request.status === 204 ? resolve() : reject(errorOf(request.status, request.response));
    request.send(body);
  });
}

export function terminalSocket(handle) {
  const bytes = [...new TextEncoder().encode(key())];
  const hex = bytes.map((it) => it.toString(16).padStart(2, "0")).join("");
  const url = `${location.origin.replace("http", "ws")}/console/terminal/${handle}`;
  return new WebSocket(url, ["fumehood.terminal", `fumehood.key.${hex}`]);
}
