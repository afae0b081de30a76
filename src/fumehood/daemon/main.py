"""The daemon's own process. Whoever has the lock may listen, so a race leaves one daemon."""

import asyncio
import os
import resource
import signal
import socket
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fumehood import locks
from fumehood.backends.providers import settings
from fumehood.daemon import commands, peers, sockets
from fumehood.errors import BackendUnavailable, FumehoodError, ProtectionWarning
from fumehood.manager import Manager
from fumehood.options import Options
from fumehood.rpc.policy import SessionPolicy
from fumehood.rpc.service import Service
from fumehood.store import default_folder
from fumehood.tasks import Tasks

LINGER_SECONDS = 2.0
"""So that a script of commands does not start a daemon for each."""
_FIRST_CLIENT_SECONDS = 10.0
_LOOK_SECONDS = 0.5
_LOCK_SECONDS = 150.0
_DESCRIPTORS = 65536


class _Terms(SessionPolicy):
    def vet(self, options: Options) -> Options:
        settings.lend(options.provider_keys)
        return replace(options, provider_keys={})


# The client is this same user, and the kernel says when it has gone.
_TERMS = _Terms(listens=True, room=1 << 40, most_sessions=1 << 16)


class _Daemon(Service):
    def refusal(self, error: FumehoodError) -> dict[str, Any]:
        """An idle daemon makes way for a client of another version."""
        if not isinstance(error, BackendUnavailable):
            return super().refusal(error)
        if self.idle and not self.manager.running:
            os.kill(os.getpid(), signal.SIGTERM)
            return {"leaving": True}
        remedy = f", or run `kill {os.getpid()}`, which stops the sandboxes and keeps their files"
        return super().refusal(BackendUnavailable(f"{error}{remedy}"))


def main(inside: str) -> None:
    warnings.simplefilter("ignore", ProtectionWarning)  # Each client gives its own.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Each sandbox, client and connection takes descriptors.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = _DESCRIPTORS if hard < 0 else min(hard, _DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    try:
        if _take_lock(Path(inside)):
            asyncio.run(_serve(Path(inside)))
        _say("ready")
    except FumehoodError as error:
        _say(str(error))
    except OSError as error:
        _say(f"the daemon cannot use {inside!r}: {error.strerror}; mend that folder, or its disk")


def _take_lock(folder: Path) -> bool:
    """False if another daemon listens. One that is starting, or exiting, is waited for."""
    lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        if locks.lock(lock):
            with suppress(OSError):  # It is only for people, and the disk may be full.
                os.ftruncate(lock, 0)
                os.write(lock, b"%d\n" % os.getpid())
            return True
        with suppress(BlockingIOError):
            if other := sockets.reach(folder):
                other.close()
                return False
        time.sleep(0.02)
    raise BackendUnavailable(f"an earlier daemon has not exited; its id is in {folder / 'lock'}")


async def _serve(folder: Path) -> None:
    loop, leaving = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, leaving.set)
    manager = Manager(default_folder())
    service = _Daemon(manager)
    connections = Tasks()
    await manager.start()
    command_server = asyncio.create_task(commands.serve(folder))
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            (folder / "socket").unlink(missing_ok=True)
            with sockets.address(folder) as path:
                listener.bind(path)
            bound = (folder / "socket").stat()
            listener.listen(1024)
            listener.setblocking(False)
            idle_until = loop.time() + _FIRST_CLIENT_SECONDS

            def accept() -> None:
                nonlocal idle_until
                with suppress(OSError):
                    sock, _ = listener.accept()
                    connections.start(_serve_one(service, sock))
                    idle_until = loop.time() + LINGER_SECONDS

            loop.add_reader(listener, accept)
            _say("ready")
            # With its socket removed, no one could ever stop its sandboxes.
            while not leaving.is_set() and _is_still(folder / "socket", bound):
                if connections or manager.running or not service.idle:
                    idle_until = loop.time() + LINGER_SECONDS
                elif loop.time() > idle_until:
                    break
                with suppress(TimeoutError):
                    await asyncio.wait_for(leaving.wait(), _LOOK_SECONDS)
            loop.remove_reader(listener)
            if _is_still(folder / "socket", bound):
                (folder / "socket").unlink()
    finally:
        for task in (*connections, command_server):
            task.cancel()
        await service.shutdown()
        await manager.shutdown()
        await asyncio.wait([command_server])


async def _serve_one(service: Service, sock: socket.socket) -> None:
    with suppress(OSError):
        if peers.is_ours(sock):
            await service.serve(await sockets.transport(sock), _TERMS)
            return
    sock.close()


def _is_still(path: Path, before: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), before)
    except OSError:
        return False


def _say(words: str) -> None:
    """To the client that started us, which reads until the pipe is closed."""
    with suppress(OSError):
        os.write(1, words.encode())
    nothing = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nothing, 1)
    os.close(nothing)
