// One sandbox's page. It is kept while others are shown.

import * as api from "./api.js";
import { changesPanel } from "./changes.js";
import { codePanel } from "./code.js";
import { announce, ask, badge, button, empty, field, fill, h, size, toast } from "./dom.js";
import { visible, whenChanged } from "./dom.js";
import { filesPanel } from "./files.js";
import { keep } from "./kept.js";
import { networkPanel } from "./network.js";
import { portsPanel } from "./ports.js";
import { auditPanel } from "./records.js";
import { terminalPanel } from "./terminal.js";
import { cpuText, sparkline } from "./usage.js";

/** `make(box)` gives an `element`, and may give `show`, `focus`, `poll` and `close`. */
export const TABS = {
  terminal: { label: "Terminal", make: terminalPanel, needsRunning: true },
  files: { label: "Files", make: filesPanel, needsRunning: true },
  code: { label: "Code", make: codePanel, needsRunning: true },
  ports: { label: "Ports", make: portsPanel },
  changes: { label: "Changes", make: changesPanel },
  network: { label: "Network", make: networkPanel },
  audit: { label: "Audit", make: auditPanel },
};
const TONES = { running: "good", paused: "warn", stopped: "plain", unknown: "bad" };
const NEXT_STEP = { running: "Pause", paused: "Resume", stopped: "Start" };

export function sandboxPage(box, refresh) {
  const names = Object.keys(TABS);
  const panels = {};
  let current = names[0];
  let shown;
  let details;

  const step = async (verb) => {
    await api.post(`${box.path}/${verb.toLowerCase()}`);
    await refresh();
  };
  const destroy = async () => {
    await api.remove(box.path);
    keep("draft", box.id, null);
    location.hash = "#/";
    await refresh();
  };
  const warning = h("p", "Its processes end and its files are removed. Its snapshots stay.");
  const snapshot = () =>
    askName("Snapshot", "A copy of its files, to start from or to compare with.", async (name) => {
      const taken = await api.post(`${box.path}/snapshots`, { name });
      announce(`The snapshot ${taken.name ?? taken.id} is taken: ${size(taken.size)}.`);
      if (current === "changes") await shown?.show();
    });
  const fork = () =>
    askName("Fork", "A new sandbox, with these options and a copy of its files.", async (name) => {
      const made = await api.post(`${box.path}/fork`, { name });
      await refresh();
      location.hash = `#/sandboxes/${made.name}`;
    });
  const toggle = button("", () => step(NEXT_STEP[box.state]), "toggle");
  const stop = button("Stop", () => step("stop"));
  const confirm = () => ask(`Destroy ${box.name}?`, warning, "Destroy", destroy, "danger");
  const actions = h(
    "div.bar.end.actions",
    toggle,
    stop,
    button("Snapshot", snapshot),
    button("Fork", fork),
    button("Destroy", confirm, "wary"),
  );
  const facts = h("div.bar");
  const warnings = h("p.problem");
  const tiles = h("div.tiles");
  const resting = empty();
  const body = h("div.panels", { role: "tabpanel" }, resting);

  const tabs = names.map((name) =>
    h("button", { role: "tab", onclick: () => open(name, true) }, TABS[name].label),
  );
  const onkeydown = (event) => {
    const at = names.indexOf(current);
    const to = { ArrowLeft: at - 1, ArrowRight: (at + 1) % names.length, Home: 0, End: -1 };
    if (!(event.key in to)) return;
    event.preventDefault();
    open(names.at(to[event.key]));
  };
  const element = h(
    "section.page",
    h("a.back", { href: "#/" }, "← Sandboxes"),
    h("div.bar.title", h("h1", box.name), facts, actions),
    warnings,
    tiles,
    h("div.tabs", { role: "tablist", onkeydown }, tabs),
    body,
  );

  function askName(verb, meaning, action) {
    const name = h("input", { placeholder: "Optional", spellcheck: false });
    const body = [h("p.muted", meaning), field("Name", name)];
    ask(`${verb} ${box.name}`, body, verb, () => action(name.value.trim() || null));
  }

  function open(name, entering) {
    location.replace(`#/sandboxes/${box.name}/${name}`);
    draw(name);
    tabs[names.indexOf(name)].focus();
    if (entering) shown?.focus?.();
  }

  const describe = whenChanged(async ([state]) => {
    if (state === "unknown") return;
    details = await api.get(box.path).catch(toast);
    box.limits = details?.limits;
    drawFacts([box.shownState, box.reason, details]);
  });
  const drawFacts = whenChanged(([shownState, reason]) => {
    const { state } = box;
    const labels = Object.entries(box.labels).map(([name, it]) => badge(visible(`${name}=${it}`)));
    const boundary = [box.backend, details?.isolation].filter(Boolean).join(" · ");
    fill(facts, badge(shownState, TONES[shownState]), badge(boundary), labels);
    fill(warnings, details?.warnings.join("\n"));
    fill(toggle, NEXT_STEP[state]);
    const tense = shownState === state ? "is" : "was";
    fill(resting, `This sandbox ${tense} ${state}${reason ? ` (${visible(reason)})` : ""}.`);
    resting.append(` ${NEXT_STEP[state]} it to go on.`);
    // It keeps its place, so that no other button slides under the pointer.
    stop.ariaDisabled = state === "stopped" ? "true" : null;
  });

  function drawUse() {
    const latest = box.samples.at(-1) ?? {};
    const { cpus, memory, pids } = details?.limits ?? {};
    const tile = (label, name, most, text) =>
      h(
        "div.card.tile",
        { role: "group", ariaLabel: label },
        h("small", label),
        h("b", text(latest[name]), most && h("span.muted", ` of ${text(most)}`)),
        sparkline(box.samples, name, name === "cpu" ? most || 1 : 1.5 * latest[name]),
      );
    fill(
      tiles,
      tile("CPU", "cpu", cpus, cpuText),
      tile("Memory", "memory", memory, size),
      tile("Processes", "processes", pids, (it) => `${it ?? "–"}`),
    );
  }

  function draw(name) {
    if (names.includes(name)) current = name;
    describe([box.shownState, box.started]);
    drawFacts([box.shownState, box.reason, details]);
    drawUse();
    tabs.forEach((tab, place) => {
      tab.ariaSelected = `${names[place] === current}`;
      tab.tabIndex = names[place] === current ? 0 : -1;
    });
    const { label, make, needsRunning } = TABS[current];
    const panel = needsRunning && box.state !== "running" ? null : (panels[current] ??= make(box));
    body.ariaLabel = label;
    if (panel && !panel.element.isConnected) body.append(panel.element);
    for (const child of body.children) child.hidden = child !== (panel?.element ?? resting);
    if (shown !== (shown = panel)) panel?.show?.()?.catch(toast);
  }

  return {
    element,
    draw,
    open,
    leave: () => (shown = null),
    poll: async () => shown?.poll?.(),
    close() {
      for (const panel of Object.values(panels)) panel.close?.();
      element.remove();
    },
  };
}
