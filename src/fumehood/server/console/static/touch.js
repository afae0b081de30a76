// A terminal on a phone: the keys that its keyboard lacks, and scrolling by a swipe.

import { h } from "./dom.js";

const ARROWS = { "←": ["Left", "D"], "↓": ["Down", "B"], "↑": ["Up", "A"], "→": ["Right", "C"] };

const arrow = (terminal, letter) =>
  `\x1b${terminal.modes.applicationCursorKeysMode ? "O" : "["}${letter}`;

/** All that is typed must pass `modified`, since Ctrl holds for the next key. */
export function keyBar(terminal) {
  const key = (label, ariaLabel, onclick) => h("button", { type: "button", ariaLabel, onclick }, label);
  const types = (label, name, text) => key(label, name, () => terminal.input(text()));
  const hold = (isHeld) => (control.ariaPressed = `${isHeld}`);
  const control = key("Ctrl", null, () => (hold(control.ariaPressed !== "true"), terminal.focus()));
  hold(false);
  const element = h(
    "div.keys",
    // The terminal keeps the focus, or the phone would put its keyboard away.
    { role: "group", ariaLabel: "Keys", onmousedown: (event) => event.preventDefault() },
    types("Esc", null, () => "\x1b"),
    types("Tab", null, () => "\t"),
    control,
    types("^C", "Ctrl+C", () => "\x03"),
    Object.entries(ARROWS).map(([label, [name, it]]) => types(label, name, () => arrow(terminal, it))),
  );
  function modified(text) {
    if (control.ariaPressed !== "true") return text;
    hold(false);
    return /^[@-_a-z ]$/.test(text) ? String.fromCharCode(text.charCodeAt(0) & 31) : text;
  }
  return { element, modified };
}

/** A program that fills the screen has no lines above it, and gets arrow keys as from a wheel. */
export function scrollBySwipe(terminal, screen) {
  let from;
  screen.onpointerdown = (event) => (from = event.clientY);
  screen.onpointermove = (event) => {
    if (event.pointerType !== "touch" || !event.isPrimary) return;
    const height = screen.clientHeight / terminal.rows;
    const lines = Math.trunc((from - event.clientY) / height);
    if (!lines) return;
    from -= lines * height;
    if (terminal.buffer.active.type === "normal") terminal.scrollLines(lines);
    else terminal.input(arrow(terminal, lines < 0 ? "A" : "B").repeat(Math.abs(lines)));
  };
}
