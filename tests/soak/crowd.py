"""Runs jobs side by side, and judges how each one ends."""

import asyncio
import math
import random
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import fumehood
from soak import apis, canaries, jobs

_HANG_SECONDS = 300
_SPAN = {"native": 0.3, "docker": 4}


class Crowd:
    def __init__(self, backend, seed, width, is_layered=False):
        self.backend, self.seed, self.width, self.is_layered = backend, seed, width, is_layered
        self.shares = jobs.SHARES | (jobs.LAYERED if is_layered else {})
        self.options = {"backend": backend, "timeout": 120}
        self.outcomes = Counter()
        self.failures = []
        self.done = 0
        self.deadline = math.inf
        self._next = 0
        self._gvisor_turn = asyncio.Lock()
        self._faults_begun = self._faults_ended = 0

    @property
    def is_late(self):
        return time.monotonic() > self.deadline

    @contextmanager
    def breaking(self):
        """Jobs that overlap this block may lose their sandbox. No other job may."""
        self._faults_begun += 1
        try:
            yield
        finally:
            self._faults_ended += 1

    async def work(self, kinds, *, pause=None):
        """Do one job of each of `kinds`. `pause` is awaited after a job has lost its sandbox."""
        queue = iter(kinds)

        async def worker(threads):
            for kind in queue:
                if self.is_late:
                    break
                if not await self._judge(kind, threads) and pause:
                    await pause()

        with ThreadPoolExecutor(self.width * 2) as threads:
            await asyncio.gather(*(worker(threads) for _ in range(self.width)))

    def mix(self, count):
        chance = random.Random(f"{self.seed} mix")
        return chance.choices(list(self.shares), list(self.shares.values()), k=count)

    def fail(self, what):
        self.failures.append(what)
        print(f"FAILED {what}", flush=True)

    async def _judge(self, kind, threads):
        number, self._next = self._next, self._next + 1
        # A job's choices depend on the seed and its number, and not on how the jobs interleave.
        chance = random.Random(f"{self.seed} {number}")
        api = chance.choice([apis.Async(), apis.Blocking(threads)])
        token, span = canaries.token(chance), _SPAN[self.backend]
        job = jobs.Job(chance, api, self.options, token, span, self._gvisor_turn)
        calm_since = self._faults_ended
        outcome = "right"
        try:
            async with asyncio.timeout(_HANG_SECONDS):
                await kind(job)
        except Exception as error:
            is_loss = isinstance(error, fumehood.SandboxGone | fumehood.BackendUnavailable)
            if is_loss and self._faults_begun > calm_since:
                outcome = type(error).__name__
            else:
                outcome = "failed"
                where = f"job {number} ({kind.__name__}, {type(api).__name__})"
                self.fail(f"{where}:\n{traceback.format_exc()}")
        self.outcomes[kind.__name__, outcome] += 1
        self.done += 1
        return outcome == "right"
