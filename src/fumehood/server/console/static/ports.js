// The ports on which the sandbox listens, and links to them. Each is an origin of its own.

import * as api from "./api.js";
import { badge, button, empty, fill, h, table, when, whenChanged } from "./dom.js";

const NONE = "Nothing is listening. Start a server in the terminal, and its port appears here.";
const ABOUT = "Open makes a link that lasts an hour, for anyone who has it. Close withdraws every link.";

export function portsPanel(box) {
  const list = h("div.stack");
  const links = new Map();

  const draw = whenChanged(([state, listening, published]) => {
    const ports = [...new Set([...listening, ...published])].sort((a, b) => a - b);
    const rows = ports.map((it) => row(it, listening.includes(it), published.includes(it)));
    if (rows.length) fill(list, table(["Port", "State", "Link", ""], rows), h("small", ABOUT));
    else fill(list, empty(state === "running" ? NONE : `This sandbox is ${state}.`));
  });

  function row(port, isListening, isPublished) {
    const link = isPublished && links.get(port);
    const opener = button("Open", () => publish(port));
    const closer = button("Close", () => api.remove(`${box.path}/ports/${port}`).then(poll));
    opener.ariaLabel = `Open ${port}`;
    closer.ariaLabel = `Close ${port}`;
    closer.ariaDisabled = isPublished ? null : "true";
    const away = link && { href: link.url, target: "_blank", rel: "noopener noreferrer" };
    return h(
      "tr",
      h("td", h("b", port)),
      h(
        "td",
        isListening ? badge("listening", "good") : badge("not listening"),
        isPublished && [" ", badge("published", "warn")],
      ),
      h("td.wraps", link && [h("a.away", away, link.origin), h("small", ` until ${when(link.expires)}`)]),
      h("td.last", opener, " ", closer),
    );
  }

  /** The row has the link too, for a browser that will not open a tab this late. */
  async function publish(port) {
    const link = await api.post(`${box.path}/ports`, { port });
    links.set(port, link);
    open(link.url, "_blank", "noopener,noreferrer");
    await poll();
  }

  async function poll() {
    const listening = box.state === "running" ? (await api.get(`${box.path}/listening`)).ports : [];
    draw([box.state, listening, (await api.get(`${box.path}/ports`)).ports, [...links.values()]]);
  }

  return { element: h("div.panel", list), show: poll, poll };
}
