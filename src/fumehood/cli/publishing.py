"""`--publish`: lead ports of the host to the sandbox."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fumehood.cli.terminal import say
from fumehood.client.handle import Handle
from fumehood.client.network import host_address, port_number
from fumehood.errors import ConfigError, FumehoodError
from fumehood.options.values import quoted

if TYPE_CHECKING:
    from fumehood import Sandbox
    from fumehood.client.network import Port


class Publication(NamedTuple):
    """An address of the host, and the sandbox's port that it leads to."""

    host: str
    host_port: int
    port: int


def parse(entries: Iterable[str]) -> list[Publication]:
    return [_parse(word) for entry in entries for word in entry.split(",")]


def lasting(entries: Sequence[str], *, is_far: bool) -> list[Publication]:
    """For a command that ends at once, and leaves the ports to the daemon."""
    if entries and is_far:
        raise ConfigError(
            "--publish to a server's sandbox lasts only while a command runs here; give it to"
            " `fumehood exec --name` or `fumehood shell --name`"
        )
    return parse(entries)


def publish(box: Sandbox, publications: Iterable[Publication]) -> list[Port]:
    ports = []
    for host, host_port, port in publications:
        ports.append(exposed := box.expose(port, host=host, host_port=host_port))
        is_local = host == "::1" or host.startswith("127.")
        warning = "" if is_local else f", and open to other machines on {host}"
        say(f"port {port} is at {exposed.url}{warning}")
    return ports


@contextlib.contextmanager
def meanwhile(box: Sandbox, publications: Iterable[Publication]) -> Iterator[None]:
    """A named sandbox would keep the ports. One that it had already is shared, and stays."""
    proxy = Handle.of(box).proxy
    before = set(proxy.status.ports) if proxy else set()
    ports: list[Port] = []
    try:
        for publication in publications:
            ports += publish(box, [publication])
        yield
    finally:
        for port in ports if box.name else ():
            if (port.host, port.port) not in before:
                with contextlib.suppress(FumehoodError):
                    port.close()


def described(ports: Sequence[Port]) -> dict[str, object]:
    """For `--json`."""
    return {"ports": [{"port": it.sandbox_port, "url": it.url} for it in ports]} if ports else {}


def _parse(text: str) -> Publication:
    *before, port = text.strip().lower().removesuffix("/tcp").rsplit(":", 2)
    host, host_port = ["127.0.0.1", ""][: 2 - len(before)] + before
    try:
        return Publication(
            host_address(host, ""), port_number(host_port or 0, "", lowest=0), port_number(port, "")
        )
    except ConfigError:
        raise ConfigError(
            f"--publish cannot be {quoted(text)}; give a TCP port of the sandbox, as in 8000,"
            " 8080:8000 (the host's port first) or 0.0.0.0:8080:8000"
        ) from None
