// The JSON API. The key is in this tab's session storage, and travels only in headers.

const STORED = "fumehood.key";

export const key = () => sessionStorage.getItem(STORED);

export async function signIn(secret) {
  if (!/^[ -~]+$/.test(secret)) throw new Error("That is not a key; copy it again.");
  await send("GET", "key", { secret });
  sessionStorage.setItem(STORED, secret);
}

/** The reload ends every terminal, and forgets all that was shown. */
export function signOut() {
  sessionStorage.removeItem(STORED);
  location.reload();
}

export async function send(method, path, { query = {}, body, secret, signal } = {}) {
  const url = `/v1/${path}?${new URLSearchParams(query)}`;
  const headers = { Authorization: `Bearer ${secret ?? key()}` };
  let response;
  try {
    response = await fetch(url, { method, headers, body, signal, redirect: "error" });
  } catch {
    throw new Error(signal?.aborted ? "Stopped" : "The server cannot be reached");
  }
  if (response.ok) return response;
  if (response.status === 401) {
    if (secret) throw new Error("The key is unknown, or was revoked.");
    signOut();
  }
  const refusal = await response.json().catch(() => ({}));
  const error = new Error(refusal.message ?? `The server answered ${response.status}`);
  throw Object.assign(error, { kind: refusal.error, retryAfter: +response.headers.get("Retry-After") });
}

export const get = async (path, query) => (await send("GET", path, { query })).json();
export const remove = (path, query) => send("DELETE", path, { query });

export async function post(path, body = {}, signal) {
  return (await send("POST", path, { body: JSON.stringify(body), signal })).json();
}

export function terminalSocket(handle) {
  const bytes = [...new TextEncoder().encode(key())];
  const hex = bytes.map((it) => it.toString(16).padStart(2, "0")).join("");
  const url = `${location.origin.replace("http", "ws")}/console/terminal/${handle}`;
  return new WebSocket(url, ["fumehood.terminal", `fumehood.key.${hex}`]);
}
