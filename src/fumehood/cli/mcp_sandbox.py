"""One MCP client's sandbox: made at first use, replaced once it ends, removed when left idle.

A named one is only attached to, and started again if it has stopped.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from fumehood import AsyncSandbox, FumehoodError, SandboxGone
from fumehood.options import Options
from fumehood.tools import ToolPolicy, ToolResult, Toolset
from fumehood.tools.catalogue import Facts
from fumehood.tools.context import ToolContext
from fumehood.tools.reply import Refusal, Reply
from fumehood.tools.sources import Source, Work, facts_of, on_live


@dataclass
class Settings:
    """What the flags say of the sandboxes that clients get."""

    options: Options
    policy: ToolPolicy
    idle: float | None
    name: str | None = None
    facts: Facts | None = None
    """Of the named sandbox, whose stored options may say more than the flags."""

    def __post_init__(self) -> None:
        ClientSandbox(self)  # So that a policy which offers nothing is refused at once.

    def open_named(self) -> None:
        """Now, so that the user hears of flags that differ, and the tools are described truly."""
        if self.name is not None:
            from fumehood.cli.naming import opened

            with opened(self.name, self.options) as box:
                self.facts = facts_of(box)


class ClientSandbox(Source):
    """One MCP client's sandbox, which starts at its first call."""

    after_loss = "The next call gets a new one, without its files, variables and processes."

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tool_context: ToolContext | None = None
        self._box: AsyncSandbox | None = None
        self._changing = asyncio.Lock()
        self._calls: set[asyncio.Task[ToolResult]] = set()
        self._idling: asyncio.Task[None] | None = None
        self._loss = ""
        self._closed = False
        if settings.name:
            self.after_loss = "The next call starts it again, with its files but no processes."
        # It outlives each sandbox, so ending one does not reset `max_calls`.
        self.tools = Toolset(self, settings.policy)

    async def call(self, name: str, arguments: object) -> ToolResult:
        if self._idling:
            self._idling.cancel()
        # A task of its own is cancelled once. The SDK would also cancel each step of its clean-up.
        task = asyncio.create_task(self.tools.acall(name, arguments or {}))
        self._calls.add(task)
        task.add_done_callback(self._call_ended)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def close(self) -> None:
        self._closed = True
        for task in (*self._calls, self._idling):
            if task:
                task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._remove("")

    def current(self) -> AsyncSandbox | None:
        return self._box

    def facts(self) -> Facts:
        if self._box:
            return facts_of(self._box)
        return self._settings.facts or Facts(self._settings.options)

    async def arun(self, work: Work) -> Reply:
        async with self._changing:
            if self._closed:
                raise SandboxGone("the client has gone")
            if self._box and not self._box.alive:
                await self._discard("ended")
            if self._tool_context is None:
                self._box = await self._open()
                self._tool_context = ToolContext(self._box, self._settings.policy)
            tool_context = self._tool_context
        try:
            reply = await on_live(tool_context, work, self.after_loss)
        except Refusal as refusal:  # A missing file is when the model most needs the news.
            reply = Reply(f"Error: {refusal}", is_error=True)
        if self._loss:
            reply.notes.append(
                "The sandbox had stopped: its files are kept, but variables and processes are gone."
                if self._settings.name
                else f"This is a new sandbox: the last one {self._loss}, and its files, variables"
                " and processes are gone."
            )
            self._loss = ""
        return reply

    async def _open(self) -> AsyncSandbox:
        name, options = self._settings.name, self._settings.options
        if name is None:
            return await AsyncSandbox._from_options(options).start()
        from fumehood.cli.naming import is_missing
        from fumehood.client.lifecycle import open_named

        # One made anew would have only the flags' options, which may be looser than the stored.
        try:
            return await open_named(AsyncSandbox, name, options, create=False)
        except SandboxGone as error:
            if not is_missing(error):
                raise
            raise Refusal("the sandbox has been removed, with its files. Tell the user.") from None

    def _call_ended(self, task: asyncio.Task[ToolResult]) -> None:
        self._calls.discard(task)
        if self._settings.idle and not (self._calls or self._closed or self._settings.name):
            self._idling = asyncio.create_task(self._expire(self._settings.idle))

    async def _expire(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await asyncio.shield(self._remove(f"was removed after {seconds:g} s idle"))

    async def _remove(self, why: str) -> None:
        async with self._changing:
            await self._discard(why)

    async def _discard(self, why: str) -> None:
        box, self._box, self._tool_context = self._box, None, None
        if box is None:
            return
        self._loss = why
        try:
            if not box.name and box.options.workspace and box.options.workspace_mode == "review":
                await _keep_changes(box)
        finally:
            await box.close()


async def _keep_changes(box: AsyncSandbox) -> None:
    """No one is there to review them, so keep them for `fumehood diff` and `fumehood apply`."""
    with suppress(FumehoodError, OSError):
        for process in await box.processes():
            await process.kill()
    await box._review().rescue()
