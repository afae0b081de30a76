// A shell in xterm.js. terminal.py describes the messages.

import { terminalSocket } from "./api.js";
import { ask, button, fill, h, visible } from "./dom.js";
import { keyBar, scrollBySwipe } from "./touch.js";
import { FitAddon } from "./vendor/addon-fit.mjs";
import { Terminal } from "./vendor/xterm.mjs";

const MAX_MESSAGE = 16 << 10;

export function terminalPanel(box) {
  const screen = h("div.screen");
  const status = h("span.muted", { role: "status" });
  const again = button("Open shell", () => (connect(), terminal.focus()));
  const warning = h("p", "All that it started ends too.");
  const confirm = () => ask("End the shell?", warning, "End", () => send("end"), "danger");
  const end = button("End shell", confirm, "quiet");
  const fit = new FitAddon();
  const terminal = new Terminal({
    fontFamily: getComputedStyle(document.body).getPropertyValue("--mono"),
    fontSize: 13,
    scrollback: 5000,
    minimumContrastRatio: 4.5,
    theme: { background: "#0d1317", foreground: "#dbe4e8", cursor: "#4fd1bd" },
    // The sandbox chooses both a link's text and where it leads.
    linkHandler: { activate() {} },
  });
  const keys = keyBar(terminal);
  const foot = h("div.bar", status, h("div.bar.end", again, end));
  const element = h("div.panel.fills", h("div.well", screen), keys.element, foot);
  const resizes = new ResizeObserver(() => screen.clientHeight && fit.fit());
  let socket;
  let started;
  let early = [];
  let isLost = false;
  let isReplaying = false;

  function send(data) {
    if (socket.readyState === WebSocket.OPEN) socket.send(data);
    if (socket.readyState === WebSocket.CONNECTING) early.push(data);
  }

  function type(bytes) {
    for (let at = 0; at < bytes.length; at += MAX_MESSAGE) send(bytes.slice(at, at + MAX_MESSAGE));
  }

  /** Old output may ask the terminal questions, and the answers would now be taken as typed. */
  function onData(text) {
    if (!(isReplaying && text.startsWith("\x1b"))) type(new TextEncoder().encode(keys.modified(text)));
  }

  function connect() {
    let ending;
    socket?.close();
    const own = (socket = terminalSocket(box.handle));
    started = box.started;
    early = [`${terminal.rows} ${terminal.cols}`];
    isLost = false;
    isReplaying = again.hidden = end.hidden = true;
    fill(status, "Connecting…");
    own.binaryType = "arraybuffer";
    own.onopen = () => {
      terminal.reset();
      early.forEach(send);
      end.hidden = false;
      fill(status, h("span.wide", "Shift+Tab leaves the terminal. "), "The shell outlasts this page.");
    };
    own.onmessage = ({ data }) => {
      if (data === "live") terminal.write("", () => own === socket && (isReplaying = false));
      else if (typeof data === "string") ending = data;
      else terminal.write(new Uint8Array(data), () => own === socket && send("shown"));
    };
    own.onclose = () => {
      if (own !== socket) return;
      isLost = !ending;
      fill(status, isLost ? "Not connected; trying again." : `Closed: ${visible(ending)}.`);
      again.hidden = isLost;
      end.hidden = true;
    };
  }

  terminal.loadAddon(fit);
  scrollBySwipe(terminal, screen);
  terminal.attachCustomKeyEventHandler((event) => {
    const copies = event.ctrlKey && event.key === "c" && terminal.hasSelection();
    return !(copies || (event.shiftKey && event.key === "Tab"));
  });
  terminal.onData(onData);
  terminal.onBinary((text) => type(Uint8Array.from(text, (it) => it.charCodeAt(0))));
  terminal.onResize(({ rows, cols }) => socket && send(`${rows} ${cols}`));

  return {
    element,
    show() {
      if (!terminal.element) {
        terminal.open(screen);
        fit.fit();
        resizes.observe(screen);
      }
      if (started !== box.started) connect();
    },
    poll: async () => isLost && connect(),
    focus: () => terminal.focus(),
    close() {
      socket?.close();
      resizes.disconnect();
      terminal.dispose();
    },
  };
}
