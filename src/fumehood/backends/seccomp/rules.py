"""The allowlist as rules in libseccomp's terms, for the compiler and for container engines.

A rule is a list of comparisons that must all hold. No call matches both an allowing and a refusing
rule, because libseccomp does not define which would win.

The kernel ignores the upper half of an `int` argument, but a filter sees all 64 bits. So a value
is either allowed by exact comparison, or refused by a mask of the lower half.
"""

from fumehood.backends.seccomp import allowlist

Comparison = tuple[int, str, int, int]
"""The argument's index, the operator, and its two operands."""
Rule = list[Comparison]

LOWER_HALF = 0xFFFFFFFF


def names(table: dict[str, str]) -> list[str]:
    """Every call in one of the allowlist's tables."""
    return [name for group in table.values() for name in group.split()]


def by_argument() -> dict[str, tuple[list[Rule], list[Rule]]]:
    """The allowing and the refusing rules of each call that depends on its arguments."""
    return {
        "clone": (
            [[_masked(0, sum(allowlist.NAMESPACE_FLAGS), 0)]],
            [[_masked(0, flag, flag)] for flag in allowlist.NAMESPACE_FLAGS],
        ),
        "socket": _socket(),
        # It creates the sockets before it finds that their family has no pairs.
        "socketpair": _only(0, allowlist.AF_UNIX),
        # Another's are only read: code with the guest's uid could otherwise lower the guest's.
        "prlimit64": (
            [[_is(0, 0)], [_is_not(0, 0), _is(2, 0)]],
            [[_is_not(0, 0), _is_not(2, 0)]],
        ),
        "personality": (
            [[_is(0, value)] for value in allowlist.PERSONALITIES],
            # PER_LINUX32 and each flag. Other values fall to the default, which refuses too.
            [[_masked(0, 1 << 31 | 1 << bit, 1 << bit)] for bit in (3, *range(17, 28))],
        ),
        "ioctl": (
            [[_masked(1, *pattern)] for pattern in _all_but(allowlist.REFUSED_IOCTLS)],
            [[_masked(1, LOWER_HALF, request)] for request in allowlist.REFUSED_IOCTLS],
        ),
    }


def audit_socket() -> Rule:
    return [_is(0, allowlist.AF_NETLINK), _is(2, allowlist.NETLINK_AUDIT)]


def for_guarded_disk() -> dict[str, tuple[list[Rule], list[Rule]]]:
    """The allowing and the unsupported rules of the calls that differ there."""
    reserving = allowlist.RESERVING_IOCTLS
    return {
        "fallocate": _only(1, allowlist.PUNCH_HOLE),
        "landlock_create_ruleset": ([], [[]]),
        "ioctl": (
            [[_masked(1, *it)] for it in _all_but((*allowlist.REFUSED_IOCTLS, *reserving))],
            [[_masked(1, LOWER_HALF, request)] for request in reserving],
        ),
    }


def _is(index: int, value: int) -> Comparison:
    return index, "SCMP_CMP_EQ", value, 0


def _is_not(index: int, value: int) -> Comparison:
    return index, "SCMP_CMP_NE", value, 0


def _masked(index: int, mask: int, value: int) -> Comparison:
    return index, "SCMP_CMP_MASKED_EQ", mask, value


def _only(index: int, value: int) -> tuple[list[Rule], list[Rule]]:
    return [[_is(index, value)]], [[_is_not(index, value)]]


def _socket() -> tuple[list[Rule], list[Rule]]:
    families, netlink = allowlist.SOCKET_FAMILIES, allowlist.AF_NETLINK
    last = max(*families, netlink)
    internet = (allowlist.AF_INET, allowlist.AF_INET6)
    usual_type = _masked(1, sum(allowlist.RARE_TYPE_BITS), 0)
    allow = [[_is(0, allowlist.AF_UNIX)]]
    # Other types and protocols of IP fall to the default, which refuses too.
    allow += [
        [_is(0, family), usual_type, _is(2, protocol)]
        for family in internet
        for protocol in allowlist.IP_PROTOCOLS
    ]
    allow.append([_is(0, netlink), _is(2, allowlist.NETLINK_ROUTE)])
    refuse = [[_is(0, other)] for other in range(last) if other not in (*families, netlink)]
    refuse += [[_is(0, netlink), _is(2, other)] for other in range(1, allowlist.NETLINK_AUDIT)]
    refuse.append([_is(0, netlink), (2, "SCMP_CMP_GT", allowlist.NETLINK_AUDIT, 0)])
    refuse.append([(0, "SCMP_CMP_GT", last, 0)])
    return allow, refuse


def _all_but(values: tuple[int, ...]) -> list[tuple[int, int]]:
    """(mask, value) pairs that together match every 32-bit number but `values`.

    libseccomp has no masked "not equal". Any other number has a highest bit at which it parts from
    all of `values`, and there is one pair for each such place.
    """
    patterns = []
    for bit in reversed(range(32)):
        mask = LOWER_HALF >> bit << bit
        prefixes = {value & mask for value in values}
        others = {prefix ^ 1 << bit for prefix in prefixes} - prefixes
        patterns += [(mask, other) for other in sorted(others)]
    return patterns
