"""E2B's templates: an image and sizes, from `[templates.NAME]` in the config file."""

import re
from collections.abc import Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import layers, values
from fumehood.options.layers import STORED_DISK, read_table
from fumehood.options.table import OPTIONS
from fumehood.server import policy
from fumehood.server.e2b.boxes import USER
from fumehood.server.service import Service

BUILT_IN = ("base", "code-interpreter-v1")

_SETTINGS = ("image", "resources", "memory", "cpus", "pids", "disk", "env", "setup", "services")


def read(config: object) -> dict[str, dict[str, Any]]:
    """Every template's options, parsed."""
    found: dict[str, dict[str, Any]] = {name: {} for name in BUILT_IN}
    for name, table in read_table(config, "templates").items():
        where = f"[templates.{name}] of the config file"
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}", name):
            raise ConfigError(f"rename {where}: use up to 40 letters, digits, - and _")
        if not isinstance(table, Mapping):
            raise ConfigError(f'{where} must be a table, with lines such as memory = "2g"')
        parsed = {}
        for key, value in table.items():
            if (option := key.strip().lower()) not in _SETTINGS:
                remedy = values.suggestion(option, _SETTINGS) or f"use {', '.join(_SETTINGS)}"
                raise ConfigError(f"{where} cannot set {values.quoted(key)}; {remedy}")
            parsed[option] = OPTIONS[option].parse(value, f"{option} in {where}")
        sizes = layers.preset(parsed["resources"], config) if "resources" in parsed else {}
        found[name.lower()] = {**sizes, **parsed}
    return found


def granted_images(config: object) -> tuple[str, ...]:
    """The operator has named these, so they may come from the host's engine or files."""
    return policy.exact_images(it["image"] for it in read(config).values() if "image" in it)


def preset(service: Service, template: Mapping[str, Any]) -> dict[str, Any]:
    """A template's options, over what every program written for E2B expects."""
    defaults = service.defaults
    expected: dict[str, Any] = {"file_roots": ("/",)}
    if "disk" not in defaults.asked:
        expected["disk"] = STORED_DISK
    if service.backend == "native" and not _native_has_keeper():
        expected["backend"] = "native"  # Where the service gives the user its name.
    else:
        expected |= {"agent_user": USER, "preload": ()}
    return {**expected, **template, "env": {**defaults.env, **template.get("env", {})}}


def _native_has_keeper() -> bool:
    from fumehood.backends.native import identity

    return identity.keepers_id(identity.dedicated_id()) is not None
