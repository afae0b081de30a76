"""A named sandbox's options: those that are stored, and the secrets that are only held."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fumehood.errors import ConfigError
from fumehood.manager import codec
from fumehood.options import Options, changes, values
from fumehood.options.network_credentials import Credential
from fumehood.options.table import DECLARED, select

_THE_OPENERS = (*select(lambda it: it.changes == "opener"), "timeout")
_MOST_SHOWN = 6


class Settings:
    """The stored form, and the options that this process makes of it."""

    def __init__(self, stored: dict[str, Any], owner: str) -> None:
        self._stored = stored
        self.options = replace(codec.from_stored(stored), owner=owner)
        """With the secrets that have been given to this process."""

    @property
    def json(self) -> str:
        return json.dumps(self._stored, separators=(",", ":"))

    def check(self, name: str, given: Options) -> None:
        """Refuse `given` if anything that it says is not so."""
        said = {key: it for key, it in _said(given).items() if key not in _THE_OPENERS}
        if said.get("backend") == "auto":
            del said["backend"]
        own = codec.without_secrets({key: getattr(self.options, key) for key in said})
        own.update(self._stored["options"])
        differences = {
            key: _difference(key, own[key], asked)
            for key, asked in codec.without_secrets(said).items()
            if not _agrees(key, own[key], asked)
        }
        if differences:
            shown = list(differences.values())[:_MOST_SHOWN]
            if more := list(differences)[_MOST_SHOWN:]:
                shown.append(f"another {' and '.join(more)}")
            change = (
                f"change it with `fumehood update {name}` or box.update"
                if set(differences) <= set(changes.NAMES)
                else "make another sandbox from a snapshot of this one"
            )
            raise ConfigError(
                f"the sandbox {name!r} has {'; and '.join(shown)}; leave out what differs (also"
                f" from variables and the config file), or {change}"
            )

    def hold(self, given: Options) -> None:
        """Take the secrets and functions of `given`, which has been checked."""
        said = _said(given)
        taken = {key: it for key, it in said.items() if key in _THE_OPENERS or DECLARED[key].secret}
        taken.pop("timeout", None)
        taken["env"] = {**self.options.env, **given.env}
        taken["functions"] = {**self.options.functions, **given.functions}
        if given.routing is not None:
            taken["routing"] = given.routing
        own = self.options.python
        if given.python and not (own and os.path.exists(own.executable)):
            taken["python"] = given.python  # Its creator's has gone, or was never recorded.
        self.options = replace(self.options, **taken)
        self._stored["options"]["functions"] = dict.fromkeys(taken["functions"])

    def change(self, given: Mapping[str, Any], in_force: Options, adds: bool) -> None:
        """A credential that is not in force is let go of, so that no restart brings it back."""
        held = tuple(it for it in self.options.credentials if it in in_force.credentials)
        asked = self.options.asked.union(given)
        self.options = replace(self.options, **{"credentials": held, **given}, asked=asked)
        own, new = self._stored["options"], codec.without_secrets(given)
        if adds and "env" in new:
            new["env"] = own["env"] | new["env"]
        if adds and "credentials" in new:
            places = {
                (it["scope"], it["header"]): it for it in own["credentials"] + new["credentials"]
            }
            new["credentials"] = list(places.values())
        own.update(new)
        self._stored["asked"] = sorted({*self._stored["asked"], *given})

    def copy(self) -> "Settings":
        twin = Settings(json.loads(self.json), self.options.owner)
        twin.options = self.options
        return twin

    def lacking(self, used: Options) -> list[str]:
        """What the sandbox was made with, and `used` does not have."""
        own = self._stored["options"]
        have = list(map(describe, used.credentials))
        lacks = [f"the credential for {it['scope']}" for it in own["credentials"] if it not in have]
        lacks += [f"the variable {name}" for name in own["env"] if name not in used.env]
        given = self.options.env.items()
        lacks += [f"the new value of {key}" for key, it in given if used.env.get(key, it) != it]
        if own["tokens"] and not used.tokens:
            lacks.append("the secret of its tokens")
        if (own["hooks"] or self.options.hooks) and not used.hooks:
            lacks.append("its hooks")
        return lacks

    def secret_values(self) -> list[str]:
        """Those that the code can read, and so might print."""
        env = self._stored["options"]["env"]
        held = (text for name, text in self.options.env.items() if env.get(name) is None)
        return [text for text in held if len(text) >= 4]  # A shorter one is found everywhere.


def describe(credential: Credential) -> Any:
    return codec.without_secrets({"credentials": [credential]})["credentials"][0]


def _said(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in options.given() if name in codec.NAMES}


def _agrees(name: str, own: Any, asked: Any) -> bool:
    if name in ("env", "labels"):  # A part will do, so that a secret can be given alone.
        return not _unlike(own, asked)
    if DECLARED[name].unordered:
        return all(it in own for it in asked) and all(it in asked for it in own)
    return bool(own == asked)


def _unlike(own: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    return [key for key, text in asked.items() if key not in own or own[key] not in (None, text)]


def _difference(name: str, own: Any, asked: Any) -> str:
    if name == "env":  # No value is shown.
        return f"env with another value, or none, for {values.quoted(_unlike(own, asked))}"
    if name == "credentials":
        own, asked = ([f"{it['header']} for {it['scope']}" for it in one] for one in (own, asked))
    elif DECLARED[name].is_size:
        own, asked = (size and values.format_size(size) for size in (own, asked))
    own, asked = values.quoted(own), values.quoted(asked)
    return f"{name}={own}, not {asked}" if own != asked else f"other {name} than those given"
