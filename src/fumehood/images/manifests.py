"""The documents of the OCI image specification, and Docker's forms of them. No I/O."""

import hashlib
import json
import posixpath
from typing import Any, NamedTuple

from fumehood.images.work import BadImage, shown
from fumehood.options.images import is_digest

MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
LONGEST_DOCUMENT = 4 << 20
DEEPEST_INDEX = 4
MOST_LAYERS = 256
_CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
# Every processor of the architecture runs these variants.
_BASELINES = (None, "", "v1", "v8")


class Descriptor(NamedTuple):
    """Names one blob."""

    digest: str
    size: int

    def check(self, digest: str, size: int) -> None:
        if (digest, size) != self:
            raise BadImage(
                f"what came as {self.digest} ({self.size} bytes) has the digest {digest} "
                f"({size} bytes); it is damaged or was altered, so get it again"
            )


class Config(NamedTuple):
    """The parts of an image's configuration that we use."""

    id: str
    layers: list[str]
    """The digests of the layers once expanded."""
    env: dict[str, str]
    workdir: str | None
    user: str | None
    settings: dict[str, Any]
    """All of its `config`, for a build or an archive that starts from it."""


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse(data: bytes, kind: type = dict) -> Any:
    try:
        return expect(json.loads(data), kind)
    except (ValueError, RecursionError):
        raise BadImage("its manifest or configuration is not JSON; check its source") from None


def expect(value: Any, kind: type) -> Any:
    """`value`, where null stands for an empty one."""
    if value is not None and type(value) is not kind:
        raise BadImage(f"its manifest or configuration is malformed at {shown(value, 60)!r}")
    return kind() if value is None else value


def is_image(item: dict[str, Any]) -> bool:
    """Of an index's entry. Signatures, attestations and unknown kinds are to be passed over."""
    return (
        item.get("mediaType") in MEDIA_TYPES
        # Some tools copy the configuration's type there.
        and item.get("artifactType") in (None, "", *_CONFIG_TYPES)
        and expect(item.get("platform"), dict).get("os") != "unknown"
    )


def choose(document: dict[str, Any], architecture: str) -> Descriptor | None:
    """An index's manifest for this machine. None if `document` is itself a manifest."""
    if document.get("schemaVersion") != 2:
        raise BadImage("its manifest is not of schema 2; push it again with a current tool")
    if "manifests" not in document:
        return None
    if "layers" in document:
        raise BadImage("its manifest is both an index and an image; do not trust it")
    offered, fitting = [], []
    for item in expect(document["manifests"], list):
        if not is_image(expect(item, dict)):
            continue
        platform = expect(item.get("platform"), dict)
        pair = (platform.get("os"), platform.get("architecture"))
        if not platform or pair == ("linux", architecture):
            fitting.append(((not platform, platform.get("variant") not in _BASELINES), item))
        else:
            offered.append("{}/{}".format(*pair))
    if not fitting:
        raise _wrong_platform(", ".join(dict.fromkeys(offered)) or "no platform", architecture)
    return _descriptor(min(fitting, key=lambda ranked: ranked[0])[1])


def parts(manifest: dict[str, Any]) -> tuple[Descriptor, list[Descriptor]]:
    """The configuration and the layers."""
    config, layers = expect(manifest.get("config"), dict), expect(manifest.get("layers"), list)
    if (kind := config.get("mediaType")) not in _CONFIG_TYPES:
        raise BadImage(f"it is not a container image but {shown(kind)!r}; check its name")
    for layer in layers:
        if "encrypted" in expect(expect(layer, dict).get("mediaType"), str):
            raise BadImage("its layers are encrypted; decrypt it first")
    return _descriptor(config), [_descriptor(layer) for layer in layers]


def read_config(data: bytes, architecture: str, layer_count: int) -> Config:
    document = parse(data)
    platform = f"{document.get('os')}/{document.get('architecture')}"
    if platform != f"linux/{architecture}":
        raise _wrong_platform(platform, architecture)
    root = expect(document.get("rootfs"), dict)
    layers = expect(root.get("diff_ids"), list)
    if (
        root.get("type") != "layers"
        or len(layers) != layer_count
        or not all(map(is_digest, layers))
    ):
        raise BadImage("its configuration does not list its layers; build it again")
    if len(layers) > MOST_LAYERS:
        raise BadImage(f"it has more than {MOST_LAYERS} layers; build it with fewer")
    settings = expect(document.get("config"), dict)
    pairs = (_text(item).partition("=") for item in expect(settings.get("Env"), list))
    workdir = _text(settings.get("WorkingDir"))
    return Config(
        digest_of(data).removeprefix("sha256:"),
        layers,
        {name: value for name, equals, value in pairs if name and equals},
        posixpath.normpath(f"/{workdir.lstrip('/')}") if workdir else None,
        _text(settings.get("User")) or None,
        settings,
    )


def _text(value: object) -> str:
    text: str = expect(value, str)
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise BadImage(f"its configuration has a setting that is not text: {shown(text, 60)!r}")
    return text


def _descriptor(item: object) -> Descriptor:
    digest, size = (expect(item, dict).get(key) for key in ("digest", "size"))
    if not is_digest(digest) or type(size) is not int or size < 0:
        raise BadImage(f"its manifest names {shown(digest, 80)!r}, not a SHA-256 digest and a size")
    return Descriptor(digest, size)


def _wrong_platform(offered: str, architecture: str) -> BadImage:
    return BadImage(
        f"it is for {shown(offered)}, and this machine is linux/{architecture}; "
        f"use one built with --platform linux/{architecture}"
    )
