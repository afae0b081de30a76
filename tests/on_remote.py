"""The contract and containment suites through a server on loopback, whose back end is native.

The server runs in a thread of this process, so that a test's fake resolver holds for it too.
"""

import asyncio
import functools
import sys
import threading
from dataclasses import replace

from fumehood.client import endpoints
from fumehood.options import parse_option, resolve

LEFT_OUT = {
    "test_bound_workspace": "the folder is the client's, so only the mode review is taken",
    "test_snapshots": "it drives a supervisor of its own, below any client",
    "test_manager": "it drives a manager of its own, below any client",
    "test_a_run_is_recorded_without_its_code_or_output": "`audit` is refused",
    "test_each_use_is_fresh_and_size_caps_live_sandboxes": "it counts in a local back end",
    "test_a_sandbox_that_dies_on_the_shelf_is_replaced": "it counts in a local back end",
    "test_processes_interpreters_and_ports_survive_a_detach": "a port ends with its client",
    "test_snapshots_forks_and_restores": "it lists this machine's snapshots",
    "test_files_survive_the_death_of_the_daemon": "there is no daemon",
    "test_corpus": "it tests the seccomp list, which is the native back end's",
}
"""Files and tests, each with its reason."""


class _Native(str):
    pass


NATIVE = _Native("native")
"""What the fixture `backend` gives: tests see the server's back end."""

_started = []


def why_unavailable():
    return None if sys.platform == "linux" else "the server's back end needs Linux"


def endpoint(options):
    """The tests give `trust` to the firewall. Here its paths are the server's too."""
    from fumehood.rpc import remote

    real = remote.endpoint(options)
    if options.url != keywords()["url"]:
        return real
    return replace(real, prepare=lambda given: replace(real.prepare(given), trust=given.trust))


@functools.cache
def keywords():
    endpoints.ELSEWHERE["remote"] = "on_remote:endpoint"
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(_serve(), loop).result()


async def there(work):
    """Await `work` on the server's own loop."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, _started[0][0]))


def stop():
    for loop, close in _started:
        asyncio.run_coroutine_threadsafe(close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


async def _serve():
    from fumehood.server import app, listener, policy
    from fumehood.server.keys import Key, server_folder
    from fumehood.server.policy import LIMITS
    from fumehood.server.service import Service
    from fumehood.server.site import Site

    service = Service(server_folder(), resolve({"backend": "native"}), Site())
    key = Key(
        name="suite",
        allow=parse_option("allow", ["*", "127.0.0.0/8:*", "localhost:*"]),
        grants=policy.GRANTED,
        limits={name: 1 << 50 for name, most in LIMITS.items() if most},
        max_running=256,
        rate=1e6,
        burst=10**6,
    )
    secret, sock = service.keys.create(key), listener.bind("127.0.0.1", 0)
    await service.start()
    server = listener.Listener(app.build(service))
    await server.start(sock, None)

    async def close():
        await server.drain(0, asyncio.Event())
        await service.close()

    _started.append((asyncio.get_running_loop(), close))
    url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    return {"backend": "remote", "url": url, "api_key": secret}
