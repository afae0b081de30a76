"""The `[agents.NAME]` tables of a config file."""

import os
import tempfile
from unittest import mock

from fuzz._inputs import assert_one_line

from fumehood.errors import ConfigError
from fumehood.options import agents

COVERS = ["options.agents"]
SEEDS = [
    b"""[agents.mine]
command = ["mine", "--yes"]
install = "pip install mine"
allow = ["example.com"]
env = {"A" = "b"}
[[agents.mine.apis]]
url = "https://api.example.com:8443/v1"
url_from = "URL"
from = "KEY"
header = "Authorization"
prefix = "Bearer"
""",
    b'[agents.mine]\ncommand = "a \'b c\'"\nlogin = "example.com"\napis = {url = "http://[::1]"}',
]


def check(data):
    variables = {"HOME": os.devnull, "KEY": "0123456789abcdef"}
    with tempfile.NamedTemporaryFile() as file, mock.patch.dict(os.environ, variables, clear=True):
        file.write(data)
        file.flush()
        try:
            agent = agents.find("mine", file.name)
            asked = agent.program, agent.rules(), agent.credentials(), agent.variables()
        except ConfigError as error:
            assert_one_line(error)
            return False
    assert variables["KEY"] not in repr(asked) or variables["KEY"].encode() in data
    return True
