"""A Docker engine of the soak's own, which it may restart, and in which all is its to count."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from support import eventually

from soak import family

# One process holds the namespaces, so that after a crash the next engine finds the containers.
_HOLD = "ip link set lo up; mount -t tmpfs tmpfs /run; echo; exec cat"


class Engine:
    def __init__(self, folder):
        self.host = f"unix://{folder}/docker.sock"
        self.cgroup = folder.name
        self.strays = set()
        self._interrupted = set()
        self._folder = folder
        self._env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        settings = {
            "hosts": [self.host],
            "data-root": f"{folder}/data",
            "exec-root": f"{folder}/run",
            "pidfile": f"{folder}/docker.pid",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "cgroup-parent": f"/{self.cgroup}",
            "bridge": "none",
            "iptables": False,
        }
        (folder / "daemon.json").write_text(json.dumps(settings))

    def __enter__(self):
        self._namespaces = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._env,
        )
        assert self._namespaces.stdout.readline(), "cannot make namespaces for the engine"
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGTERM)
        self._namespaces.communicate()
        for path in self._cgroups("/*") + self._cgroups(""):
            with suppress(OSError):
                os.rmdir(path)

    def start(self):
        enter = ["nsenter", "--target", str(self._namespaces.pid), "--net", "--mount"]
        log = self._folder / "dockerd.log"
        with log.open("a") as output:
            self._daemon = subprocess.Popen(
                [*enter, "dockerd", "--config-file", self._folder / "daemon.json"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self._env,
            )
        while subprocess.run(
            self._command("version"), capture_output=True, env=self._env
        ).returncode:
            assert self._daemon.poll() is None, f"no engine: {log.read_text()[-2000:]}"
            time.sleep(0.3)

    def stop(self, number):
        """With SIGKILL its containerd dies too, and its containers run on."""
        helpers = [pid for pid in self.processes() if family.read(pid, "comm") == "containerd\n"]
        self._daemon.send_signal(number)
        self._daemon.wait(120)
        eventually(lambda: not any(family.read(pid, "comm") for pid in helpers), 120)
        self._interrupted |= {*self._shims().values(), *(it.name for it in self._cgroups("/*"))}

    def remove_strays(self):
        """An engine that stops while it starts a container forgets that container's shim or cgroup.

        No client can see or remove those. One in which a guest runs stays, and counts as a leak.
        """
        known = self.docker("ps", "--all", "--quiet", "--no-trunc").split()
        for container in self._interrupted.difference(known):
            shims = [pid for pid, its in self._shims().items() if its == container]
            below = [pid for shim in shims for pid in family.below(shim)]
            if any("python" in family.read(pid, "comm") for pid in below):
                continue
            if shims or self._cgroups(f"/{container}"):
                self.strays.add(container)
            family.kill(shims + below)
            for path in self._cgroups(f"/{container}"):
                with suppress(OSError):
                    os.rmdir(path)

    def _shims(self):
        words = {pid: family.read(pid, "cmdline").split("\0") for pid in family.below(os.getppid())}
        shims = {pid: it for pid, it in words.items() if "containerd-shim" in it[0] and "-id" in it}
        return {pid: it[it.index("-id") + 1] for pid, it in shims.items()}

    def _cgroups(self, below):
        top = Path("/sys/fs/cgroup")
        return [*top.glob(f"{self.cgroup}{below}/"), *top.glob(f"*/{self.cgroup}{below}/")]

    def processes(self):
        """Its own, without those of its containers."""
        children = [pid for pid, parent in family.parents().items() if parent == self._daemon.pid]
        helpers = [pid for pid in children if family.read(pid, "comm") == "containerd\n"]
        return [self._namespaces.pid, self._daemon.pid, *helpers]

    def copy_in(self, image):
        """From the engine that the environment names, since this one can reach no registry."""
        with subprocess.Popen(["docker", "save", image], stdout=subprocess.PIPE) as source:
            self.docker("load", stdin=source.stdout)

    def docker(self, *arguments, stdin=None):
        command = self._command(*arguments)
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, env=self._env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _command(self, *arguments):
        return ["docker", "--host", self.host, *arguments]
