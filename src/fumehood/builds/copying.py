"""COPY, ADD and WORKDIR. They run nothing, so the host works out their layers. All of it blocks."""

import io
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from fumehood.builds import files
from fumehood.builds.context import Context
from fumehood.builds.steps import Addition, Root
from fumehood.builds.words import Refused
from fumehood.images import layers, tars
from fumehood.images.tars import Entry
from fumehood.images.tree import OPAQUE, Tree
from fumehood.images.work import BadImage, Work, shown
from fumehood.shared import accounts

_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_RIGHTS = {"r": 0o444, "w": 0o222, "x": 0o111, "X": 0o111, "s": 0o6000, "t": 0o1000}


class Source(NamedTuple):
    """What one argument of COPY names."""

    place: Context | Root | bytes
    """Bytes are a heredoc's."""
    path: str
    unpacks: bool = False
    name: str = ""
    """What a file is called in a folder, if not as its path ends."""

    def recipe(self) -> object:
        """What decides its copy."""
        if isinstance(self.place, Context):
            paths = files.matching(self.place, self.path)
            content: object = [
                (it, self.place.digest(files.resolve(self.place, it))) for it in paths
            ]
        else:
            content = self.place.layers if isinstance(self.place, Root) else self.place.hex()
        return content, self.path, self.unpacks, self.name


class Copy(Addition):
    """The layer of one instruction."""

    def __init__(self, root: Root, chown: str = "", chmod: str = "") -> None:
        super().__init__(root.tree())
        self._owner = _owner(chown, root) if chown else {}
        self._chmod = chmod
        self._sources: dict[Entry, tuple[object, Entry]] = {}
        self._copies: dict[Entry, Entry] = {}
        self.like = Entry("folder", _mode(chmod, 0o755, True), **self._owner)

    def content(self, copy: Entry) -> IO[bytes]:
        place, entry = self._sources.get(copy, (None, copy))
        if isinstance(place, bytes):
            return io.BytesIO(place)
        return place.open(entry) if isinstance(place, Context) else tars.stored(entry)

    def add(self, source: Source, target: str, scratch: Path, work: Work) -> None:
        """`target` is absolute. With a slash at its end, it is a folder."""
        place = source.place
        if isinstance(place, bytes):
            entry = Entry("file", 0o644, mtime=self.now, size=len(place))
            self._file(source.path, self._copy(place, entry), target)
            return
        origin = place.tree() if isinstance(place, Root) else place
        for path in files.matching(origin, source.path):
            real, found = _find(origin, path)
            copy = self._copy(place, found)
            if found.kind == "folder":
                below = files.walk(origin, real)
                self._folder(((name, self._copy(place, it)) for name, it in below), target)
            elif source.unpacks and (archive := _plain(self.content(copy), scratch, work)):
                self._folder(self._members(archive, work), target)
            else:
                self._file(source.name or posixpath.basename(path), copy, target)

    def cover(self, path: str, like: Entry, source: Source | Tree | None) -> None:
        """Put `source` at `path` as a mount would, hiding what is there."""
        place = source.place if isinstance(source, Source) else source
        assert not isinstance(place, bytes)
        origin, real = place.tree() if isinstance(place, Root) else place, ""
        if origin and isinstance(source, Source):
            real, like = _find(origin, source.path)
        self.put(path, self._copy(place, like), self.like)
        if like.kind == "folder":
            self.entries[f"{path}/{OPAQUE}"] = Entry("file")
        for name, entry in files.walk(origin, real) if origin else ():
            self._set(f"{path}/{name}", self._copy(place, entry))

    def _file(self, name: str, entry: Entry, target: str) -> None:
        path = files.resolve(self, target)
        if target.endswith("/") or files.is_folder(self.get(path)):
            path = files.join(path, name)
        self.put(path, entry, self.like)

    def _folder(self, entries: Iterable[tuple[str, Entry]], target: str) -> None:
        self.folder(top := files.resolve(self, target), self.like)
        parents = {"": top}
        for path, entry in entries:
            parent, _, name = path.rpartition("/")
            if entry.kind == "link":  # An archive may put it where its earlier paths led.
                parents = {"": top}
            if parent not in parents:
                parents[parent] = files.resolve(self, files.join(top, parent))
            self.put(files.join(parents[parent], name), entry, Entry("folder"))

    def _members(self, archive: str, work: Work) -> Iterator[tuple[str, Entry]]:
        found: dict[str, Entry] = {}
        for count, (name, entry) in enumerate(tars.index(archive)):
            work.check(entries=count)
            if entry.kind != "hard link":
                entry = replace(entry, **self._owner)
            elif (first := found.get(layers.inside(entry.target))) and first.kind != "folder":
                entry = first
            else:
                raise Refused(f"the archive's {shown(name)!r} links to no file; pack it again")
            found[path := layers.inside(name)] = entry
            if path:
                yield path, entry

    def _copy(self, place: object, entry: Entry) -> Entry:
        """Hard links stay so."""
        if entry not in self._copies:
            copy = self._copies[entry] = replace(entry, **self._owner)
            if entry.kind != "link":
                copy.mode = _mode(self._chmod, entry.mode, entry.kind == "folder")
            self._sources[copy] = (place, entry)
        return self._copies[entry]


def _find(origin: Context | Tree, path: str) -> tuple[str, Entry]:
    if found := origin.get(real := files.resolve(origin, path)):
        return real, found
    if isinstance(origin, Tree):
        raise Refused(f"{shown(path)!r} is not in that stage or image; check its path")
    raise Refused(f"{shown(path)!r} is not in the context; check its name, and .dockerignore")


def _owner(chown: str, root: Root) -> dict[str, Any]:
    user, _, group = chown.partition(":")
    try:
        uid, gid, _, _ = accounts.find(chown, *root.accounts())
    except LookupError as error:
        raise Refused(f"{error} in the stage; add it first, or give a number") from None
    return {"uid": uid, "gid": uid if user.isdigit() and not group else gid}


def _mode(chmod: str, mode: int, is_folder: bool) -> int:
    if re.fullmatch("0*[0-7]{1,4}", chmod):
        return int(chmod, 8)
    for clause in chmod.split(",") if chmod else ():
        if not (found := re.fullmatch("([ugoa]*)((?:[-+=][rwxXst]*)+)", clause)):
            raise Refused(f"--chmod={shown(chmod, 40)} is no mode; write one such as 755 or u+x")
        who = _union(_WHO[it] for it in found[1] or "a")
        for operator, rights in re.findall(r"([-+=])(\w*)", found[2]):
            may_run = is_folder or mode & 0o111
            bits = who & _union(_RIGHTS[it] for it in rights if it != "X" or may_run)
            mode = {"+": mode | bits, "-": mode & ~bits, "=": mode & ~who | bits}[operator]
    return mode


def _union(masks: Iterable[int]) -> int:
    whole = 0
    for mask in masks:
        whole |= mask
    return whole


def _plain(file: IO[bytes], scratch: Path, work: Work) -> str | None:
    """The path of the file's expanded form, if its content is a tar archive."""
    import bz2
    import lzma

    with file:
        start = file.read(6)
        file.seek(-len(start), io.SEEK_CUR)
        opener: Any = {b"BZh": bz2.open, b"\xfd7z": lzma.open}.get(start[:3], lambda it: it)
        packed = tars.Hashed(opener(file), lambda _: None)
        path = scratch / f"archive-{len(list(scratch.iterdir()))}"
        is_archive = False
        try:
            plain = io.BufferedReader(tars.expanded(packed, work.spend))
            if is_archive := tars.is_header(head := plain.read(512)):
                with path.open("wb") as copy:
                    copy.write(head)
                    while piece := plain.read(tars.PIECE):
                        copy.write(piece)
        except (BadImage, OSError, lzma.LZMAError) as error:
            if is_archive:
                raise Refused(f"cannot unpack the archive: {shown(error)}") from None
    return str(path) if is_archive else None
