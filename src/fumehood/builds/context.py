"""The folder that is built. The kernel follows no link in it, even one swapped in meanwhile."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from fumehood.builds import dockerfile, files
from fumehood.builds.ignore import Place, Rules
from fumehood.builds.words import Refused
from fumehood.images.tars import Entry
from fumehood.images.tree import DEEPEST
from fumehood.images.work import Work, shown

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_WORTH_REMEMBERING = 1 << 20
_SETTLED_NS = 2_000_000_000  # A later write could leave a newer file's times as they are.

Stamp = tuple[int, ...]

_digests: dict[Stamp, str] = {}


class Context:
    """`Files` that all belong to root. A file's `data` is its path here. It blocks."""

    def __init__(self, folder: str, work: Work, rules: Rules | None = None) -> None:
        self.folder, self._work, self._rules = folder, work, rules or Rules("")
        self._places = {"": self._rules.top}
        self._names: dict[str, list[str]] = {}
        self._entries: dict[str, Entry | None] = {"": Entry("folder")}
        self._stamps: dict[str, Stamp] = {}

    def get(self, path: str) -> Entry | None:
        if path not in self._entries:
            parent, _, name = path.rpartition("/")
            if not self._is_folder(parent):
                return None
            with self._opened(parent) as folder:
                self._look(folder, parent, name)
        entry = self._entries[path]
        if entry and not self._rules.keeps(self._places[path]) and not self.names(path):
            return None
        return entry

    def names(self, path: str) -> list[str]:
        if not self._is_folder(path):
            return []
        if path not in self._names:
            with self._opened(path) as folder:
                for name in (names := sorted(os.listdir(folder))):
                    if files.join(path, name) not in self._entries:
                        self._look(folder, path, name)
            self._names[path] = [it for it in names if self.get(files.join(path, it))]
        return self._names[path]

    def open(self, entry: Entry) -> BufferedReader:
        """What was looked at, since that is what a step is cached under."""
        parent, _, name = entry.data.rpartition("/")
        with self._opened(parent) as folder:
            file = _open(name, folder)
        if _stamp(os.fstat(file)) != self._stamps[entry.data]:
            os.close(file)
            raise Refused(f"{shown(entry.data)!r} changed during the build; try again")
        return open(file, "rb")

    def text(self, path: str) -> str | None:
        entry = self.get(files.resolve(self, path))
        if entry is None or entry.kind != "file":
            return None
        if entry.size > dockerfile.LARGEST:
            raise Refused(f"{shown(path)} is over 1m; check that it is the right file")
        with self.open(entry) as file:
            return dockerfile.decoded(file.read(entry.size))

    def digest(self, path: str) -> str:
        """Of all that a copy of `path` has, but for its times."""
        whole, size = hashlib.sha256(), 0
        top = self.get(path)
        for name, it in [("", top), *files.walk(self, path)] if top else ():
            self._work.check(size := size + it.size)
            content = self._content(it) if it.kind == "file" else it.target
            whole.update(ascii((name, it.kind, it.mode, content)).encode())
        return whole.hexdigest()

    def _is_folder(self, path: str) -> bool:
        return files.is_folder(self._entries[path] if path in self._entries else self.get(path))

    @contextmanager
    def _opened(self, path: str) -> Iterator[int]:
        folder = -1
        try:
            folder = _open(self.folder, None, os.O_DIRECTORY)
            for name in path.split("/") if path else ():
                above, folder = folder, _open(name, folder, os.O_DIRECTORY)
                os.close(above)
            yield folder
        except OSError as error:
            name = files.join(path, os.path.basename(str(error.filename or "")))
            raise Refused(
                f"cannot read {shown(name)!r} of the context: {error.strerror};"
                " check it, or list it in .dockerignore"
            ) from None
        finally:
            if folder >= 0:
                os.close(folder)

    def _content(self, entry: Entry) -> str:
        if digest := _digests.get(stamp := self._stamps[entry.data]):
            return digest
        is_settled = time.time_ns() - stamp[-1] > _SETTLED_NS
        with self.open(entry) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if is_settled and entry.size >= _WORTH_REMEMBERING:
            _digests[stamp] = digest
        return digest

    def _look(self, folder: int, parent: str, name: str) -> None:
        path, rules = files.join(parent, name), self._rules
        self._work.check(entries=len(self._entries))
        self._entries[path] = None
        place: Place = rules.below(self._places[parent], name)
        if not (rules.keeps(place) or rules.may_keep_below(place)):
            return
        if path.count("/") >= DEEPEST:
            raise Refused(f"{shown(path, 60)!r} is over {DEEPEST} deep; list it in .dockerignore")
        try:
            info = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return
        if kind := _KINDS.get(stat.S_IFMT(info.st_mode)):
            entry = Entry(kind, stat.S_IMODE(info.st_mode), mtime=max(int(info.st_mtime), 0))
            if kind == "file":
                entry.size, entry.data, self._stamps[path] = info.st_size, path, _stamp(info)
            elif kind == "link":
                entry.target = os.readlink(name, dir_fd=folder)
            self._entries[path], self._places[path] = entry, place


def _open(name: str, folder: int | None, flags: int = 0) -> int:
    return os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | flags, dir_fd=folder)


def _stamp(info: os.stat_result) -> Stamp:
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
