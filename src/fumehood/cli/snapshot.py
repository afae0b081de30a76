"""`fumehood snapshot`: take, list, restore, move and remove copies of a sandbox's files."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import click

from fumehood.cli import naming, terminal
from fumehood.cli.flags import completer, json_flag
from fumehood.cli.naming import Site, place_flags
from fumehood.cli.terminal import write_all
from fumehood.client.background import call
from fumehood.client.stored import snapshots_of
from fumehood.errors import ConfigError
from fumehood.rpc.connection import FarStore
from fumehood.snapshots import Snapshot, SnapshotStore

_HEADING = ("ID", "NAME", "SANDBOX", "CREATED", "SIZE", "FILES", "EXPIRES")
_CHUNK = 1 << 20

_snapshot_argument = click.argument("snapshot", shell_complete=completer("snapshots"))


class _TakesByDefault(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        return super().resolve_command(ctx, args if args[0] in self.commands else ["take", *args])


@click.group(
    "snapshot",
    cls=_TakesByDefault,
    no_args_is_help=False,
    context_settings={"ignore_unknown_options": True},
)
def command() -> None:
    """A snapshot is a consistent copy of a sandbox's files. `--snapshot` starts another from it.

    `fumehood snapshot NAME` is short for `fumehood snapshot take NAME`.
    """


@place_flags
@command.command(short_help="Copy a sandbox's files as they are now.")
@naming.name_argument
@click.argument("called", required=False, metavar="[SNAPSHOT_NAME]")
@json_flag
def take(name: str, called: str | None, as_json: bool, **flags: Any) -> int:
    """Take a snapshot of the sandbox NAME, and print its id. The sandbox stays as it is."""
    site = Site(flags)

    def work(name: str) -> None:
        with site.attach(name) as box:
            _print(box.snapshot(called), as_json)

    return naming.each(naming.checked([name]), work)


@place_flags
@command.command(short_help="List the snapshots.")
@click.argument("name", required=False, shell_complete=completer("sandboxes"))
@click.option("-q", "--quiet", is_flag=True, help="Print only their ids.")
@json_flag
def ls(name: str | None, quiet: bool, as_json: bool, **flags: Any) -> None:
    """List the snapshots, or those taken of the sandbox NAME, oldest first."""
    found = [it for it in listed(Site(flags)) if name in (None, it.source)]
    if as_json:
        naming.print_json([it.id if quiet else _described(it) for it in found])
    elif quiet:
        naming.print_lines(it.id for it in found)
    else:
        naming.print_lines(terminal.table(_HEADING, map(_row, found)))


@place_flags
@command.command(short_help="Put a sandbox's files back.")
@naming.name_argument
@_snapshot_argument
@json_flag
def restore(name: str, snapshot: str, as_json: bool, **flags: Any) -> int:
    """End the processes of the sandbox NAME, and put its files back as they are in SNAPSHOT.

    What was written since is lost, unless you take a snapshot first.
    """
    site = Site(flags)

    def work(name: str) -> dict[str, Any]:
        with site.attach(name) as box:
            box.restore(snapshot)
            return naming.state_of(box)

    return naming.each_shown(naming.checked([name]), work, as_json)


@place_flags
@command.command(short_help="Remove snapshots.")
@click.argument(
    "snapshots",
    nargs=-1,
    required=True,
    metavar="SNAPSHOT...",
    shell_complete=completer("snapshots"),
)
@click.option("-f", "--force", is_flag=True, help="One that does not exist is no error.")
@json_flag
def rm(snapshots: tuple[str, ...], force: bool, as_json: bool, **flags: Any) -> int:
    """Remove each SNAPSHOT, by name or id. Sandboxes that were started from it stay whole."""
    store = _store(Site(flags))

    def work(reference: str) -> dict[str, Any] | None:
        if call(store.delete(reference)):
            return {"snapshot": reference}
        if force:
            return None
        raise ConfigError(f"there is no snapshot {reference!r}; `fumehood snapshot ls` lists them")

    return naming.each_shown(dict.fromkeys(snapshots), work, as_json)


@place_flags
@command.command(short_help="Write a snapshot to one file.")
@_snapshot_argument
@click.argument("file", required=False, type=click.Path(readable=False))
@click.option("-o", "--output", type=click.Path(readable=False), help="The same as FILE.")
@json_flag
def export(snapshot: str, file: str | None, output: str | None, as_json: bool, **flags: Any) -> int:
    """Write SNAPSHOT to FILE, or to standard output, for `import` on any machine."""
    if file is not None and output is not None:
        raise click.UsageError("Give FILE or --output, not both.")
    path = next((it for it in (file, output) if it is not None), "-")
    if path == "-" and (as_json or os.isatty(1)):
        raise click.UsageError("Give a FILE to write, or redirect the output without --json.")
    if path != "-" and os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path!r} is not a plain file; name one, or use - for standard output")
    store = _store(Site(flags))

    def to_a_file(reference: str) -> None:
        call(store.export(reference, path))
        if as_json:
            naming.print_json({"snapshot": reference, "file": path})

    def to_the_output(reference: str) -> None:
        with tempfile.TemporaryDirectory(prefix="fumehood-") as folder:
            call(store.export(reference, whole := os.path.join(folder, "snapshot")))
            with open(whole, "rb") as archive:
                while piece := archive.read(_CHUNK):
                    write_all(1, piece)

    return naming.each([snapshot], to_the_output if path == "-" else to_a_file)


@place_flags
@command.command("import", short_help="Add a snapshot from a file.")
@click.argument("file", type=click.Path(readable=False))
@click.argument("called", required=False, metavar="[SNAPSHOT_NAME]")
@json_flag
def import_(file: str, called: str | None, as_json: bool, **flags: Any) -> int:
    """Add the snapshot in FILE, or on standard input (-), and print its new id.

    A damaged or hostile file is refused, and adds nothing.
    """
    store, path = _store(Site(flags)), "/dev/stdin" if file == "-" else file
    return naming.each([file], lambda _: _print(call(store.import_(path, called)), as_json))


def listed(site: Site) -> list[Snapshot]:
    return call(_store(site).list())


def _store(site: Site) -> SnapshotStore | FarStore:
    return snapshots_of(site.options)


def _described(snapshot: Snapshot) -> dict[str, Any]:
    return {name: value for name, value in vars(snapshot).items() if not name.startswith("_")}


def _print(snapshot: Snapshot, as_json: bool) -> None:
    if as_json:
        naming.print_json(_described(snapshot))
    else:
        naming.print_lines([snapshot.id])


def _row(it: Snapshot) -> tuple[str, ...]:
    return (
        it.id,
        it.name or "-",
        it.source or "-",
        terminal.when(it.created),
        terminal.size(it.size),
        str(it.files),
        "-" if it.expires is None else terminal.when(it.expires),
    )
