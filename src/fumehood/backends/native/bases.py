"""The lowest layer of a root that has users: an image, or the host's system, with its owners.

An ordinary account cannot make a mount show other owners, so a base is a copy, made once for each
way of mapping ids.
"""

import copy
import hashlib
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from fumehood.backends import agent
from fumehood.backends.base import SANDBOX_UID
from fumehood.backends.native import all_ids, confine, garbage, host_system, identity, view
from fumehood.errors import ConfigError
from fumehood.images import layers
from fumehood.images.cache import Image
from fumehood.images.tars import Entry
from fumehood.images.tree import OPAQUE, WHITEOUT, flatten
from fumehood.images.work import BadImage, shown
from fumehood.storage.collection import tidy
from fumehood.storage.kinds import BASES
from fumehood.storage.layers import Draft, Layer, id_for

Entries = list[tuple[str, Entry]]

_VERSION = 2
_NOBODY = 65534
# With one id, apt would find that it cannot become its own user, and stop.
_APT_AS_ROOT = {"/etc/apt/apt.conf.d/00fumehood-one-id": 'APT::Sandbox::User "root";\n'}


class Ids(NamedTuple):
    """How the ids inside lie on the host. With only one, all is that id, and these are 0."""

    uid: int = 0
    gid: int = 0
    """The code's, which are the sandbox's usual ones on the host."""
    first_uid: int = 0
    first_gid: int = 0


class Recipe(NamedTuple):
    """All that a base is made from."""

    system: str
    """An image's id, or a stamp of the host's packages."""
    ids: Ids
    own: tuple[int, int]
    account: str
    home: str
    """Empty for a build, whose root gets only what a sandbox cannot start without."""


def accounts(image: Image | None) -> tuple[str, str]:
    """/etc/passwd and /etc/group, before the sandbox's own user is added."""
    if image is None:
        return host_system.accounts()
    return (
        os.fsdecode(image.read("/etc/passwd") or b"root:x:0:0:root:/root:/bin/sh\n"),
        os.fsdecode(image.read("/etc/group") or b"root:x:0:\n"),
    )


def ensure(recipe: Recipe, image: Image | None) -> Layer:
    """It blocks."""
    id = hashlib.sha256(repr((_VERSION, recipe)).encode()).hexdigest()[:32]
    if found := BASES.find(id):
        return found
    with BASES.draft(id, garbage.remove_folder) as draft:
        base = BASES.find(id) or _make(draft, id, recipe, image)
    tidy(garbage.remove_folder)
    return base


def of_step(diff_id: str, recipe: Recipe) -> Layer:
    """A build's layer, to lay on a base. It names each of its folders, parents first. It blocks."""
    id = id_for(_VERSION, diff_id, recipe.ids, recipe.own)
    if found := BASES.find(id):
        return found
    with BASES.draft(id, garbage.remove_folder) as draft:
        if found := BASES.find(id):
            return found
        entries: dict[str, Entry] = {}
        for name, entry in layers.entries(diff_id):
            parent = name.rpartition("/")[0]
            if parent and (parent not in entries or entries[parent].kind != "folder"):
                raise BadImage(f"its layer has no folder {shown(parent)!r}; build it again")
            entries[name] = entries[entry.target] if entry.kind == "hard link" else entry
        kept = [it for it in entries.items() if f"/{it[0]}" not in view.NAMES]
        size = all_ids.call(_write_all, draft.path, {"/": kept}, recipe)
        return draft.publish(id, size=size, label="a step of a build")


def _make(draft: Draft, id: str, recipe: Recipe, image: Image | None) -> Layer:
    passwd, group = accounts(image)
    if recipe.account:
        shell = "/bin/bash" if image is None or image.read("/bin/bash") else "/bin/sh"
        passwd, group = agent.accounts(
            recipe.account, SANDBOX_UID, SANDBOX_UID, passwd, group, shell
        )
    texts = view.NAMES | ({"/etc/passwd": passwd, "/etc/group": group} if recipe.home else {})
    texts |= {} if recipe.ids.first_uid else _APT_AS_ROOT
    texts |= {} if image else host_system.texts(passwd)
    folders = [] if image else view.system_folders()
    parts = {folder: list(host_system.folders_in(folder)) for folder in folders}
    parts["/"] = _root(image, texts, recipe.home, draft.path)
    size = all_ids.call(_write_all, draft.path, parts, recipe)
    label = image.name if image else "the host's system"
    return draft.publish(id, size=size, label=label, of=image and image.id, folders=folders)


def _root(image: Image | None, texts: dict[str, str], home: str, draft: Path) -> Entries:
    """Our files are laid over the rest in memory, so that no link can lead them astray."""
    tree = flatten(image.layers if image else ())
    tree.apply(() if image else host_system.entries())
    folders = ["proc", "sys", "dev", "etc", *[confine.FALLBACK[1:]] * bool(image)]
    ours = {name: Entry("folder") for name in folders}
    if home:
        ours |= {name: Entry("folder") for name in ("workspace", "home", home[1:])}
        ours["tmp"] = Entry("folder", 0o1777)
    for number, (path, text) in enumerate(texts.items()):
        (draft / str(number)).write_bytes(os.fsencode(text))
        mode = 0o755 if text.startswith("#!") else 0o640 if "shadow" in path else 0o644
        ours[path[1:]] = Entry("file", mode, data=str(draft / str(number)))
    try:
        tree.apply(ours.items())
    except BadImage as error:
        raise ConfigError(f"cannot use the image's root: {error}") from None
    return list(tree.walk())


def _write_all(draft: Path, parts: dict[str, Entries], recipe: Recipe) -> int:
    (draft / "files").mkdir()
    (draft / "files").chmod(0o755)
    return sum(_write(f"{draft}/files/{confine.part_of(it)}", parts[it], recipe) for it in parts)


def _write(top: str, entries: Entries, recipe: Recipe) -> int:
    """Parents come first, and no path passes through a link. Returns the room taken."""

    def on_host(number: int, inside: int, own: int, first: int) -> int:
        number = number if 0 <= number < identity.RANGE else _NOBODY
        return own if number == inside or not first else first + number

    ids, size = recipe.ids, 0
    made: dict[Entry, str] = {}
    for name, entry in (("", Entry("folder")), *entries):
        path, size = f"{top}/{name}", size + 4096
        folder, _, last = path.rpartition("/")
        if last == OPAQUE:
            os.setxattr(folder, "user.overlay.opaque", b"y")
            continue
        if last.startswith(WHITEOUT):
            os.mknod(f"{folder}/{last.removeprefix(WHITEOUT)}", stat.S_IFCHR)  # The device 0:0.
            continue
        if entry.kind == "folder":
            os.mkdir(path)
        elif entry.kind == "link":
            os.symlink(entry.target, path)
            entry = copy.copy(entry)  # Each name of a link is made apart.
        elif entry.kind == "fifo" and not recipe.home:
            os.mkfifo(path)  # Each overlay makes a pipe of its own of it.
        elif entry.kind != "file":
            continue
        elif entry in made:
            os.link(made[entry], path)
        else:
            size += os.path.getsize(shutil.copyfile(entry.data, path))
        made.setdefault(entry, path)
    for entry, path in reversed(made.items()):
        uid = on_host(entry.uid, ids.uid, recipe.own[0], ids.first_uid)
        gid = on_host(entry.gid, ids.gid, recipe.own[1], ids.first_gid)
        os.lchown(path, uid, gid)
        if entry.kind != "link":
            is_ours = entry.kind == "file" and (uid == recipe.own[0] or gid == recipe.own[1])
            os.chmod(path, entry.mode & (0o1777 if is_ours else 0o7777))
        os.utime(path, (entry.mtime, entry.mtime), follow_symlinks=False)
    return size
