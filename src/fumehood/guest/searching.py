"""`glob` and `grep`. A pattern can take for ever, so each runs in a child that can be killed.

The child has the code's limits. It writes one line for each row, and the guest passes them on.
"""

from __future__ import annotations

import errno
import fnmatch
import os
import re
import signal
import stat

from ..shared.new_file import ENTERING, READING, Closing
from ..wire import frames, tree
from . import children, job, loop, trees
from .files import as_line
from .paths import ResolvedPath, failure, opened
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ..wire.channels import Channel

_LONGEST_LINE = 1 << 20  # A longer one is searched in pieces.
_SHOWN = 2000  # Characters of a line.
_SNIFFED = 8192  # A NUL in this many bytes marks a file as binary.


async def search(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    try:
        child = children.Child()  # Not the spare, which may be older than this module's import.
    except BlockingIOError:
        raise Refusal("pids") from None
    trees.issue(child.tag)
    try:
        await loop.write(child.control, job.encode({**request, "call": "searching.in_child"}))
        while data := await loop.read(child.stdout):
            await channel.send(data)
        await child.ended.wait()
    finally:
        if not child.ended.is_set:
            trees.send_signal({child.pid}, signal.SIGKILL)
        for fd in child.descriptors():
            os.close(fd)
    if child.status:
        raise Refusal("fault", "the search was killed, perhaps for want of `memory`")
    return {}


def in_child(request: dict[str, Any]) -> None:
    with open(1, "wb", closefd=False) as output:
        try:
            rows = _grep(request) if "regex" in request else _glob(request)
            for _, row in zip(range(request["limit"]), rows):
                output.write(as_line(row))
            return
        except Refusal as refusal:
            problem = {"error": refusal.code, "message": refusal.message}
        except OSError as error:
            problem = {"error": errno.errorcode.get(error.errno or 0, "EIO")}
        output.write(frames.encode_message(problem) + b"\n")


def _glob(request: dict[str, Any]) -> Iterator[list[Any]]:
    """The names before the first wildcard are a path like any other, and may be links."""
    names = [name for name in request["glob"].split("/") if name not in ("", ".")]
    start = "/" if request["glob"].startswith("/") else ""
    while len(names) > 1 and not re.search(r"[*?[]", names[0]):
        start += names.pop(0) + "/"
    with ResolvedPath(request["path"], request["roots"]) as place:
        if not stat.S_ISDIR(place.stat().st_mode):
            raise failure(errno.ENOTDIR)
    try:
        with ResolvedPath(os.path.join(request["path"], start), request["roots"]) as place:
            top = place.open()
        for _, entry, path in _walk(top, start, names, {0}, 0):
            if not request["glob"].endswith("/") or entry.is_dir(follow_symlinks=False):
                yield [path]
    except (FileNotFoundError, NotADirectoryError):
        return


def _grep(request: dict[str, Any]) -> Iterator[list[Any]]:
    try:
        source = re.escape(request["regex"]) if request["literal"] else request["regex"]
        pattern = re.compile(source, re.IGNORECASE if request["ignore_case"] else 0)
    except (re.error, RecursionError, OverflowError) as error:
        raise Refusal("pattern", str(error)) from None
    top = opened(request)
    if not stat.S_ISDIR(os.fstat(top).st_mode):
        yield from _matches(top, "", pattern)
        return
    names = [name for name in request["glob"].split("/") if name not in ("", ".")]
    if "/" not in request["glob"]:
        names.insert(0, "**")
    for folder, entry, path in _walk(top, "", names, {0}, 0):
        try:
            if entry.is_file(follow_symlinks=False):
                yield from _matches(os.open(entry.name, READING, dir_fd=folder), path, pattern)
        except OSError:
            continue  # It cannot be read, or has just been replaced.


def _matches(fd: int, path: str, pattern: re.Pattern[str]) -> Iterator[list[Any]]:
    with open(fd, "rb") as file:
        if not stat.S_ISREG(os.fstat(fd).st_mode) or b"\0" in os.pread(fd, _SNIFFED, 0):
            return
        if os.pread(fd, 3, 0) == b"\xef\xbb\xbf":
            file.seek(3)
        number, reported = 1, 0
        while line := file.readline(_LONGEST_LINE):
            text = line.rstrip(b"\r\n").decode(errors="replace")
            if reported != number and (found := pattern.search(text)):
                first = max(0, min(found.start() - _SHOWN // 4, len(text) - _SHOWN))
                yield [path, number, text[first : first + _SHOWN]]
                reported = number
            number += line.endswith(b"\n")


def _walk(
    folder: int, prefix: str, names: list[str], steps: set[int], depth: int
) -> Iterator[tuple[int, os.DirEntry[str], str]]:
    """What matches the glob `names`, in order. `steps` are the places in it reached so far."""
    for step, name in enumerate(names):
        if name == "**" and step in steps:
            steps.add(step + 1)
    steps.discard(len(names))
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        after = {step + 1 for step in steps if fnmatch.fnmatchcase(entry.name, names[step])}
        if len(names) in after:
            yield folder, entry, prefix + entry.name
        after |= {step for step in steps if names[step] == "**"}
        if after - {len(names)} and entry.is_dir(follow_symlinks=False) and depth < tree.MAX_DEPTH:
            try:
                inner = os.open(entry.name, ENTERING, dir_fd=folder)
            except OSError:
                continue  # It cannot be read, or has just been replaced.
            with Closing(inner):
                yield from _walk(inner, f"{prefix}{entry.name}/", names, after, depth + 1)
