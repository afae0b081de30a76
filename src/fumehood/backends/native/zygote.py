"""The zygote: a Python that has imported all that a sandbox needs, and forks one on request.

It runs no user code and reads no request. It only gets a socket, from which the fork reads its own.
"""

from __future__ import annotations

import _socket
import gc
import os
import sys

from ...guest import main as guest
from ...guest import rehearsal
from ...shared.linux import signal
from . import confine, kernel, messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_WORTH_WARMING = 3
_PRELOAD_SCRATCH = {"scratch_bytes": 64 << 20, "executable": True}


def main(shared: dict[str, Any]) -> NoReturn:
    monitor = messages.adopt(os.dup(1))
    guest.silence(0, 1)
    own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
    if shared["preload"]:
        # Some libraries write a cache as they load. Each sandbox mounts its own over this.
        confine.mount_scratch(_PRELOAD_SCRATCH, shared)
    if failed := guest.prepare(shared["preload"], own=("network", "files")):
        monitor.send(f"{failed['module']} {failed['message']}".encode(errors="replace"))
        os._exit(1)
    sys.stdout.flush()
    if shared["gvisor"]:
        from ..gvisor import runner  # noqa: F401 - an image's zygote can import nothing later
    if shared["image"]:
        confine.enter_image()
    guest.silence(2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    monitor.send(b"ready")

    forks = 0
    while True:
        _, descriptors = messages.receive(monitor)
        if not descriptors:
            os._exit(0)  # The monitor has gone. Every sandbox is inside our PID namespace.
        try:
            if confine.fork_sandbox(own_namespace):
                _become_sandbox(monitor, descriptors[0], shared)
        except OSError:
            pass  # The monitor sees the socket close, and tells the owner.
        os.close(descriptors[0])
        forks += 1
        if forks == _WORTH_WARMING and not (shared["image"] or shared["gvisor"]):
            rehearsal.before_forking()


def _become_sandbox(zygotes: _socket.socket, own: int, shared: dict[str, Any]) -> NoReturn:
    try:
        zygotes.close()
        monitor = messages.adopt(own)
        gc.freeze()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            request, descriptors = messages.receive(monitor)
            myself = kernel.open_process(os.getpid())
            messages.send(monitor, "started", [myself])
            os.close(myself)
            while len(descriptors) < request["count"] and (more := messages.receive(monitor)[1]):
                descriptors += more
            # The request names its descriptors by their places in the message.
            for key, places in request["descriptors"].items():
                request[key] = [descriptors[place] for place in places]
            request["stored"] = next(iter(request["stored"]), None)
            (stream,) = request["stream"]
            if shared["gvisor"]:
                from ..gvisor import runner

                runner.serve(*confine.enter_jail(request, shared), stream, monitor)
            confine.enter_sandbox(request, shared)
            setup = {**request["guest"], "join": request["code_cgroups"], "spare": request["spare"]}
            if shared["image"]:
                confine.exec_in_image(shared["image"], stream, setup)
        except Exception as error:
            messages.send(monitor, messages.describe(error))
        else:
            monitor.close()
            guest.serve(stream, stream, setup)
    finally:
        os._exit(1)
