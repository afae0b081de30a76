"""What the commands on named sandboxes share: where they are, attaching, and going name by name."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import click

from fumehood.cli.flags import completer, keywords_from, sandbox_flags
from fumehood.cli.terminal import printable, say, write_all
from fumehood.client import endpoints
from fumehood.client.background import call
from fumehood.client.stored import list_sandboxes
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.options import Options, resolve
from fumehood.options.table import OPTIONS
from fumehood.rpc.messages import MISSING, OWN
from fumehood.store import check_name, default_folder, find_record

if TYPE_CHECKING:
    from fumehood import Sandbox
    from fumehood.rpc.messages import SandboxInfo
    from fumehood.store import Record

SOME_FAILED = 1
PLACE = ("backend", "url", "api_key", "trust")

place_flags = sandbox_flags(*PLACE)
starting_flags = sandbox_flags(*(it for it in OPTIONS if it in OWN), *PLACE)
"""With what is never stored, and so is given again at each start."""

name_argument = click.argument("name", shell_complete=completer("sandboxes"))
names_argument = click.argument(
    "names", nargs=-1, required=True, metavar="NAME...", shell_complete=completer("sandboxes")
)


def is_far(options: Options) -> bool:
    return options.backend in endpoints.ELSEWHERE


def opened(name: str, options: Options, **how: Any) -> Sandbox:
    from fumehood import Sandbox
    from fumehood.client.lifecycle import open_named

    return call(open_named(name, options, **how)).as_a(Sandbox)


class Site:
    """This machine or a server, as the flags, the variables and the config file choose."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        keywords = keywords_from(flags)
        self._where = {name: keywords.get(name) for name in ("config", *PLACE)}
        said = resolve(keywords)
        self.is_far = is_far(said)
        if not self.is_far and (flags.get("url") or flags.get("api_key")):
            # Or `rm` would remove this machine's sandbox of the same name.
            raise ConfigError("--url and --api-key are for a server; add --backend remote")
        # Other options describe new sandboxes, and must not keep anyone from stopping an old one.
        names = [*(PLACE if self.is_far else ()), *(it for it in OWN if it in flags)]
        self.options = said.only(names)

    def attach(self, name: str) -> Sandbox:
        """To the sandbox as it is: neither made nor started."""
        return opened(name, self.options, start=False)

    def sandboxes(self, labels: Mapping[str, str | None] | None = None) -> list[SandboxInfo]:
        return list_sandboxes(labels=labels, **self._where)

    def record(self, name: str) -> Record:
        """On this machine only, where it is read without a daemon."""
        assert not self.is_far
        if record := find_record(default_folder(), "", name):
            return record
        raise missing(name)


def missing(name: str) -> SandboxGone:
    return SandboxGone(f"{MISSING} {name!r}; `fumehood ls -a` lists them")


def checked(names: Iterable[str]) -> list[str]:
    """All before any is acted on, so that a bad one changes nothing."""
    return [check_name(name) for name in dict.fromkeys(names)]


def made_up(stem: str) -> str:
    return f"{stem[:54]}-{os.urandom(4).hex()}"


def each(names: Iterable[str], work: Callable[[str], object]) -> int:
    """One that fails is reported, and the rest are still tried. Returns the exit code."""
    exit_code = 0
    for name in names:
        try:
            work(name)
        except BrokenPipeError:
            raise
        except (FumehoodError, OSError) as error:
            say(str(error) if repr(name) in str(error) else f"{name}: {error}")
            exit_code = SOME_FAILED
    return exit_code


def each_shown(
    names: Iterable[str], work: Callable[[str], Mapping[str, Any] | None], as_json: bool
) -> int:
    """As `each`, printing the names for which `work` has an outcome, or a list of those."""
    outcomes = []

    def show(name: str) -> None:
        if (outcome := work(name)) is not None:
            outcomes.append(outcome)
            if not as_json:
                print_lines([name])

    exit_code = each(names, show)
    if as_json:
        print_json(outcomes)
    return exit_code


def state_of(box: Sandbox) -> dict[str, Any]:
    return {"name": box.name, "state": box.state}


def print_lines(lines: Iterable[str]) -> None:
    write_all(1, "".join(f"{printable(line)}\n" for line in lines).encode())


def print_json(document: object, indent: int | None = None) -> None:
    """In ASCII, so it is as harmless on a terminal as it is exact."""
    write_all(1, json.dumps(document, indent=indent).encode() + b"\n")
