"""An image's archive, with its indexes, manifests and configuration.

A line is a member's name and its content. One named `@WORD` is a blob, and later lines may use
`WORD.digest`, `WORD.size` and `WORD.path` in angle brackets. `NAME -> TARGET` is a link.
"""

import asyncio
import hashlib
import json
import os
import re
from unittest import mock

from fuzz import _tars
from fuzz._inputs import assert_one_line, fenced

from fumehood.images import archives, cache, manifests
from fumehood.images.work import BadImage, Work

COVERS = ["images.archives", "images.manifests"]
_LAYER = _tars.member("0", "a", b"text") + bytes(1024)


def _names(word, kind, more=b""):
    described = b'{"mediaType": "%s", "digest": "<%s.digest>", "size": <%s.size>%s}'
    return described % (kind.encode(), word, word, more)


_CONFIG = (
    b'@config {"os": "linux", "architecture": "amd64",'
    b' "rootfs": {"type": "layers", "diff_ids": ["<layer.digest>"]},'
    b' "config": {"Env": ["A=b"], "WorkingDir": "/app", "User": "me"}}\n'
)
_INDEX, _MANIFEST = manifests.MEDIA_TYPES[:2]
_PLATFORM = b', "platform": {"os": "linux", "architecture": "%s", "variant": "v1"}'
_NOTES = b', "annotations": {"io.containerd.image.name": "a:b"}, "artifactType": ""'
SEEDS = [
    _CONFIG + b"a/layer.tar -> ../<layer.path>\n"
    b'manifest.json [{"Config": "<config.path>", "RepoTags": ["a:b"], "Layers": ["a/layer.tar"]}]',
    _CONFIG
    + b'@image {"schemaVersion": 2, "config": %s, "layers": [%s]}\n'
    % (_names(b"config", manifests._CONFIG_TYPES[0]), _names(b"layer", "tar"))
    + b'@index {"schemaVersion": 2, "manifests": [%s, %s]}\n'
    % tuple(_names(b"image", _MANIFEST, _PLATFORM % it) for it in (b"arm64", b"amd64"))
    + b'index.json {"schemaVersion": 2, "manifests": [%s]}' % _names(b"index", _INDEX, _NOTES),
]


def check(data):
    with fenced() as inside, mock.patch.dict(os.environ, FUMEHOOD_HOME=str(inside)):
        (inside / "archive").write_bytes(archive := _archive(data))
        try:
            loaded = asyncio.run(_load(inside / "archive"))
        except BadImage as error:
            assert_one_line(error)
            assert list(cache.folder().glob("images/*")) == []
            return False
        finally:
            assert list(cache.folder().glob("*/draft-*")) == []
        assert loaded.digest == manifests.digest_of(archive)
        facts = json.loads((cache.folder() / "images" / loaded.id / "image.json").read_bytes())
        for text in (*facts["env"], *facts["env"].values(), facts["workdir"], facts["user"]):
            assert b"\0" not in (text or "").encode()
    return True


async def _load(path):
    work = Work("amd64")
    try:
        with path.open("rb") as file:
            return await archives.load(file, work)
    finally:
        work.held.clear()


def _archive(data):
    known, whole = {}, b""

    def filled(found):
        return known.get(found[1], b"")

    for line in [b"@layer", *data.split(b"\n")[:30]]:
        line = re.sub(rb"<(\w+\.\w+)>", filled, line)
        name, _, content = line.partition(b" ")
        content = content if whole else _LAYER
        if name.startswith(b"@"):
            digits = hashlib.sha256(content).hexdigest().encode()
            word, name = name[1:], b"blobs/sha256/" + digits
            known |= {word + b".digest": b"sha256:" + digits, word + b".path": name}
            known[word + b".size"] = b"%d" % len(content)
        if content.startswith(b"-> "):
            whole += _tars.member("2", name.decode("latin-1"), target=content[3:].decode("latin-1"))
        else:
            whole += _tars.member("0", name.decode("latin-1"), content)
    return whole + bytes(1024)
