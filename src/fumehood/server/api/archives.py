"""The route that sends a folder as a zip file, which is written as the tree stream is read.

Some other program will unpack it, so it holds no link, and no name that any system reads as a path.
"""

import errno
import io
import re
import stat
import time
import zipfile
from contextlib import aclosing, closing
from typing import IO

from aiohttp import web

from fumehood.manager import ManagedSandbox
from fumehood.ops import files
from fumehood.server import bodies, gateway
from fumehood.server.api import schemas
from fumehood.server.api.routes import BOX, route
from fumehood.server.tenant import Tenant
from fumehood.wire import tree
from fumehood.wire.frames import MAX_PAYLOAD, ProtocolError

MAX_BYTES = 1 << 30
MAX_ENTRIES = 50_000

_LONGEST_PATH = 4096
_ENTRY_BYTES = 600  # What `zipfile` keeps of each until the end, besides its name.
_EARLIEST, _LATEST = 315_532_800, 4_102_444_800  # A zip file's dates begin in 1980.
# Windows parts a path at a backslash or a colon, and drops a name's last dots and spaces.
_UNSAFE = re.compile(r"[\x00-\x1f\\:]|[. ]\Z")


@route(
    "GET",
    BOX + "/files/zip",
    "downloadFolder",
    query={"path": schemas.of(str, default=".")},
    reply=schemas.BYTES,
)
async def download(
    request: web.Request, tenant: Tenant, managed: ManagedSandbox, path: str
) -> object:
    """Read a folder, as a zip file."""
    entrance, asked = tenant.entrance(tenant.supervisor(managed)), files.GetTree(path)
    response = web.StreamResponse(headers={"Content-Disposition": "attachment"})
    response.content_type = "application/octet-stream"
    request[bodies.SHARE].take(4 * MAX_PAYLOAD)
    with closing(Archive(asked.path, request[bodies.SHARE])) as archive:
        try:
            async with aclosing(entrance.stream(asked)) as batches:
                async for batch in batches:
                    data = archive.feed(batch)
                    await response.prepare(request)
                    await gateway.write(request, response, [data])
            end = archive.finish()
        except ProtocolError as error:
            raise entrance.broken(error) from None
    await response.write(end)
    return response


class _Written(io.BytesIO):
    """It cannot seek, so `zipfile` puts each size after its file."""

    def seek(self, offset: int, whence: int = 0) -> int:
        raise io.UnsupportedOperation

    def tell(self) -> int:
        raise io.UnsupportedOperation

    def take(self) -> bytes:
        data = self.getvalue()
        self.truncate(super().seek(0))
        return data


class Archive:
    """Turns a hostile tree stream into the bytes of a zip file."""

    def __init__(self, path: str, share: bodies.Share) -> None:
        self._path = path
        self._share = share
        self._written = _Written()
        self._zip = zipfile.ZipFile(self._written, "w")
        self._folders: list[str] = []
        self._paths: set[str] = set()
        self._file: IO[bytes] | None = None
        self._size = self._entries = 0

    def feed(self, batch: bytes) -> bytes:
        for kind, depth, mode, mtime, name, payload in tree.records(batch):
            if (kind >= tree.MIDDLE) != (self._file is not None):
                raise ProtocolError("a file's pieces were out of order")
            self._size += len(payload)
            self._entries += kind < tree.MIDDLE
            if self._size > MAX_BYTES or self._entries > MAX_ENTRIES:
                most = f"{MAX_BYTES >> 30}g or {MAX_ENTRIES:,} entries"
                raise OSError(errno.EFBIG, f"Folder has over {most}; read it in parts", self._path)
            if kind < tree.MIDDLE:
                self._begin(kind, depth, mode, mtime, name)
            if self._file:
                self._file.write(payload)
                if kind not in (tree.FIRST, tree.MIDDLE):
                    self._file.close()
                    self._file = None
        return self._written.take()

    def finish(self) -> bytes:
        if self._file or not self._entries:
            raise ProtocolError("the tree was cut short")
        self.close()
        return self._written.take()

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._zip.close()

    def _begin(self, kind: int, depth: int, mode: int, mtime: int, name: bytes) -> None:
        if depth > len(self._folders) or (not depth and self._folders):
            raise ProtocolError("an entry lay in no folder")
        if not depth and kind != tree.FOLDER:
            raise OSError(errno.ENOTDIR, "Not a folder; read it as a file", self._path)
        del self._folders[depth:]
        text = name.decode(errors="replace") if depth else files.last_name(self._path) or "root"
        text = _UNSAFE.sub("_", text)
        while (path := "/".join([*self._folders, text])) in self._paths:
            text += f"~{self._entries}"
        self._paths.add(path)
        if len(path) > _LONGEST_PATH:
            raise OSError(errno.ENAMETOOLONG, "A path in it is too long; rename it", self._path)
        self._share.take(_ENTRY_BYTES + 8 * len(path))
        date = time.gmtime(min(max(mtime // 10**9, _EARLIEST), _LATEST))[:6]
        if kind == tree.FOLDER:
            self._folders.append(text)
            info = zipfile.ZipInfo(f"{path}/", date)
            info.external_attr = (stat.S_IFDIR | 0o755) << 16
            self._zip.open(info, "w").close()
        elif kind != tree.SKIPPED:  # A link becomes a file that holds its target.
            info = zipfile.ZipInfo(path, date)
            is_program = kind != tree.LINK and mode & 0o100
            info.external_attr = (stat.S_IFREG | (0o755 if is_program else 0o644)) << 16
            self._file = self._zip.open(info, "w")
