"""The command line of `sudo`, as one row, up to the request that it makes of the guest."""

import contextlib
import io
import marshal
import os
from unittest import mock

from fuzz._inputs import lines, raw, rows

from fumehood.guest.drivers import sudo

COVERS = ["guest.drivers.sudo"]
SEEDS = [
    lines(["-EH", "-u", "#1000", "-g", "#50", "-D", "/tmp", "--", "A=b", "ls", "-l"]),
    lines(["--preserve-env=PATH,A", "--user=root", "-bi", "echo", "$HOME", "a b", ""]),
    lines(["-ns", "--group", "root", "--prompt=", "ls", "--preserve-env=a"]),
]


def check(data):
    said = [word for word in next(rows(data), []) if isinstance(word, str)]
    words = [os.fsdecode(raw(word).replace(b"\0", b"")) for word in said]
    with (
        mock.patch.multiple(os, fork=lambda: 0, umask=lambda mask: 0o22),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            request = sudo.request_for(list(words))
        except SystemExit:
            return False
    assert marshal.loads(marshal.dumps(request)) == request
    uid, gid, groups = request["user"]
    assert all(0 <= id < (1 << 32) - 1 for id in (uid, gid, *groups))  # -1 means "as it is".
    assert all(name and b"=" not in name for name in request["env"])
    if not sudo.parse(words)[0].keys() & {"-i", "-s"}:
        assert request["argv"] == list(map(os.fsencode, words[-len(request["argv"]) :]))
    return True
