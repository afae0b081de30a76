"""`box.files`: checks the caller's arguments, and joins the host's disk to the supervisor."""

import asyncio
import errno
import os
import posixpath
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Literal, Self, TypeAlias, TypeVar

from fumehood.client.background import blocking, call, wrapping
from fumehood.client.commands import Data, as_bytes, as_word
from fumehood.client.handle import Handle
from fumehood.client.process import check_loop
from fumehood.errors import ConfigError
from fumehood.ops import Within, files, seconds
from fumehood.ops.files import LARGEST, FileEntry, Row, Transfer
from fumehood.options import values
from fumehood.supervisor import host_trees
from fumehood.wire.frames import ProtocolError

Path: TypeAlias = str | os.PathLike[str]
Timeout: TypeAlias = float | str | EllipsisType | None
_T = TypeVar("_T")


@dataclass(frozen=True)
class FileMatch:
    """A line that `grep` found."""

    path: str
    line: int
    """Counted from 1."""
    text: str
    """Without its ending. Of a very long line, the 2,000 characters around the match."""


@dataclass(frozen=True)
class FileEvent:
    """A change that `watch` saw. After an overflow some were lost, so look at the files again."""

    kind: Literal["created", "modified", "deleted", "overflow"]
    path: str
    """Absolute."""
    is_dir: bool


class Listing(list[_T]):
    """A list that says whether it was cut short."""

    def __init__(self, items: Iterable[_T] = (), truncated: bool = False) -> None:
        super().__init__(items)
        self.truncated = truncated


class AsyncWatcher:
    """Made by `AsyncFiles.watch`. Iterate over it, and close it or use `async with`."""

    def __init__(self, sandbox: object, rows: AsyncGenerator[Row, None]) -> None:
        self._sandbox = sandbox  # A sandbox is closed once nothing refers to it.
        self._rows = rows
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        # It outlives a wait that times out: cancelling it would end `rows`.
        self._next: asyncio.Future[Row | None] | None = None

    async def get(self, timeout: float | None = None) -> FileEvent | None:
        """The next change. None after `timeout` seconds, or once closed or the folder is gone."""
        check_loop(self._loop)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._turn:
                following = self._next = self._next or asyncio.ensure_future(self._following())
                if not following.done():
                    await asyncio.wait([following])
                self._next = None
                row = None if following.cancelled() else following.result()
                return FileEvent(*row) if row else None
        return None

    async def close(self) -> None:
        """Stop watching. A second call is harmless."""
        if following := self._next:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)
        await self._rows.aclose()

    async def _following(self) -> Row | None:
        return await anext(self._rows, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        if event := await self.get():
            return event
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Watcher:
    """Made by `Files.watch`. The blocking twin of `AsyncWatcher`."""

    def __init__(self, watcher: AsyncWatcher) -> None:
        self._async = watcher

    get = blocking(AsyncWatcher.get)
    close = blocking(AsyncWatcher.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        if event := call(self._async.get()):
            return event
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncFiles:
    """A sandbox's files. Relative paths start at /workspace.

    A path that leaves /workspace and `file_roots` is `PolicyDenied`. Other failures are the
    matching built-in errors, such as `FileNotFoundError`.
    """

    def __init__(self, sandbox: Handle) -> None:
        self._sandbox = sandbox
        self._way = sandbox.way

    async def read(self, path: Path, *, offset: int = 0, size: int | None = None) -> bytes:
        """A file's bytes, or at most `size` of them from `offset`."""
        return await self._way().perform(files.Read(_text(path), offset, size))

    async def read_text(self, path: Path, encoding: str = "utf-8", errors: str = "strict") -> str:
        """A file's text, with its line endings as they are."""
        return (await self.read(path)).decode(encoding, errors)

    async def write(self, path: Path, data: Data) -> None:
        """Make or replace a file, all at once, and make its folders. Text is written as UTF-8."""
        name, content = file_path(path), as_bytes(data, "the content")
        if len(content) > (most := self._sandbox.options.max_file):  # Before it is sent anywhere.
            raise files.too_large(name, most)
        await self._way().perform(files.Write({name: content}))

    async def list(self, path: Path = ".", *, limit: int = 100_000) -> Listing[FileEntry]:
        """What is in a folder, by name. Links in it are described, not followed."""
        rows, more = await self._way().perform(files.List(_text(path), limit))
        return Listing(map(files.entry_of, sorted(rows)), more)

    async def stat(self, path: Path, *, follow_links: bool = True) -> FileEntry:
        return await self._way().perform(files.Stat(_text(path), bool(follow_links)))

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
        await self._way().perform(files.Mkdir(_text(path), bool(parents), bool(exist_ok)))

    async def remove(
        self, path: Path, *, recursive: bool = False, missing_ok: bool = False
    ) -> None:
        """Remove a file, a link itself or an empty folder; with `recursive`, any folder."""
        try:
            await self._way().perform(files.Remove(_text(path), bool(recursive)))
        except FileNotFoundError:
            if not missing_ok:
                raise

    async def move(self, source: Path, destination: Path) -> None:
        """Give something the path `destination`, replacing a file there, and make its folders."""
        await self._way().perform(files.Move(_text(source), _text(destination)))

    async def chmod(self, path: Path, mode: int) -> None:
        """Set the permission bits, from 0 to 0o777, of what the path leads to."""
        await self._way().perform(files.Chmod(_text(path), mode))

    async def glob(
        self, pattern: str, path: Path = ".", *, limit: int = 10_000, timeout: Timeout = ...
    ) -> Listing[str]:
        """The paths under `path` that match `*`, `?`, `[a-z]` and `**`, each joined to `path`."""
        rows, more = await self._search(path, pattern, limit, timeout)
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
            glob,
            limit,
            timeout,
            regex=as_word(pattern, "the pattern"),
            literal=bool(literal),
            ignore_case=bool(ignore_case),
        )
        return Listing((FileMatch(_joined(path, row[0]), *row[1:]) for row in rows), more)

    async def watch(self, path: Path = ".", *, recursive: bool = True) -> AsyncWatcher:
        """Watch a folder or a file. Every change made after this returns is reported."""
        rows = self._way().stream(files.Watch(_text(path), bool(recursive)))
        await anext(rows, None)
        return AsyncWatcher(self._sandbox, rows)

    async def upload(self, source: Path, destination: Path | None = None) -> Transfer:
        """Copy a file or folder of yours in, by default under its own name.

        A folder is merged with one at `destination`, and a file goes into it.
        """
        source = _on_host(source, "the source")
        name = os.path.basename(os.path.abspath(source))
        path = _absolute(name if destination is None else destination)
        way = self._way()
        if path.endswith("/") and os.path.isfile(source):
            path += name
        max_file = self._sandbox.options.max_file
        async with aclosing(host_trees.pack(source, max_file=max_file)) as batches:
            return await way.perform(files.PutTree(batches, path, name))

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
        Within(0, LARGEST)(max_entries, "max_entries")
        with values.called("max_bytes"):
            most = max_file if max_bytes is None else values.size(0, LARGEST)(max_bytes)
        way = self._way()
        try:
            async with aclosing(way.stream(files.GetTree(path))) as batches:
                return await host_trees.unpack(
                    batches,
                    target,
                    file_name=files.last_name(path),
                    max_file=max_file,
                    max_bytes=most,
                    max_entries=max_entries,
                    outside_links=outside_links,
                )
        except ProtocolError as error:
            raise way.broken(error) from None

    async def _search(
        self, path: Path, glob: str, limit: int, timeout: Timeout, **query: Any
    ) -> "tuple[Iterable[Row], bool]":
        time = seconds(self._sandbox.options.timeout if timeout is ... else timeout)
        search = files.Search(_text(path), as_word(glob, "a glob"), limit, time, **query)
        return await self._way().perform(search)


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
    chmod = blocking(AsyncFiles.chmod)
    glob = blocking(AsyncFiles.glob)
    grep = blocking(AsyncFiles.grep)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)
    watch = wrapping(AsyncFiles.watch, Watcher)


def file_path(given: Path) -> str:
    if (path := _absolute(given)).endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    return path


def _text(path: Path) -> str:
    return as_word(path, "a path")


def _absolute(path: Path) -> str:
    return files.absolute(_text(path))


def _on_host(path: Path, called: str) -> str:
    if not (text := as_word(path, called)):
        raise ConfigError(f"{called} is empty; use '.' for the current folder")
    return os.path.expanduser(text)


def _joined(start: Path, found: str) -> str:
    start = as_word(start, "a path")
    return found if start == "." else posixpath.join(start, found) if found else start
