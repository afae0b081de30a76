"""Writes small images, as `docker save` would."""

import hashlib
import io
import json
import os
import tarfile


def tar_of(entries):
    """Bytes are a file, and text is where a link leads."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in entries.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
                tar.addfile(info)
            else:
                info.size, info.mode = len(content), 0o755
                tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def archive(path, entries, *below, **settings):
    layers = [*below, tar_of(entries)]
    digests = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    config = {"os": "linux", "architecture": architecture, "config": settings}
    config = json.dumps(config | {"rootfs": {"type": "layers", "diff_ids": digests}}).encode()
    name = f"{hashlib.sha256(config).hexdigest()}.json"
    files = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    manifest = json.dumps([{"Config": name, "Layers": list(files)}]).encode()
    path.write_bytes(tar_of({**files, name: config, "manifest.json": manifest}))
    return str(path)
