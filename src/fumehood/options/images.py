"""Names of images, and the options that choose and restrict them."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from fumehood.options import values

HUB = "docker.io"

_ARCHIVE = r"(?:[/~]|\.\.?[/\\]|[A-Za-z]:\\).*|[^:]*\.(?:tar|tgz|oci|tar\.gz|tar\.zst)"
_HOST = r"(?:[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(?::[0-9]{1,5})?"
# The OCI distribution specification gives these two.
_PART = r"[a-z0-9]+(?:(?:\.|_|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}"
_LONGEST_NAME = 512
_LONGEST_PATH = 4096

_name = values.word(
    r"[\w\[][\w.:/@+\[\]-]*",
    "an image name such as python:3.12-slim, or a path such as ./image.tar",
)


class Reference(NamedTuple):
    """An image's name, in its parts."""

    registry: str
    repository: str
    tag: str | None
    digest: str | None

    def __str__(self) -> str:
        """As Docker shows it. A digest decides alone, so a tag beside one is left out."""
        name = f"{self.registry}/{self.repository}"
        short = self.repository.removeprefix("library/")
        if self.registry == HUB and _split(short) == (HUB, self.repository):
            name = short
        return f"{name}@{self.digest}" if self.digest else f"{name}:{self.tag or 'latest'}"


def reference(text: str) -> Reference:
    name, pinned, digest = text.partition("@")
    tag = None
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
    registry, repository = _split(name)
    if not (
        len(text) <= _LONGEST_NAME
        and _is_registry(registry)
        and re.fullmatch(rf"{_PART}(?:/{_PART})*", repository)
        and (tag is None or re.fullmatch(_TAG, tag))
        and (not pinned or is_digest(digest))
    ):
        raise ValueError(
            f"{values.quoted(text)} is not an image name; write [REGISTRY/]NAME[:TAG] in lower "
            "case, with @sha256: and 64 hex digits to pin it"
        )
    return Reference(registry, repository, tag, digest or None)


def is_digest(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"sha256:[0-9a-f]{64}", text))


def is_archive(image: str) -> bool:
    """Whether a parsed `image` is a path."""
    return os.path.isabs(image)


def image(value: object) -> str:
    """A name as it was given, or the absolute path of an archive. The spelling alone decides, so
    that a file which sandboxed code has written cannot stand in for a name."""
    if isinstance(value, os.PathLike):
        path = os.fsdecode(value)
    elif isinstance(value, str) and re.fullmatch(_ARCHIVE, value.strip()[:_LONGEST_PATH]):
        path = value.strip()
    else:
        return _name(value)
    if len(path) >= _LONGEST_PATH or not path.isprintable():
        raise ValueError(f"must be the path of an archive, not {values.quoted(path)}")
    return os.path.abspath(os.path.expanduser(path))


def sha256(value: object) -> str:
    """64 hex digits in lower case."""
    digits = value.strip().lower().removeprefix("sha256:") if isinstance(value, str) else ""
    if not is_digest(f"sha256:{digits}"):
        raise ValueError(f"must be 64 hex digits, as sha256sum prints, not {values.quoted(value)}")
    return digits


def allowed(value: object) -> tuple[str, ...]:
    return values.names(_source)(value)


def matches(sources: Iterable[str], image: str, archive_sha256: str | None = None) -> bool:
    """Whether one of the parsed `sources` covers the parsed `image`."""
    if is_archive(image) or image.startswith("sha256:"):  # To an engine, that is an id.
        return any(source in (image, f"sha256:{archive_sha256}") for source in sources)
    try:
        registry, repository, tag, digest = reference(image)
    except ValueError:
        return False
    name = f"{registry}/{repository}"
    # Beside a digest, a tag is never looked up, so it proves nothing.
    exact = (digest, f"{name}@{digest}") if digest else (f"{name}:{tag or 'latest'}",)
    return any(source in exact or f"{name}/".startswith(f"{source}/") for source in sources)


def _source(value: object) -> str:
    """`REGISTRY[/PREFIX]`, one image with its registry spelled out, a digest, or a path."""
    text = value.strip().removesuffix("/*") if isinstance(value, str) else value
    if isinstance(text, str) and re.fullmatch(r"(?i)(?:sha256:)?[0-9a-f]{64}", text):
        return f"sha256:{sha256(text)}"
    try:
        text = image(text)
        if is_archive(text):
            return text
        text = text.rstrip("/")
        host, _, prefix = text.partition("/")
        host = canonical_registry(host)
        is_host = _names_a_host(host if prefix else host.partition(":")[0]) or host[:1] == "["
        if is_host and _is_registry(host) and re.fullmatch(f"(?:{_PART})?", prefix):
            return f"{host}/{prefix}".rstrip("/")
        registry, repository, tag, digest = reference(text)
    except ValueError:
        raise ValueError(
            "must list registries (registry.example.com/team), images or digests (sha256:...), "
            f"not {values.quoted(value)}"
        ) from None
    return f"{registry}/{repository}" + (f"@{digest}" if digest else f":{tag}" if tag else "")


def _split(name: str) -> tuple[str, str]:
    host, _, repository = name.partition("/")
    if not repository or not (_names_a_host(host) or host != host.lower()):
        host, repository = HUB, name
    host = canonical_registry(host)
    return host, f"library/{repository}" if host == HUB and "/" not in repository else repository


def canonical_registry(host: str) -> str:
    return HUB if host.lower() in (f"index.{HUB}", f"registry-1.{HUB}") else host.lower()


def _names_a_host(text: str) -> bool:
    return "." in text or ":" in text or text == "localhost"


def _is_registry(text: str) -> bool:
    port = text.rpartition("]")[2].partition(":")[2]
    return bool(re.fullmatch(_HOST, text)) and 0 < int(port or 443) < 65536
