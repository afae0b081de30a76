"""Starts the guest, and hands each of the supervisor's requests to its handler.

The op "module.function" is served by `async def function(channel, request)` in that module of this
package, loaded at first use. It returns the reply, and is cancelled if the channel is closed.

A back end describes its sandbox in `setup`. Every key is optional:

    preload       modules to import before any code runs
    seccomp       a BPF program to load in each child, where the runtime loads none
    max_tasks     RLIMIT_NPROC for the code, where no cgroup counts its tasks
    join          descriptors of cgroups that each child enters
    read_cgroup   whether to read limit hits from /sys/fs/cgroup
    stored        (bytes, folders) where those have no hard cap: the largest file, and what to count
    watch_memory  bytes: a cap to poll
    owns_memory   whether this kernel's memory is all the code's, and nothing kills when it is full
    bystander     the pid of a child that the back end started, which no kill is for
    home          HOME, where the guest's Python was started without it
    user          (uid, gid, bounding set) to take, where the guest starts as root and keeps nothing
    agent         (name, uid, gid) of the code, where the guest starts as root; see keeper.py
    sudo          the code's user, where the guest starts as root and lends that; see sudo.py
    news          a descriptor that tells when all memory has been copied; see machine.py
    lease         seconds of silence from the supervisor after which the guest ends
    carrier       the pid of a process with the code's uid whose death would end the stream
    durable       whether files must reach the disk before each reply
    outside       the first half of the addresses that stand for other hosts, if not loopback's
    spare         whether nobody waits for the sandbox yet; see rehearsal.py
    host_path     where /workspace leads, if the back end has made that a link
    binds         the host's files that are mounted; see binds.py
"""

from __future__ import annotations

import _socket
import errno
import gc
import os
import sys

from ..shared import linux
from ..shared.linux import signal
from ..wire import frames
from ..wire.channels import ChannelClosed, Switch
from . import children, loop, state, usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from ..wire.channels import Channel

_last_heard = [0.0]


def main(setup: dict[str, Any]) -> NoReturn:
    """Serve on standard input and output."""
    incoming, outgoing = os.dup(0), os.dup(1)
    silence(0, 1)
    _adopt(setup, outgoing)
    try:
        os.makedirs(os.environ["HOME"], exist_ok=True)
    except OSError:
        pass  # Code that needs no home can still run.
    serve(incoming, outgoing, setup, prepare(setup.get("preload", ())))


def _adopt(setup: dict[str, Any], outgoing: int) -> None:
    """A refusal goes in the hello, since not every back end can read our standard error."""
    try:
        state.adopt(setup)
    except SystemExit as refusal:
        hello = frames.encode_message({"version": frames.VERSION, "refusal": str(refusal)})
        os.write(outgoing, frames.header(frames.HELLO, 0, 0, len(hello)) + hello)
        raise


def silence(*descriptors: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for fd in descriptors:
        os.dup2(null, fd)
    os.close(null)


def prepare(preload: list[str], own: tuple[str, ...] = ()) -> dict[str, str] | None:
    """Import `preload` and our `own` modules for forks to find ready. Return what failed."""
    for module in ("processes", *own):
        __import__(f"{__package__}.{module}")
    for module in preload:
        try:
            __import__(module)
        except BaseException as error:
            return {"module": module, "message": f"{type(error).__name__}: {error}"[:500]}
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    return None


def serve(
    incoming: int, outgoing: int, setup: dict[str, Any], failed: dict[str, str] | None = None
) -> NoReturn:
    _adopt(setup, outgoing)
    # The code may have our uid. This closes /proc/1/fd and /proc/1/mem to it, and the first process
    # of a namespace gets only the signals that it handles.
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() != 1:
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    os.set_blocking(incoming, False)
    os.set_blocking(outgoing, False)

    if setup.get("host_path"):
        state.follow_workspace()
    if "binds" in setup:
        from . import binds

        state.mounted = binds.secure(setup["binds"])
    if state.under_gvisor():
        # It lets code stop the first process, and with it our deadlines and polls.
        setup["seccomp"] = linux.refusing_signals_to(os.getpid()) + setup["seccomp"]
    for pid in (setup["carrier"], -setup["carrier"], -1) if "carrier" in setup else ():
        setup["seccomp"] = linux.refusing_signals_to(pid & 0xFFFFFFFF) + setup["seccomp"]
    pumps = greet(incoming, outgoing, failed)
    if "news" in setup:
        from . import machine

        loop.Task(machine.rejoin_when_told(setup["news"], incoming, pumps, failed))
    loop.Task(_serve_names())
    if "sudo" in setup:
        from . import sudo

        loop.Task(sudo.serve())
    reaping = loop.Task(children.reap())
    if "lease" in setup:
        loop.Task(_end_when_lapsed(setup["lease"]))
    if setup.get("spare"):
        loop.Task(_rehearse())
    usage.start_watching()
    loop.run(reaping)
    os._exit(1)


def greet(incoming: int, outgoing: int, failed: dict[str, str] | None = None) -> list[loop.Task]:
    """Begin the protocol, and return the tasks that move its bytes."""
    state.switch = Switch(host=False, new_event=loop.Event, on_open=_dispatch)
    hello = {"version": frames.VERSION, "preload_failed": failed}
    state.switch.post(frames.HELLO, 0, 0, frames.encode_message(hello))
    return [loop.Task(_send(outgoing)), loop.Task(_receive(incoming))]


async def ping(channel: Channel, request: dict[str, Any]) -> None:
    pass


async def _rehearse() -> None:
    from . import rehearsal

    del state.setup["spare"]  # The first child has been forked. Later ones may be awaited.
    await rehearsal.as_guest()


async def _serve_names() -> None:
    """Most sandboxes look no name up, so the server loads at the first query."""
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    try:
        sock.bind((f"{state.setup.get('outside', '127.0')}.0.1", 53))
    except OSError:
        return  # Clients that heed the proxy variables still get out.
    sock.setblocking(False)
    await loop.readable(sock.fileno())
    from . import network

    await network.serve_names(sock)


async def _receive(fd: int) -> NoReturn:
    while data := await loop.read(fd, frames.MAX_PAYLOAD):
        _last_heard[0] = loop.now()
        state.switch.feed(data)
    os._exit(0)  # The owner has gone. The kernel kills the namespace with its first process.


async def _end_when_lapsed(seconds: float) -> NoReturn:
    """Across a network, a dead owner's connection can stay open for hours."""
    _last_heard[0] = loop.now()
    while (left := _last_heard[0] + seconds - loop.now()) > 0:
        await loop.sleep(left)
    os._exit(0)


async def _send(fd: int) -> NoReturn:
    while True:
        await state.switch.pending.wait()
        try:
            await loop.write(fd, state.switch.take())
        except OSError:
            os._exit(0)


def _dispatch(channel: Channel, request: dict[str, Any]) -> None:
    channel.on_close = loop.Task(_handle(channel, request)).cancel


async def _handle(channel: Channel, request: dict[str, Any]) -> None:
    try:
        module, function = request["op"].split(".")
        in_pause = request.get("paused")
        while loop.standstill and module not in ("main", "standstill") and not in_pause:
            await loop.standstill.wait()
        name = f"{__package__}.{module}"
        __import__(name)
        reply = await getattr(sys.modules[name], function)(channel, request)
        if state.setup.get("durable"):
            linux.libc.sync()  # A machine's page cache is lost with the machine.
        channel.close(reply)
    except ChannelClosed:
        channel.close()
    except state.Refusal as refusal:
        channel.close({"error": refusal.code, "message": refusal.message})
    except OSError as error:
        channel.close({"error": errno.errorcode.get(error.errno or 0, "EIO")})
    except Exception as error:
        channel.close({"error": "fault", "message": f"{type(error).__name__}: {error}"[:500]})
