"""A root with users, for `sudo`, `user`, `capabilities` and `readonly_root=False`.

    the private layer   what this sandbox wrote. It counts towards `disk`, and a name keeps it
    captures            private layers that snapshots have frozen
    a base              an image, or the host's system

A named sandbox keeps, in the folder `root` of its storage: `volume`, with the private layer, and
`origin`, which says what capture and what base that lay on. A layer's `files` has a folder for each
overlay, named by `confine.part_of`.
"""

import json
import marshal
import os
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fumehood import durable
from fumehood.backends import image_settings, root
from fumehood.backends.base import SANDBOX_UID, CaptureUnfit
from fumehood.backends.disk import reserve
from fumehood.backends.native import (
    all_ids,
    bases,
    confine,
    folders,
    garbage,
    host_system,
    identity,
)
from fumehood.errors import BackendUnavailable, ConfigError
from fumehood.images.cache import Image
from fumehood.options import Options
from fumehood.shared import accounts, linux
from fumehood.storage.kinds import CAPTURES
from fumehood.storage.layers import Layer

_HONOURED = (*root.CAPABILITIES, "DAC_READ_SEARCH", "SYS_CHROOT", "SYS_PTRACE")
_OF_OWNERS = ("chown", "fchown", "lchown", "fchownat", "setgroups")
_OF_USERS = ("setuid", "setgid", "setreuid", "setregid", "setresuid", "setresgid")
_MOST_LAYERS = 100
_COARSE_CLOCK = 5  # Files' times come from this one, which moves in ticks.
_LONGEST_TICK = 0.02


class User(NamedTuple):
    """The code's, as the root's own tables have it."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


class Stack:
    """One sandbox's layers, which stay while this lives. Making it, and each method, may block."""

    def __init__(self, options: Options, image: Image | None, home: str) -> None:
        _check(options)
        self._options, self.image = options, image
        account = "" if options.user else options.account or "sandbox"
        self.user = User(account, SANDBOX_UID, SANDBOX_UID, [], home)
        if options.user:
            self.user = _find_user(options.user, *bases.accounts(image))
        # On a writable mount, another id would be a stranger's on the host.
        first = (0, 0) if any(bind.writable for bind in options.binds) else identity.ranges()
        self.ids = bases.Ids(self.user.uid, self.user.gid, *first) if first[0] else bases.Ids()
        is_step = options.step_layers is not None
        if is_step and first[0]:  # A base has no setuid file of our own id, so root is not that.
            self.ids = bases.Ids(identity.RANGE - 1, identity.RANGE - 1, *first)
        host_id = identity.dedicated_id()
        own = (os.geteuid(), os.getegid()) if host_id is None else (host_id, host_id)
        system = image.id if image else host_system.stamp()
        self._origin = {"system": system, "ids": [*self.ids, *own]}
        recipe = bases.Recipe(system, self.ids, own, account, "" if is_step else home)
        self._base = bases.ensure(recipe, image)
        # An overlay takes no layer twice, and the upper of the two hides all of the lower.
        steps = dict.fromkeys(reversed(options.step_layers or ()))
        self._steps = [bases.of_step(it, recipe) for it in steps]
        self._capture = None if options.storage_exists else self._find_capture()
        self._latest: Layer | None = None
        self.volume = ""

        self.has_root = options.sudo or self.user.uid == 0
        held = set(options.capabilities)
        if self.has_root and not options.readonly_root:
            held.update(root.CAPABILITIES)
        if "SETUID" in held:
            held.add("KILL")  # Or the guest could not end what the code starts.
        if self.has_one_id:
            held.discard("FSETID")
        self.capabilities = sorted(held)

    @property
    def has_one_id(self) -> bool:
        return not self.ids.first_uid

    @property
    def faked_calls(self) -> tuple[str, ...]:
        return (*_OF_OWNERS, *_OF_USERS) if self.has_one_id and self.has_root else ()

    @property
    def has_captures(self) -> bool:
        return bool(self._capture or self._latest)

    def keep_in(self, folder: Path) -> None:
        """Use, or begin, the root of a named sandbox. The caller holds its storage's lock."""
        if not folder.exists():
            with durable.drafted(folder) as draft:
                draft.mkdir()
                if self._capture:
                    CAPTURES.pin(folder.parent.name, self._capture.id)
                below = self._capture and self._capture.id
                (draft / "origin").write_text(json.dumps(self._origin | {"capture": below}))
        origin = json.loads((folder / "origin").read_text())
        below, self.volume = origin.pop("capture"), str(folder / "volume")
        self._capture = below and CAPTURES.find(below)
        why = self._misfit(origin, f"{self.volume}/upper", *_files(self._capture))
        if below and not (self._capture and all(map(os.path.isdir, _files(self._capture)))):
            why = "a layer of it is gone"
        if why:
            move = shlex.join(["mv", str(folder), f"{folder}.{int(time.time())}"])
            raise BackendUnavailable(
                f"this sandbox has written to its root, and {why}; to begin with a fresh root, and"
                f" keep the workspace and home folder, run `{move}`"
            )
        if origin != self._origin:
            text = json.dumps(self._origin | {"capture": below})
            durable.replace(folder / "origin", text.encode())

    def request(self) -> dict[str, Any]:
        """For `confine`."""
        options = self._options
        return {
            "layers": [
                path for it in (self._capture, *self._steps, self._base) for path in _files(it)
            ],
            "is_step": options.step_layers is not None,
            # No spare fits that lies on a base which has since been removed, and made again.
            "made": (self._base.path / "files").stat().st_ctime_ns,
            "folders": self._base.facts["folders"],
            "volume": self.volume,
            "writable": not options.readonly_root,
            "seeded": image_settings.seeded(options),
            "room": options.disk,
            "user": self.user[1:4],
            "own": self.ids[:2],
            "has_range": not self.has_one_id,
            "capabilities": root.mask(self.capabilities),
        }

    def capture(self, name: str, volume: str) -> int:
        """Freeze a copy of the private layer, while the code stands still.

        Returns the room that it keeps in use, with all that it shares.
        """
        if len(_files(self._capture)) >= _MOST_LAYERS:
            raise ConfigError(
                f"this sandbox lies on {_MOST_LAYERS} snapshots of its root, which is the most;"
                " build an image of what it needs"
            )
        space = shutil.disk_usage(volume)
        room = min(2 * self._options.disk, space.free - reserve(space.total))
        before = str(self._latest.path) if self._latest else ""
        below: dict[str, Any] = self._capture.facts if self._capture else {}
        needs = [self._capture.id, *below["needs"]] if self._capture else []
        with CAPTURES.draft(name, garbage.remove_folder) as draft:
            size, shared = self._freeze(f"{volume}/upper", str(draft.path), before, room)
            whole: int = size + shared + below.get("whole", 0)
            facts = {"size": size, "whole": whole, "label": f"snap-{name}", "origin": self._origin}
            layer = draft.publish(name, needs=needs, **facts)
        CAPTURES.pin(name, name)
        self._latest = layer
        return whole

    def write_changes(self, volume: str, archive: str) -> None:
        from fumehood.backends.native import changes

        upper = f"{volume}/upper/{confine.part_of('/')}"
        all_ids.call(changes.write, upper, archive, self.ids, self._options.disk)

    def release(self) -> None:
        for layer in filter(None, (self._base, self._capture, self._latest, *self._steps)):
            layer.release()

    def _freeze(self, upper: str, draft: str, before: str, room: int) -> tuple[int, int]:
        if self.has_one_id:  # The files are then our own, which saves starting a process.
            try:
                return _freeze(upper, draft, before, room)
            except PermissionError:
                garbage.remove_folder(Path(draft, "files"))
        return all_ids.call(_freeze, upper, draft, before, room)

    def _find_capture(self) -> Layer | None:
        if self._options.capture is None:
            return None
        if not (found := CAPTURES.find(self._options.capture)):
            raise CaptureUnfit("their layer is gone")
        if why := self._misfit(found.facts["origin"], *_files(found)):
            raise CaptureUnfit(why)
        return found

    def _misfit(self, origin: dict[str, Any], *written: str) -> str | None:
        if origin["ids"] != self._origin["ids"]:
            return (
                "its files belong to other ids than it would now get, as with another `user`, or"
                " a writable mount or a direct workspace on one side only"
            )
        if origin["system"] == self._origin["system"]:
            return None
        if self.image:
            return "its image is no longer the same"
        database = f"{confine.part_of('/')}{host_system.DATABASE}"
        if any(os.path.lexists(f"{it}/{database}") for it in written):
            return "the host's packages have changed since it installed its own"
        return None


def _files(layer: Layer | None) -> list[str]:
    """Its own, and then those of each layer below."""
    if layer is None:
        return []
    return [f"{layer.path.parent}/{id}/files" for id in (layer.id, *layer.facts.get("needs", ()))]


def _freeze(upper: str, draft: str, before: str, room: int) -> tuple[int, int]:
    earlier = marshal.loads(Path(before, "stamps").read_bytes()) if before else ()
    can_share = linux.times_every_write(os.fsencode(upper))
    copier = folders.Copier(room, frozenset(earlier) if can_share else None)
    os.mkdir(f"{draft}/files")
    os.chmod(f"{draft}/files", 0o755)
    copier.copy(upper, f"{draft}/files", f"{before}/files")
    for part in Path(draft, "files").iterdir():
        if not os.listdir(part):
            part.rmdir()  # Most are empty, and each would have to be flushed and stacked.
    Path(draft, "stamps").write_bytes(marshal.dumps(copier.stamps))
    # Or a write just after this could get the very time that a stamp holds.
    newest = max((ctime for _, _, ctime in copier.stamps), default=0)
    deadline = time.monotonic() + _LONGEST_TICK
    while time.clock_gettime_ns(_COARSE_CLOCK) <= newest and time.monotonic() < deadline:
        time.sleep(0.001)
    return room - copier.room, copier.shared


def _check(options: Options) -> None:
    for name in set(options.capabilities) - set(_HONOURED):
        raise ConfigError(
            f"the native back end cannot honour the capability {name}, which would have no force"
            " there; use backend='docker'"
        )
    for name, clashes in (
        ("agent_user", options.agent_user),
        ("profile", not options.executable_disk),
    ):
        if clashes and not options.readonly_root:
            raise ConfigError(
                f"the native back end cannot honour a writable root with this `{name}`; leave one"
                " out, or use backend='docker'"
            )


def _find_user(wanted: str, passwd: str, group: str) -> User:
    with suppress(LookupError):
        uid, gid, (_, *groups), home = accounts.find(wanted, passwd, group)
        given, _, group_name = wanted.partition(":")
        name = accounts.name_of(given, passwd)
        gid = gid if name or group_name else uid
        if max(uid, gid) < identity.RANGE:
            return User(name or given, uid, gid, [it for it in groups if it < identity.RANGE], home)
    raise ConfigError(
        f"the sandbox's system has no user {wanted!r}; give one that it has, or a number under"
        f" {identity.RANGE}"
    )
