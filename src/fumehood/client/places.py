"""Decides which process runs a sandbox: this one, the daemon, or a server."""

from typing import TYPE_CHECKING

from fumehood.options import Options

if TYPE_CHECKING:
    from fumehood.rpc.proxy import Place

ELSEWHERE: dict[str, str] = {"remote": "fumehood.rpc.remote:place"}
"""Each back end that another process provides, and the function that gives its `Place`."""


def find(options: Options) -> "Place":
    """For a sandbox that this process does not run itself."""
    if target := ELSEWHERE.get(options.backend):
        import pkgutil

        place: Place = pkgutil.resolve_name(target)(options)
        return place
    from fumehood.daemon import client

    return client.place()
