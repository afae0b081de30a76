"""Reads an OCI or `docker save` archive into the cache, and writes one for an engine."""

import hashlib
import json
import os
import posixpath
from collections import Counter
from pathlib import Path
from typing import IO, NamedTuple

from fumehood.images import layers, manifests, tars
from fumehood.images.cache import Image
from fumehood.images.manifests import Descriptor, expect
from fumehood.images.tree import assemble
from fumehood.images.work import BadImage, Work, shown
from fumehood.options.images import is_digest, reference
from fumehood.storage.kinds import IMAGES

_MOST_MEMBERS = 10_000
_LONGEST_NAME = 1024
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Loaded(NamedTuple):
    """The image that an archive held."""

    id: str
    digest: str
    """The archive's own."""
    names: list[str]
    """What the archive calls its image."""


async def load(file: IO[bytes], work: Work, sha256: str | None = None) -> Loaded:
    """The file is read once, so what is used is what was hashed."""
    with IMAGES.draft() as draft:
        members = _Members(draft.path, work)
        digest = await work.in_thread(members.read, file, sha256)
        names, config_data, blobs = members.image()
        config = manifests.read_config(config_data, work.architecture, len(blobs))

        async def bring(position: int) -> None:
            diff_id = config.layers[position]
            await work.in_thread(layers.add, blobs[position], diff_id, work, diff_id[7:19])

        await assemble(config, bring, work)
    return Loaded(config.id, digest, names)


def save(image: Image, name: str | None, file: IO[bytes]) -> None:
    """An OCI archive of one layer, with the manifest that older engines look for too."""
    import tarfile

    def header(member: str, size: int) -> bytes:
        info = tarfile.TarInfo(member)
        info.size = size
        return info.tobuf(tarfile.GNU_FORMAT)  # One block, whatever the size.

    def path_of(digest: object) -> str:
        return f"blobs/{str(digest).replace(':', '/')}"

    def described(kind: str, digest: str, size: int) -> dict[str, object]:
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": size}

    def add(document: object, member: str = "", kind: str = "") -> dict[str, object]:
        data = json.dumps(document).encode()
        digest, padding = manifests.digest_of(data), bytes(-len(data) % tarfile.BLOCKSIZE)
        file.write(header(member or path_of(digest), len(data)) + data + padding)
        return described(kind, digest, len(data))

    file.seek(tarfile.BLOCKSIZE)
    image.write_tar(file)
    size = file.tell() - tarfile.BLOCKSIZE
    file.seek(tarfile.BLOCKSIZE)
    diff_id = tars.Hashed(file, lambda _: None).finish()
    file.seek(0)
    file.write(header(path_of(diff_id), size))
    file.seek(0, os.SEEK_END)
    platform = {"os": "linux", "architecture": image.record.architecture}
    root = {"type": "layers", "diff_ids": [diff_id]}
    config = add({**platform, "rootfs": root, "config": image.settings}, kind="config.v1+json")
    parts = {"config": config, "layers": [described("layer.v1.tar", diff_id, size)]}
    whole = {"schemaVersion": 2, "mediaType": manifests.MEDIA_TYPES[1], **parts}
    manifest = add(whole, kind="manifest.v1+json")
    if name:
        registry, repository, tag, _ = reference(name)
        names = (f"{registry}/{repository}:{tag}", tag)
        manifest["annotations"] = dict(zip(_NAME_KEYS, names, strict=True))
    add({"schemaVersion": 2, "manifests": [manifest]}, "index.json")
    add({"imageLayoutVersion": "1.0.0"}, "oci-layout")
    older = {"Config": path_of(config["digest"]), "Layers": [path_of(diff_id)]}
    add([{**older, "RepoTags": [name] if name else []}], "manifest.json")
    file.write(bytes(2 * tarfile.BLOCKSIZE))


def _check_sha256(digest: str, wanted: str | None) -> None:
    if wanted and digest != f"sha256:{wanted}":
        raise BadImage(
            f"its SHA-256 is {digest.removeprefix('sha256:')}, not the {wanted} that was asked "
            "for; get the archive again, or correct the digest"
        )


class _Members:
    """The archive's files, copied out under numbers: the manifest may come last."""

    def __init__(self, folder: Path, work: Work) -> None:
        self._folder = folder
        self._work = work
        self._files: dict[str, tuple[Path, str]] = {}
        self._links: dict[str, str] = {}

    def read(self, file: IO[bytes], sha256: str | None) -> str:
        total = os.fstat(file.fileno()).st_size or None

        def count(_: int) -> None:
            self._work.check(packed.size)
            self._work.progress("archive", "reading", packed.size, total)

        packed = tars.Hashed(file, count)
        plain: tars.Hashed = tars.expanded(packed, lambda _: self._work.check(plain.size))
        reader = tars.Reader(plain)
        try:
            self._copy(reader)
            plain.finish()
        except BadImage:
            if sha256:  # The likelier cause, and the more useful to know.
                _check_sha256(packed.finish(), sha256)
            raise
        _check_sha256(digest := packed.finish(), sha256)
        self._work.progress("archive", "done", packed.size, packed.size)
        return digest

    def image(self) -> tuple[list[str], bytes, list[Path]]:
        """The names, the configuration and the layers."""
        if "manifest.json" in self._files:
            return self._docker_image()
        if "index.json" in self._files:
            return self._oci_image()
        raise BadImage(
            "it has no manifest.json or index.json; make it with `docker save`, not `docker export`"
        )

    def _copy(self, reader: tars.Reader) -> None:
        for number, (name, entry) in enumerate(reader):
            if number >= _MOST_MEMBERS or len(name + entry.target) > _LONGEST_NAME:
                raise BadImage("it is not an image archive; make it with `docker save`")
            name = posixpath.normpath(name)
            if entry.kind == "file":
                path, digest = self._folder / str(number), hashlib.sha256()
                with path.open("wb") as copy:
                    for piece in reader.content(entry.size):
                        digest.update(piece)
                        copy.write(piece)
                self._files[name] = (path, f"sha256:{digest.hexdigest()}")
            elif entry.target:  # `docker save` writes a repeated layer as a link.
                start = posixpath.dirname(name) if entry.kind == "link" else ""
                self._links[name] = posixpath.normpath(posixpath.join(start, entry.target))

    def _docker_image(self) -> tuple[list[str], bytes, list[Path]]:
        listed = [expect(item, dict) for item in manifests.parse(self._text("manifest.json"), list)]
        _only_one(len(listed))
        return (
            [expect(name, str) for name in expect(listed[0].get("RepoTags"), list)],
            self._text(expect(listed[0].get("Config"), str)),
            [self._file(expect(name, str)) for name in expect(listed[0].get("Layers"), list)],
        )

    def _oci_image(self) -> tuple[list[str], bytes, list[Path]]:
        document = manifests.parse(self._text("index.json"))
        listed = [expect(item, dict) for item in expect(document.get("manifests"), list)]
        listed = [item for item in listed if manifests.is_image(item)]
        # One image may have a manifest for each platform, and several names.
        distinct = {(str(item.get("platform")), str(item.get("digest"))) for item in listed}
        _only_one(max(Counter(platform for platform, _ in distinct).values(), default=0))
        notes = [expect(item.get("annotations"), dict) for item in listed]
        # The second key often holds only a tag.
        names = [str(note.get(key)) for key in _NAME_KEYS for note in notes]
        for _ in range(manifests.DEEPEST_INDEX + 1):
            if not (chosen := manifests.choose(document, self._work.architecture)):
                config, blobs = manifests.parts(document)
                return (
                    [name for name in dict.fromkeys(names) if ":" in name],
                    self._text(self._blob(config)),
                    [self._file(self._blob(blob)) for blob in blobs],
                )
            document = manifests.parse(self._text(self._blob(chosen)))
        raise BadImage("its indexes are nested too deeply; do not trust it")

    def _blob(self, wanted: Descriptor) -> str:
        name = f"blobs/{wanted.digest.replace(':', '/')}"
        wanted.check(wanted.digest, self._file(name).stat().st_size)
        return name

    def _file(self, name: str) -> Path:
        """One that is named for a digest must have that digest."""
        name = posixpath.normpath(name)
        if not (found := self._files.get(self._links.get(name, name))):
            raise BadImage(f"it lacks {shown(name)!r}; save it again")
        path, digest = found
        stem = posixpath.basename(name).removesuffix(".json")
        if is_digest(claimed := f"sha256:{stem}"):
            size = path.stat().st_size
            Descriptor(claimed, size).check(digest, size)
        return path

    def _text(self, name: str) -> bytes:
        path = self._file(name)
        if path.stat().st_size > manifests.LONGEST_DOCUMENT:
            raise BadImage(f"{shown(name)!r} is over 4m; do not trust it")
        return path.read_bytes()


def _only_one(count: int) -> None:
    if count != 1:
        raise BadImage(f"it holds {count} images; save one image to an archive")
