// Code from sandboxes that the key in use does not have, so that it is not lost with them.

import { text } from "./displays.js";
import { button, fill, h, whenChanged } from "./dom.js";
import { idsOf, keep, recall } from "./kept.js";

export function strandedDrafts() {
  const element = h("section.stack.drafts");
  const drawAll = whenChanged((ids) => fill(element, ids.map(draftCard)));

  function draftCard(id) {
    const { name, code } = recall("draft", id);
    const discard = button("Discard", () => (keep("draft", id, null), it.remove()), "quiet");
    const title = h("div.bar", h("b", `Unsaved code from ${name}`), h("div.bar.end", discard));
    const it = code && h("div.card.cell", title, text(code));
    return it;
  }

  return { element, draw: (ids) => drawAll(idsOf("draft").filter((it) => !ids.includes(it))) };
}
