"""The one spelling of a host. Rules and connections both pass through here, and so compare."""

import functools
import ipaddress
import re
import socket
from ipaddress import IPv4Address, IPv6Address, ip_network

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Range = ipaddress.IPv4Network | ipaddress.IPv6Network

_LONGEST_NAME = 253
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
# A resolver reads 2130706433, 0x7f.1 and 0177.0.0.1 as addresses, so we must too.
_ENDS_IN_NUMBER = re.compile(r"(^|\.)([0-9]+|0x[0-9a-f]*)$")
_AUTHORITY = re.compile(r"(\[[^\]]*:[^\]]*\]|[^:\[\]]*)(?::([^:]*))?")

_KINDS = {
    "a loopback": "127.0.0.0/8 0.0.0.0/8 ::1/128 ::/128",  # Dialling 0.0.0.0 reaches this machine.
    # Before the blocks that hold them, so that a rule for a whole block does not open them.
    "a metadata": """
        169.254.169.254/32 169.254.170.2/32 169.254.170.23/32 168.63.129.16/32 100.100.100.200/32
        192.0.0.192/32 fd00:ec2::254/128 fd00:ec2::23/128 fd20:ce::254/128
    """,
    "a link-local": "169.254.0.0/16 fe80::/10",
    "a private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10",
    "a reserved": """
        192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
        224.0.0.0/3 2001::/23 2001:db8::/32 3fff::/20 ::/3 4000::/2 8000::/1
    """,
}
_CLOSED = [(ip_network(block), kind) for kind, text in _KINDS.items() for block in text.split()]
_NAT64 = ip_network("64:ff9b::/96")


def canonical_host(text: str) -> str:
    """A name in lower-case ASCII, or an address in its usual form. Raises `ValueError`."""
    if len(text) > 4 * _LONGEST_NAME or "%" in text:
        raise ValueError("it is not a host name")
    if ":" in text:
        address = ipaddress.IPv6Address(text.removeprefix("[").removesuffix("]"))
        return str(address.ipv4_mapped or address)
    if not text.isascii():
        import idna  # Python's own codec is the 2003 one, which turns faß.de into fass.de.

        text = idna.encode(text, uts46=True).decode()
    name = text.lower().removesuffix(".")
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise ValueError("it is not a host name")
    if not _ENDS_IN_NUMBER.search(name):
        return name
    try:
        return socket.inet_ntoa(socket.inet_aton(name))
    except OSError:
        raise ValueError("it is not an address") from None


def written_address(text: str) -> str:
    """An address that a user wrote. Short and octal forms are refused: they are mostly slips."""
    text = text.strip().removeprefix("[").removesuffix("]")
    return canonical_host(str(ipaddress.ip_address(text)))


@functools.lru_cache(maxsize=1024)
def address_of(host: str) -> Address | None:
    """The address that a canonical host spells, or None for a name."""
    if ":" in host or host.rpartition(".")[2].isdigit():
        return ipaddress.ip_address(host)
    return None


def split_authority(text: str) -> tuple[str, str | None]:
    """The host and the port of `host[:port]`, both as written."""
    found = _AUTHORITY.fullmatch(text)
    return (found[1], found[2]) if found else (text, None)


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 0 < int(text) < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return int(text)


def authority(host: str, port: int | str | None = None) -> str:
    """`host:port`, as in a URL or a rule."""
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


# Which addresses are not the public internet.
#
# The list is our own, since `ipaddress` answers differently from one Python to the next.


def destination(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it stands for one."""
    if not isinstance(address, IPv6Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def closed_block(address: Address) -> tuple[Range, str] | None:
    """The block that keeps `address` closed, and its kind. None for a public address."""
    address = destination(address)
    return next((entry for entry in _CLOSED if address in entry[0]), None)
