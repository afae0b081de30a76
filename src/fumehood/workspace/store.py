"""Kept changes and undo journals: one format, which docs/reference/stored-formats.md describes.

A record is written under another name, flushed and renamed, so it is whole or absent.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fumehood import durable
from fumehood.errors import ConfigError
from fumehood.home import state_folder
from fumehood.options.values import quoted
from fumehood.workspace.changes import ChangeSet, Edit, paired
from fumehood.workspace.contents import Spool, Version

VERSION = 1
KEEP_DAYS = 30
BUNDLE = "commits.bundle"

_ID = re.compile("[0-9a-f]{8}")
_SIDES = ("old", "new", "base")


class Store:
    """A folder of change sets, each under an id, which expire after `KEEP_DAYS`."""

    def __init__(self, name: str, called: str) -> None:
        self._name = name
        self._called = called

    def path(self, id: str) -> Path:
        if not _ID.fullmatch(id):
            raise ConfigError(f"{quoted(id)} is not an id; one has 8 letters and digits")
        return self._folder() / id

    def ids(self) -> list[str]:
        """Newest first."""
        ages = {}
        for path in self._folder().iterdir():
            with suppress(FileNotFoundError):
                if _ID.fullmatch(path.name):
                    ages[path.name] = path.stat().st_mtime_ns
        return sorted(ages, key=ages.__getitem__, reverse=True)

    def save(self, changes: ChangeSet, bundle: bytes | None = None) -> str:
        self._expire()
        id = os.urandom(4).hex()
        with durable.drafted(self.path(id)) as draft:
            draft.mkdir()
            durable.create(draft / "contents", _contents(changes))
            durable.create(draft / "changes.json", [json.dumps(_manifest(changes)).encode()])
            if bundle:
                durable.create(draft / BUNDLE, [bundle])
            os.utime(draft, ns=(time.time_ns(),) * 2)  # The kernel's own stamps are too coarse.
        return id

    def load(self, id: str) -> ChangeSet:
        path = self.path(id)
        if not path.exists():
            raise ConfigError(f"there is no {self._called} with the id {id}; check the id")
        try:
            manifest = json.loads((path / "changes.json").read_bytes())
            if manifest["version"] == VERSION:
                return _changes(manifest, Spool(os.open(path / "contents", os.O_RDONLY)))
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(
                f"the {self._called} in {str(path)!r} is damaged; remove it"
            ) from None
        raise ConfigError(f"the {self._called} {id} is from a newer fumehood; upgrade fumehood")

    def remove(self, id: str) -> None:
        doomed = self.path(id).with_suffix(".draft")
        with suppress(FileNotFoundError):
            self.path(id).rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)

    def _folder(self) -> Path:
        folder = state_folder() / self._name
        folder.mkdir(exist_ok=True)
        return folder

    def _expire(self) -> None:
        for path in self._folder().iterdir():
            days = 1 if path.suffix == ".draft" else KEEP_DAYS
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - days * 86400:
                    shutil.rmtree(path, ignore_errors=True)


kept = Store("changes", "set of kept changes")
journals = Store("undo", "undo journal")


def bundle_of(id: str | None) -> bytes | None:
    """The commits that were kept with these changes."""
    path = kept.path(id) / BUNDLE if id else None
    return path.read_bytes() if path and path.exists() else None


def _contents(changes: ChangeSet) -> Iterable[bytes]:
    for edit in changes.edits:
        for version in filter(None, (edit.old, edit.new, edit.base)):
            yield from version.chunks()


def _manifest(changes: ChangeSet) -> dict[str, Any]:
    def side(version: Version | None) -> dict[str, int] | None:
        return {"mode": version.mode, "size": version.size} if version else None

    return {
        "version": VERSION,
        "root": changes.root,
        "object_format": changes.object_format,
        "origin": changes.origin,
        "folders": sorted(changes.folders),
        "edits": [
            edit._asdict() | {name: side(getattr(edit, name)) for name in _SIDES}
            for edit in changes.edits
        ],
    }


def _changes(manifest: dict[str, Any], spool: Spool) -> ChangeSet:
    offset = 0

    def side(found: dict[str, int] | None) -> Version | None:
        nonlocal offset
        if found is None:
            return None
        offset += found["size"]
        return Version(int(found["mode"]), spool, offset - found["size"], found["size"])

    edits = [
        Edit(**item | {"path": str(item["path"])} | {it: side(item.get(it)) for it in _SIDES})
        for item in manifest["edits"]
    ]
    if offset != spool.size:
        raise ValueError("the contents are not as long as the list says")
    return ChangeSet(
        str(manifest["root"]),
        edits if "origin" in manifest else paired(edits),  # The first records name no moves.
        frozenset(manifest["folders"]),
        manifest["object_format"],
        manifest.get("origin"),
    )
