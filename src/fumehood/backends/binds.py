"""What every back end tells the guest about its binds, and the filter against setuid files.

`nosuid` only stops the bit from working inside. On the host, a setuid file that the code left in a
writable bind would run as the folder's owner, who may be root.
"""

import struct
from collections.abc import Sequence

from fumehood.backends.seccomp.compiled import NUMBERS
from fumehood.options.mounts import Bind

# The argument that holds the mode. The kernel drops these bits from mkdir's.
_MODE_ARGUMENT = {
    **dict.fromkeys(("chmod", "fchmod", "creat", "mknod"), 1),
    **dict.fromkeys(("fchmodat", "fchmodat2", "mknodat"), 2),
}
# The argument that holds the flags. The mode follows it, and counts only if a file is made.
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}
# A filter cannot read the mode that these are given. Programs fall back to the calls above.
_ABSENT = ("openat2", "io_uring_setup")
_SET_ID = 0o6000
_CREATING = 0o100 | 0o20000000  # O_CREAT and O_TMPFILE's own bit, on both architectures.
_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _HOLD, _EPERM, _EINVAL, _ENOSYS = 0x7FFF0000, 0x7FC00000, 0x50001, 0x50016, 0x50026
_NEW_LISTENER = 8


def guest_setup(binds: Sequence[Bind], machine: str, *, verify: bool = False) -> dict[str, object]:
    """With `verify`, the guest checks that each target is the inode that passed the policy."""
    return {
        "inodes": {bind.target: bind.identity[1] if verify else None for bind in binds},
        "filter": set_id_filter(machine) if any(bind.writable for bind in binds) else b"",
    }


def held_calls(machine: str) -> dict[int, str]:
    """Those that the filter can hold, by number."""
    return {number: name for name, number in NUMBERS[machine].items() if "chmod" in name}


def set_id_filter(machine: str, *, holds: bool = False) -> bytes:
    """A BPF program to load beside the allowlist, which is what refuses other ABIs.

    With `holds`, a `chmod` that it would refuse waits for its listener: see `native/set_ids.py`.
    """
    numbers = NUMBERS[{"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)]

    # Each row: operation, rows to skip if so, rows to skip if not, operand.
    def load(argument: int) -> tuple[int, int, int, int]:
        return _LOAD, 0, 0, 16 + 8 * argument

    def verdict(answer: int = _EPERM, bits: int = _SET_ID) -> list[tuple[int, int, int, int]]:
        return [(_IF_ANY, 0, 1, bits), (_RETURN, 0, 0, answer), (_RETURN, 0, 0, _ALLOW)]

    checks = {name: [(_RETURN, 0, 0, _ENOSYS)] for name in _ABSENT}
    for name, mode in _MODE_ARGUMENT.items():
        checks[name] = [load(mode), *verdict(_HOLD if holds and "chmod" in name else _EPERM)]
    for name, flags in _FLAGS_ARGUMENT.items():
        checks[name] = [load(flags), (_IF_ANY, 0, 3, _CREATING), load(flags + 1), *verdict()]
    if holds:  # Or, with ours gone, the code could listen itself and let the call through.
        # The error is that of a kernel with no listeners, which gVisor can do without.
        checks["seccomp"] = [load(1), *verdict(_EINVAL, _NEW_LISTENER)]
    rows = [(_LOAD, 0, 0, 0)]
    for name, check in checks.items():
        if name in numbers:
            rows += [(_IF_EQUAL, 0, len(check), numbers[name]), *check]
    return b"".join(struct.pack("<HBBI", *row) for row in (*rows, (_RETURN, 0, 0, _ALLOW)))
