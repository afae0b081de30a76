// The audit trail.

import * as api from "./api.js";
import { text } from "./displays.js";
import { badge, button, empty, fill, h, oneLine, size, when, whenChanged } from "./dom.js";

const PAGE = 100;
const MOST_ROWS = 2000;
const NAME_LABEL = "fumehood.name=";
const CONTENT = { code: "Code", stdout: "Output", stderr: "Errors", value: "Value", error: "Raised" };

/** The server searches its log each time, so a long one is asked for less often. */
export function sparingly(read) {
  let next = 0;
  return async () => {
    const began = performance.now();
    if (began < next) return;
    await read();
    next = began + Math.min(10 * (performance.now() - began), 30_000);
  };
}

/** One sandbox's, or with no `box` the whole key's. */
export function auditPanel(box) {
  const list = h("div.card.records");
  const none = empty("Nothing has been recorded.");
  const older = button("Older records", async () => add(await read({ before: seqOf("last") }), true));
  const seqOf = (end) => list[`${end}Child`]?.seq;
  const read = async (query) =>
    (await api.get("audit", { limit: PAGE, ...(box && { sandbox: box.handle }), ...query })).records;
  const names = new Map();
  const scope = h("p.muted", { role: "note" });
  const drawScope = whenChanged((included) => fill(scope, leftOut(included)));

  // Rows are only added, so that one that is open stays so.
  function add(records, areOlder) {
    for (const { sandbox, labels } of records) {
      const label = labels?.find((it) => it.startsWith(NAME_LABEL));
      if (label) names.set(sandbox, label.slice(NAME_LABEL.length));
    }
    // A run's end has its outcome, and only its start has its code.
    const codeOf = ({ sandbox, run }) =>
      run && records.find((it) => it.sandbox === sandbox && it.run === run && it.code)?.code;
    const nameOf = ({ sandbox }) => names.get(sandbox) ?? sandbox?.slice(0, 8);
    const row = (it) => recordRow(it, !box && nameOf(it), codeOf(it));
    const isFull = records.length === PAGE;
    if (!areOlder && isFull && records[0].seq > seqOf("first")) fill(list); // Or there were a gap.
    if (areOlder || !list.firstChild) older.hidden = !isFull;
    if (areOlder) list.append(...records.filter((it) => it.seq < seqOf("last")).reverse().map(row));
    else list.prepend(...records.filter((it) => !(it.seq <= seqOf("first"))).reverse().map(row));
    while (!areOlder && list.children.length > MOST_ROWS) {
      list.lastChild.remove();
      older.hidden = false;
    }
    list.hidden = !list.firstChild;
    none.hidden = !list.hidden;
  }

  list.hidden = none.hidden = older.hidden = true;
  return {
    element: h("div.panel", scope, list, none, h("div.bar", older)),
    poll: sparingly(async () => {
      drawScope((await api.get("key")).audit_include);
      add(await read());
    }),
  };
}

function leftOut(included) {
  const missing = ["code", "output"].filter((it) => !included.includes(it));
  const typed = "What is typed in a terminal is never recorded as code.";
  if (!missing.length) return typed;
  return [
    `This server does not record the ${missing.join(" or the ")} of cells and commands. Start it with `,
    h("code", "--audit-include code,output"),
    ` to have both. ${typed}`,
  ];
}

function recordRow(record, sandbox, code) {
  const isBad = record.type === "denied" || record.ok === false || record.failure;
  const words = oneLine(gist(record, code).filter(Boolean).join(" · "));
  const summary = h(
    "summary",
    h("time.muted", when(record.time)),
    h("span", badge(record.type, isBad ? "bad" : "plain")),
    h("span.gist", sandbox && h("b", oneLine(sandbox)), words),
  );
  const content = Object.entries(CONTENT).map(([name, label]) => {
    const it = name === "code" ? code : record[name];
    return it && h("div.content", h("small", label), text(it));
  });
  const fields = JSON.stringify(record, (name, it) => (name in CONTENT ? undefined : it), 2);
  const rest = h("pre.muted", fields.split("\n").map(oneLine).join("\n"));
  return h("details", { seq: record.seq }, summary, content, rest);
}

function gist(it, code) {
  const seconds = it.duration != null && `${it.duration.toFixed(2)} s`;
  const run = `${it.kind === "cell" ? `${it.language} cell` : "command"} ${it.run}`;
  const source = code?.trim().replace(/\s*\n\s*/g, " ⏎ ").slice(0, 200);
  switch (it.type) {
    case "sandbox.started":
      return [it.backend, it.isolation, it.image];
    case "run.started":
      return [run, source ?? "code not recorded"];
    case "run.finished":
      return [run, outcomeOf(it), seconds, source];
    case "snapshot.taken":
      return [it.name ?? it.snapshot, size(it.size)];
    case "port.opened":
    case "port.closed":
      return [`port ${it.port}`];
    case "file.changed":
      return [it.action, it.path, it.size != null && size(it.size), it.failure];
    case "connection":
      return [`${it.host}:${it.port}`, it.method, it.path];
    case "policy.changed":
      return [`allow ${it.allow?.join(", ") || "nothing"}`];
    default:
      return [it.target, it.reason, it.count];
  }
}

function outcomeOf({ ok, status, exit_code, failure }) {
  if (ok) return "ok";
  return failure ?? (status === "exited" ? `failed with code ${exit_code}` : status.replaceAll("_", " "));
}
