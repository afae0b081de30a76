// Building the page. Strings only ever become text nodes.

export const $ = (selector) => document.querySelector(selector);

/** `h("td.number", {title: "..."}, ...children)`. Children that are null or false are left out. */
export function h(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) element[name] = value;
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((it) => it || it === 0));
  return element;
}

const UNSEEN = /[^\P{Cc}\t\n]|[\p{Cs}\p{Bidi_Control}\u200b\u2028\u2029\u2060\ufeff]/gu;
const spelled = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Spells out the characters with which text could hide or reorder itself. */
export const visible = (text) => text.replace(UNSEEN, spelled);
export const oneLine = (text) => visible(text).replace(/[\t\n]/g, spelled);

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const count = bytes / 1024 ** power;
  return `${+count.toFixed(count < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function when(time) {
  const date = new Date(typeof time === "number" ? time * 1000 : time);
  if (isNaN(date)) return "–";
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "medium" });
}

export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);
export const empty = (...text) => h("p.empty", ...text);
export const field = (label, control) => h("label", label, control);

export function table(heads, rows) {
  const head = h("thead", h("tr", heads.map((it) => h("th", { scope: "col" }, it))));
  return h("div.card.scrolls", { tabIndex: 0 }, h("table", head, h("tbody", rows)));
}

export const toast = (error) => announce(error.message, "failure");

export function announce(text, kind = "news") {
  const note = h(`p.toast.${kind}`, { onclick: () => note.remove() }, visible(text));
  $("#toasts").append(note);
  setTimeout(() => note.remove(), 8000);
}

/** Busy while `action` runs, and not disabled, which would lose the focus. */
export function button(label, action, kind = "plain") {
  const element = h(`button.${kind}`, { type: "button" }, label);
  element.onclick = async (event) => {
    // By a double click's second half, the button may mean the opposite, or be another.
    if (element.ariaBusy || element.ariaDisabled || event.detail > 1) return;
    element.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      toast(error);
    } finally {
      element.ariaBusy = null;
    }
  };
  return element;
}

/** A dialog that closes once `action` succeeds, and shows its error until then. */
export function ask(title, body, verb, action, kind = "primary") {
  const problem = h("p.problem", { role: "alert" });
  const cancel = button("Cancel", () => dialog.close());
  const confirm = h(`button.${kind}`, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.ariaBusy) return;
    confirm.ariaBusy = "true";
    try {
      await action();
      dialog.close();
    } catch (error) {
      if (dialog.open) fill(problem, visible(error.message));
      else toast(error);
    } finally {
      confirm.ariaBusy = null;
    }
  };
  const buttons = h("div.bar.end", cancel, confirm);
  const form = h("form", { onsubmit }, h("h2", title), body, problem, buttons);
  const dialog = h("dialog", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}

/** Calls `draw` only when its argument has changed, so that a poll leaves a selection alone. */
export function whenChanged(draw) {
  let last;
  return (data) => {
    if (last !== (last = JSON.stringify(data))) draw(data);
  };
}
