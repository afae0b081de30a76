"""Starts the guard of a container's volumes, where this process can see them and freeze it."""

import marshal
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from fumehood.backends.disk.watch import Watch
from fumehood.backends.docker.plan import Plan
from fumehood.backends.native import cgroups
from fumehood.backends.native.kernel import open_process
from fumehood.errors import BackendUnavailable

_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../../.."))
_PROGRAM = (
    "import marshal, sys; sys.path.append(sys.argv[1]);"
    " from fumehood.backends.disk.guard import Guard;"
    " Guard(marshal.loads(bytes.fromhex(sys.argv[2])), 0, int(sys.argv[3])).run()"
)


def start_guard(plan: Plan, container: Mapping[str, Any]) -> Watch | None:
    """`container` is what the engine says of it, once it runs."""
    pid = container["State"]["Pid"]
    folders = [it["Source"] for it in container["Mounts"] if it["Destination"] in plan.volumes]
    freezer = _freezer_of(pid, container["Id"])
    if not freezer or not all(os.access(it, os.R_OK) for it in folders):
        return None
    terms = {
        "cap": plan.options.disk,
        "cpus": plan.options.cpus,
        "folders": folders,
        "freezer": freezer,
        "pid": pid,
        "sees_code": plan.on_host_kernel,
    }
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    try:
        with theirs, open(open_process(pid), "rb", buffering=0) as first:
            words = [_PACKAGE_PARENT, marshal.dumps(terms).hex(), str(first.fileno())]
            guard = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *words],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[first.fileno()],
                cwd="/",
                start_new_session=True,  # Ctrl-Z stops the owner, but not the code.
            )
    except OSError as error:
        ours.close()
        if isinstance(error, ProcessLookupError):
            return None  # The first read of its stream shows why.
        raise BackendUnavailable(
            f"cannot start the guard of `disk`: {error.strerror}; try again"
        ) from error
    threading.Thread(target=guard.wait, name="fumehood-guard", daemon=True).start()
    return Watch(ours, sees_code=plan.on_host_kernel)


def _freezer_of(pid: int, container: str) -> str | None:
    """The container's id in its cgroup's name shows that the engine's pids are ours too."""
    for _, _, folder, controllers in sorted(cgroups.of_process(pid)):  # Version 1 first.
        if container in folder and controllers in (["freezer"], [""]):
            return folder if os.access(folder, os.W_OK) else None
    return None
