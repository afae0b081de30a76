"""Folders in the state folder that last no longer than their process, or the next one's start."""

import os
import shutil
import weakref
from contextlib import suppress
from typing import Self

from fumehood import home
from fumehood.backends import owner as owners


class PassingFolder:
    """It goes at `close`, or when it is dropped. Not in /tmp, which may be memory."""

    def __init__(self) -> None:
        everyones = home.state_folder() / "covers-v1"
        everyones.mkdir(exist_ok=True)
        for left in everyones.iterdir():
            if owners.is_dead(left.name.partition("-")[0]):
                _remove(str(left), os.getpid())
        self.path = os.path.realpath(everyones / f"{owners.owner_id()}-{os.urandom(4).hex()}")
        os.mkdir(self.path, 0o700)
        self.close = weakref.finalize(self, _remove, self.path, os.getpid())
        self.close.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _remove(folder: str, maker: int) -> None:
    if maker == os.getpid():
        with suppress(OSError):
            os.rmdir(f"{folder}/folder")  # A cover, which `rmtree` could not look into.
        shutil.rmtree(folder, ignore_errors=True)
