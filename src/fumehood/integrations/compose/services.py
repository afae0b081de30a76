"""What a Compose document asks for, in fumehood's terms. What cannot be given is refused."""

import graphlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fumehood import Mount
from fumehood.integrations.compose.reading import read_variables
from fumehood.options import resolve, values
from fumehood.options.network_hosts import address_of, canonical_host
from fumehood.options.table import parse_option
from fumehood.options.values import quoted, suggestion

_MOST_SERVICES = 32
_TOP = ("services", "networks", "volumes", "name", "version")
_HONOURED = """
    build cap_add command container_name cpus depends_on deploy entrypoint env_file environment
    extra_hosts healthcheck hostname image links mem_limit network_mode networks pids_limit profiles
    read_only runtime security_opt tmpfs user volumes working_dir
"""
# Leaving these out weakens nothing, and a sample's sandboxes do not outlast it.
_IGNORED = """
    expose init labels logging mem_reservation memswap_limit platform ports pull_policy restart
    shm_size stdin_open stop_grace_period stop_signal tty
"""
_LIMITS = {"mem_limit": "memory", "cpus": "cpus", "pids_limit": "pids"}
_CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
_HEALTH = ("test", "disable", "retries", "interval", "timeout", "start_period", "start_interval")


class Build(NamedTuple):
    folder: Path
    file: Path
    arguments: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    no_cache: bool = False


@dataclass
class Service:
    """None leaves a setting to the image."""

    name: str
    image: str | Build
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    workdir: str | None = None
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    health: dict[str, Any] = field(default_factory=dict)
    """With the keys of an image's `Healthcheck`, and times in its nanoseconds."""
    waits_for: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    """Volumes of its own. Its root is as fresh and as private, so they are only folders there."""
    networks: dict[str, list[str]] = field(default_factory=dict)
    """Its names on each."""
    links: dict[str, str] = field(default_factory=dict)
    """Its own further names for other services."""
    is_shut: bool = True
    """Whether Docker would keep it from the outside, so that `allow` does not apply."""
    is_default: bool = False


def of_dockerfile(path: Path) -> list[Service]:
    return [Service("default", Build(path.parent, path), command=["tail", "-f", "/dev/null"])]


def of_document(document: object, folder: Path, variables: Mapping[str, str]) -> list[Service]:
    """Each comes after those that it waits for. Raises `ValueError`."""
    top = _table(document, "the file", _TOP)
    described = _table(top.get("services"), "services")
    if not 0 < len(described) <= _MOST_SERVICES:
        raise ValueError(f"it must have 1 to {_MOST_SERVICES} entries under `services`")
    networks = {"default": None, **_table(top.get("networks"), "networks")}
    found: dict[str, Service] = {}
    users: Counter[str] = Counter()
    for name, entry in described.items():
        try:
            given = _table(entry, "it", (*_HONOURED.split(), *_IGNORED.split()))
            if not given.get("profiles"):
                found[name] = service = _service(name, given, folder, variables)
                service.options |= _table(top.get("x-fumehood"), "x-fumehood")
                _limit(service, given)
                service.options |= _table(given.get("x-fumehood"), "x-fumehood")
                if config := _text(service.options, "config"):
                    service.options["config"] = folder / os.path.expanduser(config)
                _connect(service, given, networks)
                users.update(_mount(service, given, folder))
                resolve(service.options)
        except ValueError as error:
            raise ValueError(f"in the service {quoted(name)}, {error}") from None
    if shared := [name for name, count in users.items() if count > 1]:
        raise ValueError(f"services cannot share the volume {quoted(shared[0])}; use the network")
    for service in found.values():
        if lacking := service.waits_for.keys() - found.keys():
            raise ValueError(f"{service.name} depends on {quoted(min(lacking))}; add that service")
    try:
        order = graphlib.TopologicalSorter({name: it.waits_for for name, it in found.items()})
        return [found[name] for name in order.static_order()]
    except graphlib.CycleError as error:
        raise ValueError(f"{' and '.join(error.args[1][1:])} wait in a circle; break it") from None


def _service(
    name: str, given: dict[str, Any], folder: Path, variables: Mapping[str, str]
) -> Service:
    if given.get("build") is not None:
        build = _long(given["build"], "context", "build", "dockerfile args target no_cache pull")
        context = folder / os.path.expanduser(_text(build, "context") or ".")
        image: str | Build = Build(
            context,
            context / (_text(build, "dockerfile") or "Dockerfile"),
            tuple(_pairs(build, "args", variables).items()),
            _text(build, "target"),
            _switch(build, "no_cache"),
        )
    elif not (image := _text(given, "image") or ""):
        raise ValueError("there is no `image` or `build`; give one")
    service = Service(name, image, user=_text(given, "user"), workdir=_text(given, "working_dir"))
    service.entrypoint, service.command = _words(given, "entrypoint"), _words(given, "command")
    service.is_default = _switch(given, "x-default")
    for entry in _list(given, "env_file"):
        file = _long(entry, "path", "env_file", "required")
        path = folder / (_text(file, "path") or "")
        if _switch(file, "required", True) or path.exists():
            service.env |= read_variables(path)
    service.env |= _pairs(given, "environment", variables)
    service.health = _health(_table(given.get("healthcheck"), "healthcheck", _HEALTH))
    for other, terms in _named(given, "depends_on").items():
        condition = _table(terms, "depends_on").get("condition", _CONDITIONS[0])
        with values.called("a condition"):
            service.waits_for[other] = values.choice(*_CONDITIONS)(condition)
    return service


def _health(given: dict[str, Any]) -> dict[str, Any]:
    health: dict[str, Any] = {}
    if _switch(given, "disable"):
        return {"Test": ["NONE"]}
    if test := given.get("test"):
        health["Test"] = ["CMD-SHELL", test] if isinstance(test, str) else _words(given, "test")
        if health["Test"][0] not in ("CMD", "CMD-SHELL", "NONE"):
            raise ValueError("a healthcheck's list must start with CMD, CMD-SHELL or NONE")
    for key in given.keys() & {"retries", "interval", "timeout", "start_period"}:
        with values.called(f"a healthcheck's {key}"):
            if key == "retries":
                health["Retries"] = values.count(0, 1 << 31)(given[key])
            elif not re.fullmatch("(0+[a-z]*)+", str(given[key])):
                health[key.title().replace("_", "")] = (values.duration(given[key]) or 0) * 1e9
    return health


def _limit(service: Service, given: dict[str, Any]) -> None:
    deploy = _table(given.get("deploy"), "deploy", ("resources", "restart_policy"))
    resources = _table(deploy.get("resources"), "resources", ("limits", "reservations"))
    _table(resources.get("reservations"), "reservations", ("cpus", "memory"))
    limits = {option: _text(given, key) for key, option in _LIMITS.items()}
    limits |= _table(resources.get("limits"), "limits", tuple(_LIMITS.values()))
    options = service.options
    options |= {name: it for name, it in limits.items() if it not in (None, "0", "-1")}
    if _switch(given, "read_only"):
        options["readonly_root"] = True
    if added := [str(it).upper().removeprefix("CAP_") for it in _list(given, "cap_add")]:
        options["capabilities"] = added
    if (runtime := _text(given, "runtime")) == "runsc":
        options["isolation"] = "gvisor"
    elif runtime not in (None, "runc"):
        raise ValueError(f"the runtime {quoted(runtime)} is not supported; use runc or runsc")
    for entry in _list(given, "security_opt"):
        if not re.fullmatch("no-new-privileges([:=]true)?", str(entry)):  # Which always holds.
            raise ValueError(f"the security_opt {quoted(entry)} is not supported; remove it")


def _connect(service: Service, given: dict[str, Any], networks: dict[str, Any]) -> None:
    if isinstance(hosts := given.get("extra_hosts"), list):
        hosts = [it if "=" in it else it.replace(":", "=", 1) for it in map(str, hosts)]
    if hosts:
        service.options["hosts"] = hosts
    if mode := _text(given, "network_mode"):
        if mode not in ("none", "bridge"):
            raise ValueError(f"the network_mode {quoted(mode)} is not supported; use `networks`")
        service.is_shut = mode == "none"
        return
    own = [service.name, *filter(None, (_text(given, it) for it in ("container_name", "hostname")))]
    for name, terms in (_named(given, "networks") or {"default": None}).items():
        if name not in networks:
            raise ValueError(f"the network {quoted(name)} is unknown; list it under `networks`")
        network = _table(networks[name], "a network", ("internal", "driver", "name", "labels"))
        aliases = _list(_table(terms, "a network", ("aliases",)), "aliases")
        service.networks[name] = [_host(it) for it in (*own, *aliases)]
        service.is_shut &= _switch(network, "internal")
    for link in _list(given, "links"):
        other, _, alias = str(link).partition(":")
        service.links[_host(alias or other)] = other
        service.waits_for.setdefault(other, _CONDITIONS[0])


def _mount(service: Service, given: dict[str, Any], folder: Path) -> set[str]:
    """Returns the named volumes that it uses."""
    named = set()
    service.folders += [str(it).partition(":")[0] for it in _list(given, "tmpfs")]
    for entry in _list(given, "volumes"):
        if isinstance(entry, str):
            source, target, flags, *_ = (
                (*entry.split(":"), "", "") if ":" in entry else ("", entry, "")
            )
            kind = "bind" if source.startswith((".", "/", "~")) else "volume"
            is_read_only = "ro" in flags.split(",")
        else:
            terms = _long(entry, "target", "a volume", "type source read_only bind volume tmpfs")
            kind, source, target = (_text(terms, it) or "" for it in ("type", "source", "target"))
            is_read_only = _switch(terms, "read_only")
        if kind == "bind" and is_read_only:
            mount = Mount(folder / os.path.expanduser(source), target)
            others = parse_option("mounts", service.options.get("mounts") or [])
            service.options["mounts"] = [*others, mount]
        elif kind == "bind":
            raise ValueError(
                f"every sample could write to your {quoted(source)}; make it read-only"
            )
        elif kind in ("volume", "tmpfs"):
            service.folders.append(target)
            named |= {source} - {""}
        else:
            raise ValueError(f"a volume's type cannot be {quoted(kind)}; use bind, volume or tmpfs")
    return named


def _host(name: object) -> str:
    try:
        host = canonical_host(str(name))
    except ValueError:
        host = "localhost"
    if address_of(host) or f".{host}".endswith(".localhost"):
        raise ValueError(f"{quoted(name)} cannot be its name on a network; choose one such as db")
    return host


def _table(value: object, called: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{called} must be a mapping, with lines such as `name: value`")
    for key in value or ():
        if keys and key not in keys and not key.startswith("x-"):
            remedy = suggestion(key.lower(), keys) or "remove it"
            raise ValueError(f"{called} has {quoted(key)}, which is not supported; {remedy}")
    return value or {}


def _long(value: object, short: str, called: str, others: str) -> dict[str, Any]:
    """Text stands for the key `short` alone."""
    return _table(
        {short: value} if isinstance(value, str) else value, called, (short, *others.split())
    )


def _text(table: dict[str, Any], key: str) -> str | None:
    if not isinstance(value := table.get(key), str | None):
        raise ValueError(f"`{key}` must be one value, and not a list or a mapping")
    return value or None


def _switch(table: dict[str, Any], key: str, default: bool = False) -> bool:
    with values.called(f"`{key}`"):
        return values.boolean(_text(table, key) or default)


def _list(table: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(value := table.get(key), str | list | None):
        raise ValueError(f"`{key}` must be a list, with lines such as `- value`")
    return [value] if isinstance(value, str) else value or []


def _named(table: dict[str, Any], key: str) -> dict[str, Any]:
    """A list of names stands for a mapping of each to nothing."""
    value = table.get(key)
    return value if isinstance(value, dict) else dict.fromkeys(map(str, _list(table, key)))


def _words(table: dict[str, Any], key: str) -> list[str] | None:
    if (value := table.get(key)) is None:
        return None
    try:
        words = shlex.split(value) if isinstance(value, str) else _list(table, key)
    except ValueError:
        words = [None]
    if not all(isinstance(it, str) for it in words):
        raise ValueError(f"`{key}` must be a list of words, or text whose quotes are closed")
    return words


def _pairs(table: dict[str, Any], key: str, variables: Mapping[str, str]) -> dict[str, str]:
    """A name with no value takes the variable of that name, if there is one."""
    given = table.get(key)
    if not isinstance(given, dict):
        split = (str(it).partition("=") for it in _list(table, key))
        given = {name: value if sign else None for name, sign, value in split}
    found = {
        name: variables.get(name) if it is None else _text(given, name) or ""
        for name, it in given.items()
    }
    return {name: it for name, it in found.items() if it is not None}
