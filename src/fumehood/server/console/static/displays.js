// What a sandbox showed: a picture in an `img`, HTML in a sandboxed frame, and the rest as text.

import { button, h, visible } from "./dom.js";

export const MAX_TEXT = 256 << 10;
const MAX_HTML = 2 << 20;
const PICTURES = ["png", "jpeg", "gif", "webp", "svg+xml"].map((it) => `image/${it}`);
const COLOURS = /\x1b\[[0-9;]*m/g;
const KEPT = new Set(
  `b blockquote br caption code col colgroup dd del details div dl dt em figcaption figure h1 h2 h3
  h4 h5 h6 hr i ins li mark ol p pre s small span strong sub summary sup table tbody td tfoot th
  thead tr u ul`.split(/\s+/),
);
// A form's fields can stand in for its properties, `localName` among them.
const DROPPED = new Set(["script", "title", "noscript", "iframe", "form"]);
const ATTRIBUTES = ["class", "id", "style", "colspan", "rowspan", "open"];
const FRAME_STYLE = `
  body { margin: 8px; font: 13px/20px system-ui, sans-serif; color: #17232a; background: #fff }
  table { border-collapse: collapse } img { max-width: 100% }
  th, td { padding: 4px 12px; border-bottom: 1px solid #dfe5e8; text-align: right }`;

const policy = window.trustedTypes?.createPolicy("display", { createHTML: (it) => it });
const markup = (text) => policy?.createHTML(text) ?? text;

export function text(content, kind = "plain") {
  if (!content) return null;
  const shown = content.slice(0, MAX_TEXT).replace(COLOURS, "").replace(/\r\n?/g, "\n");
  const rest = content.length > MAX_TEXT && h("span.muted", "\n… the rest is not shown");
  return h(`pre.${kind}`, { tabIndex: 0 }, visible(shown), rest);
}

/** A data URL, since a blob's would have the console's origin if it were opened in a tab. */
export function picture(mime, data) {
  const element = h("img.picture", { alt: "A picture from the sandbox" });
  const reader = new FileReader();
  reader.onload = () => (element.src = reader.result);
  reader.readAsDataURL(new Blob([data], { type: mime }));
  return element;
}

export function save(data, name) {
  const href = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}

export function display({ mime, data, base64 }) {
  const bytes = base64 != null && Uint8Array.from(atob(base64), (it) => it.charCodeAt(0));
  if (PICTURES.includes(mime)) return picture(mime, bytes || data);
  if (bytes) {
    const name = mime === "application/pdf" ? "display.pdf" : "display.bin";
    return button(`Download ${name}`, () => save(bytes, name));
  }
  return mime === "text/html" && data.length <= MAX_HTML ? frame(data) : text(data);
}

/**
 * The frame runs no script and has no origin, and the page's policy lets it load nothing. That
 * still leaves `preconnect` and the like, which could carry data out in a host's name. So the
 * markup is also written anew, from tags that name no address.
 */
function frame(html) {
  const parsed = new DOMParser().parseFromString(markup(html), "text/html");
  const body = parsed.createElement("div");
  copyInto(body, parsed.documentElement);
  const element = h("iframe", { title: "HTML from the sandbox", sandbox: "" });
  element.srcdoc = markup(`<!doctype html><style>${FRAME_STYLE}</style>${body.innerHTML}`);
  // A frame with no origin cannot be measured.
  const lines = body.querySelectorAll("tr, p, li, br, h1, h2, h3").length;
  const height = body.querySelector("img") ? 400 : Math.min(Math.max(lines * 29 + 24, 64), 400);
  const wrapper = h("div.frame", element);
  wrapper.style.height = `${height}px`;
  return wrapper;
}

function copyInto(target, source) {
  const make = (tag) => target.appendChild(target.ownerDocument.createElement(tag));
  for (const node of source.childNodes) {
    const tag = node instanceof HTMLFormElement ? "form" : node.localName;
    if (node.nodeType === Node.TEXT_NODE) {
      target.append(node.data);
    } else if (tag === "svg") {
      const drawing = new XMLSerializer().serializeToString(node).toWellFormed();
      make("img").src = `data:image/svg+xml,${encodeURIComponent(drawing)}`;
    } else if (!(node instanceof HTMLElement) || DROPPED.has(tag)) {
      continue;
    } else if (tag === "style") {
      make("style").textContent = node.textContent.replaceAll("<", "\\3c ");
    } else if (tag === "img") {
      if (node.src.startsWith("data:image/")) make("img").src = node.src;
    } else if (KEPT.has(tag)) {
      const copy = make(tag);
      for (const name of ATTRIBUTES.filter((it) => node.hasAttribute(it))) {
        copy.setAttribute(name, node.getAttribute(name));
      }
      copyInto(copy, node);
    } else {
      copyInto(target, node);
    }
  }
}
