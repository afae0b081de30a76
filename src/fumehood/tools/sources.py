"""Where a call's sandbox comes from, and on which thread or loop the call runs."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fumehood import AsyncSandbox, ConfigError, FumehoodError, SandboxGone
from fumehood.client import background
from fumehood.client.handle import BaseSandbox, Handle
from fumehood.options import Options, resolve
from fumehood.supervisor.admission import recorder_for
from fumehood.supervisor.core import Supervisor
from fumehood.tools.catalogue import Facts
from fumehood.tools.policy import ToolPolicy
from fumehood.tools.reply import Reply
from fumehood.tools.running import ToolContext

if TYPE_CHECKING:
    from fumehood.audit.recorder import Recorder


Work = partial[Coroutine[Any, Any, Reply]]
"""A tool's function with its arguments, which lacks only a `ToolContext`."""

_MOST_LINKS = 40  # The kernel gives up there too.


class Source(ABC):
    """Gives each call of a tool its sandbox."""

    after_loss = "No more calls can run: tell the user."
    """What the model should know once its sandbox has ended."""

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    async def arun(self, work: Work) -> Reply: ...

    def current(self) -> AsyncSandbox | None:
        """The sandbox that the next call would use, if there is one already."""
        return None

    def can_block(self) -> bool:
        """Whether this thread may call `run`."""
        return True

    def run(self, work: Work) -> Reply:
        raise ConfigError("these tools are async; use `await tools.acall(...)`")


class GivenAsync(Source):
    """The sandbox belongs to one loop, so calls from other threads are sent there."""

    def __init__(self, box: BaseSandbox, policy: ToolPolicy) -> None:
        self._context = ToolContext(Handle.of(box).as_a(AsyncSandbox), policy)
        self._loop = running_loop()

    def current(self) -> AsyncSandbox:
        return self._context.box

    def facts(self) -> Facts:
        return facts_of(self._context.box)

    def can_block(self) -> bool:
        return bool(self._loop and self._loop is not running_loop() and self._loop.is_running())

    def run(self, work: Work) -> Reply:
        assert self._loop
        future = asyncio.run_coroutine_threadsafe(on_live(self._context, work), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def arun(self, work: Work) -> Reply:
        here, call = asyncio.get_running_loop(), on_live(self._context, work)
        if self._loop is None or not self._loop.is_running():
            self._loop = here
        if self._loop is here:
            return await call
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))


class GivenBlocking(GivenAsync):
    """The caller's own blocking sandbox, which belongs to fumehood's loop."""

    def can_block(self) -> bool:
        return True

    def run(self, work: Work) -> Reply:
        return background.call(on_live(self._context, work))

    async def arun(self, work: Work) -> Reply:
        return await asyncio.to_thread(self.run, work)


class Fresh(Source):
    """A new sandbox for each call."""

    after_loss = "The next call gets a new one."

    def __init__(self, options: Options, policy: ToolPolicy) -> None:
        self._options = options
        self._policy = policy

    def facts(self) -> Facts:
        return Facts(self._options, lasting=False)

    def run(self, work: Work) -> Reply:
        return background.call(self.arun(work))

    async def arun(self, work: Work) -> Reply:
        handle = await Handle(self._options).start()
        try:
            return await work(ToolContext(handle.as_a(AsyncSandbox), self._policy))
        finally:
            await handle.held().close(hurry=True)


async def on_live(context: ToolContext, work: Work, after_loss: str = Source.after_loss) -> Reply:
    """Do `work` on a sandbox that is meant to last, and tell the model if it has not."""
    if not context.box.alive:
        raise SandboxGone("the sandbox has ended, or has not been started")
    reply = await work(context)
    if not context.box.alive:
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


def facts_of(box: BaseSandbox) -> Facts:
    gaps: frozenset[str] = frozenset()
    with suppress(FumehoodError):  # It may not have started.
        gaps = frozenset(name for name, item in box.protections.items() if not item.enforced)
    return Facts(box.options, gaps)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def pinned(keywords: dict[str, Any]) -> Options:
    """Variables, the config file and the current folder are read now, and never again."""
    options = resolve(keywords)
    shared = [(str(mount.source), mount.writable) for mount in options.mounts]
    if options.workspace:
        shared.append((options.workspace, options.workspace_mode == "direct"))
    # Each sandbox follows these paths afresh. Checking them again each time would be a race.
    places = {path: set(_folders_on_the_way(Path(path))) for path, _ in shared}
    for path in options.trust:
        places[path] = {*_folders_on_the_way(Path(path)), Path(os.path.realpath(path))}
    for source in (source for source, writable in shared if writable):
        for path, steps in places.items():
            if any(step.is_relative_to(os.path.realpath(source)) for step in steps):
                raise ConfigError(
                    f"{path!r} is reached through {source!r}, where code could replace it to give"
                    " the next sandbox other files; keep it outside, or share that folder read-only"
                )
    return options


def _folders_on_the_way(path: Path) -> Iterator[Path]:
    """Each real folder in which a name is looked up, those that links lead through included."""
    here, names, links = Path(path.anchor), list(path.parts), 0
    while names and links <= _MOST_LINKS:
        step = here / (name := names.pop(0))
        if name == "..":
            here = here.parent
            continue
        if not os.path.isabs(name):
            yield here
        if os.path.islink(step):
            names[:0], links = step.readlink().parts, links + 1
        else:
            here = step
