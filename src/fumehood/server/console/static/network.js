// The network's rules, and what the sandbox has tried to reach.

import * as api from "./api.js";
import { ask, badge, button, empty, fill, h, oneLine, table, when, whenChanged } from "./dom.js";
import { sparingly } from "./records.js";

const MOST_ROWS = 500;
const HEADS = ["Verdict", "Target", "Tries", "Last", "Reason", ""];
const LOOKUP = "The name was refused before the program said which port it wanted";

export function networkPanel(box) {
  const rules = h("div.bar");
  const log = h("div.stack");
  const only = h("input", { type: "checkbox", onchange: () => drawLog([only.checked, latest]) });
  let latest = { allow: [], attempts: [] };

  const drawRules = whenChanged(({ allow, deny }) =>
    fill(
      rules,
      h("span.muted", "Rules"),
      allow.length ? allow.map((it) => badge(`allow ${oneLine(it)}`, "good")) : badge("No network"),
      deny.map((it) => badge(`deny ${oneLine(it)}`, "bad")),
    ),
  );
  const drawLog = whenChanged(([deniedOnly, { attempts }]) => {
    const rows = attempts.filter((it) => !(deniedOnly && it.allowed)).reverse().map(row);
    const none = `No connection has been ${deniedOnly ? "denied" : "tried"}.`;
    fill(log, rows.length ? table(HEADS, rows) : empty(none));
  });

  function row({ allowed, target, count, first, last, reason, rule, within_ceiling }) {
    const isLookup = !target.includes(":");
    return h(
      "tr",
      h("td", allowed ? badge("allowed", "good") : badge("denied", "bad")),
      h("td.name", oneLine(target), isLookup && h("span.muted", { title: LOOKUP }, " (name lookup)")),
      h("td", `${count.toLocaleString()}×`),
      h("td.muted", h("time", { title: `First at ${when(first)}` }, when(last))),
      h("td.muted.wraps", oneLine(reason)),
      h("td.last", rule && remedy(rule, within_ceiling)),
    );
  }

  function remedy(rule, fits) {
    if (latest.allow.includes(rule)) return h("small", "Now allowed");
    if (!fits) return h("small", "Beyond this key's ceiling");
    const allow = async () => {
      const now = await api.get(`${box.path}/network`);
      await api.send("PATCH", box.path, { body: JSON.stringify({ allow: [...now.allow, rule] }) });
      await read();
    };
    // Asked, since the code decides which row is under the pointer.
    const warning = h("p", "The code can then send it anything that the sandbox holds.");
    const element = button("Allow", () => ask(`Allow ${oneLine(rule)}?`, warning, "Allow", allow));
    element.ariaLabel = `Allow ${oneLine(rule)}`;
    return element;
  }

  async function read() {
    const network = await api.get(`${box.path}/network`);
    const { attempts } = await api.get(`${box.path}/attempts`, { limit: MOST_ROWS });
    drawRules(network);
    drawLog([only.checked, (latest = { allow: network.allow, attempts })]);
  }

  const bar = h("div.bar", rules, h("label.bar.end", only, "Denied only"));
  return { element: h("div.panel", bar, log), poll: sparingly(read) };
}
