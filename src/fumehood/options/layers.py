"""Puts the sources of options in order: keyword, variable, preset, file, profile, default."""

import os
from collections.abc import Mapping
from typing import Any

from fumehood.options.config_file import read_config
from fumehood.options.model import GIB
from fumehood.options.table import DECLARED, OPTIONS, PROFILES, Options, find_option

STORED_DISK = 10 * GIB
"""The default `disk` with a workspace or a name."""

_BY_VARIABLE = {option.variable: name for name, option in OPTIONS.items()}


def resolve(keywords: Mapping[str, object]) -> Options:
    """Parse `keywords`, and fill in the rest. Raises `ConfigError` for anything wrong."""
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        if name != "config":
            option = DECLARED.get(name) or find_option(name)
            if value is not None or name == "timeout":
                given[name] = (option.keyword or option.parse)(value)

    for variable in filter(_BY_VARIABLE.__contains__, os.environ):
        name = _BY_VARIABLE[variable]
        if name not in given and (text := os.environ.get(variable, "")).strip():
            given[name] = OPTIONS[name].parse(text, variable)

    config = keywords.get("config")
    return complete(given, read_config(config), config)


def complete(
    given: Mapping[str, Any], from_file: Mapping[str, Any] | None = None, config: object = None
) -> Options:
    """Fill in what `given`, which is parsed, leaves unsaid. Only presets are read from `config`."""
    from_file = from_file or {}
    said = {**from_file, **given}
    if name_of_preset := said.get("resources", "large" if said.get("docker") else None):
        from fumehood.options.presets import preset

        # A preset stands where it was named: above the file's own sizes, unless the file named it.
        sizes = preset(name_of_preset, config)
        from_file = {**from_file, **sizes} if "resources" in given else {**sizes, **from_file}
    given = {**from_file, **given}

    chosen = {**PROFILES[given.get("profile", "default")], **given}
    asked = frozenset(chosen)
    if "workspace" in chosen and "disk" not in chosen:
        chosen["disk"] = STORED_DISK
    elif "disk" not in given:
        # Scratch files count as memory, so a full disk must come before a memory kill.
        half = chosen.get("memory", Options.memory) // 2
        chosen["disk"] = min(half, chosen.get("disk", half))
    return Options(**chosen, asked=asked)
