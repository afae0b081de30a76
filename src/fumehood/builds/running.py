"""RUN: a sandbox with root, on the stage's layers, whose private layer is kept.

A mount is one more layer, which only this sandbox has, and what is written there is left out. So
no folder of the host's is ever mounted, and every user inside stays real. A secret is a link into
the sandbox's memory.
"""

import hashlib
import mmap
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fumehood.builds import files
from fumehood.builds.copying import Copy, Source
from fumehood.builds.steps import Root, Steps
from fumehood.builds.words import Refused
from fumehood.errors import ConfigError, SandboxGone
from fumehood.images import layers, tars
from fumehood.images.tars import Entry
from fumehood.images.tree import OPAQUE, WHITEOUT, flatten
from fumehood.images.work import shown
from fumehood.options import Options
from fumehood.storage.kinds import BUILD_STEPS

if TYPE_CHECKING:
    from fumehood.client.handle import Handle

PRIVATE = "/dev/shm/.build"
"""How the paths of files start that are given to a step, and stored nowhere."""

_SANDBOXS_OWN = ("etc/hosts", "etc/hostname", "etc/resolv.conf")
_CLOSED = ("dev", "proc", "sys", ".fumehood")
_SHORTEST_SECRET = 8  # A shorter one could be in a layer by chance.
_LINES_KEPT = 40
_LONGEST_LINE = 2000
_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Mount(NamedTuple):
    """A folder or a file that only one step sees."""

    target: str
    like: Entry
    """A folder's owner and mode, or with the kind "link", where a secret is."""
    source: Source | None = None
    cache: str = ""
    """The key that a cache's files are under."""


@dataclass
class Run:
    """All that one RUN is given."""

    argv: list[str]
    env: dict[str, str]
    user: str
    cwd: str
    has_network: bool = True
    mounts: list[Mount] = field(default_factory=list)
    given: dict[str, tuple[bytes, Entry]] = field(default_factory=dict)
    """Scripts and secrets, by their paths."""
    secrets: dict[str, bytes] = field(default_factory=dict)
    secret_mounts: list[Mapping[str, str]] = field(default_factory=list)
    """How each of them was asked for."""
    unkeyed: dict[str, str] = field(default_factory=dict)
    """Variables that a step is not cached under."""

    def recipe(self) -> object:
        """It blocks. As in Docker, a secret's value and a cache's files are no part of it."""
        from fumehood.backends.native import identity

        mounts = [
            (it.target, repr(it.like), it.cache, it.source and it.source.recipe())
            for it in self.mounts
        ]
        script = hashlib.sha256(self.given[PRIVATE][0]).hexdigest() if PRIVATE in self.given else ""
        has_users = bool(identity.ranges()[0])
        what = (self.argv, self.env, self.user, self.cwd, self.has_network)
        return *what, mounts, script, self.secret_mounts, has_users


class Runner:
    """Runs the steps of one build."""

    def __init__(self, options: Options, steps: Steps, show: Callable[[str], object]) -> None:
        self._options, self._steps, self._show = options, steps, show
        self._has_warned = False

    async def run(self, root: Root, run: Run, scratch: Path) -> list[str]:
        work = self._steps.work
        places, mounted = await work.in_thread(self._mount, root, run, scratch)
        archive = scratch / "changes.tar"
        has_users = await self._in_sandbox(root, run, mounted, archive)
        if not has_users and not self._has_warned:
            self._has_warned = True
            self._show("This account has no range of ids, so `chown` in a RUN changes nothing.")
        return await work.in_thread(self._keep, root, run, places, mounted, archive, has_users)

    def _mount(self, root: Root, run: Run, scratch: Path) -> tuple[list[str], list[str]]:
        """Where each mount went, and their layer."""
        layer, places = Copy(root), []
        if not layer.get(cwd := files.resolve(layer, run.cwd)):  # An earlier step removed it.
            layer.folder(cwd, layer.like)
        for mount in run.mounts:
            places.append(place := files.resolve(layer, mount.target))
            if not place or any(files.is_within(place, it) for it in _CLOSED):
                raise Refused(f"nothing can be mounted at /{shown(place)}; use another target")
            kept = self._steps.find(mount.cache) if mount.cache else None
            layer.cover(place, mount.like, flatten(kept) if kept else mount.source)
        return places, self._steps.store(layer.entries, scratch, layer.content)

    async def _in_sandbox(self, root: Root, run: Run, mounted: list[str], archive: Path) -> bool:
        from fumehood.ops import processes

        options = replace(self._options, env={})
        if not run.has_network:
            options = replace(options, allow=(), credentials=())
        launch = processes.Launch(
            program={"argv": run.argv},
            cwd=run.cwd,
            env=run.env | run.unkeyed,
            timeout=options.timeout,
            user=run.user or "0",
            bare=True,
        )
        output, box = _Output(self._show), None
        try:
            box = await start_on(Root(root.image, [*root.added, *mounted]), options)
            guest = box.started().guest
            for path, (data, it) in run.given.items():
                await guest.send(
                    "users.give_file", data, path=path, owner=(it.uid, it.gid), mode=it.mode
                )
            process = await box.spawn(launch)
            async for piece in process.stream():
                output.add(piece.stream, piece.text)
            result = await process.wait()
            if not result.ok:
                refused = [it.reason for it in result.network if not it.allowed]
                raise output.failure(_why(result.exit_code, result.limit, refused))
            await process.kill()  # What it left running.
            output.end()
            return await guest.boundary.write_changes(str(archive))
        except (SandboxGone, ConfigError) as error:
            raise output.failure(str(error)) from None
        except OSError as error:
            where = f" ({shown(error.filename, 100)!r})" if error.filename else ""
            raise Refused(f"cannot keep what it wrote: {error.strerror}{where}") from None
        finally:
            if box:
                await box.close()

    def _keep(
        self,
        root: Root,
        run: Run,
        places: list[str],
        mounted: list[str],
        archive: Path,
        has_users: bool,
    ) -> list[str]:
        _refuse_secrets(archive, run.secrets)
        tree, written = root.tree(), dict[str, Entry]()
        for path, entry in tars.index(str(archive)):
            self._steps.work.check(entries=len(written))
            written[layers.inside(path)] = (
                written[entry.target] if entry.kind == "hard link" else entry
            )
        if not has_users:
            _guess_owners(written, root, run.user)
        for mount, place in zip(run.mounts, places, strict=True):
            if mount.cache and place in written:
                self._keep_cache(mount, place, mounted, written, archive.parent)

        def is_kept(path: str) -> bool:
            folder, _, name = path.rpartition("/")
            meant = files.join(folder, name.removeprefix(WHITEOUT)) if name != OPAQUE else folder
            return not any(files.is_within(meant, it) for it in (*places, *_SANDBOXS_OWN))

        kept = {path: entry for path, entry in written.items() if is_kept(path)}
        for place in places:  # The folders that were made only to hold a mount.
            while (place := place.rpartition("/")[0]) and not tree.get(place):
                if not any(it.startswith(f"{place}/") for it in kept):
                    kept.pop(place, None)
        return self._steps.store(kept, archive.parent)

    def _keep_cache(
        self, mount: Mount, place: str, below: list[str], written: dict[str, Entry], scratch: Path
    ) -> None:
        (tree := flatten(below)).apply(written.items())
        made = self._steps.store(dict(files.walk(tree, place)), scratch)
        with BUILD_STEPS.draft() as draft:
            self._steps.keep(draft, mount.cache, made, f"the cache at {shown(mount.target, 80)}")


async def start_on(root: Root, options: Options) -> "Handle":
    """A sandbox whose root is these layers, and nothing of its own."""
    from fumehood.client.handle import Handle

    # What a stage began as has been checked against `allowed_images`, which do not name `scratch`.
    own = replace(options, image=root.image.name, allowed_images=(), step_layers=(*root.added,))
    box = await Handle(own).start()
    if getattr(box.started().guest.boundary, "image", root.image).id != root.image.id:
        await box.close()
        raise ConfigError(f"{root.image.name} has just become another image; try again")
    return box


class _Output:
    """Shows a step's output by lines, made safe for a terminal, and keeps the last of them."""

    def __init__(self, show: Callable[[str], object]) -> None:
        self._show = show
        self._last: deque[str] = deque(maxlen=_LINES_KEPT)
        self._begun: dict[str, str] = {}

    def add(self, stream: str, text: str) -> None:
        *lines, rest = (self._begun.pop(stream, "") + text).split("\n")
        self._begun[stream] = rest[-_LONGEST_LINE:]
        for line in lines:
            # A progress bar draws itself again after each carriage return.
            drawn = line.rstrip("\r").rpartition("\r")[2][-_LONGEST_LINE:]
            self._last.append(safe := _CONTROLS.sub("", drawn))
            self._show(f"  {safe}")

    def end(self) -> None:
        for stream in [name for name, rest in self._begun.items() if rest]:
            self.add(stream, "\n")

    def failure(self, cause: str) -> Refused:
        self.end()
        error = Refused(cause)
        for line in self._last:
            error.add_note(line)
        return error


def _why(code: int, limit: str | None, refused: list[str]) -> str:
    if limit and limit != "max_output":
        return f"the step hit its `{limit}`; raise that"
    if refused:
        return f"the step exited with {code}, and {shown(refused[-1])}; name its hosts in `allow`"
    return f"the step exited with {code}; see its output"


def _refuse_secrets(archive: Path, secrets: Mapping[str, bytes]) -> None:
    with archive.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as whole:
        for name, secret in secrets.items():
            if len(secret := secret.strip()) >= _SHORTEST_SECRET and whole.find(secret) >= 0:
                raise Refused(f"it left the secret {name!r} in a file; remove that in the same RUN")


def _guess_owners(written: dict[str, Entry], root: Root, user: str) -> None:
    """With one id, a path keeps the owner that it had, and a new one is the step's user's."""
    new = Copy(root, user).like
    for path, entry in written.items():
        had = root.tree().get(path) or new
        entry.uid, entry.gid = had.uid, had.gid
