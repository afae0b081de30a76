"""A named sandbox's baseline, on disk.

`contents` only grows and `baseline.json` is replaced in one step, so reading needs no lock.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Self

from fumehood import durable, locks
from fumehood.errors import ConfigError
from fumehood.home import state_folder
from fumehood.workspace.baseline import Baseline
from fumehood.workspace.changes import ChangeSet
from fumehood.workspace.contents import Spool

VERSION = 1


class StoredBaseline:
    """One baseline's folder, which several processes may share."""

    def __init__(self, key: str, whose: dict[str, str] | None = None) -> None:
        self._folder = state_folder() / "baselines" / key
        self._whose = whose or {"name": "a named sandbox"}
        self._held: tuple[bytes, Baseline] | None = None

    @classmethod
    def of(cls, server: str, name: str, id: str) -> Self:
        """The server chooses the id, so it must not be able to name another's baseline by it."""
        key = hashlib.sha256(json.dumps([server, name, id]).encode()).hexdigest()[:32]
        return cls(key, {"server": server, "name": name, "id": id})

    def exists(self) -> bool:
        return self._folder.exists()

    def about(self) -> tuple[str, tuple[str, ...], list[tuple[str, str]]]:
        """The folder, `withhold` and what was withheld, without the cost of a `load`."""
        with self._reading():
            about = self._parsed((self._folder / "about.json").read_bytes())
            withheld = [(str(path), str(reason)) for path, reason in about["withheld"]]
            return str(about["root"]), tuple(about["withhold"]), withheld

    def create(self, baseline: Baseline) -> None:
        """Store a copy of `baseline`, whole or not at all."""
        self._folder.parent.mkdir(exist_ok=True)
        about: dict[str, Any] = {
            **self._whose,
            "root": baseline.root,
            "withhold": baseline.withhold,
        }
        about["withheld"] = [(it.path, it.reason) for it in baseline.withheld]
        try:
            with durable.drafted(self._folder) as draft:
                draft.mkdir()
                durable.create(draft / "about.json", [_encoded(about)])
                durable.create(draft / "baseline.json", [_encoded(baseline.as_json())])
                durable.create(draft / "contents", baseline.contents())
        except OSError as error:
            raise ConfigError(
                f"cannot keep the workspace's baseline in {str(self._folder.parent)!r}:"
                f" {error.strerror}; make room there, or move FUMEHOOD_HOME"
            ) from None

    def load(self) -> Baseline:
        """As the last apply or undo left it, whoever made that."""
        with self._reading():
            text = (self._folder / "baseline.json").read_bytes()
            if not self._held or self._held[0] != _digest(text):
                stored = self._parsed(text)
                spool = Spool(os.open(self._folder / "contents", os.O_RDWR))
                self._held = _digest(text), Baseline.from_json(stored, spool)
                self._held[1].origin = self._folder.name
            return self._held[1]

    @contextmanager
    def changing(self) -> Iterator[Baseline]:
        """Wait for any other process's change, and store this one."""
        with ExitStack() as stack:
            with self._reading():
                stack.enter_context(locks.holding_folder(self._folder))
            baseline, self._held = self.load(), None
            yield baseline
            baseline.flush()
            durable.replace(self._folder / "baseline.json", text := _encoded(baseline.as_json()))
            self._held = _digest(text), baseline

    def remove(self) -> None:
        self._held = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _parsed(self, text: bytes) -> dict[str, Any]:
        stored: dict[str, Any] = json.loads(text)
        if stored["version"] != VERSION:
            raise ConfigError(
                f"the baseline of {self._whose['name']!r} is from a newer fumehood; upgrade it"
            )
        return stored

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError(
                f"the baseline of {self._whose['name']!r}, in {str(self._folder)!r}, is missing or"
                " damaged; get the sandbox's files with files.download"
            ) from None


def baseline_of(changes: ChangeSet) -> AbstractContextManager[Baseline | None]:
    """For changing it, if these are changes of a named sandbox that still exists."""
    stored = StoredBaseline(changes.origin) if changes.origin else None
    return stored.changing() if stored and stored.exists() else nullcontext()


def _encoded(document: dict[str, Any]) -> bytes:
    whole = {"version": VERSION, **document}
    return json.dumps(whole, separators=(",", ":"), check_circular=False).encode()


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()
