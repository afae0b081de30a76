"""A sandbox's or an image's accounts. The first line is `USER[:GROUP]`, and the rest both files."""

from fumehood.shared import accounts

COVERS = ["shared.accounts"]
_TABLES = b"\nroot:x:0:0:root:/root:/bin/sh\nme:x:1000:50::/home/me:\nstaff:x:50:me,you\n"
SEEDS = [wanted + _TABLES for wanted in (b"me", b"1000:staff", b"7:8", b":root")]


def check(data):
    wanted, _, tables = data.decode(errors="replace").partition("\n")
    try:
        uid, gid, groups, home = accounts.find(wanted, tables, tables)
    except LookupError as error:
        assert type(error) is LookupError and str(error).isprintable()
        return False
    assert all(0 <= id < 1 << 31 for id in (uid, gid, *groups)) and home
    return True
