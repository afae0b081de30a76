"""A sandbox used as a container is: each command and file call names its user."""

import asyncio
import errno
import os
import posixpath
import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from fumehood import AsyncSandbox, PolicyDenied, ProtectionWarning, Result, Script
from fumehood.builds.running import start_on
from fumehood.builds.settings import DEFAULT_PATH
from fumehood.builds.steps import Root
from fumehood.client.commands import as_bytes, as_word, prepare
from fumehood.client.handle import Handle
from fumehood.images import Image, sources
from fumehood.integrations._shared import WORKSPACE
from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.tasks import Tasks

_LONGEST_ARGV = 32 << 10  # Characters. Past this it goes as a script, which may be far longer.
_SUDO = "/usr/local/bin/sudo"
# Our own commands may run as root, so no folder of the image's choosing is searched.
_PLAIN = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
_WRITE = 'folder=${1%/*}; [ -e "${folder:-/}" ] || mkdir -p "$folder" && exec cat >"$1"'
_FILE_ERRORS = {
    **{os.strerror(it): it for it in (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.ENOSPC)},
    **dict.fromkeys(("Permission denied", "Operation not permitted"), errno.EACCES),
    "Read-only file system": errno.EROFS,
}

_services = Tasks()


class NoSuchUser(Exception):
    """The sandbox cannot give a call to that user."""


async def start_in(image: Image, options: Options) -> AsyncSandbox:
    """A sandbox on `image`, which `options` name. Where it can be, as a build's next step would.

    Tasks then share one copy of their base, and /tmp and /workspace keep the image's owners.
    """
    is_plain = not (options.readonly_root or options.packages or options.workspace)
    if options.backend != "native" or not is_plain:
        return (await Handle(options).start()).as_a(AsyncSandbox)
    base = sources.base_of(image) or image
    options = replace(options, env={"PATH": DEFAULT_PATH, **image.env, **options.env})
    try:
        box = await start_on(Root(base, image.layers[len(base.layers) :]), options)
    finally:
        if base is not image:
            base.release()
    return box.as_a(AsyncSandbox)


class Container:
    """With a `user`, the sandbox's code is root, and gives each command to that one by default."""

    def __init__(
        self, box: AsyncSandbox, user: str | None = None, workdir: str = WORKSPACE
    ) -> None:
        self.box = box
        self.workdir = workdir
        self.env: dict[str, str] = {}
        """For each `exec`."""
        self._user = user

    async def exec(
        self,
        argv: Sequence[str],
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
    ) -> Result:
        user = await self._chosen(user)
        if user and sum(map(len, argv)) > _LONGEST_ARGV:
            # Other users see the name in /proc, and could get there first. Then mkdir fails.
            folder = f"/tmp/.fumehood-{os.urandom(8).hex()}"
            text = as_bytes(f"/bin/rm -r {folder}\nexec {shlex.join(argv)}", "the command")
            script = f"{folder}/run"
            await self._write(script, text, user, f"mkdir -p /tmp; mkdir -m 700 {folder} || exit; ")
            argv = ["/bin/sh", script]
        launch = self._launch(argv, user, cwd, {**self.env, **(env or {})}, stdin, timeout)
        return await Handle.of(self.box).execute(launch, {})

    async def spawn(self, argv: Sequence[str]) -> "asyncio.Task[Result]":
        """Start the command of a service, which lasts no longer than the sandbox."""
        process = await Handle.of(self.box).spawn(self._launch(argv, self._user))
        return _services.start_for_caller(process.wait())

    async def prepare(self, volumes: list[str]) -> None:
        """As under Docker, the working folder is root's if it is new, and a volume anyone's."""
        make = 'mkdir -p "$1"; shift; for it; do [ -e "$it" ] || mkdir -p -m 1777 "$it"; done'
        argv = ["/bin/sh", "-c", make, "sh", self.workdir, *volumes]
        if volumes or self.workdir != "/":
            await Handle.of(self.box).execute(self._launch(argv, "0", "/", _PLAIN), {})
        if self._user and (why := self._why_unreal(self._user)):
            warnings.warn(why, ProtectionWarning, stacklevel=1)

    async def write(self, file: str, content: str | bytes, user: str | None = None) -> None:
        if self._needs_a_command(user := await self._chosen(user)):
            await self._write(file, as_bytes(content, "the content"), user)
        else:
            await self.box.files.write(file, content)

    async def read(self, file: str, most: int, user: str | None = None) -> bytes:
        """Its first `most` bytes. One that is larger than `max_file` is `EFBIG`."""
        if not self._needs_a_command(user := await self._chosen(user)):
            return await self.box.files.read(file, size=most)
        most = min(most, self.box.options.max_file + 1)
        argv = ["/bin/sh", "-c", 'exec cat "$1"', "sh", self._path(file)]
        process = await Handle.of(self.box).spawn(
            self._launch(argv, user, "/", _PLAIN, timeout=self._patience)
        )
        content = bytearray()
        try:
            async with aclosing(process.stream()) as pieces:  # type: ignore[type-var]
                async for piece in pieces:
                    content += piece.data if piece.stream == "stdout" else b""
                    if piece.skipped:
                        raise OSError(errno.EIO, "Part of it was lost", file)
                    if len(content) >= most:
                        break
                else:
                    _check(await process.wait(), file)
        finally:
            if process.running:
                await process.kill()
        self._check_size(file, len(content))
        return bytes(content[:most])

    def _needs_a_command(self, user: str | None) -> bool:
        """`box.files` has no user of its own, and with `sudo` passes over permissions."""
        return bool(user) or (self.box.options.sudo and "/" in self.box.options.file_roots)

    @property
    def _patience(self) -> float:
        """For a file call, since a pipe with a file's name never ends."""
        return max(self.box.options.timeout or 0, 180)

    async def _write(self, file: str, content: bytes, user: str | None, first: str = "") -> None:
        self._check_size(file, len(content))
        argv = ["/bin/sh", "-c", first + _WRITE, "sh", self._path(file)]
        launch = self._launch(argv, user, "/", _PLAIN, content, self._patience)
        _check(await Handle.of(self.box).execute(launch, {}), file)

    def _check_size(self, file: str, size: int) -> None:
        if size > self.box.options.max_file:
            raise OSError(errno.EFBIG, "It is larger than `max_file`", file)

    def _path(self, file: str) -> str:
        path = posixpath.join(self.workdir, as_word(file, "the path"))
        if "/" not in self.box.options.file_roots:  # No command could be held to them.
            raise PolicyDenied("a file call for a given user needs `file_roots` to be /; set it so")
        return path

    async def _chosen(self, user: str | None) -> str | None:
        """None for the sandbox's own, where no switch is needed."""
        if user is None or user == self._user:
            return self._user
        options = self.box.options
        is_root = _is_root(options.user or "") and not options.readonly_root
        if not (self._user or options.sudo or is_root):
            # A false answer gains nothing: there is no other user to become.
            if user in (await self.box.exec("id -u; id -un")).stdout.split():
                return None
            raise NoSuchUser(f"this sandbox has one user, and it is not {user!r}; give it `sudo`")
        if why := self._why_unreal(user):
            raise NoSuchUser(why)
        return user

    def _why_unreal(self, user: str) -> str | None:
        if _is_root(user) or "not real" not in self.box.protections["privileges"].by:
            return None
        return (
            f"all users are one in this sandbox, so {user!r} has root's rights in it; give your"
            " account subordinate ids, and the sandbox no writable mount"
        )

    def _launch(
        self,
        argv: Sequence[str],
        user: str | None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout: float | None = None,
    ) -> Launch:
        command: Sequence[str] | Script = argv
        if user and self.box.options.sudo and not self._user:
            names = [f"#{it}" if it.isdigit() else it for it in user.split(":", 1)]
            flags = [word for pair in zip(("-u", "-g"), names, strict=False) for word in pair]
            command, user = [_SUDO, "-EH", *flags, "--", *argv], None
        elif not user and sum(map(len, argv)) > _LONGEST_ARGV:
            # The empty first line keeps a CR in an argument from passing for a line ending.
            command = Script(f"\nexec {shlex.join(argv)}", "bash")
        folder = posixpath.join(self.workdir, cwd or ".")
        launch = prepare(command, cwd=folder, env=env, stdin=stdin or b"", timeout=timeout)
        return replace(launch, user=user)


def _is_root(user: str) -> bool:
    return user.partition(":")[0] in ("0", "root")


def _check(result: Result, file: str) -> None:
    if result.status == "timeout":
        raise TimeoutError(errno.ETIMEDOUT, "It did not end in time", file)
    if not result.ok:
        said = result.stderr.strip()[-200:]
        if number := _FILE_ERRORS.get(said.rpartition(": ")[2]):
            raise OSError(number, os.strerror(number), file)
        raise PermissionError(errno.EACCES, repr(said), file)
