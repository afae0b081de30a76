"""The system call filter: a BPF program for the kernel, and a profile for container engines.

Both come from allowlist.py. The native helper imports this, so other imports wait until needed.
"""

from fumehood.backends.seccomp.allowlist import VERSION
from fumehood.backends.seccomp.compiled import ABI_CHECK, FILTER, NUMBERS
from fumehood.errors import BackendUnavailable, ConfigError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

__all__ = ["VERSION", "checked", "engine_profile", "fingerprint", "program"]

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# Linux's numbers, whatever the caller's system is.
_EPERM, _ENOSYS, _EPROTONOSUPPORT, _EOPNOTSUPP = 1, 38, 93, 95

# Little-endian `struct sock_filter`s. The first lacks its operand, the call's number.
_SKIP_ONE_UNLESS_EQUAL = b"\x15\x00\x00\x01"
_RETURN_ALLOW = b"\x06\x00\x00\x00\x00\x00\xff\x7f"
ALLOW_THE_REST = _RETURN_ALLOW
_LOAD_NUMBER = b"\x20" + bytes(7)
_RETURN_ZERO = b"\x06\x00\x00\x00\x00\x00\x05\x00"  # An error whose number is 0.


def checked(extra: "Iterable[str]") -> list[str]:
    """The names in lower case, sorted and each once. An unknown one is a `ConfigError`."""
    calls = sorted({name.strip().lower() for name in extra})
    for name in calls:
        if not any(name in numbers for numbers in NUMBERS.values()):
            from difflib import get_close_matches

            shown = name[:40]
            close = get_close_matches(shown, set[str]().union(*NUMBERS.values()), n=1)
            remedy = f"did you mean {close[0]!r}?" if close else "use a name from `man 2 syscalls`"
            raise ConfigError(f"syscalls: {shown!r} is not a known system call; {remedy}")
    return calls


def program(
    arch: str,
    extra: "Iterable[str]" = (),
    *,
    guarded_disk: bool = False,
    faked: "Iterable[str]" = (),
) -> bytes:
    """The `sock_filter` array for `arch`, also allowing the `extra` calls with any arguments.

    The calls that are `faked` succeed, and do nothing.
    """
    machine = _ARCHITECTURES.get(arch.lower())
    if machine is None:
        raise BackendUnavailable(
            f"there is no seccomp filter for the {arch!r} architecture; use x86-64 or arm64"
        )
    numbers = NUMBERS[machine]
    answers = dict.fromkeys(checked(extra), _RETURN_ALLOW) | dict.fromkeys(faked, _RETURN_ZERO)
    added = b"".join(
        _SKIP_ONE_UNLESS_EQUAL + numbers[name].to_bytes(4, "little") + answer
        for name, answer in answers.items()
        if name in numbers  # So that one configuration serves both architectures.
    )
    if guarded_disk:
        added += _for_guarded_disk(numbers)
    return ABI_CHECK[machine] + added + FILTER[machine]


def faking(machine: str, calls: "Iterable[str]") -> bytes:
    """The start of a program, in which `calls` succeed and do nothing."""
    numbers = (NUMBERS[machine][name] for name in calls if name in NUMBERS[machine])
    return _LOAD_NUMBER + b"".join(
        _SKIP_ONE_UNLESS_EQUAL + number.to_bytes(4, "little") + _RETURN_ZERO for number in numbers
    )


def _for_guarded_disk(numbers: dict[str, int]) -> bytes:
    """It finds the call's number loaded, and leaves it so."""
    import struct

    from fumehood.backends.seccomp.allowlist import PUNCH_HOLE, RESERVING_IOCTLS

    # Each row: operation, rows to skip if so, rows to skip if not, operand.
    load, if_equal, count = 0x20, 0x15, len(RESERVING_IOCTLS)
    second_argument, number = (load, 0, 0, 24), (load, 0, 0, 0)
    unsupported = (0x06, 0, 0, 0x50000 | _EOPNOTSUPP)
    ioctls = [
        (if_equal, count - at - 1, at == count - 1, it) for at, it in enumerate(RESERVING_IOCTLS)
    ]
    checks = {
        "fallocate": [second_argument, (if_equal, 1, 0, PUNCH_HOLE), unsupported, number],
        "landlock_create_ruleset": [unsupported],
        "ioctl": [second_argument, *ioctls, unsupported, number],
    }
    return b"".join(
        struct.pack("<HBBI", *row)
        for name, check in checks.items()
        for row in ((if_equal, 0, len(check), numbers[name]), *check)
    )


def engine_profile(extra: "Iterable[str]" = (), *, guarded_disk: bool = False) -> dict[str, object]:
    """The same filter in the JSON format of Docker and Podman."""
    from fumehood.backends.seccomp import allowlist, rules

    added = set(checked(extra))
    allow = {"action": "SCMP_ACT_ALLOW"}
    refuse = {"action": "SCMP_ACT_ERRNO", "errnoRet": _EPERM}
    absent = {"action": "SCMP_ACT_ERRNO", "errnoRet": _ENOSYS}
    unsupported = {"action": "SCMP_ACT_ERRNO", "errnoRet": _EOPNOTSUPP}
    ruled: dict[str, list[tuple[list[rules.Rule], Mapping[str, object]]]] = {
        name: [(allowing, allow), (refusing, refuse)]
        for name, (allowing, refusing) in rules.by_argument().items()
    }
    ruled["socket"].append(([rules.audit_socket()], {**refuse, "errnoRet": _EPROTONOSUPPORT}))
    for name, (allowing, lacking) in rules.for_guarded_disk().items() if guarded_disk else ():
        ruled[name] = [(allowing, allow), *ruled.get(name, [])[1:], (lacking, unsupported)]
    entries: list[dict[str, object]] = [
        {"names": sorted(calls), **action}
        for calls, action in (
            (set(rules.names(allowlist.ALLOWED)) - set(ruled) | added, allow),
            (set(rules.names(allowlist.REFUSED)) - added, refuse),
            (set(rules.names(allowlist.ABSENT)) - added, absent),
        )
        if calls
    ]
    fields = ("index", "op", "value", "valueTwo")
    for name, groups in ruled.items():
        if name not in added:
            entries += [
                {
                    "names": [name],
                    **action,
                    "args": [dict(zip(fields, c, strict=True)) for c in rule],
                }
                for group, action in groups
                for rule in group
            ]
    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        # Older engines ignore this; their runc answers ENOSYS above the last call named.
        "defaultErrnoRet": _ENOSYS,
        # The engine picks its own entry. Without sub-architectures, there is no 32-bit ABI.
        "archMap": [
            {"architecture": name, "subArchitectures": []}
            for name in ("SCMP_ARCH_X86_64", "SCMP_ARCH_AARCH64")
        ],
        "syscalls": entries,
    }


def fingerprint(extra: "Iterable[str]", image_id: str | None) -> str:
    """A digest of the filter and the image together, which changes if either does."""
    import hashlib
    import json

    described = json.dumps([VERSION, engine_profile(extra), image_id], sort_keys=True)
    return "sha256:" + hashlib.sha256(described.encode()).hexdigest()
