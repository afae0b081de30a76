"""Where a call's sandbox comes from, and on which thread or loop the call runs."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from fumehood import AsyncSandbox, ConfigError, FumehoodError, Sandbox, SandboxGone
from fumehood.client import background
from fumehood.client.handle import BaseSandbox, Handle
from fumehood.options import Options
from fumehood.supervisor.admission import recorder_for
from fumehood.supervisor.core import Supervisor
from fumehood.tools.catalogue import Facts
from fumehood.tools.context import ToolContext
from fumehood.tools.pace import finish
from fumehood.tools.policy import ToolPolicy
from fumehood.tools.reply import Reply

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder

Work = partial[Coroutine[Any, Any, Reply]]
"""A tool's function with its arguments, which lacks only a `ToolContext`."""


class Source(ABC):
    """Gives each call of a tool its sandbox."""

    after_loss = "No more calls can run: tell the user."
    """What the model should know once its sandbox has ended."""

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    async def arun(self, work: Work) -> Reply: ...

    def current(self) -> BaseSandbox | None:
        """The sandbox that the next call would use, if there is one already."""
        return None

    def can_block(self) -> bool:
        """Whether this thread may call `run`."""
        return True

    def run(self, work: Work) -> Reply:
        raise ConfigError("these tools are async; use `await tools.acall(...)`")


class GivenBlocking(Source):
    """The caller's own blocking sandbox."""

    def __init__(self, box: Sandbox, policy: ToolPolicy) -> None:
        self._tool_context = ToolContext(box, policy)
        self._box = box

    def current(self) -> Sandbox:
        return self._box

    def facts(self) -> Facts:
        return facts_of(self._tool_context.box)

    def run(self, work: Work) -> Reply:
        return finish(on_live(self._tool_context, work))

    async def arun(self, work: Work) -> Reply:
        return await asyncio.to_thread(self.run, work)


class GivenAsync(Source):
    """The sandbox belongs to one loop, so calls from other threads are sent there."""

    def __init__(self, box: AsyncSandbox, policy: ToolPolicy) -> None:
        self._tool_context = ToolContext(box, policy)
        self._box = box
        self._loop = running_loop()

    def current(self) -> AsyncSandbox:
        return self._box

    def facts(self) -> Facts:
        return facts_of(self._tool_context.box)

    def can_block(self) -> bool:
        return bool(self._loop and self._loop is not running_loop() and self._loop.is_running())

    def run(self, work: Work) -> Reply:
        assert self._loop
        future = asyncio.run_coroutine_threadsafe(on_live(self._tool_context, work), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def arun(self, work: Work) -> Reply:
        here, call = asyncio.get_running_loop(), on_live(self._tool_context, work)
        if self._loop is None or not self._loop.is_running():
            self._loop = here
        if self._loop is here:
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))


class Fresh(Source):
    """A new sandbox for each call."""

    after_loss = "The next call gets a new one."

    def __init__(self, options: Options, policy: ToolPolicy) -> None:
        self._options = options
        self._policy = policy

    def facts(self) -> Facts:
        return Facts(self._options, lasting=False)

    def run(self, work: Work) -> Reply:
        handle = background.call(Handle(self._options).start())
        try:
            return finish(work(ToolContext(handle.as_a(Sandbox), self._policy)))
        finally:
            background.call(handle.held().close(hurry=True))

    async def arun(self, work: Work) -> Reply:
        handle = await Handle(self._options).start()
        try:
            return await work(ToolContext(handle.as_a(AsyncSandbox), self._policy))
        finally:
            await handle.held().close(hurry=True)


async def on_live(
    tool_context: ToolContext, work: Work, after_loss: str = Source.after_loss
) -> Reply:
    """Do `work` on a sandbox that is meant to last, and tell the model if it has not."""
    if not tool_context.box.alive:
        raise SandboxGone("the sandbox has ended, or has not been started")
    reply = await work(tool_context)
    if not tool_context.box.alive:
        reply.notes.append(f"The sandbox has ended. {after_loss}")
        reply.is_error = True
    return reply


def recorder_of(source: Source) -> "Recorder | None":
    """The way to the audit log and the hooks, even before there is a sandbox."""
    box = source.current()
    if box and isinstance(supervisor := Handle.of(box).supervisor, Supervisor):
        recording = supervisor.guest.recording
        return recording.recorder if recording else None
    return recorder_for(source.facts().options)


def facts_of(box: Sandbox | AsyncSandbox) -> Facts:
    gaps: frozenset[str] = frozenset()
    with suppress(FumehoodError):  # It may not have started.
        gaps = frozenset(name for name, item in box.protections.items() if not item.enforced)
    return Facts(box.options, gaps)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
