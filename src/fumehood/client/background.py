"""The event loop behind the blocking API. It has a thread, to serve streams between calls."""

import asyncio
import atexit
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

from fumehood.errors import ConfigError

if TYPE_CHECKING:
    from fumehood.rpc.proxy import Proxy
    from fumehood.supervisor.guest_connection import GuestConnection

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")

_CLEAN_UP_SECONDS = 15

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_thread: threading.Thread | None = None
_open: "WeakSet[GuestConnection | Proxy]" = WeakSet()


def call(coroutine: Coroutine[Any, Any, _R]) -> _R:
    """Run `coroutine` on the loop and wait. Ctrl-C cancels it, and waits for its clean-up."""
    if is_here():
        coroutine.close()
        raise ConfigError(
            "a blocking call on fumehood's own loop would hang; use AsyncSandbox here"
        )
    loop = _running_loop()
    finished = threading.Lock()
    finished.acquire()
    tasks: list[asyncio.Task[_R]] = []

    def begin() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: finished.release())

    try:
        loop.call_soon_threadsafe(begin)
        finished.acquire()
    except BaseException:
        if not (tasks and tasks[0].done()):
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            finished.acquire(timeout=_CLEAN_UP_SECONDS)
        if tasks and tasks[0].done() and not tasks[0].cancelled():
            tasks[0].exception()  # Mark it as seen: the interruption is what the caller gets.
        raise
    return tasks[0].result()


def is_here() -> bool:
    """Whether this runs on our own loop, which goes on whatever its caller does next."""
    return threading.current_thread() is _thread


def iterate(source: AsyncIterator[_R]) -> Iterator[_R]:
    """The blocking form of an async generator."""

    async def following() -> list[_R]:
        async for item in source:
            return [item]
        return []

    # Once dropped, an unfinished `source` is closed by the loop's own hook for generators.
    while items := call(following()):
        yield items[0]


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]],
) -> Callable[Concatenate[Any, _P], _R]:
    """The twin of an async method, for a class that keeps the async object in `_async`."""

    @functools.wraps(method)
    def twin(self: Any, /, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        return call(method(self._async, *arguments, **keywords))

    return twin


def wrapping(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]], wrap: Callable[[_R], _T]
) -> Callable[Concatenate[Any, _P], _T]:
    """As `blocking`, where the result has a twin too, which `wrap` makes."""

    @functools.wraps(method)
    def twin(self: Any, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return wrap(call(method(self._async, *arguments, **keywords)))

    return twin


def call_soon(loop: asyncio.AbstractEventLoop, owner: int, action: Callable[[], object]) -> None:
    """For finalisers, which run on any thread, after the loop has closed, and in forks."""
    if owner == os.getpid():
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(action)


def before_exit(guest: "GuestConnection | Proxy", backend: str) -> None:
    """Have a sandbox's work kept if Python exits while it is open."""
    if is_here():
        _open.add(guest)
        _rescue_at_exit(backend)


@functools.cache
def _rescue_at_exit(backend: str) -> None:
    """Once for each back end, and after it has loaded: the last handler added is the first run."""

    async def rescue() -> None:
        for guest in list(_open):
            if guest.before_end and guest.alive and guest.loop is _loop:
                await guest.before_end()

    atexit.register(lambda: _loop and call(rescue()))


def _running_loop() -> asyncio.AbstractEventLoop:
    global _loop, _thread
    with _lock:
        if _loop is None:
            loop = asyncio.new_event_loop()
            _thread = threading.Thread(target=loop.run_forever, name="fumehood", daemon=True)
            _thread.start()
            _loop = loop
        return _loop


@atexit.register
def _close_sandboxes() -> None:
    async def cancel_the_rest() -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=_CLEAN_UP_SECONDS)

    if _loop is not None:
        call(cancel_the_rest())


def _after_fork() -> None:
    """The thread is gone. Its tasks must never be finalised: they would end the parent's work."""
    global _lock, _loop, _thread
    if _loop is not None:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object((_loop, asyncio.all_tasks(_loop))))
    _lock, _loop, _thread = threading.Lock(), None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
