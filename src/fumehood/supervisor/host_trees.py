"""The host's ends of the tree stream. Its disk is used in a thread, off the event loop."""

import asyncio
import errno
import os
import shutil
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from itertools import islice
from typing import Any

from fumehood.errors import ConfigError
from fumehood.ops.files import Transfer
from fumehood.options.values import format_size
from fumehood.wire.frames import MAX_PAYLOAD

MAX_ENTRIES = 100_000
_GROUP = 4  # Full batches for each turn of the thread, which costs as much as writing one.


async def pack(
    source: str,
    only: Iterable[str] | None = None,
    *,
    max_file: int,
    seen: Callable[[str, os.stat_result], object] | None = None,
) -> AsyncGenerator[bytes, None]:
    """The tree stream of a file or folder, or of `only` these paths below it. Use `aclosing`.

    `source` may be a link, but none below it is followed. `seen` is called, in the thread, with
    each entry's relative path and its status from just before it is read.
    """
    _require_descriptors()
    from fumehood.shared.packing import Packer

    def begin() -> Any:
        root = os.open(source, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        stack.callback(os.close, root)
        batches = Packer(max_file, seen).batches(root, only)
        stack.callback(batches.close)
        return batches

    async with _worker() as (work, stack):
        batches = await work(begin)
        try:
            while group := await work(list, islice(batches, _GROUP)):
                for batch in group:
                    yield batch
        except OSError as error:
            raise _explained(error, source, {"max_file": format_size(max_file)}) from None


async def unpack(
    batches: AsyncIterable[bytes],
    target: str,
    *,
    max_file: int,
    max_bytes: int,
    max_entries: int = MAX_ENTRIES,
    file_name: str = "",
    outside_links: bool = False,
) -> Transfer:
    """Write a hostile tree stream at `target`. One that is malformed is a `ProtocolError`.

    On failure, a folder that this call made at `target` is removed. Otherwise each file is whole,
    old or new. A lone file goes into a folder at `target` as `file_name`.
    """
    _require_descriptors()
    from fumehood.shared.unpacking import Unpacker

    unpacker: Unpacker | None = None
    finished = False

    def begin() -> Unpacker:
        if target.endswith(os.sep):
            os.makedirs(target, exist_ok=True)
        # The caller's own path may lead through links. One to a file is replaced, not followed.
        whole = os.path.realpath(target) if os.path.isdir(target) else target
        folder, name = os.path.split(whole)
        os.makedirs(folder or ".", exist_ok=True)
        parent = os.open(folder or ".", getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY)
        stack.callback(os.close, parent)
        made = Unpacker(
            parent,
            name or ".",
            file_name=file_name,
            max_file=max_file,
            max_bytes=max_bytes,
            max_entries=max_entries,
            outside_links=outside_links,
        )

        @stack.callback
        def tidy() -> None:
            made.close()
            if made.made_root and not finished:
                shutil.rmtree(name, ignore_errors=True, dir_fd=parent)

        return made

    limits = {
        "max_file": format_size(max_file),
        "max_bytes": f"{format_size(max_bytes)} in all",
        "max_entries": f"{max_entries} entries",
    }
    async with _worker() as (work, stack):
        async for group in _in_groups(batches):
            unpacker = unpacker or await work(begin)  # Not before the source is known to exist.
            try:
                await work(_feed, unpacker.feed, group)
            except OSError as error:
                raise _explained(error, target, limits) from None
        unpacker = unpacker or await work(begin)
        await work(unpacker.finish)
        finished = True
    return Transfer(unpacker.files, unpacker.size, tuple(unpacker.skipped))


async def _in_groups(batches: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    group: list[bytes] = []
    async for batch in batches:
        group.append(batch)
        if len(group) == _GROUP or len(batch) < MAX_PAYLOAD // 2:
            yield group
            group = []
    if group:
        yield group


def _feed(feed: Callable[[bytes], None], group: list[bytes]) -> None:
    for batch in group:
        feed(batch)


@asynccontextmanager
async def _worker() -> AsyncIterator[tuple[Callable[..., Any], ExitStack]]:
    """One thread, so that after a cancellation the clean-up waits for the step in hand."""
    loop = asyncio.get_running_loop()
    thread, stack = ThreadPoolExecutor(1, "fumehood-files"), ExitStack()
    try:
        yield (lambda *step: loop.run_in_executor(thread, *step)), stack
    finally:
        closing = loop.run_in_executor(thread, stack.close)
        thread.shutdown(wait=False)
        await asyncio.shield(closing)


def _explained(error: OSError, root: str, limits: dict[str, str]) -> OSError:
    path = os.path.join(root, error.filename) if error.filename else root
    problem = error.strerror
    if error.errno == errno.EFBIG:
        limit = getattr(error, "limit", "max_file")
        problem = f"More than {limits[limit]}; raise `{limit}`"
    return OSError(error.errno, problem, path)


def _require_descriptors() -> None:
    if os.open not in os.supports_dir_fd:
        raise ConfigError(
            "this system cannot copy trees safely; use `files.read` and `files.write`, or WSL"
        )
