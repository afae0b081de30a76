"""Appends to a log that threads and processes share. Each append holds the file's lock."""

import atexit
import errno
import hashlib
import logging
import os
import stat
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from fumehood import locks
from fumehood.audit import chain
from fumehood.audit.events import Event, EventsDropped
from fumehood.errors import AuditError

LOCK_SECONDS = 2.0
_MOST_WAITING = 1000

_logs: "weakref.WeakValueDictionary[str, Log]" = weakref.WeakValueDictionary()
_behind: "set[Log]" = set()
"""Keeps alive the logs that have records still to write."""


class Log:
    """One file of records, which all sandboxes in this process that name it share."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1
        self.start_afresh()

    @classmethod
    def at(cls, path: str) -> "Log":
        if sys.platform == "win32":
            raise AuditError("an audit log needs Linux or macOS; use WSL, or `hooks`")
        return _logs.get(path) or _logs.setdefault(path, cls(path))

    def require(self, event: Event | None = None) -> None:
        """Write what is waiting and then `event`, or raise `AuditError`."""
        with self._turn:
            self._flush(event, LOCK_SECONDS)

    def add(self, event: Event) -> None:
        """For what has happened already. If it cannot be written now, it waits for its chance."""
        with self._turn:
            was_behind = self in _behind
            try:
                self._flush(event, 0 if was_behind else LOCK_SECONDS)
            except AuditError as error:
                if len(self._waiting) < _MOST_WAITING:
                    self._waiting.append(event)
                else:
                    self._lost += 1
                _behind.add(self)
                if not was_behind:
                    logging.getLogger("fumehood").error("%s; runs are refused until then", error)

    def __del__(self) -> None:
        self._close()

    def start_afresh(self) -> None:
        self._close()
        self._turn = threading.Lock()
        self._waiting: list[Event] = []
        self._lost = 0

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        self._size = -1
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)

    def _flush(self, event: Event | None, patience: float) -> None:
        try:
            self._lock(patience)
            try:
                while self._waiting:
                    self._write(self._waiting[0])
                    del self._waiting[0]
                if self._lost:
                    reason = "the log could not be written"
                    self._write(EventsDropped(time=time.time(), count=self._lost, reason=reason))
                    self._lost = 0
                _behind.discard(self)
                if event:
                    self._write(event)
            finally:
                locks.unlock(self._descriptor)
        except OSError as error:
            self._close()
            raise AuditError(
                f"cannot write the audit log {self.path!r}: {error.strerror}; mend that, or give"
                " `audit` another path"
            ) from None

    def _lock(self, patience: float) -> None:
        """Lock the file that now has the log's name, and find the end of its chain."""
        deadline, pause = time.monotonic() + patience, 0.00005
        while True:
            if self._descriptor < 0:
                self._open()
            if not locks.lock(self._descriptor):
                if time.monotonic() >= deadline:
                    raise OSError(errno.EAGAIN, "another process is keeping it locked")
                time.sleep(pause)
                pause = min(pause * 2, 0.002)
                continue
            with suppress(FileNotFoundError):
                found = os.stat(self.path)
                if (found.st_dev, found.st_ino) == self._identity:
                    break
            self._close()  # It has been rotated, or removed.
        if found.st_size != self._size:
            try:
                self._find_head(found.st_size)
            except AuditError:
                self._close()
                raise

    def _open(self) -> None:
        # Without O_NONBLOCK, a pipe with that name could hang us.
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
        try:
            self._descriptor = os.open(self.path, flags, 0o600)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
            self._descriptor = os.open(self.path, flags, 0o600)
        found = os.fstat(self._descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        self._identity = (found.st_dev, found.st_ino)

    def _find_head(self, size: int) -> None:
        self._head, torn = chain.Head(), []
        for line in filter(None, map(chain.trimmed, self._lines_backward(size))):
            if record := chain.parse(line, self.path):
                self._head = chain.Head(record["seq"], record["hash"])
                break
            if not chain.is_torn(line):
                raise self._not_a_log()
            torn.append(line)
        self._torn = hashlib.sha256(b"".join(reversed(torn))).hexdigest() if torn else None
        self._unfinished = bool(size) and os.pread(self._descriptor, 1, size - 1) != b"\n"
        self._size = size

    def _lines_backward(self, size: int) -> Iterator[bytes]:
        end, rest, step = size, b"", 2048
        while end:
            if size - end > chain.LONGEST_LINE:
                raise self._not_a_log()
            start = max(end - step, 0)
            rest, *lines = (os.pread(self._descriptor, end - start, start) + rest).split(b"\n")
            yield from reversed(lines)
            end, step = start, step * 2
        yield rest

    def _write(self, event: Event) -> None:
        fields: dict[str, Any] = event.to_dict()
        if self._torn:
            fields["torn"] = self._torn
        line, head = chain.seal(fields, self._head)
        data = rest = b"\n" + line if self._unfinished else line
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError:
            # Short of its newline alone, the record counts, and must not be written again.
            if rest != b"\n":
                raise
        self._head, self._torn, self._unfinished = head, None, bool(rest)
        self._size += len(data) - len(rest)

    def _not_a_log(self) -> AuditError:
        return AuditError(
            f"{self.path!r} does not end as an audit log does; move it away, or give `audit`"
            " another path"
        )


def catch_up() -> None:
    """A last try at the records that are waiting."""
    for log in list(_behind):
        with suppress(AuditError):
            log.require()


def _after_fork() -> None:
    """A descriptor shared with the parent would share its lock too."""
    _behind.clear()
    for log in list(_logs.values()):
        log.start_afresh()


atexit.register(catch_up)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
