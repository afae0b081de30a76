"""Removes the half-written files that a stored sandbox had when it was last killed."""

from __future__ import annotations

import os

from ..shared import new_file
from . import removal
from .paths import ResolvedPath
from .state import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.channels import Channel


async def sweep(channel: Channel, request: dict[str, Any]) -> None:
    """And from now on, note each in the home folder."""
    new_file.notes = home = os.environ["HOME"]
    for note in os.listdir(home):
        if note.startswith(new_file.TEMPORARY_PREFIX) and note.endswith(new_file.NOTE):
            name = note[: -len(new_file.NOTE)]
            try:
                path = os.path.join(os.readlink(f"{home}/{note}"), name)
                with ResolvedPath(path, request["roots"], follow=False) as place:
                    await removal.remove(place.folder, place.name, recursive=True)
            except (OSError, Refusal):
                pass  # It has gone, or the code made the note up.
            new_file.drop_note(name)
