"""Turns what a client asks for into a sandbox's options, under its key.

An option is closed to clients unless its declaration says otherwise.
"""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fumehood.backends.isolation import STRENGTHS
from fumehood.errors import ConfigError, PolicyDenied
from fumehood.firewall import policy as firewall
from fumehood.firewall.presets import expand
from fumehood.options import Options, network, presets, values
from fumehood.options.network_credentials import Credential
from fumehood.options.table import DECLARED, PROFILES, find_option, select
from fumehood.options.tokens import Tokens
from fumehood.server import grants, rules
from fumehood.server.keys import OWN, Key

LIMITS = {name: it.most for name, it in DECLARED.items() if it.key == "limit"}
"""The most that a client may ask for, where neither its key nor the server's options say."""

SETTABLE = select(lambda it: it.key not in ("closed", "ignored"))

_IGNORED = select(lambda it: it.key == "ignored")
_MOST_LABELS = 16 << 10
_UNSET = Options()


class Policy:
    """What one key may ask of a server that has these defaults."""

    def __init__(self, key: Key, defaults: Options, config: object = None) -> None:
        self._key = key
        self._config = config
        self._defaults = dataclasses.replace(
            defaults, credentials=(), hooks=(), asked=defaults.asked - {"credentials", "hooks"}
        )
        self._hooks = defaults.hooks
        trusted = key.id == OWN or grants.CREDENTIALS in key.grants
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
            chosen = {**presets.preset(chosen["resources"], self._config), **chosen}
        if chosen.get("profile", base.profile) != base.profile:
            if base.profile == "strict":
                raise PolicyDenied("this server's profile is strict; leave `profile` out")
            strict = PROFILES[chosen["profile"]]
            chosen = {**{name: self._capped(name, it) for name, it in strict.items()}, **chosen}
        self._check(chosen, base)

        asked = base.asked | set(chosen)
        for name in ("env", "labels"):
            chosen[name] = {**getattr(base, name), **chosen.get(name, {})}
        chosen["deny"] = self._denied(chosen.get("deny", ()))
        chosen.setdefault("allow", tuple(it for it in base.allow if rules.fits(it, self.ceiling)))
        chosen["isolation"] = max(
            base.isolation, chosen.get("isolation", base.isolation), key=STRENGTHS.index
        )
        if "disk" not in asked:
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

    def vet_network(self, given: Mapping[str, Any], current: Options) -> dict[str, Any]:
        """The changes to hand to `supervisor.network.update`, whose options are `current`."""
        for name in given:
            if name not in network.NAMES:
                known = ", ".join(network.NAMES)
                raise ConfigError(f"the network has no {values.quoted(name)}; it takes {known}")
        changes = self._parsed(given)
        self._check(changes, self._defaults)
        if "deny" in changes:
            changes["deny"] = self._denied(changes["deny"])
        if self._credentials:
            changes["credentials"] = self._with_credentials(dataclasses.replace(current, **changes))
        return changes

    def enforce(self, options: Options) -> Options:
        """For each start. The key, or the server's options, may have changed since it was made."""
        key, defaults = self._key, self._defaults
        for name in grants.GRANTED if key.former_grants else ():
            value = getattr(options, name)
            lacking = grants.missing(name, value, key.grants, defaults)
            if set(lacking) - set(grants.missing(name, value, key.former_grants, defaults)):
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
            if name in grants.GRANTED and grants.missing(name, value, self._key.grants, base):
                raise _needs_grant(name)
        for rule in chosen.get("allow", ()):
            if not rules.fits(rule, self.ceiling):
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
        if image and not grants.missing("image", image, named, self._defaults):
            return grants.exact_images([image]) or self._defaults.granted_images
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
