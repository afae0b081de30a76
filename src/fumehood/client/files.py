"""`box.files`: checks the caller's arguments, and joins the host's disk to the supervisor."""

import errno
import os
import posixpath
from contextlib import aclosing
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

from fumehood.backends.base import WORKSPACE
from fumehood.client.background import blocking, call
from fumehood.client.commands import Data, as_bytes, as_word
from fumehood.client.file_records import FileEntry, FileMatch, Listing
from fumehood.client.watcher import AsyncWatcher, Watcher
from fumehood.errors import ConfigError
from fumehood.options import parse_option, values
from fumehood.supervisor import host_trees
from fumehood.supervisor.files import ENTRY, Row, Transfer
from fumehood.wire.frames import ProtocolError

if TYPE_CHECKING:
    from fumehood.client import supervised
    from fumehood.client.asynchronous import AsyncSandbox

Path: TypeAlias = str | os.PathLike[str]
Timeout: TypeAlias = float | str | EllipsisType | None
Rows: TypeAlias = list[Row]

_LONGEST_PATH = 4096
_MOST_ROWS = 1_000_000
_LARGEST_OFFSET = 1 << 62


class AsyncFiles:
    """A sandbox's files. Relative paths start at /workspace.

    A path that leaves /workspace and `file_roots` is `PolicyDenied`. Other failures are the
    matching built-in errors, such as `FileNotFoundError`.
    """

    def __init__(self, sandbox: "AsyncSandbox") -> None:
        self._sandbox = sandbox

    async def read(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        """A file's bytes, or at most `size` of them from `offset`."""
        _check_count("offset", offset, 0, _LARGEST_OFFSET)
        if size is not None:
            _check_count("size", size, 0, _LARGEST_OFFSET)
        return await self._calls().read(_absolute(path), offset, size)

    async def read_text(self, path: Path, encoding: str = "utf-8", errors: str = "strict") -> str:
        """A file's text, with its line endings as they are."""
        return (await self.read(path)).decode(encoding, errors)

    async def write(self, path: Path, data: Data) -> None:
        """Make or replace a file, all at once, and make its folders. Text is written as UTF-8."""
        await self._calls().write({file_path(path): as_bytes(data, "the content")})

    async def list(self, path: Path = ".", *, limit: int = 100_000) -> Listing[FileEntry]:
        """What is in a folder, by name. Links in it are described, not followed."""
        _check_count("limit", limit, 1, _MOST_ROWS)
        rows, more = await self._calls().rows("files.entries", _absolute(path), ENTRY, limit)
        return Listing(map(_entry, sorted(rows)), more)

    async def stat(self, path: Path, *, follow_links: bool = True) -> FileEntry:
        return _entry(await self._calls().stat(_absolute(path), bool(follow_links)))

    async def exists(self, path: Path) -> bool:
        """Whether the path leads to something. A broken link does not."""
        try:
            await self.stat(path)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return False
            raise
        return True

    async def mkdir(self, path: Path, *, parents: bool = True, exist_ok: bool = True) -> None:
        await self._calls().change(
            "mkdir", _absolute(path), parents=bool(parents), exist_ok=bool(exist_ok)
        )

    async def remove(
        self, path: Path, *, recursive: bool = False, missing_ok: bool = False
    ) -> None:
        """Remove a file, a link itself or an empty folder; with `recursive`, any folder."""
        try:
            await self._calls().change("remove", _absolute(path), recursive=bool(recursive))
        except FileNotFoundError:
            if not missing_ok:
                raise

    async def move(self, source: Path, destination: Path) -> None:
        """Give something the path `destination`, replacing a file there, and make its folders."""
        source, destination = _absolute(source), _absolute(destination)
        if destination.endswith("/"):
            destination += _last_name(source)
        await self._calls().change("move", source, destination=destination)

    async def glob(
        self, pattern: str, path: Path = ".", *, limit: int = 10_000, timeout: Timeout = ...
    ) -> Listing[str]:
        """The paths under `path` that match `*`, `?`, `[a-z]` and `**`, each joined to `path`."""
        rows, more = await self._search(path, (str,), limit, timeout, glob=_glob(pattern))
        return Listing((_joined(path, found) for (found,) in rows), more)

    async def grep(
        self,
        pattern: str,
        path: Path = ".",
        *,
        glob: str = "*",
        literal: bool = False,
        ignore_case: bool = False,
        limit: int = 1000,
        timeout: Timeout = ...,
    ) -> Listing[FileMatch]:
        """The lines that match a Python regular expression, in a file or below a folder.

        A `glob` with no slash chooses files by name, at any depth.
        """
        rows, more = await self._search(
            path,
            (str, int, str),
            limit,
            timeout,
            regex=as_word(pattern, "the pattern"),
            glob=_glob(glob),
            literal=bool(literal),
            ignore_case=bool(ignore_case),
        )
        return Listing((FileMatch(_joined(path, row[0]), *row[1:]) for row in rows), more)

    async def watch(self, path: Path = ".", *, recursive: bool = True) -> AsyncWatcher:
        """Watch a folder or a file. Every change made after this returns is reported."""
        rows = self._calls().watch(_absolute(path), bool(recursive))
        await anext(rows, None)
        return AsyncWatcher(self._sandbox, rows)

    async def upload(self, source: Path, destination: Path | None = None) -> Transfer:
        """Copy a file or folder of yours in, by default under its own name.

        A folder is merged with one at `destination`, and a file goes into it.
        """
        source = _on_host(source, "the source")
        name = os.path.basename(os.path.abspath(source))
        path = _absolute(name if destination is None else destination)
        calls = self._calls()
        if path.endswith("/") and os.path.isfile(source):
            path += name
        max_file = self._sandbox.options.max_file
        async with aclosing(host_trees.pack(source, max_file=max_file)) as batches:
            return await calls.put_tree(path, batches, name)

    async def download(
        self,
        source: Path,
        destination: Path,
        *,
        max_bytes: int | str | None = None,
        max_entries: int = host_trees.MAX_ENTRIES,
        outside_links: bool = False,
    ) -> Transfer:
        """Copy a file or folder out. A folder is merged with one at `destination`; a file goes in.

        `max_bytes` caps the total, and is `max_file` unless given. Links that lead out of the
        folder are skipped, unless `outside_links` is true.
        """
        path, max_file = _absolute(source), self._sandbox.options.max_file
        target = _on_host(destination, "the destination")
        _check_count("max_entries", max_entries, 0, _LARGEST_OFFSET)
        try:
            most = max_file if max_bytes is None else values.size(0, _LARGEST_OFFSET)(max_bytes)
        except ValueError as error:
            raise ConfigError(f"max_bytes {error}") from None
        calls = self._calls()
        try:
            async with aclosing(calls.get_tree(path)) as batches:
                return await host_trees.unpack(
                    batches,
                    target,
                    file_name=_last_name(path),
                    max_file=max_file,
                    max_bytes=most,
                    max_entries=max_entries,
                    outside_links=outside_links,
                )
        except ProtocolError as error:
            raise calls.broken(error) from None

    async def _search(
        self, path: Path, shape: tuple[type, ...], limit: int, timeout: Timeout, **query: Any
    ) -> tuple[Rows, bool]:
        _check_count("limit", limit, 1, _MOST_ROWS)
        seconds = self._sandbox.options.timeout if timeout is ... else timeout
        seconds = None if seconds is None else parse_option("timeout", seconds)
        try:
            async with self._sandbox._live().processes.turns:
                return await self._calls().rows(
                    "searching.search", _absolute(path), shape, limit, seconds, **query
                )
        except TimeoutError:
            raise TimeoutError(
                f"the search took more than {seconds:g} s; simplify the pattern, or raise `timeout`"
            ) from None

    def _calls(self) -> "supervised.Files":
        return self._sandbox._live().files


class Files:
    """A sandbox's files. The blocking twin of `AsyncFiles`."""

    def __init__(self, files: AsyncFiles) -> None:
        self._async = files

    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    write = blocking(AsyncFiles.write)
    list = blocking(AsyncFiles.list)
    stat = blocking(AsyncFiles.stat)
    exists = blocking(AsyncFiles.exists)
    mkdir = blocking(AsyncFiles.mkdir)
    remove = blocking(AsyncFiles.remove)
    move = blocking(AsyncFiles.move)
    glob = blocking(AsyncFiles.glob)
    grep = blocking(AsyncFiles.grep)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)

    def watch(self, path: Path = ".", *, recursive: bool = True) -> Watcher:
        """Watch a folder or a file. Every change made after this returns is reported."""
        return Watcher(call(self._async.watch(path, recursive=recursive)))


def file_path(given: Path) -> str:
    if (path := _absolute(given)).endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    return path


def _absolute(path: Path) -> str:
    text = as_word(path, "a path")
    if not text:
        raise ConfigError("a path is empty; use '.' for /workspace")
    if len(text) > _LONGEST_PATH:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), text[:200] + "...")
    return WORKSPACE if text == "." else posixpath.join(WORKSPACE, text)


def _on_host(path: Path, called: str) -> str:
    if not (text := as_word(path, called)):
        raise ConfigError(f"{called} is empty; use '.' for the current folder")
    return os.path.expanduser(text)


def _last_name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(path))


def _joined(start: Path, found: str) -> str:
    start = as_word(start, "a path")
    return found if start == "." else posixpath.join(start, found) if found else start


def _glob(pattern: str) -> str:
    if not 0 < len(pattern := as_word(pattern, "a glob")) <= _LONGEST_PATH:
        raise ConfigError(f"a glob has 1 to {_LONGEST_PATH} characters, as in '**/*.py'")
    return pattern


def _entry(row: Row) -> FileEntry:
    path, kind, size, mode, modified, target = row
    return FileEntry(path, kind, size, mode, modified, target or None)


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ConfigError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
