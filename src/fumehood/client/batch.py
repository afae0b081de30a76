"""The jobs of one `Pool.map`: what a job is, and how many are under way at once."""

import asyncio
import dataclasses
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, Literal

from fumehood.client.commands import Data
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options.values import quoted, suggestion
from fumehood.result import Result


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
