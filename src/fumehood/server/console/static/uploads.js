// Sending files to a sandbox, with a line for each that says how far it got.

import * as api from "./api.js";
import { ask, badge, button, fill, h, oneLine, size, toast, visible } from "./dom.js";

/** `files` is the route, and `refresh` is called once some may have arrived. */
export function uploader(files, refresh) {
  const element = h("div.card.cell", { hidden: true, role: "region", ariaLabel: "Uploads" });
  const lines = h("ul.uploads");
  let underWay = 0;

  /** Returns whether its name is another file's. Only the server knows: the listing may be old. */
  async function sendOne({ body, path, state }, replace) {
    const progress = h("progress", { max: 1, value: 0 });
    fill(state, progress);
    try {
      await api.upload(files, { path, replace }, body, (part) => (progress.value = part));
      fill(state, badge("arrived", "good"));
    } catch (error) {
      const isTaken = ["EEXIST", "EISDIR"].includes(error.kind);
      const there = isTaken && (await api.get(`${files}/stat`, { path }).catch(() => null));
      const isFolder = there?.kind === "folder";
      const cause = isFolder ? "a folder has this name; rename one" : "a file has this name";
      fill(state, badge("not sent", "bad"), " ", isTaken ? cause : visible(error.message));
      return isTaken && !isFolder;
    }
    return false;
  }

  async function sendAll(chosen, replace) {
    const taken = [];
    underWay++;
    for (const it of chosen) if (await sendOne(it, replace)) taken.push(it);
    underWay--;
    await refresh().catch(toast);
    if (!taken.length || replace) return;
    const names = h("p", taken.map((it) => oneLine(it.body.name)).join(", "));
    ask("Replace these files?", names, "Replace", () => sendAll(taken, true), "danger");
  }

  function send(chosen) {
    if (!underWay) fill(lines);
    for (const it of chosen) {
      it.state = h("span.wraps", badge("waiting"));
      const name = h("span.name", oneLine(it.body.name));
      lines.append(h("li.bar", name, h("small", size(it.body.size)), it.state));
    }
    element.hidden = false;
    return sendAll(chosen, false);
  }

  const dismiss = button("Dismiss", () => (element.hidden = true), "quiet");
  fill(element, h("div.bar", h("b", "Uploads"), h("div.bar.end", dismiss)), lines);
  return { element, send };
}
