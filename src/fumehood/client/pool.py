"""`AsyncPool`: fresh sandboxes made ahead, each used once."""

import asyncio
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from types import EllipsisType
from typing import Self, Unpack

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.batch import Batch, Job, JobLike, check_jobs, progress_bar
from fumehood.client.commands import Data, Script, prepare, prepare_files
from fumehood.client.stock import Stock
from fumehood.errors import ConfigError, SandboxGone
from fumehood.options import OptionKeywords, resolve, values
from fumehood.result import Result

_parse_size = values.count(1, 1024)


class AsyncPool:
    """Keeps up to `size` sandboxes with the given options. Calls past `size` wait their turn.

    Start it with `async with`, or with `await pool.start()`.
    """

    def __init__(self, size: int = 4, **options: Unpack[OptionKeywords]) -> None:
        try:
            self.size = _parse_size(size)
        except ValueError as error:
            raise ConfigError(f"size {error}") from None
        # The pool is its own supply of spares, and more would live beyond `size`.
        self.options = dataclasses.replace(resolve(options), spares=0)
        self._stock = Stock(self.size, self.options)
        self._loop: asyncio.AbstractEventLoop | None = None

    async def start(self) -> Self:
        """Fill the pool. Raises as `AsyncSandbox` would if no sandbox can be made."""
        if self._loop is None and not self._stock.closed:
            self._loop = asyncio.get_running_loop()
            try:
                await self._stock.fill()
            except BaseException:
                await self.close()
                raise
        self._check_usable()
        return self

    async def run(
        self,
        code: str | bytes,
        *,
        language: str = "python",
        stdin: Data | None = None,
        files: Mapping[str, Data] | None = None,
        timeout: float | str | EllipsisType | None = ...,
        tenant: str | int | None = None,
    ) -> Result:
        """Run `code` in a fresh sandbox. The wait for one does not count against `timeout`."""
        return await self._run(
            Job(code, language=language, stdin=stdin, files=files, timeout=timeout, tenant=tenant)
        )

    async def map(
        self, jobs: Iterable[JobLike] | AsyncIterable[JobLike], *, progress: bool | None = None
    ) -> list[Result]:
        """Run each job in a fresh sandbox, and return the results in the order of the jobs.

        A job is a `Job`, a dict of its fields, or Python code. One that fumehood cannot run gives
        a `FailedJob`, and the rest go on. By default, a progress bar shows on a terminal.
        """
        if not isinstance(jobs, AsyncIterable):
            check_jobs(jobs)
        self._check_usable()
        with progress_bar(jobs, progress) as advance:
            batch = Batch(self._run, self.size, advance, self._check_usable)
            try:
                if isinstance(jobs, AsyncIterable):
                    async for job in jobs:
                        await batch.add(job)
                else:
                    for job in jobs:
                        await batch.add(job)
                return await batch.results()
            finally:
                await batch.abandon()

    @asynccontextmanager
    async def sandbox(self, *, tenant: str | int | None = None) -> AsyncIterator[AsyncSandbox]:
        """Borrow a fresh sandbox for a block. It is destroyed afterwards."""
        self._check_usable()
        box = await self._stock.take(tenant, briefly=False)
        try:
            yield box
        except BaseException as error:
            await box._rescue(error)
            raise
        finally:
            self._stock.give_back(box)
            # Lets the close begin, so that the sandbox refuses any call after the block.
            await asyncio.sleep(0)

    async def close(self) -> None:
        """Destroy every sandbox, those in use too. A second call is harmless."""
        if self._loop in (None, asyncio.get_running_loop()):
            await self._stock.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, job: Job) -> Result:
        self._check_usable()
        # Checked first, so that a malformed job uses up no sandbox.
        launch = prepare(
            Script(job.code, job.language),
            stdin=b"" if job.stdin is None else job.stdin,
            timeout=self.options.timeout if job.timeout is ... else job.timeout,
        )
        contents = prepare_files(job.files, self.options.max_file)
        box = await self._stock.take(job.tenant, briefly=True)
        try:
            return await box._execute(launch, contents)
        finally:
            self._stock.give_back(box)

    def _check_usable(self) -> None:
        self._stock.check_open()
        if self._loop is None:
            raise ConfigError("the pool has not started; use `async with`, or `await pool.start()`")
        if self._loop is not asyncio.get_running_loop():
            raise SandboxGone("the pool belongs to another event loop or process; make one here")
