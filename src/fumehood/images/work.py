"""What the steps of adding one image share: its limits, its progress and its cancellation."""

import threading
from collections.abc import Callable
from typing import TypeVar

from fumehood import tasks
from fumehood.options import values
from fumehood.storage.collection import size_setting
from fumehood.storage.layers import Layer

Progress = Callable[[str, str, int, int | None], None]
"""Takes the thing, the step, the bytes done and their total. Any thread may call it."""

MOST_ENTRIES = 1_000_000
_SIZE_VARIABLE = "FUMEHOOD_MAX_IMAGE_SIZE"
_DEFAULT_SIZE = "32g"

T = TypeVar("T")


class BadImage(Exception):
    """The content is wrong. The message reads on from "cannot use the image NAME: "."""


class Work:
    """The adding of one image. Each step reports here, and is stopped at a limit."""

    def __init__(self, architecture: str, owner: str = "", progress: Progress | None = None):
        self.architecture = architecture
        self.owner = owner
        self.progress: Progress = progress or (lambda *_: None)
        self.most_bytes = size_setting(_SIZE_VARIABLE, _DEFAULT_SIZE)
        self._too_large = (
            f"it expands past {values.format_size(self.most_bytes)}; "
            f"if it is meant to, raise {_SIZE_VARIABLE}"
        )
        self.held: list[Layer] = []
        """The parts so far, which nothing else needs until the image has its name."""
        self._bytes = self._entries = 0
        self._counting = threading.Lock()
        self._cancelled = False

    def narrow(self, most_bytes: int, refusal: str) -> None:
        if most_bytes < self.most_bytes:
            self.most_bytes, self._too_large = most_bytes, refusal
        self.check()

    def spend(self, size: int = 0, entries: int = 0) -> None:
        with self._counting:
            self._bytes += size
            self._entries += entries
        self.check(self._bytes, self._entries)

    def check(self, size: int = 0, entries: int = 0) -> None:
        if self._cancelled:
            raise BadImage("it was cancelled")
        if size > self.most_bytes:
            raise BadImage(self._too_large)
        if entries > MOST_ENTRIES:
            raise BadImage(f"it has more than {MOST_ENTRIES:,} files; use a smaller image")

    async def in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        """If cancelled, waits for the thread to stop: it must not outlive the locks."""
        return await tasks.in_thread(lambda: function(*arguments), self._cancel)

    def _cancel(self) -> None:
        self._cancelled = True


def shown(text: object, limit: int = 200) -> str:
    """Text from a registry or an image, made short and safe for a terminal."""
    line = " ".join("".join(c if c.isprintable() else " " for c in str(text)[:4096]).split())
    return line if len(line) <= limit else f"{line[:limit]}..."
