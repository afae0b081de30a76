"""The machine's first process. It gets ready, which is when a machine is saved, and awaits orders.

Orders and answers are lines of JSON on a port of their own, which the sandbox never has.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import struct
import sys
import time

from ....guest import main as guest
from ....shared import linux
from ....shared.linux import signal
from ...native import kernel
from . import confine, engine, layout
from .layout import CGROUP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_RESTART = 0x1234567  # QEMU exits instead.


class Init:
    """Carries out the host's orders, as root in the machine."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.guest: int | None = None
        self._docker: bool = setup["docker"]
        self._stream = os.open(os.environ.pop("FUMEHOOD_STREAM"), os.O_RDWR)
        self._their_news, self._news = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if os.path.exists(layout.FALLBACK_PYTHON):
            sys.executable = layout.FALLBACK_PYTHON
        layout.prepare_machine(self._docker)
        own = ("network", "files", "interpreters", "machine")
        self._failed = guest.prepare(setup["preload"], own)

    def start(self, order: dict[str, Any]) -> None:
        self.wake(order)
        terms = order["terms"]
        agent = terms["agent_user"] or terms.get("account")
        user = confine.add_agent(agent) if agent else confine.find_user(terms["user"])
        home = f"/home/{agent}" if agent else layout.HOME
        if self._docker:
            engine.prepare(user)
        layout.build_root(terms | {"seeded": order["seeded"]}, user, home)
        if self._docker:
            engine.start(user[1], order["engine_seconds"])
        guest_cgroup, code_cgroup = layout.make_cgroups(terms)
        kernel.unshare(kernel.NEW_PID)
        pid = os.fork()
        if pid == 0:
            try:
                linux.write_file(guest_cgroup, "0")
                setup = {
                    "join": [os.open(code_cgroup, os.O_WRONLY)],
                    "read_cgroup": True,
                    "home": home,
                    "news": self._their_news,
                    "durable": order["durable"],
                    **confine.enter_sandbox(
                        terms, user, bytes.fromhex(order["seccomp"]), order["sudo"]
                    ),
                }
                guest.silence(0, 1)
                guest.serve(self._stream, self._stream, setup, self._failed)
            except Exception as error:
                os.write(2, f"fumehood: {error!r}\n".encode())
            finally:
                os._exit(1)
        os.close(self._stream)
        self.guest = kernel.open_process(pid)

    def hold(self, order: dict[str, Any]) -> dict[str, int]:
        """Freeze the sandbox, so that none of it runs again before `wake`."""
        linux.write_file(f"{CGROUP}/cgroup.freeze", "1")
        os.sync()
        return self.usage(order)

    def wake(self, order: dict[str, Any]) -> None:
        time.clock_settime(time.CLOCK_REALTIME, order["time"])
        seed = bytes.fromhex(order["seed"])
        pool = os.open("/dev/urandom", os.O_WRONLY)
        fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(pool, _RESEED)
        os.close(pool)
        if "marker" in order:
            news = {"marker": order["marker"], "durable": order["durable"]}
            os.write(self._news, json.dumps(news).encode())
        if self.guest is not None:
            linux.write_file(f"{CGROUP}/cgroup.freeze", "0")

    def usage(self, order: dict[str, Any]) -> dict[str, int]:
        files = {"memory": "memory.current", "processes": "pids.current"}
        return {name: int(linux.read_file(f"{CGROUP}/{file}")) for name, file in files.items()}

    def stop(self, order: dict[str, Any]) -> NoReturn:
        if self._docker and order.get("gently"):
            engine.stop()
        linux.libc.kill(-1, signal.SIGKILL)
        os.sync()
        linux.libc.reboot(_RESTART)
        os._exit(1)


def main(setup: dict[str, Any]) -> NoReturn:
    init = Init(setup)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps for us.
    _answer({})
    unread = b""
    while True:
        if 0 not in select.select([0] if init.guest is None else [0, init.guest], [], [])[0]:
            starved = linux.read_counter(f"{CGROUP}/guest/memory.events", b"oom_kill")
            os.write(2, b"fumehood: out of memory\n" if starved else b"fumehood: the guest ended\n")
            init.stop({})
        # With no more to read, the owner has gone.
        *lines, unread = (unread + (os.read(0, 65536) or init.stop({}))).split(b"\n")
        for order in map(json.loads, lines):
            try:
                answer = getattr(init, order["op"])(order) or {}
            except (OSError, confine.Refused) as error:
                answer = {"error": str(error), "refused": isinstance(error, confine.Refused)}
            _answer({**answer, "id": order["id"]})


def _answer(message: dict[str, Any]) -> None:
    os.write(0, json.dumps(message).encode() + b"\n")
