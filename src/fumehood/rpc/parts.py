"""The client's stand-ins for a supervisor's processes, interpreters, files and ports."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from fumehood.errors import FumehoodError, SandboxGone
from fumehood.result import Result
from fumehood.supervisor.files import Row, Transfer, too_large
from fumehood.supervisor.processes import Launch

if TYPE_CHECKING:
    from fumehood.rpc.proxy import Proxy
    from fumehood.supervisor.ports import Listener, Listeners


class Processes:
    turns = nullcontext()
    """The serving side takes the turns."""

    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy
        self._running: set[str] = set()
        self._ended_early: list[set[str]] = []

    async def execute(self, id: str, launch: Launch) -> Result:
        result: Result = await self._proxy.call("processes.execute", Result, launch=launch)
        return result

    async def spawn(self, id: str, launch: Launch) -> int:
        return int(await self.begin("processes.spawn", int, id, launch=launch))

    async def begin(self, op: str, kind: Any, id: str, /, **arguments: object) -> Any:
        await self._proxy.peer()
        self._running.add(id)
        try:
            return await self._proxy.call(op, kind, id=id, **arguments)
        except BaseException as error:
            self._running.discard(id)
            if isinstance(error, asyncio.CancelledError) and self._proxy.connected:
                with suppress(FumehoodError):
                    await self._proxy.call("processes.abandon", id=id)
            raise

    async def spawned(self, ended_too: bool) -> list[tuple[str, int, Launch]]:
        """What any client has spawned, as (id, pid, launch)."""
        kind = list[tuple[str, int, Launch, bool]]
        ended: set[str] = set()
        self._ended_early.append(ended)
        try:
            rows = await self._proxy.call("processes.list", kind, ended=ended_too)
        finally:
            self._ended_early = [it for it in self._ended_early if it is not ended]
        self._running |= {id for id, _, _, is_running in rows if is_running} - ended
        return [row[:3] for row in rows]

    def is_running(self, id: str) -> bool:
        return id in self._running and self._proxy.link.alive

    def note_end(self, id: str) -> None:
        self._running.discard(id)
        for ended in self._ended_early:
            ended.add(id)

    def note_all_ended(self) -> None:
        self._running.clear()

    async def write(self, id: str, data: bytes, *, last: bool = False) -> None:
        await self._proxy.call("processes.write", id=id, data=data, last=last)

    async def read(self, id: str, reader: str) -> list[tuple[int, bytes, int]]:
        kind = list[tuple[int, bytes, int]]
        return list(await self._proxy.call("processes.read", kind, id=id, reader=reader))

    def drop_reader(self, id: str, reader: str) -> None:
        self._proxy.tell("processes.unread", id=id, reader=reader)

    async def wait(self, id: str) -> Result:
        result: Result = await self._proxy.call("processes.wait", Result, id=id)
        self.note_end(id)
        return result

    async def kill(self, id: str, signal: int) -> None:
        await self._proxy.call("processes.kill", id=id, signal=signal)

    async def resize(self, id: str, rows: int, columns: int) -> None:
        await self._proxy.call("processes.resize", id=id, rows=rows, columns=columns)

    def forget(self, id: str) -> None:
        self._running.discard(id)
        self._proxy.tell("processes.forget", id=id)


class Interpreters:
    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy

    async def start(self, id: str, name: str, launch: Launch, *, followable: bool) -> None:
        await self._proxy.processes.begin(
            "interpreters.start", None, id, name=name, launch=launch, followable=followable
        )

    async def reset(self, name: str, language: str | None) -> None:
        await self._proxy.call("interpreters.reset", name=name, language=language)


class Files:
    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy

    async def write(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            if len(data) > self._proxy.options.max_file:
                raise too_large(path, self._proxy.options)
        await self._proxy.call("files.write", files=files)

    async def read(self, path: str, offset: int, size: int | None) -> bytes:
        return bytes(
            await self._proxy.call("files.read", bytes, path=path, offset=offset, size=size)
        )

    async def stat(self, path: str, follow: bool) -> Row:
        return list(await self._proxy.call("files.stat", list, path=path, follow=follow))

    async def change(self, action: str, path: str, **arguments: object) -> None:
        await self._proxy.call("files.change", action=action, path=path, terms=arguments)

    async def rows(
        self,
        op: str,
        path: str,
        shape: tuple[type, ...],
        limit: int,
        timeout: float | None = None,
        **arguments: object,
    ) -> tuple[list[Row], bool]:
        search = {} if op == "files.entries" else {"timeout": timeout, "terms": arguments}
        found, more = await self._proxy.call(
            "files.search" if search else op,
            tuple[list[Any], bool],
            path=path,
            limit=limit,
            **search,
        )
        return found, more

    def watch(self, path: str, recursive: bool) -> AsyncGenerator[Row, None]:
        return self._proxy.stream("files.watch", list, path=path, recursive=recursive)

    async def put_tree(
        self, path: str, batches: AsyncIterable[bytes], file_name: str = ""
    ) -> Transfer:
        peer = await self._proxy.peer()
        kind = tuple[int, int, tuple[str, ...]]
        copied = await peer.pour("files.put_tree", kind, batches, path=path, file_name=file_name)
        return Transfer(*copied)

    def get_tree(
        self, path: str, only: Iterable[str] | None = None, max_file: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        names = "".join(f"{name}\0" for name in only or ()).encode(errors="surrogateescape")
        chosen = None if only is None else names
        return self._proxy.stream(
            "files.get_tree", bytes, path=path, only=chosen, max_file=max_file
        )

    def broken(self, how: object) -> SandboxGone:
        self._proxy.tell("broken", how=str(how)[:200])
        return SandboxGone(f"the sandbox has ended: its guest broke the protocol ({how})")


class Ports:
    """They listen on the serving side if it offers that, and otherwise here."""

    def __init__(self, proxy: "Proxy") -> None:
        self._proxy = proxy
        self._here: Listeners | None = None
        self._there: list[FarListener] = []

    async def listen(self, inside: int, host: str, port: int) -> "Listener | FarListener":
        proxy = self._proxy
        await proxy.peer()
        if proxy.listens_there:
            port = await proxy.call("ports.listen", int, inside=inside, host=host, port=port)
            self._there.append(FarListener(proxy, inside, host, port))
            return self._there[-1]
        from fumehood.supervisor.ports import Listeners

        if self._here is None:
            self._here = Listeners(proxy.link, lambda: proxy.options.max_connections)
        return await self._here.listen(inside, host, port)

    async def wait(self, inside: int, timeout: float | None) -> None:
        await self._proxy.call("ports.wait", inside=inside, timeout=timeout)

    def keep_only(self, published: Iterable[tuple[str, int]]) -> None:
        """The others on the serving side have been closed."""
        for listener in self._there:
            listener.closed |= (listener.host, listener.port) not in published
        self._there = [listener for listener in self._there if not listener.closed]

    def close_here(self) -> None:
        if self._here:
            self._here.close_all()


class FarListener:
    def __init__(self, proxy: "Proxy", inside: int, host: str, port: int) -> None:
        self.inside, self.host, self.port = inside, host, port
        self.closed = False
        self._proxy = proxy

    async def shut(self) -> None:
        """After a detach, the port is no longer this client's to close."""
        if self._proxy.connected:
            await self._proxy.call("ports.close", host=self.host, port=self.port)
        self.closed = True
