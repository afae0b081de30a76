"""A proxy on loopback that stands before a test's own server, and fails when it is told to."""

import asyncio
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

LOSE_ANSWER, STALL = "lose the answer", "stall"


class Faults:
    def __init__(self, url):
        self.seen = []
        """The time and first line of each request, such as "GET /sandbox"."""
        self._behind = urlsplit(url)
        self._planned, self._stalled, self._open = [], set(), set()
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0)
        )
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{port}{self._behind.path}"

    def plan(self, pattern, *faults):
        """One for each next request that matches: a status, with headers if wanted, or a name."""
        self._planned += [(pattern, fault) for fault in faults]

    def clear(self):
        self._planned.clear()

    @property
    def pending(self):
        return len(self._planned)

    def times_of(self, pattern):
        return [when for when, line in self.seen if re.search(pattern, line)]

    def cut(self):
        """Every connection that is open now."""
        self._loop.call_soon_threadsafe(lambda: [it.transport.abort() for it in set(self._open)])

    def stall(self):
        """The connections that are open now stay so, and drop all that is sent."""
        self._loop.call_soon_threadsafe(lambda: self._stalled.update(self._open))

    def _fault_for(self, data):
        if found := re.match(rb"((GET|POST|DELETE) \S+) HTTP/1\.1\r\n", data):
            self.seen.append((time.monotonic(), line := found[1].decode()))
            for entry in self._planned:
                if re.search(entry[0], line):
                    self._planned.remove(entry)
                    return entry[1]
        return None

    async def _serve(self, reader, client):
        answers, server = await asyncio.open_connection("127.0.0.1", self._behind.port)
        self._open.add(client)
        mode = None

        async def forward():
            nonlocal mode
            while data := await reader.read(1 << 20):
                if fault := self._fault_for(data):
                    mode = fault
                    if fault not in (LOSE_ANSWER, STALL):
                        client.write(_answer(*fault) if type(fault) is tuple else _answer(fault))
                if mode in (None, LOSE_ANSWER) and client not in self._stalled:
                    server.write(data)
                    await server.drain()

        async def backward():
            while (data := await answers.read(1 << 20)) and mode != LOSE_ANSWER:
                if client not in self._stalled:
                    client.write(data)
                    await client.drain()

        tasks = [asyncio.create_task(forward()), asyncio.create_task(backward())]
        with suppress(asyncio.CancelledError):
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._open.discard(client)
        client.close()
        server.close()

    async def _close(self):
        self._server.close()
        self.cut()
        while self._open:
            await asyncio.sleep(0.01)


def _answer(status, headers=None, message="injected"):
    body = json.dumps(message if isinstance(message, dict) else {"message": message})
    fields = {**(headers or {}), "Content-Length": len(body), "Connection": "close"}
    lines = [f"HTTP/1.1 {status} Injected", *(f"{name}: {it}" for name, it in fields.items())]
    return "\r\n".join([*lines, "", body]).encode()


@contextmanager
def before(url):
    faults = Faults(url)
    (thread := threading.Thread(target=faults._loop.run_forever)).start()
    try:
        yield faults
    finally:
        asyncio.run_coroutine_threadsafe(faults._close(), faults._loop).result(30)
        faults._loop.call_soon_threadsafe(faults._loop.stop)
        thread.join()
        faults._loop.close()
