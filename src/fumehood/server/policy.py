"""Turns what a client asks for into a sandbox's options, under its key.

What a sandbox reaches is decided by `fumehood.firewall.policy`, for each connection.

An option is closed to clients unless its declaration says otherwise.
"""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from fumehood.backends.isolation import STRENGTHS
from fumehood.errors import ConfigError, PolicyDenied
from fumehood.firewall import policy as firewall
from fumehood.firewall.policy import WEB_PORTS
from fumehood.firewall.presets import expand
from fumehood.options import (
    Options,
    images,
    layers,
    network,
    network_hosts,
    network_rules,
    parse_option,
    values,
)
from fumehood.options.changes import check_names
from fumehood.options.layers import STORED_DISK
from fumehood.options.network_credentials import Credential
from fumehood.options.network_rules import ANY, Rule
from fumehood.options.table import DECLARED, PROFILES, find_option, select
from fumehood.options.tokens import Tokens
from fumehood.server.keys import OWN, Key

GRANTED = select(lambda it: it.key == "grant")
CREDENTIALS = "credentials"
"""Not a client's own, which need no grant: those that the server was started with."""

_WHOLE = (*select(lambda it: it.key == "grant" and it.metavar == ""), CREDENTIALS)
_PATTERNED = ("image", "packages", "preload")
_UNSET = Options()

LIMITS = {name: it.most for name, it in DECLARED.items() if it.key == "limit"}
"""The most that a client may ask for, where neither its key nor the server's options say."""

SETTABLE = select(lambda it: it.key not in ("closed", "ignored"))

_IGNORED = select(lambda it: it.key == "ignored")
_MOST_LABELS = 16 << 10


def fits(text: str, ceiling: Collection[str]) -> bool:
    """Both are as `network_rules.spell` gives them."""
    if text in ceiling or text.startswith("@"):
        parts, held = map(network_rules.without_dev, ([text], ceiling))
        return set(parts) <= set(held) or ANY in ceiling
    rule = network_rules.parse(text)
    above = [network_rules.parse(it) for it in ceiling if not it.startswith("@")]
    ports = [port for it in above if _holds_host(it, rule) for port in _ports(it)]
    return ANY in ports or set(_ports(rule)) <= set(ports)


def _holds_host(above: Rule, rule: Rule) -> bool:
    if above.host == rule.host:
        return True
    if rule.range is None:
        if above.host == ANY:
            return rule.host != "localhost"
        return above.host.startswith("*.") and rule.host.endswith(above.host[1:])
    closed = network_hosts.closed_block(rule.range.network_address)
    widest = closed[0].prefixlen if closed and rule.range.prefixlen >= closed[0].prefixlen else 0
    if above.range is None:
        return above.host == ANY and not widest
    holds = rule.range[0] in above.range and rule.range[-1] in above.range
    return holds and above.range.prefixlen >= widest


def _ports(rule: Rule) -> tuple[int | str, ...]:
    if rule.port is None:
        return (ANY,) if rule.host == ANY else WEB_PORTS
    return (rule.port,)


def parse(text: str) -> list[str]:
    """The grants in `text`, each in its one spelling."""
    name, has_value, value = text.strip().partition("=")
    name, known = name.strip().lower().replace("-", "_"), (*GRANTED, CREDENTIALS)
    name = {"mount": "mounts", "capability": "capabilities", "syscall": "syscalls"}.get(name, name)
    if name not in known:
        remedy = values.suggestion(name, known) or f"the grants are {', '.join(known)}"
        raise ConfigError(f"there is no grant named {values.quoted(name)}; {remedy}")
    if not has_value:
        return [name]
    if name in _WHOLE:
        raise ConfigError(f"the grant {name} takes no value; give its name alone")
    if name in _PATTERNED and "*" in value:
        return [f"{name}={value.strip()}"]
    if not (found := _items(name, parse_option(name, value))):
        raise ConfigError(f"the grant {name}= has no value; give one, or the name alone for any")
    return [f"{name}={item}" for item in found]


def missing(name: str, value: Any, grants: Iterable[str], defaults: Options) -> list[str]:
    """The parts of a parsed option that neither a grant nor the server's own options hold."""
    is_unset = name in _WHOLE and bool(value) == bool(getattr(_UNSET, name))
    if is_unset or value == getattr(defaults, name):
        return []
    held = _items(name, getattr(defaults, name))
    for grant in grants:
        if grant == name:
            return []
        if grant.startswith(f"{name}="):
            held.append(grant.partition("=")[2])
    return [item for item in _items(name, value) if not any(_holds(name, it, item) for it in held)]


def exact_images(named: Iterable[str]) -> tuple[str, ...]:
    """For `Options.granted_images`: these very images, and no other tag of theirs."""
    found = []
    for image in named:
        if images.is_archive(image) or images.is_digest(image):
            found.append(image)
            continue
        with suppress(ValueError):  # The back end says what is wrong with it.
            registry, repository, tag, digest = images.reference(image)
            found.append(digest or f"{registry}/{repository}:{tag or 'latest'}")
    return tuple(found)


def _items(name: str, value: Any) -> list[str]:
    if name == "mounts":
        return [f"{mount.source}:{'rw' if mount.writable else 'ro'}" for mount in value]
    if isinstance(value, Mapping):
        return [f"{host}={address}" for host, address in value.items()]
    return list(value) if isinstance(value, tuple) else [] if value is None else [str(value)]


def _holds(name: str, held: str, item: str) -> bool:
    if name == "mounts":
        # The very path, and none below it: a sandbox that can write there could plant a link.
        return held in (item, item.removesuffix(":ro") + ":rw" if item.endswith(":ro") else item)
    if name in _PATTERNED and "*" in held:
        # A star stands for no slash, so it cannot lead to a file, a URL or another registry.
        return bool(re.fullmatch(r"[\w.=<>~+-]*".join(map(re.escape, held.split("*"))), item))
    return held == item


class Policy:
    """What one key may ask of a server that has these defaults."""

    def __init__(self, key: Key, defaults: Options, config: object = None) -> None:
        self._key = key
        self._config = config
        self._defaults = dataclasses.replace(
            defaults, credentials=(), hooks=(), asked=defaults.asked - {"credentials", "hooks"}
        )
        self._hooks = defaults.hooks
        trusted = key.id == OWN or CREDENTIALS in key.grants
        self._servers_credentials = defaults.credentials
        self._credentials = defaults.credentials if trusted else ()
        self.ceiling = (
            tuple(dict.fromkeys(defaults.allow + key.allow)) if key.id == OWN else key.allow
        )
        """The rules that bound its sandboxes' network."""
        self.limits = {
            name: key.limits.get(name, getattr(defaults, name) if name in defaults.asked else most)
            for name, most in LIMITS.items()
        }

    def vet(
        self,
        given: Mapping[str, Any],
        preset: Mapping[str, Any] | None = None,
        disk: int | None = None,
    ) -> Options:
        """Parse a client's options, and fill in the server's. `preset` is parsed, and trusted.

        `disk` is a default that suits the use. It gives way to every limit, and is never refused.
        """
        base = self._defaults
        if preset:
            base = dataclasses.replace(base, **preset, asked=base.asked | set(preset))
        chosen = self._parsed(given)
        if "resources" in chosen:
            chosen = {**layers.preset(chosen["resources"], self._config), **chosen}
        if chosen.get("profile", base.profile) != base.profile:
            if base.profile == "strict":
                raise PolicyDenied("this server's profile is strict; leave `profile` out")
            for name, value in PROFILES[chosen["profile"]].items():
                chosen.setdefault(name, self._capped(name, value) if name in LIMITS else value)
        if chosen.get("sudo"):
            chosen.pop("readonly_root", None)  # It follows, and needs no grant of its own.
        self._check(chosen, base)

        asked = base.asked | set(chosen)
        for name in ("env", "labels"):
            chosen[name] = {**getattr(base, name), **chosen.get(name, {})}
        chosen["deny"] = self._denied(chosen.get("deny", ()))
        chosen.setdefault("allow", tuple(it for it in base.allow if fits(it, self.ceiling)))
        chosen["isolation"] = max(
            base.isolation, chosen.get("isolation", base.isolation), key=STRENGTHS.index
        )
        if "disk" not in asked:
            disk = disk or (STORED_DISK if chosen.get("sudo") else None)
            chosen["disk"] = disk or self._capped("memory", chosen.get("memory", base.memory)) // 2
        elif disk:
            chosen.setdefault("disk", min(disk, base.disk))
        chosen["granted_images"] = self._granted_images(chosen.get("image", base.image))
        options = dataclasses.replace(base, **chosen, asked=asked, owner=self._key.id)
        return self._under_limits(options)

    def vet_options(self, options: Options) -> Options:
        """Like `vet`, for options that were decoded whole. Every field that is set is checked."""
        given = {}
        for name in (field.name for field in dataclasses.fields(Options)):
            value = getattr(options, name)
            if name in options.asked or (name != "disk" and value != getattr(_UNSET, name)):
                given[name] = value
        for name in ("asked", "owner", "engine", "python", *_IGNORED):
            given.pop(name, None)
        if given.get("backend") in ("remote", "auto"):
            del given["backend"]
        # Half of memory is worked out again here. Any other size is for a workspace or a name.
        return self.vet(given, disk=None if options.disk == options.memory // 2 else options.disk)

    def vet_update(self, given: Mapping[str, Any], current: Options) -> dict[str, Any]:
        """The changes to make to a sandbox whose options are `current`."""
        check_names(given)
        changes = self._parsed(given)
        self._check(changes, self._defaults)
        if "deny" in changes:
            changes["deny"] = self._denied(changes["deny"])
        if "env" in changes:
            changes["env"] = {**self._defaults.env, **changes["env"]}
        if self._credentials:
            credentials = self._with_credentials(dataclasses.replace(current, **changes))
            if "credentials" in changes or credentials != current.credentials:
                changes["credentials"] = credentials
        return changes

    def enforce(self, options: Options) -> Options:
        """For each start. The key, or the server's options, may have changed since it was made."""
        key, defaults = self._key, self._defaults
        for name in GRANTED if key.former_grants else ():
            value = getattr(options, name)
            lacking = missing(name, value, key.grants, defaults)
            if set(lacking) - set(missing(name, value, key.former_grants, defaults)):
                raise _needs_grant(name)
        return dataclasses.replace(
            self._under_limits(options),
            isolation=max(options.isolation, defaults.isolation, key=STRENGTHS.index),
            allowed_images=defaults.allowed_images,
            ceiling=self.ceiling,
            routing=None,
            process_ceiling=self.limits["max_processes"],
            deny=self._denied(options.deny),
            credentials=self._with_credentials(options),
            hooks=self._hooks + options.hooks,
            granted_images=self._granted_images(options.image),
        )

    def timeout(self, value: object) -> float | None:
        """One call's timeout, parsed and checked."""
        seconds: float | None = find_option("timeout").parse(value)
        self._check({"timeout": seconds}, self._defaults)
        return seconds

    def _parsed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        parsed = {}
        for name, value in given.items():
            if name not in SETTABLE:
                if name not in ("config", *vars(_UNSET)):
                    find_option(name)
                raise PolicyDenied(f"`{name}` is the server's to set; leave it out")
            if value is None and name not in LIMITS:
                continue
            if DECLARED[name].key == "objects":
                parsed[name] = _as_objects(name, value)
            elif value is not None or LIMITS[name] is None:
                parsed[name] = find_option(name).parse(value)
        return parsed

    def _check(self, chosen: Mapping[str, Any], base: Options) -> None:
        for name, value in chosen.items():
            if name in LIMITS and self._capped(name, value) != value:
                most = self._capped(name, value)
                shown = values.format_size(int(most)) if DECLARED[name].is_size else f"{most:g}"
                raise PolicyDenied(f"this key's `{name}` is at most {shown}; ask for no more")
            if name in GRANTED and missing(name, value, self._key.grants, base):
                raise _needs_grant(name)
        for rule in chosen.get("allow", ()):
            if not fits(rule, self.ceiling):
                held = values.quoted(", ".join(self.ceiling)) if self.ceiling else "no network"
                raise PolicyDenied(
                    f"the rule {values.quoted(rule)} is beyond this key, which has {held}; the"
                    " server's operator can add it with `fumehood keys create --allow`"
                )
        if sum(len(a) + len(b) for a, b in chosen.get("labels", {}).items()) > _MOST_LABELS:
            raise ConfigError("labels must be under 16k in all; keep larger data in a file")

    def _capped(self, name: str, value: Any) -> Any:
        most = self.limits[name]
        return value if most is None or (value is not None and value <= most) else most

    def _under_limits(self, options: Options) -> Options:
        capped = {name: self._capped(name, getattr(options, name)) for name in LIMITS}
        return dataclasses.replace(options, **capped)

    def _granted_images(self, image: str | None) -> tuple[str, ...]:
        """Only an image that the operator has named may come from the host's engine or files."""
        named = [grant for grant in self._key.grants if grant != "image"]
        if image and not missing("image", image, named, self._defaults):
            return exact_images([image]) or self._defaults.granted_images
        return self._defaults.granted_images

    def _denied(self, own: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self._always_denied, *own)))

    @cached_property
    def _always_denied(self) -> list[str]:
        """With presets spelled out, since a sandbox's `env` can change what one stands for."""
        return expand((*self._defaults.deny, *self._key.deny), {}).rules

    def _with_credentials(self, options: Options) -> tuple[Credential, ...]:
        """The server's own, where the sandbox may reach their host, and then the client's."""
        ours = [it for it in self._credentials if _is_reachable(it, options.allow)]
        return (*ours, *(it for it in options.credentials if it not in self._servers_credentials))


def _as_objects(name: str, value: Any) -> Any:
    """As text, these could name the server's variables and modules."""
    if name == "credentials":
        return network.credential_objects(value)
    if name == "tokens":
        is_object = isinstance(value, Tokens)
    elif name == "functions":
        is_object = isinstance(value, Mapping) and all(map(callable, value.values()))
    else:
        is_object = isinstance(value, tuple) and all(map(callable, value))
    if not is_object:
        raise PolicyDenied(f"`{name}` cannot be given as text or JSON; use the Python client")
    return value


def _is_reachable(credential: Credential, allow: tuple[str, ...]) -> bool:
    try:
        firewall.Policy(rule for rule in allow if not rule.startswith("@")).require_allowed(
            [credential]
        )
    except ConfigError:
        return False
    return True


def _needs_grant(name: str) -> PolicyDenied:
    return PolicyDenied(
        f"this key has no grant for that `{name}`; leave it out, or ask the server's operator for"
        " one (`fumehood keys create --grant`)"
    )
