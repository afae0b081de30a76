"""Gives code a real file, as tracebacks, `multiprocessing` and worker threads expect.

A script that is in the sandbox already runs from there. Other code is kept out of the working
folder, which is the user's. Links beside it lead to that folder's entries, so that imports and
paths relative to the script still find them.
"""

from __future__ import annotations

import os
import sys

from . import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MAX_LINKS = 1000
_BOM = b"\xef\xbb\xbf"

# Node before 22 must be told whether a file is a module, and only its own parser can tell.
_NODE_STARTER = b"""\
const fs = require("fs");
const { dirname } = require("path");
function isModule(folder) {
  const manifest = `${folder}/package.json`;
  if (fs.existsSync(manifest)) return require(manifest).type === "module";
  return folder !== "/" && isModule(dirname(folder));
}
let [own, path] = process.argv.slice(2);
const name = path.replace(/\\.js$/, "");
if (name !== path) {
  let kind = ".cjs";
  try {
    require("vm").compileFunction(fs.readFileSync(path, "utf8").replace(/^#!/, "//"));
  } catch (error) {
    const source = fs.readFileSync(path, "utf8");
    if (/\\b(import|export)\\b/.test(error.message) || /\\bawait\\b/.test(source)) kind = ".mjs";
    if (kind === ".mjs" && /\\brequire\\(/.test(source) && !/createRequire/.test(source))
      globalThis.require = require;
  }
  fs.rmSync(name + kind, { force: true });
  fs.renameSync(path, (path = name + kind));
  if (own && isModule(dirname(own)) !== (kind === ".mjs")) own = "";
}
process.argv.splice(1, 3, (path = own || path));
require("module").runMain(path);
"""


def folder_for(job_number: int) -> str:
    folder = f"{os.environ['HOME']}/.fumehood/{job_number}"
    # A kept home may have one from a job that an earlier start never finished.
    return f"{folder}-{os.urandom(4).hex()}" if os.path.lexists(folder) else folder


def own_place(script: dict[str, Any], code: bytes) -> str:
    """The file that the script's name leads to, if it holds this very code. Otherwise empty."""
    try:
        fd = os.open(script["name"], os.O_RDONLY | os.O_NONBLOCK)
        try:
            found = os.read(fd, len(code) + len(_BOM) + 1)
        finally:
            os.close(fd)
    except OSError:
        return ""
    is_same = found == code or (script["language"] != "bash" and found == _BOM + code)
    return paths.real(os.path.abspath(script["name"])) if is_same else ""


def save(script: dict[str, Any], code: bytes) -> str:
    folder, name = script["folder"], os.path.basename(script["name"])
    os.makedirs(folder, exist_ok=True)
    path = _write(f"{folder}/{name}", code)
    here = os.getcwd()
    try:
        for entry in os.listdir(here)[:_MAX_LINKS]:
            if entry != name:
                os.symlink(f"{here}/{entry}", f"{folder}/{entry}")
    except OSError:
        pass  # The links are a convenience.
    return path


def rehearse(code: bytes) -> None:
    os.makedirs("/dev", exist_ok=True)
    os.listdir(os.path.dirname(_write(os.devnull, code)))


def command(script: dict[str, Any], code: bytes, shell: str) -> list[str]:
    """Save the script, and return the command that runs it."""
    own, language = own_place(script, code), script["language"]
    if language == "javascript":
        path = save(script, code)
        starter = _write(f"{script['folder']}/.start.cjs", _NODE_STARTER)
        return ["node", starter, own, path, *script["args"]]
    if own and language == "python" and os.path.dirname(own) != os.getcwd():
        folders = (os.getcwd(), os.environ.get("PYTHONPATH"))
        os.environ["PYTHONPATH"] = ":".join(filter(None, folders))
    program = sys.executable if language == "python" else shell
    return [program, own or save(script, code), *script["args"]]


def keep_new_files(script: dict[str, Any], cwd: str) -> None:
    """Move what the code wrote beside itself to the working folder, where it was meant to go."""
    name = os.path.basename(script["name"])
    ours: tuple[str, ...] = (".start.cjs", "__pycache__", name)
    if name.endswith(".js"):
        ours += tuple(name[:-2] + kind for kind in ("cjs", "mjs"))
    try:
        with os.scandir(script["folder"]) as entries:
            new = [entry for entry in entries if entry.name not in ours and not entry.is_symlink()]
    except OSError:
        return
    for entry in new:
        import shutil

        try:
            shutil.move(entry.path, f"{cwd}/{entry.name}")
        except OSError:
            script["keep_folder"] = True  # A read-only workspace, say. Lose nothing.


def remove(script: dict[str, Any]) -> None:
    folder = script["folder"]
    try:
        for entry in () if script.get("keep_folder") else os.listdir(folder):
            os.unlink(f"{folder}/{entry}")
        os.rmdir(folder)
    except OSError:
        pass  # The code has made it its own.


def _write(path: str, data: bytes) -> str:
    with open(path, "wb") as file:
        file.write(data)
    return path
