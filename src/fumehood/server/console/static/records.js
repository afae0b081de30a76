// What has happened: connections, and the audit trail.

import * as api from "./api.js";
import { badge, button, empty, fill, h, oneLine, size, table, when, whenChanged } from "./dom.js";

const PAGE = 100;
const NAME_LABEL = "fumehood.name=";
const MOST_CONNECTIONS = 500;

export function networkPanel(box) {
  const rules = h("div.bar");
  const log = h("div.stack");
  const only = h("input", { type: "checkbox", onchange: () => drawLog([only.checked, latest]) });
  let latest = [];

  const drawRules = whenChanged(({ allow, deny }) =>
    fill(
      rules,
      h("span.muted", "Rules"),
      allow.length ? allow.map((it) => badge(`allow ${oneLine(it)}`, "good")) : badge("No network"),
      deny.map((it) => badge(`deny ${oneLine(it)}`, "bad")),
    ),
  );
  const drawLog = whenChanged(([deniedOnly, connections]) => {
    const rows = connections
      .filter((it) => !(deniedOnly && it.allowed))
      .reverse()
      .map((it) =>
        h(
          "tr",
          h("td", it.allowed ? badge("allowed", "good") : badge("denied", "bad")),
          h("td.name", oneLine(`${it.host}:${it.port}`)),
          h("td.name", it.method && oneLine(`${it.method} ${it.path ?? ""}`)),
          h("td.muted.wraps", oneLine(it.reason)),
        ),
      );
    const none = `No connection has been ${deniedOnly ? "denied" : "tried"} since its start.`;
    fill(log, rows.length ? table(["Verdict", "Host", "Request", "Reason"], rows) : empty(none));
  });

  async function poll() {
    drawRules(await api.get(`${box.path}/network`));
    latest = (await api.get(`${box.path}/connections`, { limit: MOST_CONNECTIONS })).connections;
    drawLog([only.checked, latest]);
  }

  const bar = h("div.bar", rules, h("label.bar.end", only, "Denied only"));
  return { element: h("div.panel", bar, log), poll };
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
  let nextPoll = 0;

  // Rows are only added, so that one that is open stays so.
  function add(records, areOlder) {
    for (const { sandbox, labels } of records) {
      const label = labels?.find((it) => it.startsWith(NAME_LABEL));
      if (label) names.set(sandbox, label.slice(NAME_LABEL.length));
    }
    const row = (it) => recordRow(it, !box && (names.get(it.sandbox) ?? it.sandbox?.slice(0, 8)));
    const isFull = records.length === PAGE;
    if (!areOlder && isFull && records[0].seq > seqOf("first")) fill(list); // Or there were a gap.
    if (areOlder || !list.firstChild) older.hidden = !isFull;
    if (areOlder) list.append(...records.filter((it) => it.seq < seqOf("last")).reverse().map(row));
    else list.prepend(...records.filter((it) => !(it.seq <= seqOf("first"))).reverse().map(row));
    list.hidden = !list.firstChild;
    none.hidden = !list.hidden;
  }

  list.hidden = none.hidden = older.hidden = true;
  return {
    element: h("div.panel", list, none, h("div.bar", older)),
    // The server searches its log each time, so a long one is asked for less often.
    async poll() {
      const began = performance.now();
      if (began < nextPoll) return;
      add(await read());
      nextPoll = began + 10 * (performance.now() - began);
    },
  };
}

function recordRow(record, sandbox) {
  const isBad = record.type === "denied" || record.ok === false || record.failure;
  const summary = h(
    "summary",
    h("time.muted", when(record.time)),
    h("span", badge(record.type, isBad ? "bad" : "plain")),
    h("span.gist", sandbox && h("b", oneLine(sandbox)), oneLine(gist(record).filter(Boolean).join(" · "))),
  );
  const whole = JSON.stringify(record, null, 2).split("\n").map(oneLine).join("\n");
  return h("details", { seq: record.seq }, summary, h("pre", whole));
}

function gist(it) {
  const seconds = it.duration != null && `${it.duration.toFixed(2)} s`;
  switch (it.type) {
    case "sandbox.started":
      return [it.backend, it.isolation, it.image];
    case "run.started":
      return [it.kind, it.language, it.code?.slice(0, 200)];
    case "run.finished":
      return [it.kind, it.status, it.exit_code != null && `code ${it.exit_code}`, seconds];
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
