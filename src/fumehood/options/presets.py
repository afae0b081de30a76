"""`resources`: named sizes, which `[presets.NAME]` in the config file changes or adds to."""

from collections.abc import Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.config_file import read_table
from fumehood.options.model import GIB, MIB
from fumehood.options.table import OPTIONS

BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "small": {"memory": 512 * MIB, "cpus": 1.0, "pids": 256, "disk": 2 * GIB},
    "large": {"memory": 8 * GIB, "cpus": 4.0, "pids": 2048, "disk": 50 * GIB},
}
_SIZES = tuple(BUILT_IN["small"])


def preset(name: str, config: object) -> dict[str, Any]:
    own = {key.strip().lower(): table for key, table in read_table(config, "presets").items()}
    if name not in own and name not in BUILT_IN:
        known = list(filter(str.isprintable, {**BUILT_IN, **own}))
        remedy = values.suggestion(name, known) or (
            f"use {', '.join(known)}, or add [presets.{name}] to the config file"
        )
        raise ConfigError(f"resources names no preset: {values.quoted(name)}; {remedy}")
    table, where = own.get(name, {}), f"[presets.{name}] of the config file"
    if not isinstance(table, Mapping):
        raise ConfigError(f'{where} must be a table, with lines such as memory = "2g"')
    sizes = dict(BUILT_IN.get(name, {}))
    for key, value in table.items():
        if (size := key.strip().lower()) not in _SIZES:
            raise ConfigError(f"{where} cannot set {values.quoted(key)}; use {', '.join(_SIZES)}")
        sizes[size] = OPTIONS[size].parse(value, f"{size} in {where}")
    return sizes
