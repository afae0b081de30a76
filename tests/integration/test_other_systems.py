"""`docker` and `remote` use nothing of Linux on the client, and refuse what Windows cannot do."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import network_servers
import pytest
from server_process import serving

CLIENT = Path(__file__).with_name("other_system") / "client.py"
HOST = network_servers.NAMES[0]


@pytest.fixture(scope="module")
def environment():
    left_out = network_servers.host_network_variables()
    return {name: value for name, value in os.environ.items() if name not in left_out}


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), env={"NO_PROXY": "*"}) as server:
        key = server.new_key("client", "--allow", f"{HOST}:*", "--grant", "hosts")
        yield {"backend": "remote", "url": server.url, "api_key": key}


@pytest.fixture
def refused_on(environment, tmp_path):
    def run(platform, options):
        with network_servers.serving(network_servers.Web) as web:
            words = [sys.executable, CLIENT, platform, json.dumps(options), HOST, str(web.port)]
            done = subprocess.run(
                words, input="", capture_output=True, text=True, cwd=tmp_path, env=environment
            )
        # No other system can watch an engine's volumes, and it says so.
        said = re.sub(r".*cannot enforce `disk` here.*\n.*\n", "", done.stderr)
        assert (done.returncode, said) == (0, ""), done.stderr
        *refused, answer = done.stdout.split()
        assert answer == "42"
        return refused

    return run


@pytest.mark.backends("docker")
@pytest.mark.parametrize(
    ("platform", "refused"),
    [("darwin", []), ("win32", ["trees", "snapshots", "workspace", "audit", "names"])],
)
def test_docker(platform, refused, refused_on):
    assert refused_on(platform, {"backend": "docker"}) == refused


@pytest.mark.backends("native")
@pytest.mark.parametrize(
    ("platform", "refused"), [("darwin", []), ("win32", ["trees", "workspace"])]
)
def test_remote(platform, refused, refused_on, remote):
    assert refused_on(platform, remote) == refused
