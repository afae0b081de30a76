"""A process's output in bounded memory, and the `Result` that is made of it and of its report.

A client may keep thousands of commands, each with all that it was given and all that it said.
"""

import asyncio
import gc
import re
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from fumehood.errors import RateLimited
from fumehood.options import Options
from fumehood.options.values import format_size
from fumehood.result import Result, Status

MOST = 1 << 30

UNREAD_RATE = 8 << 20
"""Bytes a second that are taken from a key's commands only to be thrown away."""

_SMALLEST_PIECE = 16 << 10  # A smaller one costs as much.
_COLLECT_SECONDS = 5.0

_held: Counter[str] = Counter()
_throttled_until: dict[str, float] = {}
_collected = float("-inf")


_TAIL = 1 << 20
_READ_SIZE = 1 << 18
_ALWAYS_KEPT = 1 << 16
# What may still be on its way once a process is dead: the channel's window and both pipes.
_IN_FLIGHT = 4 << 20
# `spawn` returns before its caller can start to read. Lose nothing in that gap.
_READER_GRACE_SECONDS = 1.0

SIGKILL = 9
TIMEOUT_EXIT_CODE = 124
KILLED_EXIT_CODE = 128 + SIGKILL
_NOT_FOUND_EXIT_CODE = 127
_TOO_LARGE_EXIT_CODE = 128 + 25  # SIGXFSZ.
_TOO_LARGE = b"File too large"
_LIMITS = ("memory", "pids", "disk", "host_disk", "shm")

# The kernel keeps no count of these. The words can only suggest `limit`, never change `status`.
_SYMPTOMS = {
    "pids": (
        rb"can't start new thread|fork: Resource temporarily unavailable|: Cannot fork\n",
        # Python's last frame, for os.fork, multiprocessing and subprocess.
        rb"(?:fork|fork_exec|posix_spawn)\(.*\n(?: {4}.*\n)*BlockingIOError: \[Errno 11\]",
        rb"Error: spawn\w* \S+ EAGAIN\n",  # Node.
    ),
    "disk": (b"No space left on device", b"no space left on device", _TOO_LARGE),
}


# What programs say when the boundary refuses them, and the option that allows it.
_REFUSALS = {
    rb"sudo: (command )?not found|are you root\?|requires superuser": (
        "sudo=True (--sudo) gives root"
    ),
    rb"(?i)ptrace.*not permitted|Could not trace the inferior|creating message channels": (
        "profile='dev' (--profile dev) allows debuggers and message queues"
    ),
}


class Holding:
    """One command's part. It is given back when nothing refers to the command any more."""

    def __init__(self, owner: str, size: int) -> None:
        self._owner = owner
        self._size = 0
        if not self.has_room(size):
            raise RateLimited(
                f"this key's commands hold {format_size(MOST)} of input and output on the server;"
                " end some, and let go of those that have ended",
                _COLLECT_SECONDS,
            )
        self.add(size)

    def has_room(self, size: int) -> bool:
        global _collected
        if _held[self._owner] + size > MOST and time.monotonic() > _collected + _COLLECT_SECONDS:
            gc.collect()  # A command that failed may be held only by its traceback.
            _collected = time.monotonic()
        return _held[self._owner] + size <= MOST

    def add(self, size: int) -> None:
        self._size += size
        _held[self._owner] += size

    def delay(self, size: int) -> float:
        """The seconds to wait before taking output that no one reads."""
        now = time.monotonic()
        due = max(_throttled_until.get(self._owner, now), now)
        _throttled_until[self._owner] = due + max(size, _SMALLEST_PIECE) / UNREAD_RATE
        return due - now

    def __del__(self) -> None:
        _held[self._owner] -= self._size


class _Log:
    """One stream: its first `cap` bytes, which the result keeps, and its latest ones."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.head: bytes | bytearray = bytearray()
        self.tail = bytearray()
        self.total = 0

    def append(self, data: bytes, keep: int) -> None:
        room = self.cap - len(self.head)
        self.head += data[:room]
        self.tail += data[room:]
        self.total += len(data)
        del self.tail[: max(0, len(self.tail) - keep)]

    def finish(self) -> bytes:
        """The head, of which a result then holds the only copy."""
        self.head = head = bytes(self.head)
        return head

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tail)

    def read(self, offset: int) -> tuple[bytes, int]:
        """Bytes from `offset`, or from the next that is still held, and the offset after them."""
        if offset < len(self.head):
            data = bytes(self.head[offset : offset + _READ_SIZE])
            return data, offset + len(data)
        first = self.total - len(self.tail)
        start = max(0, offset - first)
        data = bytes(self.tail[start : start + _READ_SIZE])
        return data, first + start + len(data)


class Output:
    """Standard output and error. A reader that follows them misses nothing, and sets the pace."""

    def __init__(self, cap: int, *, followable: bool, holding: "Holding | None" = None) -> None:
        self.holding = holding
        self.stdout, self.stderr = self._logs = _Log(cap), _Log(cap)
        self._keep = _TAIL if followable else 0
        self._expecting_reader = followable
        self._readers: dict[str, list[int]] = {}
        self._draining = False
        self._ended = False
        self._changed = asyncio.Event()

    @property
    def truncated(self) -> bool:
        return any(log.total > log.cap for log in self._logs)

    async def append(self, stream: int, data: bytes) -> None:
        log = self._logs[stream]
        if self.holding and log.total < log.cap and not self.holding.has_room(len(data)):
            log.cap = min(log.cap, max(log.total, _ALWAYS_KEPT))
        if self._expecting_reader and log.total + len(data) > log.cap + _TAIL:
            timer = asyncio.get_running_loop().call_later(
                _READER_GRACE_SECONDS, self.stop_expecting
            )
            while self._expecting_reader:
                await self._change()
            timer.cancel()
        if self.holding and log.total > log.cap + _TAIL and not (self._readers or self._draining):
            with suppress(TimeoutError):
                async with asyncio.timeout(self.holding.delay(len(data))):
                    while not (self._readers or self._draining):
                        await self._change()
        while not self._draining and any(
            log.total + len(data) - max(offsets[stream], log.cap) > _TAIL
            for offsets in self._readers.values()
        ):
            await self._change()
        before = log.size
        log.append(data, self._keep)
        if self.holding:
            self.holding.add(log.size - before)
        self._changed.set()

    async def read(self, reader: str) -> list[tuple[int, bytes, int]]:
        """What is new for `reader`, as (stream, data, bytes skipped). Empty after the end."""
        offsets = self.add_reader(reader)
        while True:
            pieces = []
            for stream, log in enumerate(self._logs):
                before = offsets[stream]
                data, offsets[stream] = log.read(before)
                if data:
                    pieces.append((stream, data, offsets[stream] - before - len(data)))
            if pieces or self._ended:
                self._changed.set()
                return pieces
            await self._change()

    def add_reader(self, reader: str) -> list[int]:
        self._expecting_reader = False
        return self._readers.setdefault(reader, [0, 0])

    def drop_reader(self, reader: str) -> None:
        self._readers.pop(reader, None)
        self._changed.set()

    def stop_expecting(self) -> None:
        self._expecting_reader = False
        self._changed.set()

    def drain(self) -> None:
        """The process is being killed: a slow reader must not delay the news of its end."""
        if not self._draining:
            self._draining = True
            self._keep += _IN_FLIGHT if self._keep else 0
            self.stop_expecting()

    def end(self) -> None:
        self._ended = True
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def build(
    report: dict[str, Any],
    *,
    stdout: bytes,
    stderr: bytes,
    truncated: bool,
    elapsed: float,
    hit: Collection[str],
    alone: bool,
    stored: bool = False,
    guarded: bool = False,
) -> Result:
    """`hit` are limits that the host saw hit; unless `alone`, perhaps by another process.

    `stored` is whether /dev/shm is apart from `disk`. A `guarded` disk kills, and is never full.
    """
    signal = int(_bounded(report.get("signal"), 64))
    exit_code = 128 + signal if signal else int(_bounded(report.get("code"), 255))
    status: Status = "signalled" if signal else "exited"
    killed_for = report.get("killed_for")
    claimed = report["hit"] if isinstance(report.get("hit"), list) else []

    if guarded:
        claimed = ["host_disk" if it == "disk" else it for it in claimed]
    elif not stored:
        claimed = ["disk" if it == "shm" else it for it in claimed]
    symptoms = {**_SYMPTOMS, "disk": (_TOO_LARGE,)} if guarded or "shm" in claimed else _SYMPTOMS

    def was_hit(limit: str) -> bool:
        if limit == killed_for or (
            limit == "disk" and stored and exit_code == _TOO_LARGE_EXIT_CODE
        ):
            return True
        if limit in hit or limit in claimed:
            return alone or (exit_code == KILLED_EXIT_CODE if limit == "memory" else exit_code != 0)
        return exit_code != 0 and _shows(stderr, symptoms.get(limit, ()))

    limit = next(filter(was_hit, _LIMITS), "max_output" if truncated else None)
    if killed_for in ("timeout", "lifetime"):
        status, exit_code, limit = "timeout", TIMEOUT_EXIT_CODE, killed_for
    elif limit == "memory" and exit_code != 0:
        status, exit_code = "out_of_memory", KILLED_EXIT_CODE
    elif limit == "shm":  # Its size is a share of that. Nothing was killed.
        limit = "memory"
    return Result(
        stdout_bytes=stdout,
        stderr_bytes=stderr,
        exit_code=exit_code,
        status=status,
        limit=limit,
        truncated=truncated,
        duration=_bounded(report.get("duration", elapsed), elapsed),
        cpu_time=_bounded(report.get("cpu_time"), 1e9),
        peak_memory=int(_bounded(report.get("peak_memory"), 1 << 60)),
    )


def _shows(text: bytes, symptoms: Collection[bytes]) -> bool:
    return any(re.search(it, text[-4096:]) for it in symptoms)


def shows_too_many_tasks(traceback: str) -> bool:
    """For a cell, whose error is not on its standard error."""
    return _shows(traceback.encode(errors="replace"), _SYMPTOMS["pids"])


def refusal_note(stderr: bytes, options: Options) -> bytes:
    allowed = (options.sudo or options.user, "ptrace" in options.syscalls)
    for is_allowed, (signs, remedy) in zip(allowed, _REFUSALS.items(), strict=True):
        if not is_allowed and re.search(signs, stderr):
            return f"fumehood: the sandbox refused that; {remedy}\n".encode()
    return b""


def hidden_command_note(
    report: dict[str, Any], command: str, stderr: bytes, is_hidden: Callable[[str], bool]
) -> bytes:
    """Explain a command that was not found, if the host has it.

    Only names in the caller's own `command` are looked up, so code cannot probe the host this way.
    """
    if report.get("code") != _NOT_FOUND_EXIT_CODE:
        return b""
    missing = re.findall(
        rb"([^\s:]{1,255}): (?:command not found|not found|No such)", stderr[-512:]
    )
    words = set(re.split(r"[\s;&|()`'\"]+", command))
    for name in (found.decode(errors="replace") for found in missing):
        if name in words and "/" not in name and is_hidden(name):
            return (
                f"fumehood: the host has {name!r}, but in a folder that the sandbox cannot see;"
                " try --toolchains, install it under /usr/local, or use an image that has it\n"
            ).encode()
    return b""


def without_host_note(output: str) -> str:
    """That note is for the sandbox's owner. To a model it would tell what the host has."""
    return re.sub(r"fumehood: the host has '.{1,300}, or use an image that has it\n", "", output)


def _bounded(value: object, most: float) -> float:
    return float(min(max(value, 0), most)) if isinstance(value, int | float) else 0.0
