"""Turns `packages` into options that a back end knows: read-only binds, or an image.

    packages-v1/KEY/BUILD/python         what pip installed
    packages-v1/KEY/BUILD/node_modules   what npm installed

BUILD is random, so that a copy on an engine is never taken for a later build's.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import stat
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fumehood.backends import agent, registry
from fumehood.backends.base import MONITORED, WORKSPACE
from fumehood.errors import ConfigError
from fumehood.firewall import presets
from fumehood.ops.files import GetTree
from fumehood.ops.processes import Launch
from fumehood.options import Options
from fumehood.options.model import GIB
from fumehood.options.mounts import PACKAGE_FOLDERS, Bind
from fumehood.options.network_credentials import Credential
from fumehood.options.parsers import NPM
from fumehood.options.python import ours
from fumehood.result import Result
from fumehood.storage.kinds import PACKAGES
from fumehood.storage.layers import Layer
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
        indexes = presets.expand(allow, env, options.routing, options.tainted)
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
            image_holder=_holder(options),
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
            built_for=options.tainted,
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


async def with_environment(kind: type[Supervisor], options: Options) -> tuple[Options, Layer]:
    """The options that show the packages, and their layer, to hold while they are in use.

    The options have no `preload`: `Installing` sees to that, once the packages can be found.
    """
    if os.name != "posix":
        raise ConfigError("`packages` needs Linux or macOS; use WSL, or an image that has them")
    modules = PACKAGE_FOLDERS["node_modules"]
    if any(f"{mount.target}/".startswith(f"{modules}/") for mount in options.mounts):
        raise ConfigError(f"cannot mount in {modules}, which `packages` uses; use another target")
    agent.check(options)  # While they still have `preload`.
    options = replace(options, preload=())
    options = replace(options, backend=await _backend_of(options))
    if options.backend == "docker":
        from fumehood.backends.docker import layers

        options = await layers.with_image_in_engine(options)
    builder = await asyncio.to_thread(Builder, options)
    try:
        if options.backend in MONITORED:
            host = (None if options.image else options.python) or ours()
            python = f"{host.executable} {host.version} {os.uname().machine}"
            if options.image:
                from fumehood.backends.engine_images import ensure_image

                python += f" {(await ensure_image(options)).id}"
            layer, build = await _find_or_build(kind, builder, python, options)
            return replace(options, binds=tuple(map(_bind, _parts(build).items()))), layer

        base = await layers.image_id(options.image, options.engine)
        layer, build = await _find_or_build(kind, builder, base, options)
        if not await layers.exists(build, options.engine):
            async with PACKAGES.turn(build.name):
                if not await layers.exists(build, options.engine):
                    await layers.add(base, build, _parts(build), options.engine)
        return layers.with_our_image(options, layers.name_of(build)), layer
    except OSError as error:
        path = str(error.filename or "")[:200]
        raise ConfigError(
            f"cannot keep the packages in the cache: {error.strerror} ({path!r});"
            " check its room and rights, or set FUMEHOOD_HOME"
        ) from None


async def _backend_of(options: Options) -> str:
    name = options.backend
    if name == "auto":  # Only trying tells which it would be.
        boundary = await registry.create(options)
        name = boundary.protections.backend
        await boundary.release()
    registry.get(name)
    if name not in (*MONITORED, "docker"):
        raise ConfigError(f"the {name} back end cannot honour 'packages'; use an image with them")
    return name


def _holder(options: Options) -> str | None:
    """Whose pin names the image to install in. On docker, the options name it themselves."""
    return (options.storage or options.image_holder) if options.backend in MONITORED else None


async def _find_or_build(
    kind: type[Supervisor], builder: Builder, platform: str, options: Options
) -> tuple[Layer, Path]:
    layer = await PACKAGES.once(
        hashlib.sha256(os.fsencode(f"{platform}\n{builder.recipe}")).hexdigest()[:32],
        lambda draft: builder.build(kind, draft / os.urandom(12).hex()),
        label=re.sub(r"(?<=://)[^/\s]*@", "", " ".join(sorted(options.packages))),
    )
    if options.storage:
        await asyncio.to_thread(PACKAGES.pin, options.storage, layer.id)
    return layer, next(path for path in layer.path.iterdir() if path.is_dir())


def _parts(build: Path) -> dict[str, Path]:
    """The folders to show, by their place in a sandbox. A link that stands for one is left out."""
    parts = {}
    for name, place in PACKAGE_FOLDERS.items():
        with suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISDIR((build / name).lstat().st_mode):
                parts[place] = build / name
    return parts


def _bind(part: tuple[str, Path]) -> Bind:
    place, folder = part
    info = folder.lstat()
    identity, owner = (info.st_dev, info.st_ino), (info.st_uid, info.st_gid)
    return Bind(os.path.realpath(folder), place, False, True, identity, owner)
