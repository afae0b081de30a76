"""`fumehood cp`: copy files into and out of a named sandbox."""

from __future__ import annotations

import os
import posixpath
from typing import TYPE_CHECKING, Any

import click

from fumehood.backends.base import WORKSPACE
from fumehood.cli import naming
from fumehood.cli.flags import completer, json_flag
from fumehood.cli.terminal import say
from fumehood.errors import ConfigError
from fumehood.options import values

if TYPE_CHECKING:
    from fumehood import Sandbox
    from fumehood.ops.files import Transfer

_MOST_NAMED = 5


@naming.starting_flags
@click.command("cp")
@click.argument("source", shell_complete=completer("paths"))
@click.argument("destination", shell_complete=completer("paths"))
@click.option(
    "--max-bytes", metavar="SIZE", help="All that may come out; by default, its --max-file."
)
@json_flag
def command(
    source: str, destination: str, max_bytes: str | None, as_json: bool, **flags: Any
) -> int:
    """Copy a file or folder. One side is NAME:PATH, where a relative PATH starts at /workspace.

    If DESTINATION is a folder, SOURCE goes into it; end SOURCE in /. to copy only what it holds.
    A stopped sandbox is started.

    \b
      fumehood cp data agent:
      fumehood cp agent:results/. ./out
    """
    (leaves, source), (enters, destination) = _split(source), _split(destination)
    if (leaves is None) == (enters is None):
        raise click.UsageError("Give one side as NAME:PATH, and the other as a path of yours.")
    if max_bytes is not None and leaves is None:
        raise click.UsageError("--max-bytes is for copying out of a sandbox.")
    with values.called("--max-bytes"):
        most = None if max_bytes is None else values.size(0, 1 << 62)(max_bytes)
    site = naming.Site(flags)
    if leaves is None and not os.path.lexists(source):
        say(f"cannot copy {source!r}: there is no such file or folder; check the path")
        return naming.SOME_FAILED

    def copy(name: str) -> None:
        with site.attach(name) as box:
            if box.state == "stopped":
                box.start()
                say(f"started {name} to reach its files; `fumehood stop {name}` stops it again")
            if leaves is None:
                copied = _copy_in(box, source, destination)
            else:
                copied = _copy_out(box, source, destination, most)
        if as_json:
            naming.print_json(copied._asdict())
        elif skipped := copied.skipped:
            more = " and more" * (len(skipped) > _MOST_NAMED)
            listed = ", ".join(path[:200] for path in skipped[:_MOST_NAMED])
            say(f"left out {listed}{more}: special files, or links that lead outside")

    return naming.each(naming.checked([leaves or enters or ""]), copy)


def _split(word: str) -> tuple[str | None, str]:
    """As in Docker, a path of the host that has a colon starts with `/` or `.`."""
    if word == "-":
        raise ConfigError("cp takes no stream; pipe through `fumehood exec --name NAME -- tar ...`")
    name, colon, path = word.partition(":")
    if not colon or word.startswith((".", "~")) or "/" in name or os.path.splitdrive(word)[0]:
        return None, os.path.expanduser(word)
    return name, path or "."


def _copy_in(box: Sandbox, source: str, destination: str) -> Transfer:
    is_whole_folder = os.path.isdir(source) and os.path.basename(source) != "."
    files = box.files
    if is_whole_folder and files.exists(destination) and files.stat(destination).kind == "folder":
        destination = posixpath.join(destination, os.path.basename(os.path.abspath(source)))
    return files.upload(source, destination)


def _copy_out(box: Sandbox, source: str, destination: str, most: int | None) -> Transfer:
    # Whatever the sandbox says that it is: a "file" could turn out to be a folder with a .bashrc.
    if os.path.isdir(destination) and posixpath.basename(source) != ".":
        name = posixpath.basename(posixpath.normpath(posixpath.join(WORKSPACE, source)))
        destination = os.path.join(destination, name)
    return box.files.download(source, destination, max_bytes=most)
