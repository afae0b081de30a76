"""The steps of an E2B template. A row is [type, argument, ...], or [step] for any other shape."""

import shlex

from fuzz._inputs import assert_one_line, lines, rows

from fumehood.errors import ConfigError
from fumehood.guest.drivers import sudo
from fumehood.server.e2b.steps import Recipe

COVERS = ["server.e2b.steps"]
SEEDS = [
    lines(["ENV", "A", 'x "$B" ${C:-d} $(e) `f` \\', "G", ""], ["RUN", "echo $A", "root"]),
    lines(["USER", "0:staff"], ["WORKDIR", "../a"], ["COPY", "*.py", "b/", "me:us", "755"]),
    lines(["user", "me"], [{"type": "COPY", "args": ["a", "/b"], "filesHash": "0", "force": True}]),
]


def check(data):
    steps = [row[0] if len(row) == 1 else {"type": row[0], "args": row[1:]} for row in _rows(data)]
    try:
        recipe = Recipe(steps, "user", "/home/user")
        exports = recipe.command("")[-1]
    except ConfigError as error:
        assert_one_line(error)
        return False
    assert recipe.folder.startswith("/")
    for step in recipe.steps:
        # No name or folder may pass for a flag, or for the command.
        assert not step.argv or sudo.parse(step.argv[1:])[2][0] == "/bin/bash"
    words = shlex.split(exports)
    assert set(words[::2]) <= {"export"} and all("=" in it for it in words[1::2])
    return True


def _rows(data):
    return filter(None, rows(data))
