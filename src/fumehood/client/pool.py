"""`AsyncPool` and its blocking twin: fresh sandboxes made ahead, each used once."""

import asyncio
import copy
import dataclasses
import logging
import sys
import time
from collections import deque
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
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import EllipsisType
from typing import Any, Literal, Self, Unpack

from fumehood.client import endpoints
from fumehood.client.asynchronous import AsyncSandbox
from fumehood.client.background import blocking, call
from fumehood.client.blocking import Sandbox
from fumehood.client.commands import Data, Script, prepare, prepare_files
from fumehood.client.handle import Handle
from fumehood.errors import BackendUnavailable, ConfigError, FumehoodError, SandboxGone
from fumehood.options import OptionKeywords, Options, parse_option, resolve, values
from fumehood.options.values import quoted, suggestion
from fumehood.result import Result

_parse_size = values.count(1, 1024)
_FIRST_RETRY_SECONDS = 0.1
_SLOWEST_RETRY_SECONDS = 5.0
# Callers sit out a hiccup of the engine this long. After that they get its error, at once.
_PATIENCE_SECONDS = 3.0
_INSPECTION_SECONDS = 0.5

_log = logging.getLogger("fumehood")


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


class Supply:
    """Keeps a pool's sandboxes made ahead.

    Each of `size` tasks is one slot, and goes round: start a sandbox, wait until it has been used
    or has died, close it. So no more than `size` ever live, none is used twice, and callers wait
    for neither a start nor a close while another slot has one ready.
    """

    def __init__(self, size: int, options: Options) -> None:
        self._size = size
        self._options = options
        self._ready: deque[Handle] = deque()
        self._finished_with: dict[Handle, asyncio.Event] = {}
        self._ending_soon: set[Handle] = set()
        self._tasks: list[asyncio.Task[None]] = []
        # The rest hold a sandbox, and must be left to close it.
        self._cancellable: set[asyncio.Task[None] | None] = set()
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()
        self._failing_since: float | None = None
        self._outage: FumehoodError | None = None
        self.closed = False

    async def fill(self) -> None:
        """Start every slot. If the first sandbox cannot be made, raise why."""
        if self._options.audit:
            from fumehood.audit.recorder import Recorder

            Recorder(self._options).check()
        first = await Handle(self._options, ahead=True).start()
        if self.closed:
            await first.close()
        self.check_open()
        self._offer(first)
        self._tasks.append(asyncio.create_task(self._keep_slot(first)))
        for work in (self._inspect(), *(self._keep_slot() for _ in range(self._size - 1))):
            self._tasks.append(asyncio.create_task(work))
        async with self._queue:
            while len(self._ready) < self._size and self._failing_since is None:
                await self._wait_for_change()

    async def take(self, tenant: object, *, briefly: bool) -> Handle:
        """A fresh sandbox, in turn. `briefly` says that it comes back whatever other callers do."""
        name = None if tenant is None else parse_option("tenant", tenant)
        if name and self._options.backend in endpoints.ELSEWHERE:
            raise ConfigError(
                "a server's sandboxes are charged as they are made, so a job cannot have a"
                " `tenant`; give it to the pool"
            )
        async with self._queue:
            while True:
                self._drop_the_dead()
                if self._ready:
                    box = self._ready.popleft()
                    try:
                        if not box.proxy:  # Another process charged and recorded it as it began.
                            await box.started().hand_over(name)
                    except BaseException:
                        self._ready.appendleft(box)  # It is still fresh.
                        raise
                    if briefly:
                        self._ending_soon.add(box)
                    return box
                # An engine with room for only some of the slots still serves everyone.
                if self._outage and not self._ending_soon:
                    raise copy.copy(self._outage)
                await self._wait_for_change()

    def give_back(self, box: Handle) -> None:
        box.held().release()
        if finished := self._finished_with.get(box):
            finished.set()

    def check_open(self) -> None:
        if self.closed:
            raise SandboxGone("the pool is closed; make a new one")

    async def close(self) -> None:
        """End every sandbox, those in use too. If this is cancelled, they still end."""
        if not self.closed:
            self.closed = True
            self._outage = None
            self._ready.clear()
            self._changed.set()
            for finished in self._finished_with.values():
                finished.set()
            for task in self._tasks:
                if task in self._cancellable:
                    task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _wait_for_change(self) -> None:
        self.check_open()
        self._changed.clear()
        await self._changed.wait()
        self.check_open()

    async def _keep_slot(self, box: Handle | None = None) -> None:
        while box := box or await self._refill():
            try:
                await self._finished_with[box].wait()
            finally:
                del self._finished_with[box]
                try:
                    await box.close()
                except Exception:
                    _log.exception("could not remove a pool's sandbox; run `fumehood gc`")
            if box in self._ending_soon:
                self._ending_soon.remove(box)
                # Its slot is free again, so the outage may be over.
                self._failing_since = self._outage = None
            box = None

    async def _refill(self) -> Handle | None:
        """Offer a new sandbox, however many tries it takes. None once the pool is closed."""
        pause = _FIRST_RETRY_SECONDS
        self._cancellable.add(asyncio.current_task())
        try:
            while not self.closed:
                try:
                    box = await Handle(self._options, ahead=True).start()
                except Exception as error:
                    self._note_failure(error)
                else:
                    self._offer(box)
                    return box
                if not self.closed:
                    await asyncio.sleep(pause)
                pause = min(pause * 2, _SLOWEST_RETRY_SECONDS)
            return None
        finally:
            self._cancellable.remove(asyncio.current_task())

    def _offer(self, box: Handle) -> None:
        self._finished_with[box] = asyncio.Event()
        self._failing_since = self._outage = None
        if self.closed:
            self.give_back(box)
        else:
            self._ready.append(box)
            self._changed.set()

    def _note_failure(self, error: Exception) -> None:
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since >= _PATIENCE_SECONDS:
            self._outage = (
                error
                if isinstance(error, FumehoodError)
                else BackendUnavailable(f"cannot start a sandbox: {error!r}; see `fumehood doctor`")
            )
        self._changed.set()

    async def _inspect(self) -> None:
        self._cancellable.add(asyncio.current_task())
        while not self.closed:
            await asyncio.sleep(_INSPECTION_SECONDS)
            self._drop_the_dead()

    def _drop_the_dead(self) -> None:
        for box in [box for box in self._ready if not box.alive]:
            self._ready.remove(box)
            self.give_back(box)
