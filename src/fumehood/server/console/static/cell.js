// One cell's card: its code, its output so far, and how it ended.

import { display, text } from "./displays.js";
import { badge, fill, h, oneLine, size } from "./dom.js";

export const INTERRUPTED = "interrupted";
const MOST_DISPLAYS = 50;

/** Its `draw` brings it up to date. */
export function card(cell) {
  const { code } = cell;
  const source = h("details", h("summary", h("code", code.trim().split("\n")[0])), text(code));
  const streams = { stdout: h("pre", { tabIndex: 0 }), stderr: h("pre.stderr", { tabIndex: 0 }) };
  const element = h("article.card.cell", source);
  const status = h("small", "Running…");
  element.append(status);
  element.draw = () => {
    for (const [name, pre] of Object.entries(streams).filter(([name]) => cell[name])) {
      const follows = pre.scrollTop + pre.clientHeight >= pre.scrollHeight - 4;
      if (!pre.parentNode) (name === "stdout" ? source : status.previousSibling).after(pre);
      fill(pre, text(cell[name]).textContent);
      if (follows) pre.scrollTop = pre.scrollHeight;
    }
    element.ariaBusy = cell.result || cell.failure ? null : "true";
    if (!element.ariaBusy) status.replaceWith(...ending(cell).filter(Boolean));
  };
  element.draw();
  return element;
}

function ending({ result, failure, isCut, isTrimmed }) {
  const notes = [isCut && "only the latest output is kept", isTrimmed && "displays not kept"];
  if (result) return outcome(result, notes);
  const verdict = failure === INTERRUPTED ? badge(INTERRUPTED, "warn") : badge("failed", "bad");
  return [failure !== INTERRUPTED && text(failure, "stderr"), h("div.bar", verdict, warnings(notes))];
}

const warnings = (notes) => notes.filter(Boolean).map((it) => badge(it, "warn"));

function outcome(result, more) {
  const { error, displays } = result;
  const denied = new Set(result.network.filter((it) => !it.allowed).map((it) => it.host));
  const failure = result.status === "exited" ? "failed" : result.status.replaceAll("_", " ");
  const notes = [
    result.limit && `hit ${result.limit}`,
    (result.truncated || displays.length > MOST_DISPLAYS) && "output cut short",
    result.state_lost && "variables lost",
    ...[...denied].slice(0, 5).map((host) => `denied ${oneLine(host)}`),
  ];
  return [
    ...displays.slice(0, MOST_DISPLAYS).map(display),
    displays.length ? value(result.value) : text(result.value),
    error && text(error.traceback || `${error.name}: ${error.message}`, "stderr"),
    h(
      "div.bar",
      result.ok ? badge("ok", "good") : badge(failure, "bad"),
      warnings([...notes, ...more]),
      h("small", `${result.duration.toFixed(2)} s`),
      result.peak_memory > 0 && h("small", size(result.peak_memory)),
    ),
  ];
}

/** Beside a display it is often the same thing again. */
const value = (content) => content && h("details", h("summary", "Value as text"), text(content));
