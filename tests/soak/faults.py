"""What goes wrong on purpose while the jobs run."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from contextlib import suppress

from support import eventually, is_running

import fumehood
from soak import family


class Faults:
    def __init__(self, crowd, engine):
        self.owners = [os.getpid()]
        """Each process that has owned sandboxes."""
        self.struck = []
        self.engine_is_up = asyncio.Event()
        self.engine_is_up.set()
        self._crowd, self._engine = crowd, engine
        self._chance = random.Random(f"{crowd.seed} faults")

    async def strike_during(self, runs):
        """Each kind at least once, spread over the next `runs` jobs."""
        if self._engine:
            kinds = [self.engine_restart, self.engine_crash] + [self.killed_owner] * (runs // 50)
        else:
            kinds = [self.killed_zygote, self.killed_monitor] * (1 + runs // 2000)
            kinds += [self.killed_owner] * (runs // 400)
        kinds.append(self.killed_owner)
        self._chance.shuffle(kinds)
        first = self._crowd.done
        for index, kind in enumerate(kinds):
            due = first + runs * 0.9 * (index + self._chance.uniform(0.2, 0.8)) / len(kinds)
            while self._crowd.done < due:
                if self._crowd.is_late:
                    return
                await asyncio.sleep(0.05)
            await kind()
            self.struck.append(kind.__name__)

    async def killed_zygote(self):
        await self._kill_helper(_zygotes)

    async def killed_monitor(self):
        await self._kill_helper(lambda monitor, _: [monitor])

    async def engine_restart(self):
        await self._restart(signal.SIGTERM)

    async def engine_crash(self):
        await self._restart(signal.SIGKILL)

    async def killed_owner(self):
        number = self._chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        delay = self._chance.uniform(0, 1)
        with self._start_owner(200) as owner:
            await asyncio.to_thread(owner.stdout.readline)
            await asyncio.sleep(delay)
            owner.send_signal(number)
            output = (await asyncio.to_thread(owner.communicate))[0]
        if owner.returncode != -number or output:
            self._crowd.fail(f"an owner ended with {owner.returncode} and said {output}")

    async def next_owner(self):
        """A process's first sandbox removes what dead owners and a stopped engine have left."""
        with self._start_owner(0) as owner:
            await asyncio.to_thread(owner.communicate)

    def _start_owner(self, runs):
        seed = str(self._chance.getrandbits(32))
        command = [sys.executable, "-m", "soak.owner", self._crowd.backend, seed, str(runs)]
        command += ["layered"] * self._crowd.is_layered
        owner = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0)
        self.owners.append(owner.pid)
        return owner

    async def _kill_helper(self, choose):
        # Its own sandbox shows that the fault struck, and keeps a monitor there to be killed.
        box = await fumehood.AsyncSandbox(**self._crowd.options).start()
        with self._crowd.breaking():
            table = family.parents()
            monitors = [
                pid
                for pid, parent in table.items()
                if parent == os.getpid() and "native.monitor" in family.read(pid, "cmdline")
            ]
            zygotes = [pid for monitor in monitors for pid in _zygotes(monitor, table)]
            family.kill(pid for monitor in monitors for pid in choose(monitor, table))
            await self._see_lost(box)
            await asyncio.to_thread(eventually, lambda: not any(map(is_running, zygotes)), 120)

    async def _restart(self, number):
        box = await fumehood.AsyncSandbox(**self._crowd.options).start()
        with self._crowd.breaking():
            self.engine_is_up.clear()
            await asyncio.to_thread(self._engine.stop, number)
            await asyncio.to_thread(self._engine.start)
            self.engine_is_up.set()
            await self._see_lost(box)

    async def _see_lost(self, box):
        with suppress(fumehood.SandboxGone):
            self._crowd.fail(f"a sandbox outlived a fault: {await box.exec('sleep 100')}")
        await box.close()


def _zygotes(monitor, table):
    """The first process of a PID namespace that is one level below the monitor's."""
    depth = len(_pids_of(monitor)) + 1
    levels = {pid: _pids_of(pid) for pid in family.below(monitor, table)}
    return [pid for pid, pids in levels.items() if len(pids) == depth and pids[-1] == "1"]


def _pids_of(pid):
    return family.read(pid, "status").partition("NSpid:")[2].partition("\n")[0].split()
