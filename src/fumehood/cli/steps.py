"""`fumehood create`, `pause`, `resume`, `stop`, `start`, `fork` and `rm`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli import naming, publishing
from fumehood.cli.execution import file_flag, read_files, say_withheld, send_files
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.naming import Site, names_argument, place_flags, starting_flags
from fumehood.cli.networking import publish_flag
from fumehood.cli.terminal import say
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.options import resolve
from fumehood.rpc.messages import is_missing

if TYPE_CHECKING:
    from fumehood import Sandbox


@sandbox_flags()
@click.command("create")
@click.argument("word", required=False, metavar="[NAME]")
@click.option("--name", metavar="NAME", help="The same as NAME.")
@file_flag
@publish_flag
@json_flag
def create(
    word: str | None, name: str | None, files: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Make a sandbox that lasts until `fumehood rm`, start it, and print its name.

    Its options are stored with it. Without NAME, one is made up. A name that is taken is an error.

    \b
      fumehood create agent --resources small --label team=search
      fumehood create web --service 'python3 -m http.server 8000' -p 8080:8000
    """
    if word is not None and name is not None:
        raise click.UsageError("Give NAME or --name, not both; an image goes in --image.")
    name = next((it for it in (word, name) if it is not None), naming.made_up("sandbox"))
    options = resolve(keywords_from(flags))
    contents = read_files(files, options.max_file)
    publications = publishing.lasting(flags["publish"], is_far=naming.is_far(options))
    with naming.opened(name, options, exclusive=True) as box:
        try:
            send_files(box, contents)
            ports = publishing.publish(box, publications)
        except BaseException:
            with contextlib.suppress(FumehoodError):
                box.destroy()
            raise
        if options.workspace:
            say_withheld(box)
        outcome = naming.state_of(box) | publishing.described(ports)
    if as_json:
        naming.print_json(outcome)
    else:
        naming.print_lines([name])


@place_flags
@click.command()
@names_argument
@json_flag
def pause(**flags: Any) -> int:
    """Freeze all that runs in each sandbox. Memory and processes are kept."""
    return _wind_down(flags, lambda box: box.pause())


@place_flags
@click.command()
@names_argument
@json_flag
def stop(**flags: Any) -> int:
    """End all that runs in each sandbox, at once. Its files are kept."""
    return _wind_down(flags, lambda box: box.stop())


@place_flags
@click.command()
@names_argument
@click.option("-f", "--force", is_flag=True, help="Even if it is running or paused.")
@json_flag
def rm(force: bool, **flags: Any) -> int:
    """Remove each stopped sandbox and its files, for good. Its snapshots stay."""

    def remove(box: Sandbox) -> None:
        if box.state in ("running", "paused") and not force:
            raise ConfigError(f"the sandbox {box.name!r} is {box.state}; stop it, or use --force")
        box.destroy()

    return _wind_down(flags, remove, quietly=force)


@starting_flags
@click.command()
@names_argument
@json_flag
def resume(**flags: Any) -> int:
    """Let each paused sandbox go on. One that is stopped is started."""
    return _bring_up(flags, ())


@starting_flags
@click.command()
@names_argument
@publish_flag
@json_flag
def start(publish: tuple[str, ...], **flags: Any) -> int:
    """Start each sandbox and its services, with the options that it was made with.

    Secrets and published ports are not stored, so give them again.
    """
    return _bring_up(flags, publish)


@starting_flags
@click.command()
@naming.name_argument
@click.argument("copies", nargs=-1, metavar="[NEW_NAME]...")
@json_flag
def fork(name: str, copies: tuple[str, ...], as_json: bool, **flags: Any) -> int:
    """Start a sandbox for each NEW_NAME, with the options of NAME and a copy of its files.

    Without NEW_NAME, one is made up.
    """
    site = Site(flags)
    naming.checked([name])

    def copy(new_name: str) -> dict[str, Any]:
        with site.attach(name) as box, box.fork(new_name) as twin:
            return naming.state_of(twin.start())  # Which hands over secrets, or warns of a lack.

    return naming.each_shown(naming.checked(copies or [naming.made_up(name)]), copy, as_json)


def _wind_down(
    flags: Mapping[str, Any], step: Callable[[Sandbox], None], *, quietly: bool = False
) -> int:
    """A sandbox that is gone is no error, so that a script's clean-up can run twice."""
    site = Site(flags)

    def take_step(name: str) -> dict[str, Any] | None:
        try:
            if not site.is_far:
                site.record(name)
            box = site.attach(name)
        except SandboxGone as error:
            if not is_missing(error):
                raise
            if not quietly:
                say(f"nothing to do: {error}")
            return None
        with box:
            step(box)
            return naming.state_of(box)

    return naming.each_shown(naming.checked(flags["names"]), take_step, flags["as_json"])


def _bring_up(flags: Mapping[str, Any], publish: tuple[str, ...]) -> int:
    site = Site(flags)
    publications = publishing.lasting(publish, is_far=site.is_far)

    def take_step(name: str) -> dict[str, Any]:
        with site.attach(name) as box:
            ports = publishing.publish(box.start(), publications)
            return naming.state_of(box) | publishing.described(ports)

    return naming.each_shown(naming.checked(flags["names"]), take_step, flags["as_json"])
