"""Finds the daemon, and starts one if there is none."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from weakref import WeakSet

from fumehood.backends import registry
from fumehood.backends.base import container_options
from fumehood.backends.providers.settings import own_keys
from fumehood.daemon import peers, sockets
from fumehood.errors import BackendUnavailable, ProtectionWarning
from fumehood.options import Options, python
from fumehood.rpc.line import Transport
from fumehood.rpc.proxy import Endpoint

_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../.."))
# The first process exits at once, so that the daemon is no one's child to wait for.
_PROGRAM = (
    "import os, sys; os.fork() and os._exit(0);"
    " sys.path[:0] = [it for it in sys.argv[2:] if it not in sys.path];"
    " from fumehood.daemon.main import main; main(sys.argv[1])"
)
# Where things are, and how to get out. No variable that could hold a secret is among them.
_KEPT = re.compile(r"""(?xi)
    PATH | HOME | USER | LOGNAME | LANG | LC_\w+ | TZ | LD_LIBRARY_PATH
    | XDG_(RUNTIME_DIR|(STATE|CACHE|CONFIG|DATA)_HOME) | DBUS_SESSION_BUS_ADDRESS
    | FUMEHOOD_BASE_IMAGE | SSL_CERT_(FILE|DIR) | (HTTPS?|ALL|NO)_PROXY
    | PIP_(CERT|CONFIG_FILE|FIND_LINKS|(EXTRA_)?INDEX_URL) | NPM_CONFIG_(CAFILE|REGISTRY|USERCONFIG)
    | UV_(DEFAULT_INDEX|INDEX|(EXTRA_)?INDEX_URL)
""")
_ROUTES = r"(?i)(HTTPS?|ALL)_PROXY|(PIP|UV)_\w*INDEX(_URL)?|NPM_CONFIG_REGISTRY"
_ROUTING = re.compile(r"(?i)\w+_PROXY|PIP_|UV_|NPM_|XDG_CONFIG_HOME")
# The rest of what presets read. No login in these is ever used.
_MIRRORS = re.compile(r"""(?xi)
    CARGO_(HOME|HTTP_CAINFO|REGISTRIES_\w+_INDEX) | RUSTUP_DIST_SERVER | GH_HOST
    | GO(ENV|PRIVATE|(NO)?(PROXY|SUMDB)) | (MAVEN|M2)_HOME | MVNW_REPOURL | UV_CONFIG_FILE
    | CONDARC | CONDA_\w*CHANNEL\w* | HF_ENDPOINT | HF_HUB_DISABLE_XET
    | NPM_CONFIG_(GLOBALCONFIG|PREFIX|@.+:REGISTRY)
""")
_START_SECONDS = 180.0
_LONGEST_LOG = 1 << 20

_sockets: WeakSet[socket.socket] = WeakSet()


def endpoint() -> Endpoint:
    folder = sockets.folder()
    return Endpoint(lambda: _dial(folder), _prepare, provider_keys=own_keys)


def is_running() -> bool:
    with suppress(BlockingIOError):
        if (sock := sockets.reach(sockets.folder())) is None:
            return False
        sock.close()
    return True


def _prepare(options: Options) -> Options:
    """Do what depends on this process's environment, which the daemon does not have."""
    routing = {name: it for name, it in _kept_variables().items() if _ROUTING.match(name)}
    for name in filter(_MIRRORS.fullmatch, os.environ):
        routing[name] = re.sub(r"(?<=://)[^/\s]*@", "", os.environ[name])
    options = replace(options, python=python.ours(), routing=routing)
    if options.allow or options.packages or options.image:
        _warn_of_logins()
    if options.has_mounts:
        from fumehood.workspace.binds import BindPlan

        BindPlan(options).close()
    if options.engine or options.backend in ("native", "gvisor"):
        return options
    if options.backend not in ("auto", "docker"):
        return replace(options, engine=asyncio.run(registry.get(options.backend).locate(options)))
    from fumehood.backends.docker.endpoint import find_endpoint

    try:
        return replace(options, engine=find_endpoint().to_json())
    except BackendUnavailable:
        was_named = os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT")
        if was_named and (options.backend == "docker" or container_options(options)):
            raise  # Or the daemon would find another engine in its place.
        return options


def _warn_of_logins() -> None:
    if names := [it for it in os.environ if re.fullmatch(_ROUTES, it) and _has_login(it)]:
        warnings.warn(
            f"a named sandbox's traffic does not follow {' or '.join(names)}, since the daemon is"
            " given no URL with a login; set one that has none, or use an unnamed sandbox",
            ProtectionWarning,
            stacklevel=1,
        )


def _has_login(variable: str) -> bool:
    return bool(re.search(r"(^[^/]*|://[^/\s]*)@", os.environ[variable]))


async def _dial(folder: Path) -> Transport:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        try:
            sock = sockets.reach(folder)
        except BlockingIOError:
            await asyncio.sleep(0.02)
            continue
        if sock is None:
            await asyncio.to_thread(_start, folder)
        elif peers.is_ours(sock):
            _sockets.add(sock)
            return await sockets.transport(sock)
        else:
            sock.close()
            raise BackendUnavailable(
                f"another user's process listens in {str(folder)!r}; set FUMEHOOD_HOME to a folder"
                " of your own"
            )
    raise BackendUnavailable(f"the daemon did not start in time; see {str(folder / 'log')!r}")


def _start(folder: Path) -> None:
    """Return once a daemon listens. Its standard output says so, or why it could not start."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    libraries = [it for it in sys.path if it.endswith("-packages") or (it and it in given)]
    paths = map(os.path.abspath, [_PACKAGE_PARENT, *libraries])
    log = folder / "log"
    try:
        with open(log, "ab") as errors:
            if errors.tell() > _LONGEST_LOG:
                errors.truncate(0)
            said = subprocess.run(
                [sys.executable, "-I", "-c", _PROGRAM, str(folder), *paths],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd="/",
                env=_environment(folder),
                start_new_session=True,
                timeout=_START_SECONDS,
            ).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        said = f"the daemon did not start ({getattr(error, 'strerror', 'it took too long')})"
        said += f"; see {str(log)!r}"
    if said != "ready":
        raise BackendUnavailable(said or f"the daemon ended as it started; see {str(log)!r}")


def _environment(folder: Path) -> dict[str, str]:
    home = {"FUMEHOOD_HOME": str(folder.parents[1])} if os.getenv("FUMEHOOD_HOME") else {}
    return _kept_variables() | home


def _kept_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if _KEPT.fullmatch(name) and not _has_login(name)
    }


def _after_fork() -> None:
    """A fork's copy of a connection would keep the session open after its client had died."""
    for sock in list(_sockets):
        if sock.fileno() >= 0:
            nothing = os.open(os.devnull, os.O_RDONLY)
            os.dup2(nothing, sock.fileno(), inheritable=False)
            os.close(nothing)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
