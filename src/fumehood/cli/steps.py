"""`fumehood pause`, `resume`, `stop`, `start`, `fork` and `rm`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli import naming
from fumehood.cli.flags import json_flag
from fumehood.cli.naming import Site, names_argument, place_flags, starting_flags
from fumehood.cli.networking import publish_flag
from fumehood.cli.terminal import say
from fumehood.errors import ConfigError, SandboxGone

if TYPE_CHECKING:
    from fumehood import Sandbox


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
            if not naming.is_missing(error):
                raise
            if not quietly:
                say(f"nothing to do: {error}")
            return None
        with box:
            step(box)
            return naming.state_of(box)

    return naming.each_shown(naming.checked(flags["names"]), take_step, flags["as_json"])


def _bring_up(flags: Mapping[str, Any], publish: tuple[str, ...]) -> int:
    from fumehood.cli import publishing

    site = Site(flags)
    publications = publishing.lasting(publish, is_far=site.is_far)

    def take_step(name: str) -> dict[str, Any]:
        with site.attach(name) as box:
            ports = publishing.publish(box.start(), publications)
            return naming.state_of(box) | publishing.described(ports)

    return naming.each_shown(naming.checked(flags["names"]), take_step, flags["as_json"])
