"""Installs `packages` in a sandbox of their own, which has none of the user's files or secrets."""

from __future__ import annotations

import json
import re
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends.base import WORKSPACE
from fumehood.errors import ConfigError
from fumehood.firewall import presets
from fumehood.ops.files import GetTree
from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.options.model import GIB
from fumehood.options.network_credentials import Credential
from fumehood.options.packages import NPM
from fumehood.result import Result
from fumehood.supervisor import host_trees
from fumehood.wire.frames import ProtocolError

if TYPE_CHECKING:
    from fumehood.supervisor.core import Supervisor

_INSTALL_SECONDS = 1800.0
_MAX_ENTRIES = 500_000
_COMMANDS = {
    "pip": f"python -m pip install --quiet --no-input --target {WORKSPACE}/python --",
    "npm": f"npm install --no-audit --no-fund --no-save --loglevel=error --prefix {WORKSPACE} --",
}
_TOOL_VARIABLES = ("PIP_", "UV_", "NPM_CONFIG_")
_RECORDING = ("audit", "audit_include", "hooks", "labels", "tenant")
_NOT_FOUND = 127
_CLOSED_ADDRESS = re.compile(
    r"(?P<name>[\w.-]+) is at (?P<address>[\da-f.:]+), which is an? [\w -]+ address"
)


class Builder:
    """Making one blocks, since it reads the tools' configuration."""

    def __init__(self, options: Options) -> None:
        names = sorted(options.packages)
        wanted = {
            "pip": [name for name in names if not name.startswith(NPM)],
            "npm": [name.removeprefix(NPM) for name in names if name.startswith(NPM)],
        }
        self._wanted = {tool: names for tool, names in wanted.items() if names}
        env = {k: v for k, v in options.env.items() if k.upper().startswith(_TOOL_VARIABLES)}
        allow = tuple(f"@{tool}" for tool in self._wanted)
        indexes = presets.expand(allow, env, options.routing)
        credentials: tuple[Credential, ...] = tuple(indexes.logins)
        if any("://" in name for name in names):  # No preset covers a URL's host.
            allow, credentials = allow + options.allow, credentials + options.credentials
        self._options = replace(
            Options(backend=options.backend, image=options.image, runtime=options.runtime),
            memory=max(options.memory, 4 * GIB),
            disk=max(options.disk, 2 * GIB),
            cpus=max(options.cpus, 1.0),
            env=env,
            allow=allow,
            deny=options.deny,
            ceiling=options.ceiling,
            owner=options.owner,
            image_sha256=options.image_sha256,
            allowed_images=options.allowed_images,
            granted_images=options.granted_images,
            credentials=credentials,
            hosts=options.hosts,
            trust=options.trust,
            spares=0,
            isolation=options.isolation,
            engine=options.engine,
            python=options.python,
            routing=options.routing,
            **{name: getattr(options, name) for name in _RECORDING},
            asked=options.asked & {"memory", "cpus", "pids"},
        )
        sources = [allow, indexes.rules, indexes.variables, env, dict(options.hosts), options.trust]
        if options.owner:  # What one key's credentials fetched is not for another.
            sources.append(options.owner)
        self.recipe = json.dumps([self._wanted, sources], sort_keys=True)
        """All that decides what is installed, besides the Python and the image."""

    async def build(self, kind: type[Supervisor], target: Path) -> None:
        supervisor = await kind.start(self._options)
        try:
            for tool, names in self._wanted.items():
                argv = [*_COMMANDS[tool].split(), *names]
                launch = Launch(program={"argv": argv}, timeout=_INSTALL_SECONDS)
                result = await supervisor.processes.execute(launch)
                if not result.ok:
                    listed = _one_line(", ".join(names), 100)
                    raise ConfigError(f"cannot install {listed}: {_explain(tool, result)}")
            await self._copy_out(supervisor, target)
        finally:
            await supervisor.close()

    async def _copy_out(self, supervisor: Supervisor, target: Path) -> None:
        most = self._options.disk
        try:
            async with aclosing(
                supervisor.files.get_tree(GetTree(WORKSPACE, max_file=most))
            ) as batches:
                await host_trees.unpack(
                    batches, str(target), max_file=most, max_bytes=most, max_entries=_MAX_ENTRIES
                )
        except ProtocolError as error:
            raise supervisor.files.broken(error) from None


def _explain(tool: str, result: Result) -> str:
    """The cause and a remedy. The tool's words are hostile."""
    if result.exit_code == _NOT_FOUND and f"{tool}: command not found" in result.stderr:
        return f"the sandbox has no {tool}; choose an `image` that has it"
    if result.status == "timeout":
        return f"{tool} took over {_INSTALL_SECONDS / 60:g} minutes; build an image with them"
    limit = "disk" if "o space left on device" in result.stderr else result.limit
    if limit in ("disk", "memory"):
        return (
            f"{tool} ran out of {limit}; raise `{limit}` above {'2g' if limit == 'disk' else '4g'}"
        )
    lines = [line.strip() for line in result.stderr.splitlines() if line.strip()]
    refused = [attempt.reason for attempt in result.network if not attempt.allowed]
    if tool == "pip":
        errors = [line[6:] for line in lines if line.lower().startswith("error:")]
        # A failed build says why in its own traceback, and a failed fetch in a warning.
        causes = [line for line in lines if re.match(r"\w+(Error|Exception): ", line)]
        causes += [] if refused else re.findall(r"connection broken by '(.*)': ", result.stderr)
        said = [*errors[:1], *causes[-1:]]
    else:
        errors = [re.sub(r"^npm (error|ERR!)", "", line).strip() for line in lines]
        said = [line for line in errors if line and not re.match("(code|errno|syscall) ", line)][:2]
    words = _one_line(": ".join(said or lines[-1:]) or f"exit code {result.exit_code}", 400)
    if refused and (closed := _CLOSED_ADDRESS.match(refused[-1])):
        # `allow` does not reach the sandbox that installs, so only a pin helps.
        return (
            f"{closed[0]}; if that is your index, pin it in `hosts`,"
            f" as with --hosts {closed['name']}={closed['address']}"
        )
    if refused:
        return f"{tool} said {words!r}; the firewall said {_one_line(refused[-1], 300)!r}"
    return f"{tool} said {words!r}; check `packages`, and {tool}'s configuration"


def _one_line(text: str, limit: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{line[:limit]}..."
