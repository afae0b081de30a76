"""The keys that a server knows. The file holds a hash of each, and what its holder may do."""

import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from fumehood import durable, home, locks
from fumehood.errors import ConfigError
from fumehood.options import values

VERSION = 1
OWN = "default"
"""The name and the id of the server's own key, so that its sandboxes outlive a new secret."""

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_LISTS = ("allow", "deny", "grants", "former_grants")


@dataclass(frozen=True, kw_only=True)
class Key:
    """One API key, with its limits, rules and grants."""

    name: str
    id: str = ""
    """The owner of its sandboxes, snapshots and records."""
    sha256: str = field(default="", repr=False)
    """A secret is 160 random bits, so a slow hash would add nothing."""
    created: float = 0.0
    revoked: bool = False
    destroy: bool = False
    """Whether the server should remove all that a revoked key has stored."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    """The most that it may ask for, by option."""
    grants: tuple[str, ...] = ()
    former_grants: tuple[str, ...] = ()
    """Those of the keys that it replaced. A stored sandbox may still rely on one."""

    max_running: int = 16
    max_sandboxes: int = 100
    max_snapshots: int = 100
    max_snapshot_space: int = 100 << 30
    """Bytes in all its snapshots, with roots and memory. What two of them share counts twice."""
    rate: float = 100.0
    """Requests a second."""
    burst: int = 200


def server_folder() -> Path:
    folder = home.state_folder() / "server-v1"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


class Keys:
    """Wherever they are kept."""

    def revision(self) -> object:
        """It differs after each change."""
        raise NotImplementedError

    def read(self) -> list[Key]:
        raise NotImplementedError

    def _change(self, edit: Callable[[list[Key]], None]) -> None:
        """Have `edit` change the list, and store the outcome. It may be called again."""
        raise NotImplementedError

    def create(self, key: Key, *, replacing: bool = False) -> str:
        """Store `key`, and return its secret. With `replacing`, it gets the old one's things."""
        name = key.name.strip().lower()
        if not _NAME.fullmatch(name):
            raise ConfigError(
                f"a key cannot be named {values.quoted(key.name)}; use up to 63 letters, digits,"
                " dots, hyphens and underscores"
            )
        secret = "e2b_" + secrets.token_hex(20)  # Older E2B clients refuse any other form.
        id = OWN if name == OWN else secrets.token_hex(8)
        key = replace(key, name=name, id=id, sha256=digest(secret), created=time.time())

        def add(keys: list[Key]) -> None:
            new = key
            old = next((it for it in keys if it.name == name), None)
            if old and old.destroy and old.id != OWN:
                # Its things are for no one, and stay listed until a server has removed them.
                keys[keys.index(old)] = replace(old, name=old.id)
            elif old:
                if not replacing:
                    raise ConfigError(
                        f"there is a {'revoked ' * old.revoked}key named {name!r}; choose another"
                        " name, or hand its sandboxes to a new key with --replace"
                    )
                former = tuple(dict.fromkeys((*old.former_grants, *old.grants)))
                new = replace(key, id=old.id, former_grants=former)
                keys.remove(old)
            keys.append(new)

        self._change(add)
        return secret

    def revoke(self, name: str, *, destroy: bool = False) -> None:
        def mark(keys: list[Key]) -> None:
            for place, key in enumerate(keys):
                if name.strip().lower() in (key.name, key.id):
                    keys[place] = replace(key, revoked=True, destroy=destroy or key.destroy)
                    return
            near = values.suggestion(name, (key.name for key in keys))
            raise ConfigError(
                f"there is no key named {values.quoted(name)}; {near or 'see `fumehood keys ls`'}"
            )

        self._change(mark)


class KeyStore(Keys):
    """Any process may use it. A change replaces the file, so a reader never sees half of one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "keys.json"

    def revision(self) -> object:
        try:
            found = os.stat(self._path)
        except OSError as error:
            return error.errno
        return found.st_ino, found.st_ctime_ns, found.st_size

    def read(self) -> list[Key]:
        place = repr(str(self._path))
        try:
            return decode(self._path.read_bytes(), place)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise _unreadable(place, error.strerror) from None

    def _change(self, edit: Callable[[list[Key]], None]) -> None:
        with locks.holding_folder(self._path.parent):
            keys = self.read()
            edit(keys)
            durable.replace(self._path, encode(keys))


def encode(keys: list[Key]) -> bytes:
    return json.dumps({"version": VERSION, "keys": list(map(asdict, keys))}, indent=1).encode()


def decode(content: bytes, place: str) -> list[Key]:
    try:
        document = json.loads(content)
        if document["version"] == VERSION:
            return [_from_json(entry) for entry in document["keys"]]
        version = int(document["version"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _unreadable(place, "it is damaged") from None
    raise ConfigError(
        f"the keys in {place} have version {version}, and this fumehood reads version {VERSION};"
        " upgrade fumehood"
    )


def _unreadable(place: str, cause: str | None) -> ConfigError:
    return ConfigError(f"cannot read the keys in {place}: {cause}; restore it from a backup")


def _from_json(entry: dict[str, Any]) -> Key:
    if not (entry["id"] and all(isinstance(entry[name], list) for name in _LISTS)):
        raise ValueError
    return Key(**{**entry, **{name: tuple(entry[name]) for name in _LISTS}})
