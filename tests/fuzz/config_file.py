"""The config file, as bytes."""

import os
import tempfile
from unittest import mock

from fuzz._inputs import assert_one_line

from fumehood import ConfigError
from fumehood.options import layers, resolve

COVERS = ["options.layers"]
_PRESET = 'resources = "mine"\n[presets.mine]\nmemory = "2g"\ncpus = 2\n'
SEEDS = [
    b'version = 1\nmemory = "512m"\nMax-Output = 0x400\ntimeout = 1.5\nallow = ["@pip"]\n',
    b'workspace = "."\ntenant = 7\nuser = 0o7\n[env]\nA = "b"\nB = 0xff\nC = 1e3\n',
    b'mounts = [{source = "/a", target = "/b"}]\n[[services]]\ncommand = "ls"\nport = 80\n',
    b"docker = true\n[server]\nsince = 2020-01-01T00:00:00Z\n",
    _PRESET.encode(),
    _PRESET.replace("\n", "\r\n").encode("utf-16"),
]


def check(data):
    layers._load.cache_clear()
    # `hooks` imports the module that it names, so it is not for a fuzzer to choose.
    with (
        tempfile.NamedTemporaryFile() as file,
        mock.patch("pkgutil.resolve_name", side_effect=ImportError),
    ):
        os.write(file.fileno(), data)
        try:
            options = resolve({"config": file.name})
        except ConfigError as error:
            assert_one_line(error)
            return False
    assert options.memory >= 16 << 20 and options.disk > 0
    return True
