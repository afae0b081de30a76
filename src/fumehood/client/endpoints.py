"""Decides which process runs a sandbox: this one, the daemon, or a server."""

from typing import TYPE_CHECKING

from fumehood.options import Options

if TYPE_CHECKING:
    from fumehood.rpc.proxy import Endpoint

ELSEWHERE: dict[str, str] = {"remote": "fumehood.rpc.remote:endpoint"}
"""Each back end that another process provides, and the function that gives its `Endpoint`."""


def find(options: Options) -> "Endpoint":
    """For a sandbox that this process does not run itself."""
    if target := ELSEWHERE.get(options.backend):
        import pkgutil

        endpoint: Endpoint = pkgutil.resolve_name(target)(options)
        return endpoint
    from fumehood.daemon import client

    return client.endpoint()
