"""The providers' variables. A named sandbox stores them, but its key is only held in memory."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from fumehood.errors import ConfigError
from fumehood.options import remote

_VERSION = 1
_NAMES = {
    "e2b": ("API_URL", "SANDBOX_URL", "DOMAIN", "TEMPLATE_SMALL", "TEMPLATE_LARGE"),
    "daytona": ("API_URL", "AUTO_ARCHIVE_MINUTES", "SNAPSHOT", "SNAPSHOT_SMALL", "SNAPSHOT_LARGE"),
}
_LONGEST_VALUE = 512

_lent: dict[str, dict[str, str]] = {}
"""In the daemon: for each API's address, its clients' keys by their marks. The newest is last."""


@dataclass(frozen=True)
class Settings:
    """Which provider's API to call, and how."""

    provider: str
    values: Mapping[str, str]
    """By the variable's name, without the provider's."""
    key: str = field(repr=False)

    @classmethod
    def find(cls, provider: str, stored: str | None = None) -> "Settings":
        """From this process's variables, or from what `to_json` gave."""
        if stored is None:
            values = _variables(provider)
            return cls(provider, values, _own_key(provider))
        found = json.loads(stored)
        if found["version"] > _VERSION:
            raise ConfigError(f"a newer fumehood made this {provider} sandbox; upgrade fumehood")
        url = found["values"]["API_URL"]
        keys = dict(_lent.get(url, {}))
        if own := own_keys().get(url):
            keys[_mark(own)] = own
        if not keys:
            raise ConfigError(
                f"this sandbox is at {url}, and fumehood stores no key; set"
                f" {_variable(provider, 'API_KEY')}, and any URL that it had"
            )
        # Another may be of another account, but the first may have been replaced since.
        return cls(provider, found["values"], keys.get(found["mark"]) or [*keys.values()][-1])

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, "values": self.values, "mark": _mark(self.key)})

    @property
    def url(self) -> str:
        return self.values["API_URL"]

    def variable(self, name: str) -> str:
        return _variable(self.provider, name)


def own_keys() -> dict[str, str]:
    """This process's keys, each under the one address that it may be sent to."""
    found = {}
    for provider in _NAMES:
        with suppress(ConfigError):
            key = _own_key(provider)
            found[_variables(provider)["API_URL"]] = key
    return found


def lend(keys: Mapping[str, str]) -> None:
    for url, key in keys.items():
        held = _lent.setdefault(url, {})
        held.pop(_mark(key), None)
        held[_mark(key)] = key


def _mark(key: str) -> str:
    """Enough to tell a few keys apart, and of no use for finding one."""
    return hashlib.sha256(key.encode()).hexdigest()[:6]


def _variable(provider: str, name: str) -> str:
    return f"{provider.upper()}_{name}"


def _read(variable: str) -> str:
    return os.environ.get(variable, "").removeprefix("\ufeff").strip()


def _own_key(provider: str) -> str:
    variable = _variable(provider, "API_KEY")
    if not (key := _read(variable)):
        raise ConfigError(f"the {provider} back end needs a key; set {variable}")
    try:
        return remote.api_key(key)
    except ValueError:
        raise ConfigError(
            f"{variable} must be one word of printable ASCII; copy it again"
        ) from None


def _variables(provider: str) -> dict[str, str]:
    values = {name: it for name in _NAMES[provider] if (it := _read(_variable(provider, name)))}
    for name, text in values.items():
        variable = _variable(provider, name)
        if len(text) > _LONGEST_VALUE or not text.isprintable():
            raise ConfigError(f"{variable} must be one line of up to {_LONGEST_VALUE} characters")
        if name.endswith("MINUTES") and not (text.isascii() and text.isdigit() and len(text) < 9):
            raise ConfigError(f"{variable} must be a whole number of minutes, such as 1440")
        try:
            if name.endswith("URL"):
                values[name] = remote.url(text)
            elif name == "DOMAIN":
                values[name] = remote.url(f"https://{text}").removeprefix("https://")
        except ValueError:
            kind = "a URL with no login or query" if name.endswith("URL") else "a domain's name"
            raise ConfigError(f"{variable} must be {kind}; mend it, or unset it") from None
    if provider == "daytona":
        return {"API_URL": "https://app.daytona.io/api", **values}
    if "API_URL" in values and "DOMAIN" not in values:
        # Or the API would be the user's own, and the sandboxes' traffic would go to E2B.
        return {"SANDBOX_URL": values["API_URL"], **values}
    domain = values.get("DOMAIN", "e2b.app")
    return {"DOMAIN": domain, "API_URL": f"https://api.{domain}", **values}
