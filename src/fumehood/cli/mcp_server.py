"""The tools as an MCP server: a sandbox for each client, and the transport over stdio.

A named one is only attached to, and started again if it has stopped.
"""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

import fumehood
from fumehood import AsyncSandbox, FumehoodError, SandboxGone
from fumehood.cli.naming import opened
from fumehood.cli.terminal import say
from fumehood.client.handle import Handle
from fumehood.client.lifecycle import open_named
from fumehood.options import Options
from fumehood.rpc.messages import is_missing
from fumehood.tools import ToolPolicy, ToolResult, Toolset
from fumehood.tools.catalogue import Facts
from fumehood.tools.reply import Refusal, Reply, encoded
from fumehood.tools.running import ToolContext
from fumehood.tools.sources import Source, Work, facts_of, on_live

Context = ServerRequestContext[Any, Any]

_READ_ONLY = ("read_file", "list_files", "search_files", "read_process", "list_processes")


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
            with opened(self.name, self.options) as box:
                self.facts = facts_of(box)


class ClientSandbox(Source):
    """One MCP client's sandbox, which starts at its first call."""

    after_loss = "The next call gets a new one, without its files, variables and processes."

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._context: ToolContext | None = None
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
            if self._context is None:
                self._box = await self._open()
                self._context = ToolContext(self._box, self._settings.policy)
            context = self._context
        try:
            reply = await on_live(context, work, self.after_loss)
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
            return await Handle(options).as_a(AsyncSandbox).start()
        # One made anew would have only the flags' options, which may be looser than the stored.
        try:
            return (await open_named(name, options, create=False)).as_a(AsyncSandbox)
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
        box, self._box, self._context = self._box, None, None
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
    await Handle.of(box).review().rescue()


def make_server(sandbox_for: Callable[[Context], ClientSandbox]) -> Server[Any]:
    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        tools = [
            types.Tool(
                name=tool.name,
                description=tool.description,
                input_schema=tool.schema,
                annotations=types.ToolAnnotations(read_only_hint=tool.name in _READ_ONLY),
            )
            for tool in sandbox_for(context).tools
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: Context, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        result = await sandbox_for(context).call(call.name, call.arguments)
        images = [
            types.ImageContent(type="image", data=encoded(image), mime_type=image.mime)
            for image in result.images
        ]
        text = types.TextContent(type="text", text=result.text)
        return types.CallToolResult(content=[text, *images], is_error=result.is_error)

    return Server(
        "fumehood",
        version=getattr(fumehood, "__version__", ""),
        instructions="These tools share one isolated Linux sandbox, which works in /workspace.",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def stop_signal() -> asyncio.Future[int]:
    """The exit code for the first signal that asks us to stop. Later ones cannot cut clean-up."""
    loop = asyncio.get_running_loop()
    stopped: asyncio.Future[int] = loop.create_future()

    def stop(number: int) -> None:
        if not stopped.done():
            stopped.set_result(128 + number)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            with suppress(NotImplementedError):  # On Windows.
                loop.add_signal_handler(number, stop, number)
    return stopped


async def serve_stdio(settings: Settings) -> int:
    sandbox = ClientSandbox(settings)
    server = make_server(lambda _: sandbox)

    async def serve() -> int:
        try:
            async with stdio_server() as (incoming, outgoing):
                await server.run(incoming, outgoing, server.create_initialization_options())
        except* ConnectionError:
            pass  # The client has gone.
        return 0

    if os.isatty(0):
        say("waiting for an MCP client on standard input; put this command in a client's config")
    stopped, serving = stop_signal(), asyncio.create_task(serve())
    try:
        await asyncio.wait([stopped, serving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await sandbox.close()
    if not serving.done():
        os._exit(stopped.result())  # The SDK's thread is reading standard input, and cannot stop.
    return serving.result()
