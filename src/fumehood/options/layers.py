"""Puts the sources of options in order: keyword, variable, preset, file, profile, default."""

import codecs
import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.model import GIB, MIB
from fumehood.options.table import DECLARED, OPTIONS, PROFILES, Options, find_option
from fumehood.options.values import quoted

VERSION = 1
_LARGEST_FILE = 1 << 20
# `tomllib` takes time and memory that grow with the square of a dotted key's parts.
_LONG_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){128}"""
_TABLES = ("agents", "presets", "server", "templates")

_Contents = tuple[Mapping[str, Any], Mapping[str, Mapping[str, Any]]]

BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "small": {"memory": 512 * MIB, "cpus": 1.0, "pids": 256, "disk": 2 * GIB},
    "large": {"memory": 8 * GIB, "cpus": 4.0, "pids": 2048, "disk": 50 * GIB},
}
_SIZES = tuple(BUILT_IN["small"])

STORED_DISK = 10 * GIB
"""The default `disk` with a workspace, sudo or a name."""

_BY_VARIABLE = {option.variable: name for name, option in OPTIONS.items()}


def read_config(named: object) -> Mapping[str, Any]:
    """The parsed options in the file `named`. With None, those in the user's file, if any."""
    return _read(named)[0]


def read_table(named: object, table: str) -> Mapping[str, Any]:
    """A table of the same file that is not an option, unparsed. It is shared: do not change it."""
    return _read(named)[1].get(table, {})


def _read(named: object) -> _Contents:
    if named is None:
        named = os.environ.get("FUMEHOOD_CONFIG") or None
    if named is None:
        path = user_config_path()
    elif isinstance(named, str | os.PathLike):
        path = os.path.expanduser(os.fsdecode(named))
    else:
        raise ConfigError(f"config must be the path of a TOML file, not {type(named).__name__}")
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        # A service that has dropped to another user often keeps a HOME that it cannot enter.
        if named is None:
            return {}, {}
        raise _unreadable(path, error) from None
    return _load(path, (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns))


def user_config_path() -> str:
    """Where the user's file would be. Never relative, which would lead to the working folder."""
    return _config_path(os.environ.get("XDG_CONFIG_HOME", ""), os.environ.get("HOME"))


@functools.lru_cache(maxsize=1)
def _config_path(xdg_folder: str, home: str | None) -> str:
    if sys.platform == "linux":
        # The answer that platformdirs gives, without the milliseconds of importing it.
        base = xdg_folder if os.path.isabs(xdg_folder) else os.path.expanduser("~/.config")
        folder = os.path.join(base, "fumehood")
    else:
        from platformdirs import user_config_dir

        folder = user_config_dir("fumehood", appauthor=False)
    return os.path.join(folder, "config.toml") if os.path.isabs(folder) else ""


@functools.lru_cache(maxsize=16)
def _load(path: str, revision: object) -> _Contents:
    """`revision` only keys the cache, so that a changed file is read again."""
    document: dict[str, Any] = {}
    for key, value in _read_toml(path).items():
        name = key.strip().lower().replace("-", "_")
        if name in document:
            raise ConfigError(f"{quoted(name)} is set twice in {path!r}; remove one")
        document[name] = value
    _check_version(path, document.pop("version", VERSION))
    tables = {name: document.pop(name) for name in _TABLES if name in document}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ConfigError(f"{name} in {path!r} must be a table; start it with [{name}]")
    options = {
        name: find_option(name, f" in {path!r}").parse(value, f"{name} in {path!r}")
        for name, value in document.items()
    }
    return options, tables


def _read_toml(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"the config file {path!r} is over 1m; check that it is the right file")
    try:
        text = data.decode(_encoding(data))
        if re.search(_LONG_KEY, text):
            raise RecursionError
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise ConfigError(f"the config file {path!r} is not UTF-8; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        cause = cause if len(cause) <= 200 else f"{cause[:150]}...{cause[-47:]}"  # It quotes keys.
        raise ConfigError(
            f'the config file {path!r} is not valid TOML: {cause}; lines look like memory = "512m"'
        ) from None


def _encoding(data: bytes) -> str:
    """Windows tools write UTF-16. TOML starts in ASCII, so a NUL gives it away without a BOM."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8-sig")


def _check_version(path: str, version: object) -> None:
    if type(version) is int and version > VERSION:
        raise ConfigError(
            f"the config file {path!r} has version {quoted(version)}, and this fumehood reads "
            f"version {VERSION}; upgrade fumehood"
        )
    if version is True or version not in (1, "1", "1.0"):
        raise ConfigError(f"version in {path!r} must be {VERSION}, not {quoted(version)}")


def _unreadable(path: str, error: Exception) -> ConfigError:
    cause = getattr(error, "strerror", error)
    return ConfigError(f"cannot read the config file {path!r}: {cause}; check its path and mode")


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
        # A preset stands where it was named: above the file's own sizes, unless the file named it.
        sizes = preset(name_of_preset, config)
        from_file = {**from_file, **sizes} if "resources" in given else {**sizes, **from_file}
    given = {**from_file, **given}

    profile = PROFILES[given.get("profile", "default")]
    chosen = {**profile, **given}
    if "syscalls" in profile:
        chosen["syscalls"] = tuple(dict.fromkeys((*profile["syscalls"], *chosen["syscalls"])))
    if chosen.get("sudo") and chosen.get("readonly_root"):
        raise ConfigError(
            "`sudo` needs a writable root; leave `readonly_root` out, or turn sudo off"
        )
    asked = frozenset(chosen)
    if ("workspace" in chosen or chosen.get("sudo")) and "disk" not in chosen:
        chosen["disk"] = STORED_DISK
    elif "disk" not in given and chosen.get("profile") != "dev":
        # Scratch files count as memory, so a full disk must come before a memory kill.
        half = chosen.get("memory", Options.memory) // 2
        chosen["disk"] = min(half, chosen.get("disk", half))
    return Options(**chosen, asked=asked)
