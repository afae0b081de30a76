"""`Pool`: the blocking twin of `AsyncPool`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from types import EllipsisType
from typing import Self, Unpack

from fumehood.client.background import call
from fumehood.client.batch import Batch, JobLike, check_jobs, progress_bar
from fumehood.client.blocking import Sandbox
from fumehood.client.commands import Data
from fumehood.client.pool import AsyncPool
from fumehood.options import OptionKeywords
from fumehood.result import Result


class Pool:
    """Keeps up to `size` sandboxes with the given options. Calls past `size` wait their turn.

    It is full when the constructor returns, and any number of threads may share it.
    """

    def __init__(self, size: int = 4, **options: Unpack[OptionKeywords]) -> None:
        self._pool = AsyncPool(size, **options)
        self.size = self._pool.size
        self.options = self._pool.options
        try:
            call(self._pool.start())
        except BaseException:
            self.close()
            raise

    def run(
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
        return call(
            self._pool.run(
                code, language=language, stdin=stdin, files=files, timeout=timeout, tenant=tenant
            )
        )

    def map(self, jobs: Iterable[JobLike], *, progress: bool | None = None) -> list[Result]:
        """Run each job in a fresh sandbox, and return the results in the order of the jobs.

        A job is a `Job`, a dict of its fields, or Python code. One that fumehood cannot run gives
        a `FailedJob`, and the rest go on. By default, a progress bar shows on a terminal.
        """
        check_jobs(jobs)
        with progress_bar(jobs, progress) as advance:
            batch = Batch(self._pool._run, self.size, advance, self._pool._check_usable)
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
            lending = self._pool.sandbox(tenant=tenant)
            box = call(loan.enter_async_context(lending))
            try:
                yield Sandbox._wrapping(box)
            except BaseException as error:
                call(box._rescue(error))
                raise
        finally:
            call(loan.aclose())

    def close(self) -> None:
        """Destroy every sandbox, those in use too. A second call is harmless."""
        call(self._pool.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
