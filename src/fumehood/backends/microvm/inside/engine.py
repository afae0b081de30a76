"""Starts the sandbox's own Docker engine, in the sandbox's root and under its limits."""

from __future__ import annotations

import _socket
import os
import select
import sys
import time

from ....shared import linux
from ....shared.linux import signal
from ...native import kernel
from . import layout
from .confine import Refused
from .layout import CGROUP, HOME, INERT, ROOT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_LOG = "/var/log/docker.log"
_STOP_SECONDS = 20
_CONTAINERD = "/run/containerd/containerd.sock"
# Left to start containerd, dockerd gives it 15 s, which a busy host can miss. So can these limits.
_CONTAINERD_SETTINGS = """\
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri"]
[timeouts]
"io.containerd.timeout.shim.cleanup" = "60s"
"io.containerd.timeout.shim.load" = "60s"
"io.containerd.timeout.shim.shutdown" = "60s"
"io.containerd.timeout.task.state" = "60s"
"""
_CERTIFICATES = f"{HOME}/.fumehood"
# The engine finds this before the real runc, for `docker run` and for each step of a build.
_RUNC = """#!/bin/sh
for word; do
    [ "$last" = --bundle ] && {python} /run/fumehood/trust.py "$word/config.json"
    last=$word
done
exec {runc} "$@"
"""
# Under /dev, which is a tmpfs, the mount point leaves no trace in an image that is being built.
_TRUST = f"""\
import json, os, sys
if os.path.exists("{_CERTIFICATES}/extra.pem") and os.path.getsize("{_CERTIFICATES}/extra.pem"):
    with open(sys.argv[1]) as file:
        spec = json.load(file)
    place = "/dev/fumehood"
    mount = {{"destination": place, "source": "{_CERTIFICATES}", "options": ["bind", "ro"]}}
    spec["mounts"].append({{**mount, "type": "bind"}})
    names = "SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT".split()
    ours = dict.fromkeys(names, place + "/bundle.pem")
    ours["NODE_EXTRA_CA_CERTS"] = place + "/extra.pem"
    env = spec["process"].setdefault("env", [])
    taken = {{pair.partition("=")[0] for pair in env}}
    env += [name + "=" + path for name, path in ours.items() if name not in taken]
    with open(sys.argv[1], "w") as file:
        json.dump(spec, file)
"""

_daemon: int | None = None


def prepare(user: tuple[int, int]) -> None:
    """Write in our own root, which lies under the sandbox's, so that a full disk is no obstacle."""
    if missing := [name for name in ("dockerd", "containerd", "runc", "sudo") if not _which(name)]:
        raise Refused(
            f"`docker` needs an image that has {', '.join(missing)};"
            " on Debian, install docker.io, iptables and sudo in it"
        )
    for folder in ("/var/lib/docker", "/var/lib/containerd", "/var/log", "/etc/sudoers.d"):
        os.makedirs(folder, exist_ok=True)
    rule = f"#{user[0]} ALL=(ALL:ALL) NOPASSWD:SETENV: ALL\nDefaults !env_reset\n"
    layout.replace_file("/etc/sudoers.d/fumehood", rule, 0o440)


def start(group: int, seconds: float) -> None:
    """Return once the engine answers.

    Only a first start can fail. After that the code may have broken the engine, or filled the
    disk, and its files must stay within reach.
    """
    data = layout.kept("docker")
    is_first = not os.listdir(data)
    try:
        _start(data, group, time.monotonic() + seconds)
    except OSError:
        if is_first:
            raise


def _start(data: str, group: int, deadline: float) -> None:
    global _daemon
    layout.show(data, f"{ROOT}/var/lib/docker")  # Overlays cannot go on ours.
    layout.show(layout.kept("containerd"), f"{ROOT}/var/lib/containerd")
    os.mkdir(own := f"{ROOT}/run/fumehood")
    runc = _RUNC.format(python=f"{sys.executable} -I -S", runc=_which("runc"))
    layout.replace_file(f"{own}/runc", runc, 0o755)
    layout.replace_file(f"{own}/trust.py", _TRUST)
    layout.replace_file(f"{own}/containerd.toml", _CONTAINERD_SETTINGS)
    os.makedirs(f"{CGROUP}/engine/daemon")

    _daemon = kernel.open_process(os.fork() or _become_daemon(group))
    while time.monotonic() < deadline and not select.select([_daemon], [], [], 0.1)[0]:
        if b" 200 " in (_reply(f"{ROOT}/run/docker.sock", b"GET /_ping HTTP/1.0\r\n\r\n") or b""):
            return
    words = linux.read_file(ROOT + _LOG).decode(errors="replace").strip().splitlines()
    late = " in time" * (time.monotonic() >= deadline)
    raise OSError(f"its Docker engine did not start{late}: {' '.join(words[-1:])[-600:]}")


def stop() -> None:
    """Let it stop its containers and write its records."""
    if _daemon is not None:
        linux.write_file(f"{CGROUP}/cgroup.freeze", "0")
        linux.libc["syscall"](424, _daemon, signal.SIGTERM, 0, 0)  # pidfd_send_signal
        select.select([_daemon], [], [], _STOP_SECONDS)


def _become_daemon(group: int) -> NoReturn:
    try:
        containerd, dockerd = str(_which("containerd")), str(_which("dockerd"))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # It sees only its own cgroup, so its containers stay under the sandbox's limits.
        linux.write_file(f"{CGROUP}/engine/cgroup.procs", "0")
        kernel.unshare(kernel.NEW_MOUNT | kernel.NEW_CGROUP)
        linux.write_file(f"{CGROUP}/engine/daemon/cgroup.procs", "0")
        layout.hand_down_controllers(f"{CGROUP}/engine")
        kernel.mount("proc", f"{ROOT}/proc", INERT)
        kernel.mount("sysfs", f"{ROOT}/sys", INERT)
        kernel.mount("cgroup2", f"{ROOT}/sys/fs/cgroup", INERT)
        kernel.mount("devpts", f"{ROOT}/dev/pts", 0, "ptmxmode=666")
        kernel.pivot_root(ROOT)
        os.setsid()
        log = os.open(_LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o644)
        for number, fd in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
            os.dup2(fd, number)
        linux.close_above(2)
        environment = {
            "PATH": f"/run/fumehood:{_search_path()}",
            "SSL_CERT_FILE": f"{_CERTIFICATES}/bundle.pem",
        }
        quiet = ("--log-level", "warn")
        words = [containerd, *quiet, "--config", "/run/fumehood/containerd.toml"]
        pid = os.posix_spawn(containerd, words, environment)
        while _reply(_CONTAINERD, b"") is None:  # It speaks first, once it serves.
            if os.waitpid(pid, os.WNOHANG)[0]:
                os._exit(1)
            time.sleep(0.1)
        words = [dockerd, *quiet, "--containerd", _CONTAINERD, "--group", str(group)]
        os.execve(dockerd, words, environment)
    except OSError as error:
        os.write(2, f"{error}\n".encode())
    finally:
        os._exit(1)


def _reply(path: str, request: bytes) -> bytes | None:
    client = _socket.socket(_socket.AF_UNIX)
    try:
        client.settimeout(5)
        client.connect(path)
        client.sendall(request)
        return client.recv(64)
    except OSError:
        return None
    finally:
        client.close()


def _search_path() -> str:
    """The image's, less the home folder that ends it."""
    return os.environ["PATH"].rpartition(":")[0] + ":/usr/local/sbin:/usr/sbin:/sbin"


def _which(name: str) -> str | None:
    paths = (f"{folder}/{name}" for folder in _search_path().split(":"))
    return next((path for path in paths if os.access(path, os.X_OK)), None)
