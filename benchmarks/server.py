"""The JSON API against the library, and many clients at once: python benchmarks/server.py"""

import argparse
import asyncio
import http.client
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import harness

import fumehood

KEY = "e2b_" + secrets.token_hex(20)
HEADERS = {"Authorization": f"Bearer {KEY}"}
CODE = "print(6 * 7)"


@contextmanager
def serving(*flags):
    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as home:
        words = [sys.executable, "-m", "fumehood", "serve", "--port", "0", "--backend", "native"]
        env = {**os.environ, "FUMEHOOD_HOME": home, "FUMEHOOD_API_KEY": KEY}
        with (
            open(Path(home, "log"), "w") as log,
            subprocess.Popen(
                [*words, *flags], env=env, stdout=subprocess.PIPE, stderr=log
            ) as server,
        ):
            try:
                address = server.stdout.readline().split()[5].decode().rstrip(".")
                yield server.pid, int(address.rpartition(":")[2])
            finally:
                server.terminate()


def one_at_a_time(port, rounds):
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def post(path, **body):
        connection.request("POST", path, json.dumps(body).encode(), HEADERS)
        return json.load(connection.getresponse())

    def by_library(**options):
        assert fumehood.run(CODE, backend="native", **options).stdout == "42\n"

    def by_api():
        assert post("/v1/run", code=CODE)["stdout"] == "42\n"

    with tempfile.TemporaryDirectory(prefix="fumehood-benchmark-") as folder:
        rivals = {
            "fumehood.run": by_library,
            "the same, with `audit`": lambda: by_library(audit=f"{folder}/audit.jsonl"),
            "POST /v1/run": by_api,
        }
        times = harness.race(rivals, rounds, pause=0.05)
    harness.report("A fresh run", times, "fumehood.run", {"POST /v1/run": 1.5})

    post("/v1/sandboxes", name="live")
    with fumehood.Sandbox(backend="native") as box:

        def in_process():
            assert box.exec(["true"]).ok

        def over_http():
            assert post("/v1/sandboxes/live/exec", command=["true"])["ok"]

        times = harness.race({"box.exec": in_process, "POST .../exec": over_http}, rounds)
    harness.report("A command in a live sandbox", times, "box.exec")


async def crowd(pid, port, clients, seconds):
    """Each client runs code in a fresh sandbox, again and again, and heeds Retry-After."""
    times, outcomes, memory = [], Counter(), []
    end = time.monotonic() + seconds

    async def client(session):
        while (began := time.monotonic()) < end:
            try:
                async with session.post("/v1/run", json={"code": CODE}) as answer:
                    result = await answer.json()
            except (aiohttp.ClientError, TimeoutError) as error:
                outcomes[f"ERROR {type(error).__name__}"] += 1
                return
            if result.get("stdout") == "42\n":
                outcomes["ok"] += 1
                times.append(time.monotonic() - began)
            elif result.get("error") in ("rate_limited", "full"):
                outcomes[f"{answer.status} with Retry-After"] += 1
                await asyncio.sleep(int(answer.headers["Retry-After"]))
            else:
                outcomes[f"ERROR {answer.status} {str(result)[:200]}"] += 1
                return

    async def watch():
        for _ in range(6):
            await asyncio.sleep(seconds / 6)
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            memory.append(pages * os.sysconf("SC_PAGE_SIZE") >> 20)

    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", headers=HEADERS, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        await asyncio.gather(watch(), *(client(session) for _ in range(clients)))
    times.sort()
    p50, p99 = (times[int(len(times) * share)] * 1000 for share in (0.5, 0.99))
    answers = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    print(
        f"{clients} clients at once for {seconds:g} s: {answers}; p50 {p50:.0f} ms, p99 {p99:.0f}."
        f" The server's MiB, at each sixth: {', '.join(map(str, memory))}."
    )
    return not any(outcome.startswith("ERROR") for outcome in outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    harness.start()
    with serving() as (pid, port):
        one_at_a_time(port, arguments.rounds)
        sys.exit(not asyncio.run(crowd(pid, port, arguments.clients, arguments.seconds)))


if __name__ == "__main__":
    main()
