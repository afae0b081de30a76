"""Goes through the motions of a job while a spare sandbox waits for its real one.

A fork copies each page as it first touches it, and that is most of what a short job costs.
Nothing here leaves a trace that code could find.
"""

from __future__ import annotations

import gc
import marshal
import os

from ..wire import frames
from ..wire.channels import Channel, Switch
from . import children, job, loop, processes, python_main, scripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WARM_AFTER = 10
_CODE = b"import os\ndef f(a, *b):\n    return [c + 1.0 for c in b if a] or {'d': f'{a}'}\nf(1, 2)"


def _request() -> dict[str, object]:
    script = {"language": "python", "name": "main.py", "args": []}
    return {"cwd": "/", "env": {}, "timeout": 1.0, "tty": None, "room": 9, "script": script}


def before_forking() -> None:
    """Python rewrites code as it warms up, which in a fork would copy the code's pages."""
    from . import interpreters  # noqa: F401
    from .drivers import python  # noqa: F401

    for _ in range(_WARM_AFTER):
        loop.run(loop.Task(as_guest()))
        as_child()
    del os.environ["PWD"]
    gc.collect()
    gc.freeze()


async def as_guest() -> None:
    """Serve a request from a host of our own, with a child that is no process."""
    opened: list[tuple[Channel, dict[str, Any]]] = []
    host = Switch(host=True, new_event=loop.Event, on_open=print)
    guest = Switch(host=False, new_event=loop.Event, on_open=lambda *call: opened.append(call))
    asking = host.open("processes.spawn", **_request())
    await asking.send(_CODE, frames.CODE)
    asking.end(frames.CODE)
    asking.end(frames.STDIN)
    guest.feed(host.take())

    channel, request = opened[0]
    child = children.StandIn()
    current = processes.Job(channel, request, 0, child)
    loop.Task(child.end())
    try:
        channel.close(await current.run())
    finally:
        current.clean_up()
    guest.take()


def as_child() -> None:
    request = marshal.loads(job.encode(_request())[4:])
    os.environ.update(request["env"])
    os.environ["PWD"] = os.getcwd()
    scripts.rehearse(_CODE)
    python_main.rehearse(_CODE)
