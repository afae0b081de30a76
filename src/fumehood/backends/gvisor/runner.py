"""The first process around one gVisor sandbox. It starts `runsc`, and carries out orders for it.

The guest's standard input is its bundle, its output is the stream, and its standard error is a
socket of ours. A restore gives the saved guest new ones, and the last tells it that it is a copy.
"""

from __future__ import annotations

import _socket
import json
import os
import resource
import select
from contextlib import suppress

from ..native import messages
from ..native.confine import JAILED_IMAGE, JAILED_PAGES, JAILED_ROOT, JAILED_RUNSC

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

MARKER_BYTES = 32
DONE, FAILED = "+", "runsc: "
"""The answer to an order that was carried out, and how the report of a failed start begins."""
_ID = "sandbox"
_RUNSC = (
    *(JAILED_RUNSC, "--root=/run", "--network=none"),
    "--ignore-cgroups",  # We are in the monitor's.
    "--overlay2=none",  # A writable root is the host's overlay, which names and snapshots keep.
    "--host-uds=none",
    "--host-fifo=none",
)
# For `guest/gvisor.py`, which gives them up. They have force only in gVisor's kernel.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in """
        CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP
        NET_BIND_SERVICE SYS_ADMIN SYS_CHROOT SYS_PTRACE
    """.split()  # noqa: SIM905
]


def serve(
    terms: dict[str, Any], guest: dict[str, Any], bundle: int, stream: int, monitor: _socket.socket
) -> NoReturn:
    """`guest` says how its Python starts. Our end of `stream` closes last, after any report."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, files[1:] * 2)
    with open("/run/config.json", "w") as file:
        json.dump(_spec(terms, guest, files), file)
    news, theirs = _socket.socketpair()
    start = ["run"]
    if terms["restores"]:
        marker = os.urandom(MARKER_BYTES // 2).hex()
        news.send(json.dumps({"marker": marker, "durable": False}).encode())
        os.write(stream, marker.encode())
        start = ["restore", f"--image-path={JAILED_IMAGE}"]

    # gVisor counts the cores that it may use as it starts, and shows the code that many.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, terms["cores"])
    start = ["--log=/run/start", "--log-format=json", *start, "--detach", "--bundle=/run"]
    started = _runsc(start, bundle, stream, theirs.fileno())
    theirs.close()
    _spread(cores)

    last_words = b""
    while True:
        if started and monitor in select.select([news, monitor], [], [])[0]:
            _obey(monitor)
        elif more := news.recv(4096):
            last_words = (last_words + more)[-2000:]
        else:
            said = _last_line(last_words)
            messages.send(monitor, said if started else FAILED + (_first_error() or said))
            os._exit(0)


def _spec(terms: dict[str, Any], guest: dict[str, Any], files: tuple[int, int]) -> dict[str, Any]:
    def bind(source: str, target: str, *options: str) -> dict[str, Any]:
        return {"type": "bind", "source": source, "destination": target, "options": options}

    size, hints = f"size={terms['volume_bytes']}", {}
    volume = {"type": "tmpfs", "source": "tmpfs", "destination": "/dev/shm", "options": [size]}
    if terms["volume_on_disk"]:  # With these hints, it is a tmpfs whose pages are in a file there.
        volume = bind(JAILED_PAGES, "/dev/shm")
        hints = {"source": JAILED_PAGES, "type": "tmpfs", "share": "container", "options": size}
    # Unlike the root, these are looked at anew for each call, since the host may change them.
    mounts = [
        bind(JAILED_ROOT + place, place, "rbind", "rw" if is_writable else "ro")
        for place, is_writable in terms["mounts"]
    ]
    return {
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": {"path": JAILED_ROOT},
        "mounts": [volume, *mounts],
        "annotations": {f"dev.gvisor.spec.mount.volume.{key}": it for key, it in hints.items()},
        "process": {
            "args": [guest["python"], *guest["arguments"]],
            "env": [f"{name}={value}" for name, value in guest["environment"].items()],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": files[0], "hard": files[1]}],
        },
        "linux": {"namespaces": [{"type": it} for it in ("pid", "mount", "ipc", "uts")]},
    }


def _obey(monitor: _socket.socket) -> None:
    """Answers with the cause of a failure, or `DONE`. A checkpoint comes with its folder."""
    order, folders = messages.receive(monitor)
    if order is None:
        os._exit(0)
    log = os.open("/run/log", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
    null = os.open(os.devnull, os.O_RDWR)
    try:
        for folder in folders:
            os.fchdir(folder)
        is_done = _runsc(order, null, null, log)
        first_line = os.pread(log, 1000, 0).partition(b"\n")[0]
        messages.send(monitor, DONE if is_done else _last_line(first_line))
    finally:
        os.chdir("/")
        for fd in (log, null, *folders):
            os.close(fd)


def _runsc(words: list[str], *streams: int) -> bool:
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)]
    try:
        pid = os.posix_spawn(JAILED_RUNSC, [*_RUNSC, *words, _ID], {}, file_actions=actions)
    except PermissionError:  # Root's sandboxes run as another user.
        os.write(streams[2], b"the sandbox's user may not run it, so `chmod a+rx` it")
        return False
    except OSError as error:
        os.write(streams[2], f"it is no static program ({error.strerror})".encode())
        return False
    return not os.waitpid(pid, 0)[1]


def _spread(cores: set[int]) -> None:
    """Let every thread use all of `cores` again, and so also those that it makes from now on."""
    done: set[str] = set()
    while threads := _threads() - done:
        done |= threads
        for thread in threads:
            with suppress(OSError):  # It has ended.
                os.sched_setaffinity(int(thread), cores)


def _threads() -> set[str]:
    found: set[str] = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            found.update(os.listdir(f"/proc/{pid}/task"))
    return found


def _first_error() -> str:
    """Of any of runsc's processes. The one that we start says only that another has gone."""
    with suppress(OSError, ValueError, KeyError), open("/run/start") as log:
        return str(json.JSONDecoder().raw_decode(log.read(1 << 16))[0]["msg"])[:1000]
    return ""


def _last_line(text: bytes) -> str:
    return text.decode(errors="replace").strip().rpartition("\n")[2]
