"""Says which entries of the workspace look touched. The host decides what changed.

An entry is touched if its ctime, which no call can set, is not before the mark. Renaming a folder
leaves the ctimes in it alone, so all of a folder is touched unless it has the inode that it had.
Both ways, data is words that each end in a NUL.
"""

from __future__ import annotations

import os
import stat

from ..shared import linux
from ..shared.new_file import Closing, replace
from . import loop, state
from .paths import WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel

_BATCH = 1024


async def mark(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    """Answer each folder with its inode, and reply with a time later than all ctimes so far."""
    copied = _touch()
    words: list[bytes] = []
    for folder in await _received(channel):
        words.append(b"%d" % os.lstat(_absolute(folder)).st_ino)
        if len(words) >= _BATCH:
            await _send(channel, words)
    await _send(channel, words)
    for _ in range(3000):  # Stamps move in ticks, of up to two seconds.
        if (now := _touch()) > copied:
            break
        await loop.sleep(0.001)
    return {"since": now}


async def look(channel: Channel, request: dict[str, Any]) -> None:
    """Answer each INODE/FOLDER with STATE/NAME for its entries, then "." or, on failure, "!".

    A state is "d" for a folder, "=" if untouched, or else the size, after "?" if unreadable.
    """
    words: list[bytes] = []
    for word in await _received(channel):
        inode, _, folder = word.partition(b"/")
        try:
            await _list(channel, words, _absolute(folder), int(inode), request["since"])
            words.append(b".")
        except (FileNotFoundError, NotADirectoryError):
            words.append(b"." if folder else b"!")  # Code can rename a folder above the workspace.
        except OSError:
            words.append(b"!")
        if len(words) >= _BATCH:
            await _send(channel, words)
    await _send(channel, words)


async def configure_git(channel: Channel, request: dict[str, Any]) -> None:
    """~/.gitconfig comes before these, and is made so that `git config --global` writes there."""
    data = await state.gathered(channel)
    for home in (os.environ["HOME"], *["/root"] * (os.getuid() == 0)):
        try:
            os.makedirs(f"{home}/.config/git", exist_ok=True)
            start = 0
            for name, size in request["sizes"].items():
                replace(f"{home}/.config/git/{name}", data[start : (start := start + size)])
            open(f"{home}/.gitconfig", "xb").close()
        except OSError:
            pass  # It is there already, or the code has spoiled its own home.


async def _list(channel: Channel, words: list[bytes], path: bytes, inode: int, since: int) -> None:
    info = os.lstat(path)
    if not stat.S_ISDIR(info.st_mode):
        return
    if info.st_mode & 0o500 != 0o500:
        os.chmod(path, info.st_mode | 0o500)  # A folder's mode is no change, and must hide none.
    is_same = info.st_ino == inode
    with Closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
        for name in os.listdir(path):
            try:
                info = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                continue
            kind = stat.S_IFMT(info.st_mode)
            if kind == stat.S_IFDIR:
                words.append(b"d/" + name)
            elif kind not in (stat.S_IFREG, stat.S_IFLNK):
                continue
            elif is_same and info.st_ctime_ns < since:
                words.append(b"=/" + name)
            elif kind == stat.S_IFLNK or linux.may(name, os.R_OK, dir_fd=folder):
                words.append(b"%d/%s" % (info.st_size, name))
            else:
                words.append(b"?%d/%s" % (info.st_size, name))
            if len(words) >= _BATCH:
                await _send(channel, words)


def _absolute(folder: bytes) -> bytes:
    return os.path.join(os.fsencode(state.workspace), folder)


def _touch() -> int:
    os.utime(WORKSPACE)
    return os.stat(WORKSPACE).st_ctime_ns


async def _received(channel: Channel) -> list[bytes]:
    return (await state.gathered(channel)).split(b"\0")[:-1]


async def _send(channel: Channel, words: list[bytes]) -> None:
    await channel.send(b"\0".join([*words, b""]))
    words.clear()
    await loop.sleep(0)
