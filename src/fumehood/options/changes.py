"""What `update` takes. Each option's `changes` says whether it can change, and when."""

from collections.abc import Collection, Mapping
from typing import Any

from fumehood.errors import ConfigError
from fumehood.options import values
from fumehood.options.table import DECLARED, Options, select

LIVE = select(lambda it: it.changes == "live")
NAMES = select(lambda it: it.changes in ("live", "start"))


def check_names(given: Collection[str], names: Collection[str] = NAMES, by: str = "update") -> None:
    for name in given:
        if name not in names:
            guess = "" if name in DECLARED else values.suggestion(name, names)
            remedy = guess or f"it takes {', '.join(names)}"
            raise ConfigError(f"{by} cannot change {values.quoted(name)}; {remedy}")


def parsed(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """None means "not given", except that it lifts `timeout`."""
    found = {}
    for name, value in keywords.items():
        if value is not None or name == "timeout":
            option = DECLARED[name]
            found[name] = option.parse(option.keyword(value) if option.keyword else value)
    return found


def added(options: Options, more: Mapping[str, Any]) -> dict[str, Any]:
    """`more`, with what its lists and mappings hold already."""
    found = dict(more)
    for name, new in more.items():
        old = getattr(options, name)
        if isinstance(old, Mapping):
            found[name] = {**old, **new}
        elif isinstance(old, tuple):
            found[name] = tuple({_identity(name, it): it for it in (*old, *new)}.values())
        if DECLARED[name].repeated and len(found[name]) > values.MOST_ITEMS:
            raise ConfigError(f"{name} may have {values.MOST_ITEMS} entries; replace it instead")
    return found


def _identity(name: str, item: Any) -> object:
    """An item takes the place of one with the same."""
    if name == "credentials":
        return item._scope, item.header.lower()
    return item.target if name == "mounts" else item
