"""The login that `docker login` stored for a registry."""

import asyncio
import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fumehood.errors import ConfigError
from fumehood.images.work import shown
from fumehood.options.images import HUB, canonical_registry

_HUB_KEY = f"https://index.{HUB}/v1/"
# A keychain may stop to ask for its password.
_HELPER_SECONDS = 120


@dataclass(frozen=True)
class Login:
    """A password or a token for one registry."""

    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    registry_token: str = field(default="", repr=False)
    trouble: str = ""
    """Why there is no login, where one was meant to be. Public images need none."""

    @property
    def basic(self) -> str | None:
        pair = f"{self.username}:{self.password}".encode(errors="replace")
        return f"Basic {base64.b64encode(pair).decode()}" if self.username else None


def config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def server_name(registry: str) -> str:
    return _HUB_KEY if registry == HUB else registry


async def find(registry: str) -> Login:
    path = config_folder() / "config.json"
    try:
        config = json.loads(path.read_bytes().strip() or b"{}")
        if helper := _entry(config.get("credHelpers"), registry) or config.get("credsStore"):
            return await _ask(helper, server_name(registry))
        stored = _entry(config.get("auths"), registry) or {}
        pair = base64.b64decode(stored.get("auth") or "").decode()
        username, _, password = pair.partition(":")
        return Login(
            username or str(stored.get("username") or ""),
            password or str(stored.get("password") or ""),
            str(stored.get("identitytoken") or ""),
            str(stored.get("registrytoken") or ""),
        )
    except FileNotFoundError:
        return Login()
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        # Not the cause itself, which may quote a secret.
        raise ConfigError(f"cannot read the logins in {path}; mend it, or move it aside") from None


def _entry(table: dict[str, Any] | None, registry: str) -> Any:
    """Keys may be URLs."""
    table = table or {}
    hosts = {canonical_registry(key.split("://")[-1].partition("/")[0]): key for key in table}
    return table.get(server_name(registry)) or table.get(hosts.get(registry, ""))


async def _ask(helper: str, server: str) -> Login:
    if not re.fullmatch(r"[\w.-]+", helper):
        raise ValueError
    program, pipe = f"docker-credential-{helper}", asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            program, "get", stdin=pipe, stdout=pipe, stderr=pipe
        )
    except OSError as error:
        return Login(trouble=f"{program} could not be run: {error.strerror}")
    try:
        async with asyncio.timeout(_HELPER_SECONDS):
            output, errors = await process.communicate(server.encode())
        if process.returncode:
            said = shown((errors or output).decode(errors="replace"), 80)
            return Login(trouble="" if b"not found" in output else f"{program} failed: {said}")
        answer = json.loads(output)
        username, secret = str(answer["Username"]), str(answer["Secret"])
    except (TimeoutError, ValueError, KeyError, TypeError):
        return Login(trouble=f"{program} gave no answer that could be read")
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return Login(identity_token=secret) if username == "<token>" else Login(username, secret)
