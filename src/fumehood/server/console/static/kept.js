// What outlasts a reload: each sandbox's cells and the code in its editor, in this tab's storage.

const PREFIX = "fumehood.";

export function recall(kind, id) {
  return JSON.parse(sessionStorage.getItem(`${PREFIX}${kind}.${id}`));
}

/** Null forgets it. Returns whether the browser had room. */
export function keep(kind, id, value) {
  const name = `${PREFIX}${kind}.${id}`;
  try {
    if (value === null) sessionStorage.removeItem(name);
    else sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function idsOf(kind) {
  const start = `${PREFIX}${kind}.`;
  const names = Object.keys(sessionStorage).filter((it) => it.startsWith(start));
  return names.map((it) => it.slice(start.length));
}
