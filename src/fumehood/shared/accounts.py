"""Finds `USER[:GROUP]` in the text of /etc/passwd and /etc/group, as `docker run --user` does."""

from __future__ import annotations


def find(wanted: str, passwd: str, group: str) -> tuple[int, int, list[int], str]:
    """The uid, gid, groups and home folder. A number needs no row, but a name does."""
    name, _, group_name = wanted.partition(":")
    rows = [it for it in _rows(passwd, 6) if _is_id(it[3])]
    row = _named(rows, name or "0", "user") or ["", "", name or "0", "0", "", "/"]
    gid = find_group(group_name, group) if group_name else int(row[3])
    joined = (it for it in _rows(group, 4) if row[0] and row[0] in it[3].split(","))
    more = [] if group_name else [int(it[2]) for it in joined]
    return int(row[2]), gid, list(dict.fromkeys([gid, *more])), row[5] or "/"


def name_of(user: str, passwd: str) -> str | None:
    """None for a number with no row."""
    row = _named(_rows(passwd, 6), user, "user")
    return row[0] if row else None


def find_group(name: str, group: str) -> int:
    row = _named(_rows(group, 3), name, "group")
    return int(row[2] if row else name)


def _named(rows: list[list[str]], name: str, sort: str) -> list[str] | None:
    for row in rows:
        if row[2 if _is_id(name) else 0] == name:
            return row
    if name == "root":
        return ["root", "", "0", "0", "", "/root"]
    if not _is_id(name):
        raise LookupError(f"there is no {sort} {name[:60]!r}")
    return None


def _rows(table: str, width: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in table.splitlines())
    return [it for it in rows if len(it) >= width and _is_id(it[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) < 1 << 31
