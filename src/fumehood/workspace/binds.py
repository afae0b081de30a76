"""Turns `mounts`, and a `direct` or `readonly` workspace, into the binds that a back end makes.

A back end knows only binds. A withheld file is covered by a bind of an empty, unreadable one, and
a folder that must keep its name is bound over itself, since a mount point cannot be renamed.
"""

import os
import stat
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.options import Options
from fumehood.options.mounts import Bind, Mount
from fumehood.workspace import exact
from fumehood.workspace.folder import checked_root, is_within, parents
from fumehood.workspace.mount_policy import MountPolicy
from fumehood.workspace.passing import PassingFolder
from fumehood.workspace.withheld import Withheld

MAX_BINDS = 500


class BindPlan:
    """Making one blocks. Close it once the sandbox has ended."""

    def __init__(self, options: Options) -> None:
        self.withheld: tuple[Withheld, ...] = ()
        self.git_settings: dict[str, bytes] = {}
        self._by_target: dict[str, Bind] = {}
        self.policy = MountPolicy(options.unsafe_mounts)
        with ExitStack() as self.undo:
            try:
                self._plan(options)
            except OSError as error:
                raise ConfigError(
                    f"cannot mount {error.filename!r}: {error.strerror}; "
                    "check that path, and that nothing is changing it"
                ) from None
            self.undo = self.undo.pop_all()

    @property
    def binds(self) -> tuple[Bind, ...]:
        """Each comes after those that hold it."""
        return tuple(bind for _, bind in sorted(self._by_target.items()))

    def close(self) -> None:
        self.undo.close()

    def _plan(self, options: Options) -> None:
        # Every refusal that can come before anything is made in the user's folders does.
        _refuse_planted_links(options)
        mounts = [self._checked(mount, options) for mount in options.mounts]
        if options.workspace and options.workspace_mode != "review":
            self._add_workspace(options.workspace, options)
        for bind in sorted(mounts, key=lambda bind: bind.target):
            self._make_mount_point(bind)
            self._add(bind)
        self._add_inner_mounts()
        if len(self._by_target) > MAX_BINDS:
            raise ConfigError(
                f"the sandbox would need over {MAX_BINDS} mounts, with one for each withheld file "
                "and up to 8 for each repository; withhold whole folders with `withhold`, or "
                "use workspace_mode='review'"
            )

    def _checked(self, mount: Mount, options: Options) -> Bind:
        target = str(mount.target)
        if options.workspace and (
            target == WORKSPACE
            or (is_within(target, WORKSPACE) and options.workspace_mode == "review")
        ):
            raise ConfigError(
                f"cannot mount at {target!r}, where the workspace is; use a target such as /data"
            )
        source, info = self.policy.checked(str(mount.source))
        if target == WORKSPACE and not stat.S_ISDIR(info.st_mode):
            raise ConfigError(f"cannot mount a file at {WORKSPACE}; give its name in the target")
        # Root's rights are lent only where they are needed.
        anyones = 0o005 if stat.S_ISDIR(info.st_mode) else 0o004
        public = info.st_uid == 0 and info.st_mode & anyones == anyones and not mount.writable
        return _bind(source, target, mount.writable, None if public else _owner(info), info)

    def _add_workspace(self, path: str, options: Options) -> None:
        from fumehood.workspace.bound import BoundWorkspace

        root, info = self.policy.checked(checked_root(path), "bind the workspace")
        bound = BoundWorkspace(self, options, root, _owner(info))
        self.withheld, self.git_settings = tuple(bound.withheld), bound.git_settings
        if self._by_target[WORKSPACE].identity != (info.st_dev, info.st_ino):
            raise ConfigError(f"{root!r} was replaced since it was checked; try again")

    def at(self, target: str) -> Bind | None:
        return self._by_target.get(target)

    def put(self, bind: Bind) -> None:
        """What is mounted below it stays."""
        self._by_target[bind.target] = bind

    def is_writable(self, target: str) -> bool:
        return bool((holder := self._holder(target)) and holder.writable)

    def show(
        self,
        source: str,
        target: str,
        writable: bool,
        owner: exact.Owner,
        instead: tuple[Bind, ...] | None = None,
    ) -> None:
        self.put(replace(_bind(source, target, writable, owner), instead=instead))

    def cover(self, source: str, target: str) -> None:
        """With an empty file or folder that cannot be read."""
        if not self._is_covered(target):
            is_folder = stat.S_ISDIR(exact.look(source).st_mode)
            self._add(
                _bind(f"{self._covers}/{'folder' if is_folder else 'file'}", target, False, None)
            )

    def stand_in(self, target: str, data: bytes, writable: bool) -> None:
        if not self._is_covered(target):
            writable = writable and self.is_writable(target)
            with open(source := self.private_path(), "xb") as file:
                file.write(data)
            os.chmod(source, 0o666 if writable else 0o444)
            self._add(_bind(source, target, writable, None))

    def private_path(self) -> str:
        return f"{self._covers}/{os.urandom(8).hex()}"

    def _is_covered(self, target: str) -> bool:
        holder = self._holder(target)
        return holder is None or is_within(holder.source, self._covers)

    @cached_property
    def _covers(self) -> str:
        folder = self.undo.enter_context(PassingFolder()).path
        os.mkdir(f"{folder}/folder", 0)
        os.close(os.open(f"{folder}/file", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0))
        return folder

    def _make_mount_point(self, bind: Bind) -> None:
        """Inside another bind it is in the user's folder, where an engine would make it root's."""
        if (holder := self._holder(bind.target)) is None:
            return
        point = holder.source + bind.target.removeprefix(holder.target)
        if holder.writable and holder.folder and not os.path.lexists(point):
            exact.make(point, None if bind.folder else b"", holder.owner)
        try:
            fits = stat.S_ISDIR(exact.look(point).st_mode) == bind.folder
        except OSError:
            fits = False
        if not fits:
            raise ConfigError(
                f"cannot mount at {bind.target!r}, since the mount at {holder.target!r} has no "
                f"{'folder' if bind.folder else 'file'} there; make one, or use another target"
            )

    def _add_inner_mounts(self) -> None:
        """Name each file system inside a source: older engines would leave it writable."""
        for bind in self.binds:
            for point in self.policy.mount_points:
                target = bind.target + point.removeprefix(bind.source)
                if not is_within(point, bind.source) or target in self._by_target:
                    continue
                holder = self._holder(target)
                if holder and holder.source + target.removeprefix(holder.target) == point:
                    try:
                        self._by_target[target] = _bind(point, target, holder.writable, bind.owner)
                    except (FileNotFoundError, PermissionError):
                        continue  # Hidden by a later mount, or closed to us and so to the code.

    def _add(self, bind: Bind) -> None:
        for hidden in [path for path in self._by_target if is_within(path, bind.target)]:
            del self._by_target[hidden]
        self._by_target[bind.target] = bind

    def _holder(self, target: str) -> Bind | None:
        """The nearest bind above `target`."""
        return next((self._by_target[up] for up in parents(target) if up in self._by_target), None)


def _refuse_planted_links(options: Options) -> None:
    """Code in an earlier sandbox could have left one, to choose what this one is given."""
    from fumehood.workspace.gitfiles import reached

    shared = [(str(mount.source), mount.writable) for mount in options.mounts]
    if options.workspace:
        shared.append((options.workspace, options.workspace_mode == "direct"))
    for root in {os.path.realpath(source) for source, writable in shared if writable}:
        for source, _ in shared:
            if any(os.path.islink(os.path.join(root, it)) for it in reached(root, source)):
                raise ConfigError(
                    f"refusing to share {source!r}: it leads through a link in {root!r}, where the"
                    " sandbox can write; name the folder that you mean by its real path"
                )


def _bind(
    source: str, target: str, writable: bool, owner: exact.Owner, info: os.stat_result | None = None
) -> Bind:
    info = info or exact.look(source)
    identity = (info.st_dev, info.st_ino)
    return Bind(source, target, writable, stat.S_ISDIR(info.st_mode), identity, owner)


def _owner(info: os.stat_result) -> tuple[int, int]:
    """Only root can act as another user, and an engine must not let anyone else do so."""
    return (info.st_uid, info.st_gid) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
