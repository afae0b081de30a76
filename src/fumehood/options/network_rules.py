"""How a rule of `allow` or `deny` is written. `fumehood.firewall.policy` says what it means."""

import functools
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fumehood.options.network_hosts import (
    Range,
    address_of,
    authority,
    canonical_host,
    parse_port,
    split_authority,
    written_address,
)
from fumehood.options.values import MOST_ITEMS, quoted

ANY = "*"
DEV = ("@pip", "@npm", "@apt", "@cargo", "@go", "@maven", "@conda", "@huggingface")
PRESETS = (*DEV, "@github", "@dev")

_FORMS = (
    "rules look like api.example.com, *.example.com, db.internal:5432, 10.0.0.0/8:443,"
    " 'GET api.example.com/v1/*', *, or a preset such as @pip, @npm, @dev or @github"
)
_METHODS = """
    GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK
    UNLOCK REPORT SEARCH PURGE *
"""
_WEB_SCHEMES = {"http": 80, "https": 443, "ws": 80, "wss": 443}
_OTHER_SCHEMES = {
    "ssh": 22,
    "git": 9418,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "redis": 6379,
    "rediss": 6379,
}
_LONGEST_RULE = 2048
_RANGE = re.compile(r"\[?([0-9.]+|[0-9a-fA-F.]*:[0-9a-fA-F:.]*)\]?/([0-9]+)\]?(?::(.*))?")
_URL = re.compile(r"(?:([A-Za-z][\w+]*)://(?:[^/]*@)?)?([^/?#]*)([^?#]*)(.*)")


@dataclass(frozen=True)
class Rule:
    """One rule, parsed. `str` gives its one spelling."""

    host: str
    """`*`, `*.name`, a name, an address or a range."""
    port: int | str | None = None
    """A number, `*`, or None where the rule gives none."""
    methods: tuple[str, ...] = ()
    path: str = ""
    range: Range | None = None
    """Set where `host` is an address or a range."""
    preset: str = ""
    """The preset that it is part of. Such a rule only downloads, and narrows no other."""
    opens: tuple[str, ...] = ()
    """For a preset's: the kinds of closed address that its host may be at."""

    @property
    def is_request_rule(self) -> bool:
        return bool(self.methods or self.path)

    def __str__(self) -> str:
        plain = self.port is None and not self.is_request_rule
        where = self.host if plain else authority(self.host, self.port)
        return f"{'|'.join(self.methods)} {where}{self.path}".lstrip()


def split(text: str) -> list[str]:
    """The rules in `text`. A bare word before another is a method, so a slip never widens.

    It stops once there are more than an option may have.
    """
    found: list[str] = []
    for piece in re.split(r"[,\n]", text.replace("\ufeff", "")):
        words = piece.split()[::-1]
        while words and len(found) <= MOST_ITEMS:
            word = words.pop()
            is_method = words and re.fullmatch(r"[A-Za-z|]+|\*", word)
            found.append(f"{word} {words.pop()}" if is_method else word)
    return found


def spell(text: str) -> str:
    """The one spelling of a rule or a preset."""
    if text.lower() in PRESETS:
        return text.lower()
    try:
        return str(parse(text))
    except ValueError as error:
        shown = quoted(re.sub(r"[^/\s]+@", "...@", text[:_LONGEST_RULE]))  # It may hold a password.
        raise ValueError(f"cannot have the rule {shown}: {error}; {_FORMS}") from None


def without_dev(rules: Iterable[str]) -> list[str]:
    """With the presets of `@dev` in its place."""
    return [*dict.fromkeys(it for rule in rules for it in (DEV if rule == "@dev" else [rule]))]


def parse(text: str) -> Rule:
    """Raises `ValueError` with a clause that says what is wrong."""
    if len(text) > _LONGEST_RULE or not text.isprintable():
        raise ValueError("it is too long, or has a control character")
    return _parse(text)


def parse_methods(text: str) -> tuple[str, ...]:
    methods = set(text.upper().split("|")) if text else set()
    if methods - set(_METHODS.split()):
        raise ValueError("that is not an HTTP method (put commas between hosts)")
    return (ANY,) if ANY in methods else tuple(sorted(methods))


def check_path(path: str) -> str:
    if not re.fullmatch(r"/[^\s?#\\]*", path) or re.search(r"(?i)/(\.|%2e){1,2}(/|$)", path):
        raise ValueError("a path starts with /, and has no query, space, backslash, . or ..")
    return path


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Rule:
    verbs, _, where = text.strip().rpartition(" ")
    methods = parse_methods(verbs)
    if not methods and (found := _RANGE.fullmatch(where)):
        return _range_rule(*found.groups())

    found = _URL.fullmatch(where)
    assert found
    scheme, (host, port_text), path = (found[1] or "").lower(), split_authority(found[2]), found[3]
    port = _port(port_text) or _WEB_SCHEMES.get(scheme) or _OTHER_SCHEMES.get(scheme)
    if scheme and not port:
        raise ValueError("that scheme needs a port")
    if found[4] and (methods or not scheme):
        raise ValueError("a query cannot be matched")
    if (scheme and scheme not in _WEB_SCHEMES) or (path in ("/", "/*") and not methods):
        path = ""
    host = _host(host)
    address = None if host.startswith(ANY) else address_of(host)
    own_range = ipaddress.ip_network(address) if address else None
    return Rule(host, port, methods, path and check_path(path), own_range)


def _host(text: str) -> str:
    if text == ANY:
        return ANY
    name = text.removeprefix("*.")
    if ANY in name:
        raise ValueError("* can stand only for the first part of a name")
    try:
        host = canonical_host(name)
        if address_of(host):
            return written_address(text)
    except ValueError:
        raise ValueError("that is not a name or an address") from None
    return host if name == text else f"*.{host}"


def _port(text: str | None) -> int | str | None:
    return text if text is None or text == ANY else parse_port(text)


def _range_rule(address: str, bits: str, port: str | None) -> Rule:
    try:
        found = ipaddress.ip_network(f"{address}/{bits}", strict=False)
    except ValueError:
        raise ValueError("that is not a range of addresses") from None
    if found.network_address != ipaddress.ip_address(address):
        raise ValueError(f"the range that holds that address is {found}")
    if found.version == 6 and found.prefixlen >= 96 and found.network_address.ipv4_mapped:
        found = ipaddress.ip_network((found.network_address.ipv4_mapped, found.prefixlen - 96))
    host = str(found.network_address if found.num_addresses == 1 else found)
    return Rule(host, _port(port), range=found)
