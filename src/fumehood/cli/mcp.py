"""`fumehood mcp`: offer the tools to a client of the Model Context Protocol."""

import asyncio
import logging
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from fumehood.cli.flags import keywords_from, name_flag, sandbox_flags
from fumehood.cli.terminal import say
from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.tools.policy import ToolPolicy, parse_field
from fumehood.tools.sources import pinned

TOKEN_VARIABLE = "FUMEHOOD_MCP_TOKEN"
_DEFAULT_PORT = 8765
_DEFAULT_CLIENTS = 16
_DEFAULT_IDLE_SECONDS = 1800.0
_POLICY_FLAGS = {
    "tools": "--tools",
    "allowed_commands": "--allowed-command",
    "max_timeout": "--max-timeout",
    "max_read_bytes": "--max-read-bytes",
    "max_read_lines": "--max-read-lines",
    "max_write_bytes": "--max-write-bytes",
    "max_output": "--max-tool-output",
    "max_calls": "--max-calls",
}
_T = TypeVar("_T")


@sandbox_flags()
@click.command("mcp")
@name_flag
@click.option("--http", is_flag=True, help="Serve streamable HTTP on 127.0.0.1, and not stdio.")
@click.option("--port", metavar="N", help=f"For --http: {_DEFAULT_PORT}, or 0 for any free port.")
@click.option("--token-file", metavar="FILE", help=f"For --http, in place of {TOKEN_VARIABLE}.")
@click.option("--max-clients", metavar="N", help=f"For --http: {_DEFAULT_CLIENTS} at once.")
@click.option("--tools", metavar="NAMES", multiple=True, help="Offer only these tools.")
@click.option(
    "--allowed-command", metavar="COMMAND", multiple=True, help="Run only these, with no shell."
)
@click.option("--max-timeout", metavar="TIME", help="The longest timeout that a call may ask for.")
@click.option("--max-read-bytes", metavar="SIZE", help="What one call may read from a file.")
@click.option("--max-read-lines", metavar="N", help="The same, in lines.")
@click.option("--max-write-bytes", metavar="SIZE", help="What one call may write.")
@click.option("--max-tool-output", metavar="N", help="Characters in one result: 8000.")
@click.option("--max-calls", metavar="N", help="Tool calls for each client.")
def command(**flags: Any) -> int:
    """Serve tools over the Model Context Protocol, with one sandbox for each client.

    The flags fix what the sandboxes and tools may do. Neither a client nor its model can widen it.
    A sandbox is removed after 30m without a call, unless --idle-timeout says otherwise. With
    --name, all clients share that one, and it is kept.
    """
    for name in ("port", "token_file", "max_clients"):
        if flags[name] is not None and not flags["http"]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --http.")
    port = _parsed(flags, "--port", values.count(0, 65535), _DEFAULT_PORT)
    most = _parsed(flags, "--max-clients", values.count(1, 10_000), _DEFAULT_CLIENTS)

    fields = {
        name: parse_field(name, value, flag)
        for name, flag in _POLICY_FLAGS.items()
        if (value := flags[flag[2:].replace("-", "_")]) not in (None, ())
    }
    options, name = pinned(keywords_from(flags)), flags["name"]
    idle = options.idle_timeout if "idle_timeout" in options.asked else _DEFAULT_IDLE_SECONDS
    if name is None:
        # The server removes it, and keeps its changes first. The sandbox's own timer would not.
        options = replace(options, idle_timeout=None, asked=options.asked - {"idle_timeout"})
    policy = ToolPolicy(**fields)
    token = _token(flags["token_file"]) if flags["http"] else None
    try:
        from fumehood.cli import mcp_server
    except ImportError as error:
        raise ConfigError(
            "this command needs version 2.4 or later of the MCP SDK;"
            " install it with: pip install 'fumehood[mcp]'"
        ) from error
    settings = mcp_server.Settings(options, policy, idle, name)
    settings.open_named()
    logging.basicConfig(level=logging.WARNING, handlers=[_Lines()])
    if not flags["http"]:
        return asyncio.run(mcp_server.serve_stdio(settings))
    from fumehood.cli.mcp_http import serve_http

    made_up = None if token else secrets.token_urlsafe(32)

    def announce(url: str) -> None:
        say(f"serving MCP at {url}")
        if made_up:
            say(f"{TOKEN_VARIABLE} is not set, so send the header: Authorization: Bearer {made_up}")

    return asyncio.run(serve_http(settings, port, token or made_up or "", most, announce))


class _Lines(logging.Handler):
    """Records quote what clients and sandboxes sent, which must not drive a terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        say(f"{record.getMessage().strip()}{cause}"[:2000])


def _parsed(flags: dict[str, Any], flag: str, parse: Callable[[object], _T], default: _T) -> _T:
    value = flags[flag[2:].replace("-", "_")]
    with values.called(flag):
        return default if value is None else parse(value)


def _token(path: str | None) -> str | None:
    """Never a flag's value, which every user of the machine could read."""
    if path is None:
        if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
            return None
    else:
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(4096)
        except OSError as error:
            raise ConfigError(
                f"cannot read {path!r}: {error.strerror}; check --token-file"
            ) from None
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        token = data.decode(encoding, errors="replace").strip()
    if not re.fullmatch(r"[!-~]{16,1024}", token):
        raise ConfigError(
            f"the token in {path or TOKEN_VARIABLE} must be 16 to 1024 ASCII characters with no"
            " space; make one with: openssl rand -hex 32"
        )
    return token
