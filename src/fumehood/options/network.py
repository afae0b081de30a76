"""Parsers for the network options. What they need loads only when one of them is set."""

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.table import select

if TYPE_CHECKING:
    from fumehood.options.network_credentials import Credential

NAMES = select(lambda it: it.group == "Network")
"""What `network.update` takes."""

_SECRET_NAME = r"(?i)(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)$"
_SECRET_VALUE = r"(sk-|[rs]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|hf_|AKIA|AIza)[\w-]{16}"


def rules(value: object) -> tuple[str, ...]:
    """Each rule in its one spelling. Commas and spaces separate rules too."""
    from fumehood.options import network_rules

    found: list[str] = []
    for item in [value] if isinstance(value, str) else values.items(value):
        if not isinstance(item, str):
            raise ValueError(f"must list rules as text, not {type(item).__name__}")
        found += network_rules.split(item)
        values.check_count(found)
    return tuple(dict.fromkeys(map(network_rules.spell, found)))


def hosts(value: object) -> dict[str, str]:
    from fumehood.options.network_hosts import address_of, canonical_host, written_address

    pins = {}
    for name, text in values.pairs(value).items():
        try:
            host, address = canonical_host(name), written_address(text)
            if address_of(host):
                raise ValueError
        except ValueError:
            raise ValueError(
                "must pin a name to an address, such as db.internal=10.0.0.5, not "
                + values.quoted(f"{name}={text}")
            ) from None
        pins[host] = address
    return pins


def trust(value: object) -> tuple[str, ...]:
    paths = []
    for item in [value] if isinstance(value, str | os.PathLike) else values.items(value):
        if not isinstance(item, str | os.PathLike) or "\0" in os.fsdecode(item):
            raise ValueError("must list the paths of PEM files")
        paths.append(values.host_path(os.fsdecode(item)))
    return tuple(dict.fromkeys(paths))


def credentials(value: object) -> "tuple[Credential, ...]":
    from fumehood.options.network_credentials import Credential, from_fields

    if isinstance(value, str):
        value = [entry for entry in value.split(";") if entry.strip()]
    found = [value] if isinstance(value, Credential | Mapping) else values.items(value)
    return tuple(item if isinstance(item, Credential) else from_fields(item) for item in found)


def credential_objects(value: object) -> "tuple[Credential, ...]":
    """For a keyword, which may come from far away, and so may not name the host's variables."""
    from fumehood.options.network_credentials import Credential

    if isinstance(value, Credential):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, Credential) for item in value):
        return tuple(value)
    raise ConfigError("credentials must be a list of fumehood.Credential(host, header, value)")


def max_upload(value: object) -> int | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    return values.size(0, 1 << 60)(value)


def secret_warnings(env: Mapping[str, str]) -> list[str]:
    """A line for each variable that looks like a key, and so should be a credential."""
    return [
        f"--env {name} looks like a secret, and the code can read it; to keep it outside, use"
        f" --credential host=HOST,header=HEADER,from={name},env={name}"
        for name, text in env.items()
        if re.match(_SECRET_VALUE, text) or (len(text) >= 8 and re.search(_SECRET_NAME, name))
    ]
