"""Runs the caller's own functions for the sandbox, so that a slow one stalls nothing else.

A plain function gets a thread for each call: a shared pool would let one sandbox starve the rest.
An async one runs on the caller's loop, where its clients live. The blocking API has no such loop,
and its own serves every sandbox, so there they share a second one.
"""

import asyncio
import contextvars
import functools
import inspect
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any

from fumehood.client import background
from fumehood.errors import FunctionError
from fumehood.supervisor.functions import MOST_AT_ONCE, Call, Offer

_log = logging.getLogger("fumehood")


def offers(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Offer]:
    """The caller's `functions`, as a supervisor takes them."""
    threads = asyncio.Semaphore(MOST_AT_ONCE)
    return {name: Offer(_Function(name, it, threads).invoke) for name, it in functions.items()}


class _Function:
    def __init__(self, name: str, function: Callable[..., Any], threads: asyncio.Semaphore) -> None:
        self._name = name
        self._threads = threads
        self._function = function
        # A partial's keywords are only defaults, but whoever fixed them did not mean them so.
        self._fixed = set(function.keywords if isinstance(function, functools.partial) else ())

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            parameters = inspect.signature(self._function).parameters
        except (TypeError, ValueError):
            return inspect.signature(lambda *args, **kwargs: None)  # It is written in C.
        return inspect.Signature([it for it in parameters.values() if it.name not in self._fixed])

    async def invoke(self, call: Call) -> object:
        args, kwargs = self._arguments(call)
        bound = functools.partial(self._function, *args, **kwargs)
        if inspect.iscoroutinefunction(self._function):
            return await self._on_its_loop(bound)
        result = await self._in_a_thread(bound)
        return await self._on_its_loop(lambda: result) if inspect.isawaitable(result) else result

    def _arguments(self, call: Call) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = call.args, call.kwargs or {}
        if call.kwargs is None and args and self._stands_for_keywords(args):
            args, kwargs = args[:-1], args[-1]
        if mistake := self._mistake(args, kwargs):
            raise FunctionError(f"{self._usage()}: {mistake[:200]}")
        return args, kwargs

    def _stands_for_keywords(self, args: list[Any]) -> bool:
        """Whether JavaScript's last argument is an object of the function's own parameters."""
        *others, last = args
        if not isinstance(last, dict) or self._mistake(others, last):
            return False
        named = bool(last) and last.keys() <= self._signature.parameters.keys()
        return named or bool(self._mistake(args, {}))

    def _mistake(self, args: list[Any], kwargs: dict[str, Any]) -> str | None:
        if fixed := self._fixed & kwargs.keys():
            return f"got an unexpected keyword argument {min(fixed)!r}"
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return None

    def _usage(self) -> str:
        """With no defaults, which may be secrets."""
        words = [
            str(it.replace(default=it.empty, annotation=it.empty))
            + "=..." * (it.default is not it.empty)
            for it in self._signature.parameters.values()
        ]
        return f"{self._name}({', '.join(words)})"

    async def _in_a_thread(self, action: Callable[[], object]) -> object:
        """A thread cannot be cancelled, so it keeps its place until it ends, caller or none."""
        loop, pid = asyncio.get_running_loop(), os.getpid()
        outcome: Future[object] = Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(self._told(error))
            finally:
                background.call_soon(loop, pid, self._threads.release)

        # A daemon, so that a function which never returns does not keep the process.
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(work,), name=self._name, daemon=True
        )
        await self._threads.acquire()
        try:
            thread.start()
        except RuntimeError as error:
            self._threads.release()
            raise self._told(error) from None
        return await asyncio.wrap_future(outcome)

    async def _on_its_loop(self, start: Callable[[], Awaitable[object]]) -> object:
        async def guarded() -> object:
            try:
                return await start()
            except BaseException as error:  # SystemExit would stop the loop.
                task = asyncio.current_task()
                if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                    raise asyncio.CancelledError from None
                raise self._told(error) from None

        if not background.is_here():
            return await guarded()
        loop = _second_loop(os.getpid())
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(guarded(), loop))

    def _told(self, error: BaseException) -> FunctionError:
        """What the code may know. Any other error's text could hold a path or a secret."""
        if isinstance(error, FunctionError):
            return FunctionError(str(error))
        _log.info("the host function %s failed", self._name, exc_info=error)
        return FunctionError(f"{self._name} failed on the host ({type(error).__name__})")


@functools.cache
def _second_loop(pid: int) -> asyncio.AbstractEventLoop:
    """`pid` gives a fork a loop of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fumehood functions", daemon=True).start()
    return loop
