"""Hides secrets that a server echoes. Lengths are kept, so framing holds. It does no I/O."""

import json
import re
from collections.abc import Collection
from urllib.parse import quote

_SHORTEST = 4  # Masking less would garble every reply, and hide nothing.
_SHORTEST_PART = 16  # A shorter part of a value is more likely a label than a key.
_SCHEMES = ("bearer", "basic", "token")
_REMEMBERED = 64


class Secrets:
    """The spellings of the secrets in use, and of the latest that were."""

    def __init__(self) -> None:
        self._spellings: dict[str, set[bytes]] = {}
        self.spellings: frozenset[bytes] = frozenset()

    def remember(self, secret: str) -> None:
        if secret in self._spellings:
            self._spellings[secret] = self._spellings.pop(secret)
            return
        forms = set()
        for part in _telling_parts(secret):
            in_json = json.dumps(part)[1:-1]
            forms |= {part, quote(part), quote(part, safe=""), in_json, in_json.replace("/", "\\/")}
        self._spellings[secret] = {form.encode() for form in forms if len(form) >= _SHORTEST}
        if len(self._spellings) > _REMEMBERED:
            del self._spellings[next(iter(self._spellings))]
        self.spellings = frozenset().union(*self._spellings.values())


def _telling_parts(secret: str) -> set[str]:
    """A server may echo just the key out of "Api-Key abc" or "session=abc"."""
    parts = {part for part in re.split(r'[ =:;,"]', secret) if len(part) >= _SHORTEST_PART}
    scheme, _, token = secret.partition(" ")
    if len(token) < _SHORTEST:
        return {secret, *parts}
    return {token, *parts} if scheme.lower() in _SCHEMES else {secret, token, *parts}


class Masker:
    """Masks one stream, however it is cut."""

    def __init__(self, secrets: Collection[bytes]) -> None:
        self.found = False
        self._secrets = secrets
        self._reach = max(map(len, secrets), default=1) - 1
        self._raw = self._masked = b""

    @property
    def held(self) -> int:
        return len(self._raw)

    def feed(self, data: bytes) -> bytes:
        """What can be passed on. The end of an unfinished line is held back.

        How much is held does not depend on the secret. If it did, code that can have its guesses
        echoed would read the secret from the sizes of the chunks, a letter at a time.
        """
        self._raw += data
        self._masked += data
        for secret in self._secrets:
            if (start := self._raw.find(secret)) >= 0:
                self.found, masked = True, bytearray(self._masked)
                while start >= 0:
                    masked[start : start + len(secret)] = b"*" * len(secret)
                    start = self._raw.find(secret, start + 1)
                self._masked = bytes(masked)
        return self._release(max(len(self._raw) - self._reach, self._raw.rfind(b"\n") + 1))

    def pause(self) -> bytes:
        """The server has gone quiet: hold back only what could be the start of a secret."""
        for start in range(len(self._raw)):
            if any(secret.startswith(self._raw[start:]) for secret in self._secrets):
                return self._release(start)
        return self.finish()

    def finish(self, data: bytes = b"") -> bytes:
        return (self.feed(data) if data else b"") + self._release(len(self._raw))

    def _release(self, count: int) -> bytes:
        released = self._masked[:count]
        self._raw, self._masked = self._raw[count:], self._masked[count:]
        return released


class FrameMasker:
    """Masks a WebSocket frame by frame, so that no message waits for the next."""

    def __init__(self, secrets: Collection[bytes]) -> None:
        self._masker = Masker(secrets)
        self._head = b""
        self._left = 0

    def feed(self, data: bytes) -> bytes:
        passed, start = [], 0
        while start < len(data):
            if self._left:
                piece = data[start : start + self._left]
                self._left -= len(piece)
                passed.append((self._masker.feed if self._left else self._masker.finish)(piece))
            else:
                piece = data[start : start + 1]
                passed.append(piece)
                self._read_head(piece)
            start += len(piece)
        return b"".join(passed)

    def _read_head(self, byte: bytes) -> None:
        self._head = head = self._head + byte
        if len(head) >= 2:
            length = head[1] & 0x7F
            width = {126: 2, 127: 8}.get(length, 0)
            if len(head) == 2 + width:
                self._head, self._left = b"", int.from_bytes(head[2:]) if width else length
