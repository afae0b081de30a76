"""Holds a compressed body back until it is known to hide no secret. It does no I/O."""

from collections import deque
from collections.abc import Collection, Iterator

from fumehood.firewall.codings import Decoder
from fumehood.firewall.masking import Masker


class Screen:
    def __init__(self, decoder: Decoder, secrets: Collection[bytes]) -> None:
        self.held = bytearray()
        self._decoder = decoder
        self._content = Masker(secrets)
        self._wrapping = Masker(secrets)  # A format's names and comments are not in its content.
        self._fed = self._decoded = self._cleared = 0
        self._marks: deque[tuple[int, int]] = deque()
        """The first so many bytes of the body tell only the first so many of its content."""

    @property
    def found(self) -> bool:
        return self._content.found or self._wrapping.found

    def feed(self, data: bytes) -> Iterator[None]:
        """Yields between steps, since a little data can take long."""
        self.held += data
        self._fed += len(data)
        self._wrapping.feed(data)
        for piece in self._decoder.feed(data):
            self._decoded += len(piece)
            self._content.feed(piece)
            if self.found:
                return
            yield
        if self._marks and self._marks[-1][1] == self._decoded:
            self._marks.pop()
        self._marks.append((self._fed - self._decoder.unread, self._decoded))

    def pause(self) -> None:
        self._content.pause()
        self._wrapping.pause()

    def finish(self) -> bool:
        """Whether all of the body could be read."""
        self._content.finish()
        self._wrapping.finish()
        return not self._decoder.unread

    def release(self) -> bytes:
        """What can be passed on, unless a secret is `found`."""
        while self._marks and self._marks[0][1] <= self._decoded - self._content.held:
            self._cleared = self._marks.popleft()[0]
        kept = max(self._fed - self._cleared, self._wrapping.held)
        released = bytes(self.held[: max(len(self.held) - kept, 0)])
        del self.held[: len(released)]
        return released
