// Signing in, the list of sandboxes, and which page is shown.

import * as api from "./api.js";
import { $, ask, badge, empty, field, fill, h, size, whenChanged } from "./dom.js";
import { strandedDrafts } from "./drafts.js";
import { idsOf, keep } from "./kept.js";
import { auditPanel } from "./records.js";
import { TABS, sandboxPage } from "./sandbox.js";
import { cpuText, record, sparkline } from "./usage.js";

const POLL_SECONDS = 2;
const ANSWER_SECONDS = 5;
const NO_SUCH = "There is no such sandbox. It may have been destroyed.";
const THEMES = ["auto", "light", "dark"];

/** By name: the latest record, its samples of use, its row in the list, and its page if opened. */
const boxes = new Map();
const missing = empty();
const drafts = strandedDrafts();
let home;
let page;
let polls = 0;
let isLookingCloser = false;
/** What is wrong with the list, and with all else that is polled. */
const trouble = { list: null, rest: null };

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  fill($("#theme"), `Theme: ${theme}`);
  $("#theme").onclick = () => {
    const next = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    localStorage.setItem("fumehood.theme", next);
    setTheme(next);
  };
}

async function refresh() {
  const turn = ++polls;
  const records = [];
  for (let after = ""; after !== null; ) {
    const found = await api.get("sandboxes", { limit: 1000, after }, ANSWER_SECONDS);
    records.push(...found.sandboxes);
    after = found.next;
  }
  if (turn !== polls) return;
  const ids = new Set(records.map((it) => it.id));
  for (const [name, box] of boxes) {
    if (ids.has(box.id)) continue;
    boxes.delete(name);
    box.row.remove();
    box.page?.close();
  }
  for (const id of idsOf("cells")) if (!ids.has(id)) keep("cells", id, null);
  trouble.list = null;
  let previous;
  for (const found of records) {
    if (!boxes.has(found.name)) {
      const link = h("a", { href: `#/sandboxes/${found.name}` });
      const row = h("li", link);
      const handle = `id:${found.id}`; // Its name can pass to another while its page is open.
      boxes.set(found.name, { handle, path: `sandboxes/${handle}`, samples: [], link, row });
      previous ? previous.after(row) : $("#sandboxes").prepend(row);
    }
    const box = boxes.get(found.name);
    if (box.started !== found.started || found.state === "stopped") box.samples = [];
    previous = Object.assign(box, found).row;
  }
  draw();
}

/** The list asks no sandbox anything, so only the server's own trouble can delay it. */
async function poll() {
  if (!document.hidden || !polls) {
    try {
      await refresh();
      if (!isLookingCloser) lookCloser();
    } catch (error) {
      trouble.list = error;
      for (const box of boxes.values()) box.samples = [];
      draw();
    }
  }
  const waits = Object.values(trouble).map((it) => it?.retryAfter || 0);
  setTimeout(poll, Math.max(POLL_SECONDS, ...waits) * 1000);
}

async function lookCloser() {
  isLookingCloser = true;
  try {
    for (const [name, use] of Object.entries((await api.get("stats")).stats)) {
      if (boxes.has(name)) record(boxes.get(name).samples, use);
    }
    draw();
    await page?.poll();
    trouble.rest = null;
  } catch (error) {
    trouble.rest = error;
  }
  isLookingCloser = false;
  drawTrouble();
}

function drawTrouble() {
  const error = trouble.list ?? trouble.rest;
  const text = error ? `${error.message}; trying again` : "";
  if ($("#offline").title !== text) $("#offline").textContent = $("#offline").title = text;
  $("#offline").hidden = !error;
}

function draw() {
  const [, , name, tab] = location.hash.split("/");
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const box of boxes.values()) {
    const latest = box.samples.at(-1);
    box.shownState = trouble.list ? "unknown" : box.state;
    const isLive = box.shownState === "running" && latest;
    box.row.hidden = !box.name.toLowerCase().includes(wanted);
    box.link.ariaCurrent = box.name === name ? "page" : null;
    // The parts are kept, since a click is lost if its target goes between press and release.
    if (!box.link.firstChild) fill(box.link, h("i"), h("b", box.name), h("small"));
    const [dot, , use, line] = box.link.children;
    dot.className = `dot ${box.shownState}`;
    const cpu = latest?.cpu == null ? "" : `${cpuText(latest.cpu)} CPU · `;
    use.textContent = isLive ? cpu + size(latest.memory) : box.shownState;
    line?.remove();
    if (isLive) box.link.append(sparkline(box.samples, "cpu", 1));
  }
  drawTrouble();
  $("#none").hidden = Boolean(trouble.list || $("#sandboxes li:not([hidden])"));
  $("#none").textContent = boxes.size ? "No name matches." : "No sandboxes yet.";

  const box = boxes.get(name);
  const before = page;
  page = box ? (box.page ??= sandboxPage(box, refresh)) : name ? null : home;
  if (before !== page) before?.leave?.();
  const shown = page?.element ?? missing;
  missing.textContent = trouble.list ? "This sandbox's state is unknown." : NO_SUCH;
  if (!trouble.list) drafts.draw([...boxes.values()].map((it) => it.id));
  if (!shown.isConnected) $("main").append(shown);
  for (const element of $("main").children) element.hidden = element !== shown;
  drafts.element.hidden = Boolean(box);
  $("#home").ariaCurrent = name ? null : "page";
  $("#console").classList.toggle("inside", Boolean(name));
  document.title = box ? `${box.name} · fumehood` : "fumehood";
  box?.page.draw(tab);
}

function homePage() {
  const title = h("div.bar.title");
  const tiles = h("div.tiles");
  const audit = auditPanel();
  const drawKey = whenChanged(({ name, usage, quotas, allow }) => {
    const tile = (label, ...value) => h("div.card.tile", h("small", label), h("b", ...value));
    const quota = (label, kind) =>
      tile(label, usage[kind], h("span.muted", ` of ${quotas[`max_${kind}`].toLocaleString()}`));
    fill(title, h("h1", "Overview"), badge(`key: ${name}`));
    fill(
      tiles,
      quota("Running", "running"),
      quota("Stored", "sandboxes"),
      quota("Snapshots", "snapshots"),
      tile("Network ceiling", allow.join(", ") || "No network"),
    );
  });
  return {
    element: h("section.page", title, tiles, h("h2", "Audit trail"), audit.element),
    async poll() {
      drawKey(await api.get("key"));
      await audit.poll();
    },
  };
}

function create() {
  const input = (placeholder) => h("input", { placeholder, spellcheck: false });
  const name = input("Random if left empty");
  const given = {
    memory: input("Such as 1g"),
    cpus: input("Such as 2"),
    allow: input("Such as @pip, example.com"),
    snapshot: input("A name or id"),
  };
  const fields = [
    field("Name", name),
    h("div.pair", field("Memory", given.memory), field("CPUs", given.cpus)),
    field("Allowed hosts", given.allow),
    field("From a snapshot", given.snapshot),
    h("small", "Empty fields take the server's defaults."),
  ];
  ask("New sandbox", fields, "Create", async () => {
    const typed = Object.entries(given).map(([option, it]) => [option, it.value.trim()]);
    const options = Object.fromEntries(typed.filter(([, value]) => value));
    options.allow &&= options.allow.split(",").map((it) => it.trim()).filter(Boolean);
    const made = await api.post("sandboxes", { name: name.value.trim() || null, options });
    await refresh();
    location.hash = `#/sandboxes/${made.name}`;
  });
}

function moveInList(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [$("#filter"), ...document.querySelectorAll("#sandboxes li:not([hidden]) a")];
  if (event.key === "Enter" && event.target === stops[0]) stops[1]?.click();
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
}

function shortcut(event) {
  const isTyping = event.target.closest("input, textarea, select, dialog");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const tab = Object.keys(TABS)[event.key - 1];
  const action = {
    n: create,
    "/": () => $("#filter").focus(),
    "?": $("#help").onclick,
  }[event.key];
  if (action) action();
  else if (tab && page?.open) page.open(tab);
  else return;
  event.preventDefault();
}

function enter() {
  $("#sign-in").hidden = true;
  $("#console").hidden = $("#sign-out").hidden = false;
  home = homePage();
  $("main").append(drafts.element);
  $("#new").onclick = create;
  $("#filter").oninput = draw;
  $("nav").onkeydown = moveInList;
  addEventListener("keydown", shortcut);
  addEventListener("hashchange", () => {
    draw();
    page?.poll().catch(() => {}); // The next poll says what is wrong.
  });
  poll();
}

setTheme(localStorage.getItem("fumehood.theme") ?? "auto");
$("#help").onclick = () => $("#shortcuts").showModal();
$("#sign-out").onclick = api.signOut;
$("#sign-in").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await api.signIn($("#key").value.trim());
    $("#key").value = "";
    if (!home) enter();
  } catch (error) {
    fill($("#sign-in .problem"), error.message);
  }
};
if (api.key()) {
  enter();
} else {
  fill($("#sign-in .problem"), api.takeReason());
  $("#sign-in").hidden = false;
  $("#key").focus();
}
