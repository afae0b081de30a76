// Cells in the sandbox's interpreter, newest first.

import * as api from "./api.js";
import { INTERRUPTED, card } from "./cell.js";
import { MAX_TEXT } from "./displays.js";
import { button, empty, h } from "./dom.js";
import { keep, recall } from "./kept.js";

const KEPT = 20;
/** Characters of a sandbox's cells that outlast a reload. A browser stores about five million. */
const MAX_STORED = 2 << 20;
const DRAW_MILLISECONDS = 100;
const LANGUAGES = { python: "Python", javascript: "JavaScript", bash: "Bash" };

export function codePanel(box) {
  const choices = Object.entries(LANGUAGES).map(([value, it]) => h("option", { value }, it));
  const language = h("select", { ariaLabel: "Language" }, choices);
  const editor = h("textarea", { ariaLabel: "Code", spellcheck: false, rows: 5 });
  const limit = h("input.short", { spellcheck: false, title: "Such as 90, 5m or none" });
  const hint = empty("Output, tables and charts appear here. Variables last from run to run.");
  /** Each has `code`, `stdout` and `stderr`, and at its end a `result` or a `failure`. */
  const cells = recall("cells", box.id) ?? [];
  const list = h("div.stack", { ariaLive: "polite" }, cells.length ? cells.map(card) : hint);
  const run = button("Run", runCell, "primary");
  const interrupt = button("Interrupt", () => running.abort());
  let running;

  async function runCell() {
    const code = editor.value;
    if (!code.trim()) return editor.focus();
    const cell = { code, stdout: "", stderr: "" };
    const element = card(cell);
    hint.remove();
    list.prepend(element);
    list.children[KEPT]?.remove();
    cells.unshift(cell);
    cells.splice(KEPT);
    running = new AbortController();
    interrupt.ariaDisabled = null;
    let timer;
    const onOutput = ({ stream, text }) => {
      cell.isCut ||= cell[stream].length + text.length > MAX_TEXT;
      cell[stream] = (cell[stream] + text).slice(-MAX_TEXT);
      timer ??= setTimeout(() => ((timer = null), element.draw()), DRAW_MILLISECONDS);
    };
    try {
      const asked = { code, language: language.value, timeout: limit.value.trim() || null };
      const result = await api.stream(`${box.path}/run/stream`, asked, running.signal, onOutput);
      cell.result = { ...result, stdout: null, stderr: null, stdout_base64: null, stderr_base64: null };
    } catch (error) {
      // The server interrupts a cell whose client has gone, as it has in a reload.
      cell.failure = running.signal.aborted || error.kind === "lost" ? INTERRUPTED : error.message;
    }
    clearTimeout(timer);
    interrupt.ariaDisabled = "true";
    element.draw();
    keepCells(box.id, cells);
  }

  function keepDraft() {
    const draft = { name: box.name, code: editor.value, language: language.value, limit: limit.value };
    keep("draft", box.id, draft.code || draft.limit ? draft : null);
  }

  const draft = recall("draft", box.id);
  if (draft) [editor.value, language.value, limit.value] = [draft.code, draft.language, draft.limit];
  const onLeaving = () => keepCells(box.id, cells);
  addEventListener("pagehide", onLeaving);
  interrupt.ariaDisabled = "true";
  editor.placeholder = "print(6 * 7)";
  editor.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    run.click();
  };
  run.title = "Ctrl+Enter";
  const bar = h("div.bar", run, interrupt, language, h("label.bar.muted", "Time limit", limit));
  return {
    element: h("div.panel.split", h("div.stack.editor", { oninput: keepDraft }, editor, bar), list),
    focus: () => editor.focus(),
    async poll() {
      if (box.limits) limit.placeholder = box.limits.timeout ? `${box.limits.timeout}s` : "none";
    },
    close() {
      removeEventListener("pagehide", onLeaving);
      running?.abort();
    },
  };
}

/** As many of the newest as there is room for. A display too large to store is left out. */
function keepCells(id, cells) {
  if (!api.key()) return;
  const stored = [];
  let room = MAX_STORED;
  for (let cell of cells) {
    if (!cell.result && !cell.failure) cell = { ...cell, failure: INTERRUPTED };
    if (cell.result && JSON.stringify(cell).length > room) {
      cell = { ...cell, result: { ...cell.result, displays: [], network: [] }, isTrimmed: true };
    }
    if ((room -= JSON.stringify(cell).length) < 0) break;
    stored.push(cell);
  }
  while (!keep("cells", id, stored) && stored.length) stored.pop();
}
