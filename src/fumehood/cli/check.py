"""`fumehood check`: take one back end through a sandbox's whole life, on the user's own account."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from fumehood import Sandbox, Service
from fumehood.backends.providers.plan import WHOLE_CORES, WHOLE_MACHINE
from fumehood.cli.doctor import examine, probes
from fumehood.cli.flags import json_flag, keywords_from, sandbox_flags
from fumehood.cli.terminal import printable
from fumehood.errors import ConfigError, FumehoodError
from fumehood.manager import codec
from fumehood.options import resolve

_PORT = 8123
_SERVER = f"exec python3 -m http.server --bind 127.0.0.1 {_PORT}"


class Failed(Exception):
    """A step ran, and what it saw was wrong."""


@dataclasses.dataclass
class Step:
    """The outcome of one step."""

    name: str
    ok: bool
    seconds: float
    seen: str


class Check:
    """Each step returns what it saw."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        self._word = os.urandom(6).hex()
        self._box: Sandbox

    def run(self, show: Callable[[Step], None]) -> list[Step]:
        steps: list[Step] = []

        def take(action: Callable[[], str]) -> bool:
            began = time.monotonic()
            try:
                ok, seen = True, action()
            except (Failed, FumehoodError, OSError) as error:
                ok, seen = False, str(error)
            name = action.__name__.replace("_", " ")
            steps.append(Step(name, ok, round(time.monotonic() - began, 3), seen))
            show(steps[-1])
            return ok

        if take(self.create):
            try:
                if take(self.health) and take(self.run_code):
                    take(self.protections)
                    all(map(take, (self.pause, self.resume, self.check_again)))
            finally:
                take(self.destroy)
        return steps

    def create(self) -> str:
        # The lifetime stops it even if this process is killed.
        ours = {"resources": "small", "lifetime": "30m", "services": [Service(_SERVER, name="web")]}
        self._box = Sandbox.open(f"check-{self._word}", **{**ours, **self._keywords})
        claims = self._box.protections
        return f"{self._box.name} on {claims.backend}, with {claims.isolation} isolation"

    def health(self) -> str:
        self._box.expose(_PORT, wait=60).close()
        return "a server inside takes connections"

    def run_code(self) -> str:
        self._box.files.write("word", self._word)
        self._expect("word = open('word').read(); word")
        return "a cell read a file that was sent in"

    def protections(self) -> str:
        """In a second sandbox, whose limits are small enough to reach."""
        options = dataclasses.replace(resolve(self._keywords), resources=None)
        with probes.canaries() as canaries:
            report = examine.examine(options.backend, options, canaries)
        if report.error:
            raise Failed(report.error)
        found = report.protections.items()
        for _, it in found:  # The probes need a smaller machine than any that a provider rents.
            if it.remedy in (WHOLE_CORES, WHOLE_MACHINE):
                it.state = "unproven"
        if gaps := [f"{name}: {it.seen}; {it.remedy}" for name, it in found if it.state == "gap"]:
            raise Failed(". ".join(gaps))
        held = [name for name, it in found if it.state == "holds"]
        unproven = "".join(f"; {name} is unproven" for name, _ in found if name not in held)
        return f"{', '.join(held)} hold{unproven}"

    def pause(self) -> str:
        self._box.pause()
        if (state := self._box.state) == "running":
            raise Failed("it is still running")
        return f"it is {state}"

    def resume(self) -> str:
        self._box.resume()
        return f"it is {self._box.state}"

    def check_again(self) -> str:
        self.health()
        self._expect("open('word').read()")
        remembers = self._box.run("word").value == repr(self._word)
        claim = self._box.protections.pause_keeps_memory
        if claim and not remembers:
            raise Failed("the pause lost its memory, which this back end claims to keep")
        return "files and memory were kept" if remembers else "files were kept, but not memory"

    def destroy(self) -> str:
        self._box.destroy()
        return f"it is {self._box.state}"

    def _expect(self, code: str) -> None:
        result = self._box.run(code)
        if result.value != repr(self._word):
            cause = result.error.message if result.error else result.value
            raise Failed(f"a cell gave a wrong answer ({str(cause)[:200]!r})")


@sandbox_flags()
@click.command("check")
@json_flag
@click.option("--suite", is_flag=True, help="Run the contract and containment suites instead.")
@click.argument("pytest_arguments", nargs=-1, metavar="[-- PYTEST_ARGUMENTS]")
def command(as_json: bool, suite: bool, pytest_arguments: tuple[str, ...], **flags: Any) -> int:
    """Create a small sandbox, run code, try the protections, pause, resume and destroy it.

    It is destroyed even if a step fails. The exit code is then 1.
    """
    keywords = keywords_from(flags)
    options = resolve(keywords)
    if suite:
        chosen = codec.to_wire(options)["options"]
        server = {name: getattr(options, name) for name in ("url", "api_key")}
        return _run_suite({**chosen, **server}, pytest_arguments)
    if pytest_arguments:
        raise click.UsageError("Arguments are for pytest, and need --suite.")
    steps = Check(keywords).run(lambda step: None if as_json else _show(step))
    ok = all(step.ok for step in steps)
    if as_json:
        click.echo(json.dumps({"ok": ok, "steps": [*map(dataclasses.asdict, steps)]}))
    return 0 if ok else 1


def _show(step: Step) -> None:
    verdict = click.style("ok    ", "green") if step.ok else click.style("FAILED", "red", bold=True)
    click.echo(f"{verdict} {step.name:<12}{step.seconds:8.2f} s  {printable(step.seen)}")


def _run_suite(keywords: dict[str, Any], arguments: tuple[str, ...]) -> int:
    if "backend" not in keywords:
        raise ConfigError("--suite tests one back end; name it with --backend")
    if not all(map(find_spec, ("pytest_asyncio", "pytest_timeout"))):
        raise ConfigError("--suite needs pytest and its plug-ins; install fumehood's `suite` extra")
    package = Path(__file__).parent.parent
    tests = package / "suite" if (package / "suite").exists() else package.parent.parent / "tests"
    settings = {"asyncio_mode": "auto", "timeout": "600", "pythonpath": shlex.quote(str(tests))}
    pytest = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir", str(tests), "--all"]
    pytest += [f"--override-ini={name}={value}" for name, value in settings.items()]
    pytest += ["--confcutdir", str(tests), "--import-mode=importlib", "-p", "no:cacheprovider"]
    pytest += ["-ra", str(tests / "contract"), str(tests / "containment"), *arguments]
    return subprocess.call(
        pytest, env={**os.environ, "FUMEHOOD_TEST_OPTIONS": json.dumps(keywords)}
    )
