"""Takes secrets out of text. The text may be hostile, so the work is linear. It does no I/O."""

import base64
import re
import string
from collections.abc import Iterator, Mapping
from functools import cache

from fumehood.firewall.masking import Secrets

MASK = "[redacted]"

_MOST_SPELLINGS = 4096
_OVERLAP = 32 << 10  # How far past a cut to look for the end of a secret that starts before it.
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|apikey|(?<![a-z])(key|pass|pwd|pat|auth|dsn)$"
    r"|token$|private_key|authorization|cookie",
    re.IGNORECASE,
)
# Each has a group for the part to hide.
_SHAPES = (
    r"(?<![A-Za-z0-9])((?:sk-|[rs]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-"
    r"|xapp-|hf_|npm_|pypi-|gsk_|xai-|dop_v1_|AIza|ya29\.)[\w-]{16,})",
    r"((?:AKIA|ASIA)[A-Z0-9]{16})",
    r"(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)",
    r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,50}-----|\Z))",
    r"(?i)(?:bearer|authorization\W{1,4}(?:basic|token)) ([\w.~+/=-]{8,})",
    r"://[^\s/:@]{0,256}+:([^\s/@]{1,1024}+)@",
    r"(?i)(?:secret|passw(?:or)?d|token|(?:api|access|secret|private)[_-]?key)"
    r"[\"']? ?[=:] ?[\"']?([^\s\"'&,;()\[\]]{6,})",
    r"(?:hooks\.slack\.com)?/services/(T[A-Z0-9]{6,12}/B[A-Z0-9]{6,12}/\w{16,})",
)


class Scrubber:
    """Takes the secrets that it has learned, and what looks like one, out of text."""

    def __init__(self) -> None:
        self._spellings: dict[str, None] = {}
        """In lower case, as a secret is once it has been put in a host name."""

    def learn(self, secret: str) -> None:
        echoes = Secrets()
        echoes.remember(secret.strip().encode(errors="replace").decode())
        forms = []
        for data in echoes.spellings:
            forms.append(data.decode())
            if len(data) >= 8:
                forms.append(data.hex())
                # In base64, the first and last letters depend on what comes before and after.
                for before, unsure in enumerate((0, 2, 3)):
                    in_base64 = base64.b64encode(bytes(before) + data).decode().rstrip("=")[unsure:]
                    forms += [in_base64, in_base64[:-1]]
        known = self._spellings | dict.fromkeys(it.translate(_LOWER) for it in forms)
        if len(known) > _MOST_SPELLINGS:
            # The first are the sandbox's own, and the last are in use.
            ordered = list(known)
            known = dict.fromkeys(
                ordered[: _MOST_SPELLINGS // 2] + ordered[-_MOST_SPELLINGS // 4 :]
            )
        self._spellings = known  # Replaced whole, since another thread may be scrubbing.

    def learn_environment(self, env: Mapping[str, str]) -> None:
        for name, text in env.items():
            if _is_named_secret(name, text):
                self.learn(text)
            for start, end in _shaped(text):
                self.learn(text[start:end])

    def scrub(self, text: str, most: int) -> str:
        """`text` without its secrets, and cut after `most` characters."""
        window = text[: most + _OVERLAP]
        pieces: list[str] = []
        done = 0
        for start, end in sorted((*self._known(window), *_shaped(window))):
            if start >= most:
                break
            if start > done or not pieces:
                pieces += [text[done:start], MASK]
            done = max(done, end)
        pieces.append(text[done:most])
        if (left := len(text) - max(done, most)) > 0:
            pieces.append(f"[{left} more characters]")
        return "".join(pieces)

    def _known(self, text: str) -> Iterator[tuple[int, int]]:
        lowered = text.translate(_LOWER) if self._spellings else ""
        for spelling in self._spellings:
            start = lowered.find(spelling)
            while start >= 0:
                yield start, start + len(spelling)
                start = lowered.find(spelling, start + len(spelling))
            # Output that was cut at a limit may end in the first part of one.
            start = lowered.rfind(spelling[:8], -len(spelling))
            if start >= 0 and spelling.startswith(lowered[start:]):
                yield start, len(text)


def looks_secret(name: str, text: str) -> bool:
    """Whether a variable seems to hold a secret, by its name or by its value."""
    return _is_named_secret(name, text) or any(_shaped(text))


def _is_named_secret(name: str, text: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and text.lower() not in ("true", "false", "none")


def _shaped(text: str) -> Iterator[tuple[int, int]]:
    if len(text) >= 8:
        for shape in _shapes():
            for found in shape.finditer(text):
                yield found.span(1)


@cache
def _shapes() -> list[re.Pattern[str]]:
    return [re.compile(shape, re.ASCII) for shape in _SHAPES]
