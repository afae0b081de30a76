"""The zygote: a Python that has imported all that a sandbox needs, and forks one on request.

It runs no user code and reads no request. It only gets a socket, from which the fork reads its own.
"""

from __future__ import annotations

import _socket
import gc
import marshal
import os
import resource
import sys

from ...guest import linux, rehearsal
from ...guest import main as guest
from ...guest.job import _lower
from ...guest.linux import signal
from . import confine, kernel, messages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

INSIDE = "backends.native.inside"
CONFINED = b"+"
"""What a probe of an image's Python sends before that Python starts."""
_GUEST_TASKS = 16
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
    if shared["image"]:
        sys.meta_path.clear()  # From here on, an import would run the image's files with our power.
        confine.change_root(confine.IMAGE)
    guest.silence(2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    monitor.send(b"ready")

    forks = 0
    while True:
        _, descriptors = messages.receive(monitor)
        if not descriptors:
            os._exit(0)  # The monitor has gone. Every sandbox is inside our PID namespace.
        try:
            kernel.unshare(kernel.NEW_PID)  # Applies to the next child only, until we undo it.
            try:
                if os.fork() == 0:
                    monitor.close()
                    os.close(own_namespace)
                    _become_sandbox(messages.adopt(descriptors[0]), shared)
            finally:
                kernel.enter_namespace(own_namespace)
        except OSError:
            pass  # The monitor sees the socket close, and tells the owner.
        os.close(descriptors[0])
        forks += 1
        if forks == _WORTH_WARMING and not shared["image"]:
            rehearsal.before_forking()


def _become_sandbox(monitor: _socket.socket, shared: dict[str, Any]) -> NoReturn:
    try:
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
            confine.enter_sandbox(request, shared)
            (stream,) = request["stream"]
            setup = {**request["guest"], "join": request["code_cgroups"], "spare": request["spare"]}
            if shared["image"]:
                _start_in_image(shared["image"], stream, setup)
        except Exception as error:
            messages.send(monitor, messages.describe(error))
        else:
            monitor.close()
            guest.serve(stream, stream, setup)
    finally:
        os._exit(1)


def _start_in_image(image: dict[str, Any], stream: int, setup: dict[str, Any]) -> NoReturn:
    # This guest is the image's to subvert, so do now what it would do to protect the host.
    if program := setup.get("binds", {}).get("filter"):
        linux.load_seccomp(program)
        setup["binds"]["filter"] = b""
    _lower(resource.RLIMIT_CORE, 1)
    if "max_tasks" in setup:
        _lower(resource.RLIMIT_NPROC, setup["max_tasks"] + _GUEST_TASKS)
    if "stored" in setup:
        _lower(resource.RLIMIT_FSIZE, max(setup["stored"][0], 16 << 20))

    bundle = kernel.memory_file(b"guest")
    os.write(bundle, image["bundle"] + marshal.dumps(setup, 4))
    os.lseek(bundle, 0, os.SEEK_SET)
    os.dup2(bundle, 0)
    os.dup2(stream, 1)
    for fd in setup["join"]:
        os.set_inheritable(fd, True)
    if setup.get("probe"):
        os.write(stream, CONFINED)
    os.chdir("/")  # Or a relative PYTHONPATH would lead to the code's files.
    for python in image["pythons"]:
        try:
            os.execve(python, [python, *image["arguments"]], image["environment"])
        except OSError as error:
            failure = error
    raise failure
