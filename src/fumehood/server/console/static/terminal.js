// A shell in xterm.js. terminal.py describes the messages.

import { terminalSocket } from "./api.js";
import { button, fill, h, visible } from "./dom.js";
import { FitAddon } from "./vendor/addon-fit.mjs";
import { Terminal } from "./vendor/xterm.mjs";

const MAX_MESSAGE = 16 << 10;

export function terminalPanel(box) {
  const screen = h("div.screen");
  const status = h("span.muted", { role: "status" });
  const again = button("New shell", () => (connect(), terminal.focus()));
  const element = h("div.panel.fills", h("div.well", screen), h("div.bar", status, again));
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
  const resizes = new ResizeObserver(() => screen.clientHeight && fit.fit());
  let socket;
  let started;
  let early = [];

  function send(data) {
    if (socket.readyState === WebSocket.OPEN) socket.send(data);
    if (socket.readyState === WebSocket.CONNECTING) early.push(data);
  }

  function type(bytes) {
    for (let at = 0; at < bytes.length; at += MAX_MESSAGE) send(bytes.slice(at, at + MAX_MESSAGE));
  }

  function connect() {
    let ending = "the connection was lost";
    socket?.close();
    const own = (socket = terminalSocket(box.handle));
    started = box.started;
    early = [`${terminal.rows} ${terminal.cols}`];
    again.hidden = true;
    terminal.reset();
    fill(status, "Connecting…");
    own.binaryType = "arraybuffer";
    own.onopen = () => {
      early.forEach(send);
      fill(status, "Shift+Tab leaves the terminal. The shell ends when this page closes.");
    };
    own.onmessage = ({ data }) => {
      if (typeof data === "string") ending = data;
      else terminal.write(new Uint8Array(data), () => own === socket && send("shown"));
    };
    own.onclose = () => {
      if (own !== socket) return;
      fill(status, `Closed: ${visible(ending)}.`);
      again.hidden = false;
    };
  }

  terminal.loadAddon(fit);
  terminal.attachCustomKeyEventHandler((event) => {
    const copies = event.ctrlKey && event.key === "c" && terminal.hasSelection();
    return !(copies || (event.shiftKey && event.key === "Tab"));
  });
  terminal.onData((text) => type(new TextEncoder().encode(text)));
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
    focus: () => terminal.focus(),
    close() {
      socket?.close();
      resizes.disconnect();
      terminal.dispose();
    },
  };
}
