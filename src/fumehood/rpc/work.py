"""The calls that work inside a session's sandbox. Their arguments come from a hostile client."""

import asyncio
import ipaddress
import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from fumehood.errors import ConfigError, FumehoodError, PolicyDenied, SandboxGone
from fumehood.firewall.pipes import ChannelPipe
from fumehood.options import parse_option
from fumehood.result import Result
from fumehood.rpc import plain
from fumehood.rpc.peer import Exchange, Handler, Peer
from fumehood.rpc.terms import Terms
from fumehood.supervisor import ports
from fumehood.supervisor.core import Supervisor
from fumehood.supervisor.files import ENTRY, Row, Transfer
from fumehood.supervisor.outcome import SIGKILL
from fumehood.supervisor.processes import Launch, ProcessTable, Running
from fumehood.supervisor.review import ask_guest

_MOST_HANDLES = 4096
_MOST_READERS = 64
_MOST_UNCLAIMED = 16
_LONGEST_NAME = 200
_MOST_ROWS = 1_000_000
_SEARCH_TERMS = {"glob": str, "regex": str, "literal": bool, "ignore_case": bool}
_CHANGE_TERMS = {"parents": bool, "exist_ok": bool, "recursive": bool, "destination": str}

_ids = itertools.count()


@dataclass(frozen=True)
class _Script:
    language: Literal["python", "javascript", "bash"]
    name: str
    args: list[str]


@dataclass(eq=False)
class _Process:
    """A table keeps it while it runs, and after that while any client holds it."""

    table: ProcessTable
    running: Running
    is_cell: bool
    holders: "dict[Work, str]" = field(default_factory=dict)
    """Each client's id for it."""
    is_unclaimed: bool = False
    """Whether it ended with no client to hear of it, and is kept for the next one."""

    def ended(self, _: object = None) -> None:
        for work, id in self.holders.items():
            work.tell_end(id)
        if not (self.holders or self.is_cell):
            self.is_unclaimed = True
            (waiting := _unclaimed.get(self.table, [])).append(self)
            if len(waiting) > _MOST_UNCLAIMED:
                waiting.pop(0).claim()
        self.tidy()

    def claim(self) -> None:
        self.is_unclaimed = False
        self.tidy()

    def tidy(self) -> None:
        if self.running.result.done() and not (self.holders or self.is_unclaimed):
            self.table.forget(self.running.id)


_spawned: dict[ProcessTable, list[_Process]] = {}
_unclaimed: dict[ProcessTable, list[_Process]] = {}


class Work:
    def __init__(self, peer: Peer, live: Callable[[], Supervisor], terms: Terms) -> None:
        self._peer = peer
        self._live = live
        self._terms = terms
        self._held: dict[str, _Process] = {}
        self._readers: dict[str, dict[str, str]] = {}
        self._listeners: set[ports.Listener] = set()
        self._connections = 0
        self._reading = peer.room.reading

    def handlers(self) -> dict[str, Handler]:
        groups = {
            "processes": "execute spawn list write read wait kill resize abandon forget unread",
            "interpreters": "start reset",
            "files": "write read stat change entries search watch put_tree get_tree",
            "ports": "listen close wait connect",
            "workspace": "mark look",
        }
        return {
            f"{group}.{name}": getattr(self, f"_{group}_{name}")
            for group, names in groups.items()
            for name in names.split()
        }

    async def let_go(self) -> None:
        """The client has left. What it spawned runs on, but its cells are interrupted."""
        cells = [process for process in self._held.values() if process.is_cell]
        for id in list(self._held):
            self._processes_forget(id)
        await asyncio.gather(*(it.running.kill(SIGKILL) for it in cells), return_exceptions=True)

    def tell_end(self, id: str) -> None:
        self._peer.before_reply()
        self._peer.tell("processes.ended", id=id)

    async def _processes_execute(self, _: Exchange, launch: Launch) -> Result:
        return await self._live().processes.execute(_new_id(), self._vetted(launch))

    async def _processes_spawn(self, _: Exchange, id: str, launch: Launch) -> int:
        self._check_new(id)
        supervisor, own = self._live(), _new_id()
        if (table := supervisor.processes) not in _unclaimed:
            _unclaimed[table] = []
            supervisor.link.after_end(partial(_unclaimed.__delitem__, table))
        pid = await table.spawn(own, self._vetted(launch))
        process = self._hold(id, table, own, is_cell=False)
        _spawned.setdefault(table, []).append(process)

        def strike_off(_: object) -> None:
            _spawned[table].remove(process)
            if not _spawned[table]:
                del _spawned[table]

        process.running.result.add_done_callback(strike_off)
        return pid

    async def _processes_list(
        self, _: Exchange, ended: bool = False
    ) -> list[tuple[str, int, Launch, bool]]:
        """Each with whether it is running. One that has ended goes to the first client to ask."""
        table, listed = self._live().processes, []
        for process in [*(_unclaimed.get(table, ()) if ended else ()), *_spawned.get(table, ())]:
            if self not in process.holders:
                self._check_new(id := f"found-{process.running.id}")
                self._held[id], process.holders[self] = process, id
            launch = replace(process.running.launch, env={}, stdin=None)
            row = process.holders[self], process.running.pid, launch, not process.is_unclaimed
            listed.append(row)
            if process.is_unclaimed:
                _unclaimed[table].remove(process)
                process.claim()
        return listed

    async def _processes_write(self, _: Exchange, id: str, data: bytes, last: bool) -> None:
        table, own = self._find(id)
        await table.write(own, data, last=last)

    async def _processes_read(
        self, _: Exchange, id: str, reader: str
    ) -> list[tuple[int, bytes, int]]:
        table, own = self._find(id)
        readers = self._readers.setdefault(id, {})
        if reader not in readers:
            if len(readers) >= _MOST_READERS or len(reader) > _LONGEST_NAME:
                raise ConfigError(f"a process can have {_MOST_READERS} streams; close one first")
            readers[reader] = _new_id()
        return await table.read(own, readers[reader])

    async def _processes_wait(self, _: Exchange, id: str) -> Result:
        table, own = self._find(id)
        return await table.wait(own)

    async def _processes_kill(self, _: Exchange, id: str, signal: int) -> None:
        table, own = self._find(id)
        await table.kill(own, _within(signal, 1, 64))

    async def _processes_resize(self, _: Exchange, id: str, rows: int, columns: int) -> None:
        table, own = self._find(id)
        await table.resize(own, _within(rows, 1, 65535), _within(columns, 1, 65535))

    async def _processes_abandon(self, _: Exchange, id: str) -> None:
        """Its start was cancelled, perhaps too late."""
        if process := self._held.get(id):
            self._processes_forget(id)
            with suppress(FumehoodError):
                await process.running.kill(SIGKILL)

    def _processes_forget(self, id: str) -> None:
        if process := self._held.pop(id, None):
            for reader in self._readers.pop(id, {}).values():
                process.running.output.drop_reader(reader)
            del process.holders[self]
            process.tidy()

    def _processes_unread(self, id: str, reader: str) -> None:
        if own := self._readers.get(id, {}).pop(reader, None):
            self._held[id].running.output.drop_reader(own)

    async def _interpreters_start(
        self, _: Exchange, id: str, name: str, launch: Launch, followable: bool
    ) -> None:
        self._check_new(id)
        if "script" not in launch.program or len(name) > _LONGEST_NAME:
            raise plain.Malformed("a cell needs a script and a short context")
        supervisor, own = self._live(), _new_id()
        await supervisor.interpreters.start(own, name, self._vetted(launch), followable=followable)
        self._hold(id, supervisor.processes, own, is_cell=True)

    async def _interpreters_reset(
        self, _: Exchange, name: str, language: Literal["python", "javascript", "bash"] | None
    ) -> None:
        await self._live().interpreters.reset(name, language)

    async def _files_write(self, _: Exchange, files: dict[str, bytes]) -> None:
        await self._live().files.write(files)

    async def _files_read(self, call: Exchange, path: str, offset: int, size: int | None) -> bytes:
        await call.held.enter_async_context(self._reading)
        size = size and _within(size, 0, 1 << 62)
        return await self._live().files.read(path, _within(offset, 0, 1 << 62), size)

    async def _files_stat(self, _: Exchange, path: str, follow: bool) -> Row:
        return await self._live().files.stat(path, follow)

    async def _files_change(
        self,
        _: Exchange,
        action: Literal["mkdir", "remove", "move"],
        path: str,
        terms: dict[str, Any],
    ) -> None:
        await self._live().files.change(action, path, **_terms(terms, _CHANGE_TERMS))

    async def _files_entries(self, call: Exchange, path: str, limit: int) -> tuple[list[Row], bool]:
        await call.held.enter_async_context(self._reading)
        limit = _within(limit, 1, _MOST_ROWS)
        return await self._live().files.rows("files.entries", path, ENTRY, limit)

    async def _files_search(
        self, call: Exchange, path: str, limit: int, timeout: float | None, terms: dict[str, Any]
    ) -> tuple[list[Row], bool]:
        supervisor, terms = self._live(), _terms(terms, _SEARCH_TERMS)
        shape = (str, int, str) if "regex" in terms else (str,)
        await call.held.enter_async_context(supervisor.processes.turns)
        limit = _within(limit, 1, _MOST_ROWS)
        return await supervisor.files.rows("searching.search", path, shape, limit, timeout, **terms)

    async def _files_watch(self, call: Exchange, path: str, recursive: bool) -> None:
        await _pass_on(self._live().files.watch(path, recursive), call)

    async def _files_put_tree(self, call: Exchange, path: str, file_name: str) -> Transfer:
        return await self._live().files.put_tree(path, call.rest(), file_name)

    async def _files_get_tree(
        self, call: Exchange, path: str, only: bytes | None, max_file: int | None
    ) -> None:
        """A tree is streamed, so a `max_file` of the client's own costs nothing here."""
        if only and only.count(b"\0") > _MOST_ROWS:
            raise ConfigError(f"one call can name {_MOST_ROWS:,} files; name fewer")
        chosen = None if only is None else only.decode(errors="surrogateescape").split("\0")[:-1]
        most = max_file and _within(max_file, 1, 1 << 62)
        await _pass_on(self._live().files.get_tree(path, chosen, most), call)

    async def _workspace_mark(self, call: Exchange, words: bytes, since: int, run: str) -> None:
        await _pass_on(ask_guest(self._live().link, "workspace.mark", words, 0, run), call)

    async def _workspace_look(self, call: Exchange, words: bytes, since: int, run: str) -> None:
        since = _within(since, 0, 1 << 64)
        await _pass_on(ask_guest(self._live().link, "workspace.look", words, since, run), call)

    async def _ports_listen(self, _: Exchange, inside: int, host: str, port: int) -> int:
        """A port that another client published is shared: that is the way to find it again."""
        if not self._terms.listens:
            raise PolicyDenied("this server publishes no port of its own; listen on your side")
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise plain.Malformed("a host is not an address") from None
        published = self._live().ports
        self._listeners = {listener for listener in self._listeners if not listener.closed}
        for listener in set(published) - self._listeners:
            if (listener.inside, listener.host) == (inside, host) and port in (0, listener.port):
                break
        else:
            inside, port = _within(inside, 1, 65535), _within(port, 0, 65535)
            listener = await published.listen(inside, host, port)
        self._listeners.add(listener)
        return listener.port

    async def _ports_close(self, _: Exchange, host: str, port: int) -> None:
        for listener in self._listeners:
            if (listener.host, listener.port) == (host, port):
                listener.close()

    async def _ports_wait(self, _: Exchange, inside: int, timeout: float | None) -> None:
        await self._live().ports.wait(_within(inside, 1, 65535), timeout)

    async def _ports_connect(self, call: Exchange, port: int) -> None:
        supervisor = self._live()
        if self._connections >= supervisor.network.options.max_connections:
            raise PolicyDenied("too many connections are open; raise `max_connections`")
        call.channel.on_close = None  # What the client sent before it closed is still delivered.
        self._connections += 1
        try:
            await ports.carry(ChannelPipe(call.channel), supervisor.link, _within(port, 1, 65535))
        finally:
            self._connections -= 1

    def _vetted(self, launch: Launch) -> Launch:
        launch = _checked(launch)
        return replace(launch, timeout=self._terms.vet_timeout(launch.timeout))

    def _check_new(self, id: str) -> None:
        if id in self._held or len(id) > _LONGEST_NAME:
            raise plain.Malformed("a process's id is in use, or too long")
        if len(self._held) >= _MOST_HANDLES:
            raise ConfigError(f"a client can hold {_MOST_HANDLES} processes; let some go")

    def _hold(self, id: str, table: ProcessTable, own: str, *, is_cell: bool) -> _Process:
        self._processes_forget(id)  # Only if two starts have raced for one id.
        process = self._held[id] = _Process(table, table.find(own), is_cell, {self: id})
        process.running.result.add_done_callback(process.ended)
        return process

    def _find(self, id: str) -> tuple[ProcessTable, str]:
        if (process := self._held.get(id)) is None:
            raise SandboxGone("the process ended with an earlier run of the sandbox; spawn it anew")
        return process.table, process.running.id


async def _pass_on(items: AsyncGenerator[Any, None], call: Exchange) -> None:
    async with aclosing(items):
        async for item in items:
            await call.send(item)


def _new_id() -> str:
    return f"attached-{next(_ids)}"


def _checked(launch: Launch) -> Launch:
    """Its program is passed to the guest as arguments, so it may hold nothing else."""
    match list(launch.program.items()):
        case [("shell", str())]:
            program = launch.program
        case [("argv", [_, *_] as words)]:
            program = {"argv": plain.revive(list[str], words)}
        case [("script", script)]:
            program = {"script": vars(plain.revive(_Script, script))}
        case _:
            raise plain.Malformed("a program is of no known kind")
    timeout = None if launch.timeout is None else parse_option("timeout", launch.timeout)
    env = parse_option("env", launch.env) if launch.env else {}
    for size in launch.tty or ():
        _within(size, 1, 65535)
    return replace(launch, program=program, timeout=timeout, env=env)


def _terms(given: dict[str, Any], kinds: dict[str, type]) -> dict[str, Any]:
    if any(type(value) is not kinds.get(name) for name, value in given.items()):
        raise plain.Malformed("it has an unknown argument")
    return given


def _within(number: int, least: int, most: int) -> int:
    if not least <= number <= most:
        raise plain.Malformed("a number is out of range")
    return number
