// The file browser.

import * as api from "./api.js";
import { MAX_TEXT, picture, save, text } from "./displays.js";
import { ask, button, empty, field, fill, h, oneLine, size, table, when } from "./dom.js";
import { uploader } from "./uploads.js";

const MOST_ENTRIES = 1000;
const GONE = ["ENOENT", "ENOTDIR"];
const MAX_PICTURE = 16 << 20;
const PICTURES = new Map(
  Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp", svg: "svg+xml" }),
);

const nameOf = (path) => path.split("/").at(-1);
const parentOf = (path) => path.slice(0, path.lastIndexOf("/")) || "/";

export function filesPanel(box) {
  const files = `${box.path}/files`;
  const trail = h("div.trail", { role: "group", ariaLabel: "Path" });
  const listing = h("div.stack");
  const preview = h("div.card.cell", { hidden: true, role: "region", ariaLabel: "Preview" });
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  let folder = "/workspace";
  let previewed;
  let turn = 0;

  const inFolder = (name) => `${folder.replace(/\/$/, "")}/${name}`;
  const read = async (query) => (await api.send("GET", files, { query })).arrayBuffer();

  /** The listing and the preview, as they are now. */
  async function refresh() {
    await list(folder);
    if (!preview.hidden) await open(previewed);
  }

  /** In place of a folder that has gone, the nearest above it. */
  async function list(path) {
    const own = ++turn;
    let found;
    try {
      found = await api.get(`${files}/list`, { path, limit: MOST_ENTRIES });
    } catch (error) {
      if (!GONE.includes(error.kind) || path === "/") throw error;
      return own === turn && list(parentOf(path));
    }
    if (own !== turn) return;
    const hadFocus = [listing, trail].some((it) => it.contains(document.activeElement));
    if (path !== folder) preview.hidden = true;
    folder = path;
    const entries = found.entries.sort((a, b) => (b.kind === "folder") - (a.kind === "folder"));
    const parts = folder.split("/").filter(Boolean);
    const crumb = (label, depth) =>
      button(oneLine(label), () => list(`/${parts.slice(0, depth).join("/")}`), "link");
    fill(trail, crumb("/", 0), parts.map((it, place) => crumb(`${it}/`, place + 1)));
    fill(
      listing,
      entries.length
        ? table(["Name", "Size", "Modified", ""], entries.map(row))
        : empty("This folder is empty."),
      found.truncated && h("small", `Only ${MOST_ENTRIES} entries are shown.`),
    );
    if (hadFocus) (listing.querySelector("button") ?? trail.lastChild).focus();
  }

  function row(entry) {
    const name = oneLine(nameOf(entry.path));
    const label = entry.kind === "folder" ? `${name}/` : name;
    // A URL would turn a stray byte into U+FFFD, which could be another file's name.
    const canName = entry.path.isWellFormed();
    const remove = button("Delete", () => confirmRemoval(entry, name), "quiet");
    remove.ariaLabel = `Delete ${name}`;
    return h(
      "tr",
      h(
        "td.name",
        canName ? button(label, () => open(entry.path, true), `link.${entry.kind}`) : label,
        entry.target && h("span.muted", ` → ${oneLine(entry.target)}`),
      ),
      h("td.muted", entry.kind === "file" && size(entry.size)),
      h("td.muted", when(entry.modified)),
      h("td.last", canName && remove),
    );
  }

  async function open(path, isChosen) {
    const entry = await api.get(`${files}/stat`, { path }).catch(async (error) => {
      preview.hidden = true;
      if (isChosen) await list(folder);
      if (isChosen || !GONE.includes(error.kind)) throw error;
    });
    if (entry?.kind === "folder" && isChosen) return list(path);
    if (!entry || entry.kind === "folder") return (preview.hidden = true);
    const own = ++turn;
    const format = entry.size <= MAX_PICTURE && PICTURES.get(path.split(".").at(-1).toLowerCase());
    const data = await read({ path, size: format ? MAX_PICTURE : MAX_TEXT });
    if (own !== turn) return;
    let content = empty("This file is not text.");
    if (format) content = picture(`image/${format}`, data);
    else if (!new Uint8Array(data).includes(0)) content = text(new TextDecoder().decode(data));
    const download = button("Download", async () => save(await read({ path }), nameOf(path)));
    const opener = document.activeElement;
    const close = button("Close", () => ((preview.hidden = true), opener.focus()), "quiet");
    fill(
      preview,
      h("div.bar", h("b.name", oneLine(nameOf(path))), h("div.bar.end", download, close)),
      content ?? empty("This file is empty."),
      data.byteLength < entry.size && h("small", `The start of ${size(entry.size)}.`),
    );
    previewed = path;
    preview.hidden = false;
    if (isChosen) preview.scrollIntoView({ block: "nearest" });
  }

  function confirmRemoval({ path, kind, size, modified }, name) {
    const warning = kind === "folder" ? "All that is in it goes too." : "This cannot be undone.";
    const remove = async () => {
      const now = kind !== "link" && (await api.get(`${files}/stat`, { path }));
      if (now && (now.size !== size || now.modified !== modified)) {
        await refresh();
        throw new Error("It has changed since it was listed; cancel, and look at it again.");
      }
      await api.remove(files, { path, recursive: kind === "folder" });
      preview.hidden = true;
      await refresh();
    };
    ask(`Delete ${name}?`, h("p", warning), "Delete", remove, "danger");
  }

  function makeFolder() {
    const name = h("input", { required: true });
    ask("New folder", field("Name", name), "Create", async () => {
      await api.send("POST", `${files}/mkdir`, { query: { path: inFolder(name.value) } });
      await refresh();
    });
  }

  async function downloadFolder() {
    const path = folder;
    const response = await api.send("GET", `${files}/zip`, { query: { path } });
    const data = await response.blob().catch(() => {
      throw new Error("The download broke off, as it does for a very large folder; take it in parts");
    });
    save(data, `${nameOf(path) || "root"}.zip`);
  }

  const uploads = uploader(files, refresh);
  picker.onchange = () => {
    uploads.send([...picker.files].map((body) => ({ body, path: inFolder(body.name) })));
    picker.value = "";
  };

  const actions = h(
    "div.bar.end",
    button("Refresh", refresh),
    button("New folder", makeFolder),
    button("Download folder", downloadFolder),
    button("Upload", () => picker.click()),
  );
  const bar = h("div.bar", trail, actions, picker);
  return {
    element: h("div.panel", bar, uploads.element, h("div.split", listing, preview)),
    show: refresh,
  };
}
