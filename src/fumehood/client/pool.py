"""`AsyncPool` and its blocking twin: fresh sandboxes made ahead, each used once."""

import asyncio
import dataclasses
import sys
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from types import EllipsisType
from typing import Any, Literal, Self, Unpack

from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.background import blocking, call
from fumehood.client.blocking import Sandbox
from fumehood.client.commands import Data, Script, prepare, prepare_files
from fumehood.client.grading import Grade, judge, prepare_pair
from fumehood.client.handle import Handle
from fumehood.client.supply import Supply
from fumehood.errors import ConfigError, FumehoodError, SandboxGone
from fumehood.options import OptionKeywords, resolve, values
from fumehood.options.values import quoted, suggestion
from fumehood.result import Result

_parse_size = values.count(1, 1024)


@dataclasses.dataclass(frozen=True)
class Job:
    """One piece of code for `Pool.map`. Without a `timeout` it has the pool's; None lifts it."""

    code: str | bytes
    _: dataclasses.KW_ONLY
    language: str = "python"
    stdin: Data | None = None
    files: Mapping[str, Data] | None = None
    timeout: float | str | EllipsisType | None = ...
    tenant: str | int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class FailedJob(Result):
    """Stands in the results for a job that fumehood itself could not run to its end."""

    failure: FumehoodError | OSError
    """What `Pool.run` would have raised. An `OSError` is about one of the job's files."""
    exit_code: int = 125
    status: Literal["failed"] = "failed"  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"FailedJob({self.failure!r})"


JobLike = Job | str | Mapping[str, Any]


class Batch:
    """Runs jobs as they are added, `width` at a time, so a generator is never read far ahead."""

    def __init__(
        self,
        run: Callable[[Job], Awaitable[Result]],
        width: int,
        advance: Callable[[], None],
        check_usable: Callable[[], None],
    ) -> None:
        self._run = run
        self._width = width
        self._advance = advance
        self._check_usable = check_usable
        self._added = 0
        self._running: set[asyncio.Task[None]] = set()
        self._results: dict[int, Result] = {}

    async def add(self, job: JobLike) -> None:
        """Start `job`, and return when there is room for another."""
        self._check_usable()
        self._running.add(asyncio.create_task(self._settle(self._added, job)))
        self._added += 1
        await self._drain_to(self._width - 1)

    async def results(self) -> list[Result]:
        await self._drain_to(0)
        self._check_usable()
        return [self._results[index] for index in range(self._added)]

    async def abandon(self) -> None:
        """Stop whatever is still running."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _drain_to(self, most: int) -> None:
        while len(self._running) > most:
            done, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                self._running.remove(task)
                task.result()

    async def _settle(self, index: int, job: JobLike) -> None:
        try:
            self._results[index] = await self._run(_as_job(job))
        except (FumehoodError, OSError) as error:
            # Its traceback would keep the job's files in memory until the batch ends.
            self._results[index] = FailedJob(
                failure=error.with_traceback(None),
                stderr_bytes=f"fumehood: {error}\n".encode(errors="replace"),
            )
        self._advance()


def _as_job(job: object) -> Job:
    if isinstance(job, Job):
        return job
    if isinstance(job, str):
        return Job(job)
    if not isinstance(job, Mapping):
        raise ConfigError(f"a job must be a Job, a str or a dict, not {type(job).__name__}")
    keys = [field.name for field in dataclasses.fields(Job)]
    for key in job:
        if key not in keys:
            remedy = suggestion(str(key), keys) or f"the keys are {', '.join(keys)}"
            raise ConfigError(f"a job has the unknown key {quoted(key)}; {remedy}")
    if "code" not in job:
        raise ConfigError("a job has no code; give it a 'code' key")
    return Job(**job)


def check_jobs(jobs: object) -> None:
    # A str or a dict can be iterated too, which would run each letter or key.
    if isinstance(jobs, str | bytes | Mapping) or not isinstance(jobs, Iterable):
        raise ConfigError(
            f"jobs must be a list or another iterable, not {type(jobs).__name__}; "
            "use run() for a single job"
        )


@contextmanager
def progress_bar(jobs: object, wanted: bool | None) -> Iterator[Callable[[], None]]:
    """Yield a function to call as each job ends. By default, the bar shows only on a terminal."""
    if wanted is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    if not wanted:
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "jobs",
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=len(jobs) if isinstance(jobs, Sized) else None)
        yield lambda: bar.advance(task)


class AsyncPool:
    """Keeps up to `size` sandboxes with the given options. Calls past `size` wait their turn.

    Start it with `async with`, or with `await pool.start()`.
    """

    def __init__(self, size: int = 4, **options: Unpack[OptionKeywords]) -> None:
        with values.called("size"):
            self.size = _parse_size(size)
        # The pool is its own supply of spares, and more would live beyond `size`.
        self.options = dataclasses.replace(resolve(options), spares=0)
        self._supply = Supply(self.size, self.options)
        self._pairing = asyncio.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def start(self) -> Self:
        """Fill the pool. Raises as `AsyncSandbox` would if no sandbox can be made."""
        if self._loop is None and not self._supply.closed:
            self._loop = asyncio.get_running_loop()
            try:
                await self._supply.fill()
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

    async def grade(
        self,
        solution: str | bytes,
        tests: str | bytes,
        entry_points: Iterable[str] | None = None,
        *,
        timeout: float | str | EllipsisType | None = ...,
        tenant: str | int | None = None,
    ) -> Grade:
        """As `fumehood.grade`, in two of the pool's sandboxes."""
        self._check_usable()
        if self.size < 2:
            raise ConfigError("a grade takes two sandboxes; give the pool a `size` of 2 or more")
        seconds = self.options.timeout if timeout is ... else timeout
        pair = prepare_pair(solution, tests, entry_points, self.options, seconds)
        with ExitStack() as loans:
            async with self._pairing:  # Or each caller could hold one, and wait for a second.
                first = await self._supply.take(tenant, briefly=False)
                loans.callback(self._supply.give_back, first)
                second = await self._supply.take(tenant, briefly=True)
                loans.callback(self._supply.give_back, second)
            return await judge(pair, first, second)

    @asynccontextmanager
    async def sandbox(self, *, tenant: str | int | None = None) -> AsyncIterator[AsyncSandbox]:
        """Borrow a fresh sandbox for a block. It is destroyed afterwards."""
        self._check_usable()
        box = await self._supply.take(tenant, briefly=False)
        try:
            yield box.as_a(AsyncSandbox)
        except BaseException as error:
            await box.rescue(error)
            raise
        finally:
            self._supply.give_back(box)
            # Lets the close begin, so that the sandbox refuses any call after the block.
            await asyncio.sleep(0)

    async def close(self) -> None:
        """Destroy every sandbox, those in use too. A second call is harmless."""
        if self._loop in (None, asyncio.get_running_loop()):
            await self._supply.close()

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
        box = await self._supply.take(job.tenant, briefly=True)
        try:
            return await box.execute(launch, contents)
        finally:
            self._supply.give_back(box)

    def _check_usable(self) -> None:
        self._supply.check_open()
        if self._loop is None:
            raise ConfigError("the pool has not started; use `async with`, or `await pool.start()`")
        if self._loop is not asyncio.get_running_loop():
            raise SandboxGone("the pool belongs to another event loop or process; make one here")


class Pool:
    """Keeps up to `size` sandboxes with the given options. Calls past `size` wait their turn.

    It is full when the constructor returns, and any number of threads may share it.
    """

    def __init__(self, size: int = 4, **options: Unpack[OptionKeywords]) -> None:
        self._async = AsyncPool(size, **options)
        self.size = self._async.size
        self.options = self._async.options
        try:
            call(self._async.start())
        except BaseException:
            self.close()
            raise

    run = blocking(AsyncPool.run)
    grade = blocking(AsyncPool.grade)
    close = blocking(AsyncPool.close)

    def map(self, jobs: Iterable[JobLike], *, progress: bool | None = None) -> list[Result]:
        """Run each job in a fresh sandbox, and return the results in the order of the jobs.

        A job is a `Job`, a dict of its fields, or Python code. One that fumehood cannot run gives
        a `FailedJob`, and the rest go on. By default, a progress bar shows on a terminal.
        """
        check_jobs(jobs)
        with progress_bar(jobs, progress) as advance:
            batch = Batch(self._async._run, self.size, advance, self._async._check_usable)
            try:
                # In the caller's thread: a generator may be slow, or tied to it as a cursor is.
                for job in jobs:
                    call(batch.add(job))
                return call(batch.results())
            finally:
                call(batch.abandon())

    @contextmanager
    def sandbox(self, *, tenant: str | int | None = None) -> Iterator[Sandbox]:
        """Borrow a fresh sandbox for a block. It is destroyed afterwards."""
        # The stack holds the loan even if Ctrl-C comes just as it is granted.
        loan = AsyncExitStack()
        try:
            lending = self._async.sandbox(tenant=tenant)
            box = Handle.of(call(loan.enter_async_context(lending)))
            try:
                yield box.as_a(Sandbox)
            except BaseException as error:
                call(box.rescue(error))
                raise
        finally:
            call(loan.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
