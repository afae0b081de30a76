"""Which user of the host a sandbox is, and which process."""

from __future__ import annotations

import os

from ...shared import linux

# The first is above the ranges that distributions, subuid and systemd hand out. The second serves
# in a container that has only 65536 ids.
_DEDICATED_IDS = (1_900_000_000, 65533)
RANGE = 65536
ID_PROGRAMS = "/usr/bin"


def dedicated_id() -> int | None:
    """The uid and gid that root's sandboxes run as. None for a user who has only their own."""
    if os.geteuid() != 0:
        return None
    for candidate in _DEDICATED_IDS:
        if _exists(candidate, "uid_map") and _exists(candidate, "gid_map"):
            return candidate
    if os.stat("/proc/sys").st_uid == 0:
        raise PermissionError(1, "root has no other uid to run the code as")
    return None  # Root only in name, as under `unshare -r`.


def keepers_id(host_id: int | None) -> int | None:
    """A second id, for a guest that is kept apart from the code. None where there is none."""
    if host_id is not None and _exists(host_id - 1, "uid_map") and _exists(host_id - 1, "gid_map"):
        return host_id - 1
    return None


def ranges() -> tuple[int, int]:
    """The first uid and gid of those that the users inside may be. Zeros if there are none."""
    if (host_id := dedicated_id()) is not None:
        ends = (host_id + 1, host_id + RANGE)
        fits = all(_exists(end, table) for end in ends for table in ("uid_map", "gid_map"))
        return (ends[0], ends[0]) if fits else (0, 0)
    found = (_subordinate("/etc/subuid"), _subordinate("/etc/subgid"))
    # newuidmap is setuid, which no-new-privileges makes void.
    can_map = not linux.read_counter("/proc/self/status", b"NoNewPrivs:") and os.geteuid() != 0
    return (
        found if all(found) and can_map and os.path.exists(f"{ID_PROGRAMS}/newuidmap") else (0, 0)
    )


def table(inside: int, own: int, first: int) -> str:
    """A whole range, but that the code's id, `inside`, is `own`."""
    rows = (
        (0, first, inside),
        (inside, own, 1),
        (inside + 1, first + inside + 1, RANGE - inside - 1),
    )
    return "\n".join(" ".join(map(str, row)) for row in rows if row[2])


def mark_of(pidfd: int) -> bytes:
    """Names a running process, and never a later one with its number."""
    return _mark(linux.read_counter(f"/proc/self/fdinfo/{pidfd}", b"Pid:"))


def is_running(mark: bytes) -> bool:
    pid = mark.partition(b" ")[0]
    return pid.isdigit() and _mark(int(pid)) == mark


def _subordinate(path: str) -> int:
    import pwd

    try:
        names = (str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name)
        with open(path) as file:
            rows = [line.strip().split(":") for line in file]
        return next((int(it[1]) for it in rows if it[0] in names and int(it[2]) >= RANGE), 0)
    except (OSError, LookupError, ValueError):
        return 0


def _mark(pid: int) -> bytes:
    fields = linux.read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields or fields[0] in b"ZX":
        return b""
    return b"%d %s %s" % (pid, fields[19], linux.read_file("/proc/sys/kernel/random/boot_id"))


def _exists(number: int, table: str) -> bool:
    rows = (map(int, row.split()) for row in linux.read_file(f"/proc/self/{table}").splitlines())
    return any(first <= number < first + count for first, _, count in rows)
