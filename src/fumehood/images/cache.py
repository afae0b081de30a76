"""The images in the store, and their names.

images-v1/layers/DIFF_ID/   a layer's index, and its files under numbers
images-v1/images/ID/        the configuration and the root
images-v1/names/KEY         a `Record`: what a name stands for, for one owner
images-v1/partial/KEY       a download that can carry on
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from fumehood import durable
from fumehood.errors import BackendUnavailable
from fumehood.storage import layers
from fumehood.storage.kinds import IMAGES

if TYPE_CHECKING:
    from fumehood.images.tars import Entry
    from fumehood.images.tree import Tree


FACTS = "image.json"
_LONGEST_READ = 16 << 20
_MAX_LINK_HOPS = 40


class Record(NamedTuple):
    """Which image a name stands for, and where that came from."""

    name: str
    id: str
    source: str
    """"registry", "archive", "engine" or "build"."""
    architecture: str
    owner: str = ""
    digests: tuple[str, ...] = ()
    """Those of the index and the manifest, or the archive's own."""
    stamp: str = ""
    """What changes when the archive's file does, or the engine's image. Of a build, its base."""
    added: float = 0.0

    @property
    def path(self) -> Path:
        return name_path(self.name, self.architecture, self.owner)


def folder() -> Path:
    return IMAGES.folder.parent


def key(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def name_path(name: str, architecture: str, owner: str) -> Path:
    return folder().joinpath("names", key(name, architecture, owner))


def parsed(data: bytes) -> Any:
    """One of the cache's own JSON files. In version 1, a power cut could leave it empty."""
    try:
        return json.loads(data)
    except ValueError:
        raise BackendUnavailable(
            "the image cache is damaged; empty it with `fumehood image prune --all`, "
            f"or delete {folder()}"
        ) from None


def read_record(path: Path) -> Record | None:
    try:
        record = Record(**json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return record._replace(digests=tuple(record.digests))


def write_record(record: Record) -> None:
    """The caller holds the image."""
    with changing():
        record.path.parent.mkdir(exist_ok=True)
        with layers.gate():
            durable.replace(record.path, json.dumps(record._asdict()).encode())


def records() -> list[Record]:
    return list(filter(None, map(read_record, (folder() / "names").glob("[!.]*"))))


def check_system() -> None:
    if os.name != "posix":
        raise BackendUnavailable("the image cache needs Linux or macOS; use `docker load` here")


@contextmanager
def changing() -> Iterator[None]:
    """Explains a full disk."""
    check_system()
    try:
        yield
    except OSError as error:
        raise BackendUnavailable(
            f"cannot write the image cache in {folder()}: {error.strerror or error}; "
            "make room with `fumehood image prune`, or set FUMEHOOD_HOME"
        ) from error


class Image:
    """While this object lives and is not released, nothing removes the image."""

    def __init__(self, record: Record, layer: layers.Layer) -> None:
        self.record = record
        self.name = record.name
        self.id = record.id
        self._layer, self.release = layer, layer.release
        facts = parsed((layer.path / FACTS).read_bytes())
        self.env: dict[str, str] = facts["env"]
        self.workdir: str | None = facts["workdir"]
        self.user: str | None = facts["user"]
        self.size: int = facts["size"]
        self.entries: int = facts["entries"]
        self.layers: list[str] = facts["layers"]
        # Earlier releases kept only these three.
        variables = [f"{name}={value}" for name, value in self.env.items()]
        known = {"Env": variables, "WorkingDir": self.workdir or "", "User": self.user or ""}
        self.settings: dict[str, Any] = facts.get("settings", known)

    @property
    def root(self) -> Path:
        """Other images share its files, so it is only ever read. Its links may lead anywhere."""
        return self._layer.path / "root"

    def read(self, path: str) -> bytes | None:
        """A file's content, following links as they would be followed inside the image."""
        here: list[str] = []
        rest, hops = path.split("/"), 0
        try:
            while rest and hops <= _MAX_LINK_HOPS:
                if (part := rest.pop(0)) == "..":
                    del here[-1:]
                elif part in ("", "."):
                    continue
                elif (step := self.root.joinpath(*here, part)).is_symlink():
                    target, hops = os.readlink(step), hops + 1
                    here = [] if target.startswith("/") else here
                    rest[:0] = target.split("/")
                else:
                    here.append(part)
            found = self.root.joinpath(*here)
            return None if rest or found.stat().st_size > _LONGEST_READ else found.read_bytes()
        except OSError:
            return None

    def walk(self) -> Iterator[tuple[str, Entry]]:
        """Every path, parents first, with its true owner and mode. Hard links share an entry."""
        return self._tree().walk()

    def write_tar(self, file: IO[bytes]) -> None:
        """All that `walk` gives, as one archive."""
        from fumehood.images import tars

        tars.write(self.walk(), file)

    def pin(self, holder: str) -> None:
        """Keep the image, whatever becomes of this process, until `unpin(holder)`."""
        with changing():
            IMAGES.pin(holder, self.id, **self.record._asdict())
            _first_pin(holder).unlink(missing_ok=True)

    def _tree(self) -> Tree:
        from fumehood.images.tree import flatten

        return flatten(self.layers)


def held(record: Record | None) -> Image | None:
    layer = IMAGES.find(record.id) if record else None
    return Image(record, layer) if record and layer else None


def pinned(holder: str | None) -> Record | None:
    """The image that a named sandbox or a snapshot has. It may have been deleted by hand."""
    if holder is None:
        return None
    return read_record(IMAGES.pin_path(holder)) or read_record(_first_pin(holder))


def unpin(holder: str) -> None:
    """Let go of all that `holder` has pinned."""
    _first_pin(holder).unlink(missing_ok=True)
    layers.unpin(holder)


def _first_pin(holder: str) -> Path:
    """Where version 1 kept it."""
    return folder() / "pins" / key(holder)
