"""A Compose file. The input is also the `.env` beside it."""

import logging
import tempfile
from pathlib import Path
from unittest import mock

from fuzz._inputs import assert_one_line

from fumehood.integrations.compose import reading, services

COVERS = ["integrations.compose.reading", "integrations.compose.services"]
SEEDS = [
    b"""x-base: &base {image: "a:${TAG:-1}", environment: ["A=$$b", "C"], init: true}
services:
  web: {<<: *base, "command": "run 'a b'", "links": ["db:store"], "networks": ["back"]}
  db:
    build: {"context": ".", "args": {"A": "${B:+${C?no}}"}, "target": "last", "no_cache": true}
    healthcheck: {"test": ["CMD", "true"], "interval": "1m3s", "retries": 3, "timeout": "0s"}
    networks: {"back": {"aliases": ["sql"]}}
networks: {"back": {"internal": true}}
""",
    b"""{"services": {"a": {"image": "a", "mem_limit": "1g", "cpus": 0.5, "cap_add": ["CHOWN"],
"volumes": [".:/src:ro", "data:/data", {"type": "tmpfs", "target": "/t"}], "tmpfs": "/run",
"extra_hosts": ["far:192.0.2.1"], "env_file": [{"path": "more", "required": false}],
"deploy": {"resources": {"limits": {"pids": 99}}}, "security_opt": ["no-new-privileges"],
"x-fumehood": {"disk": "1g", "mounts": []}, "depends_on": {"b": {"condition": "service_healthy"}}},
"b": {"build": "~/b", "entrypoint": ["sh"], "network_mode": "none", "runtime": "runsc"}}}""",
]
logging.getLogger("dotenv").setLevel(logging.ERROR)


def check(data):
    if b"config" in data:  # It names a file to read, and `config_file` is the target for those.
        return False
    content = reading._content
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name, "compose.yaml")).write_bytes(data)
        (beside := Path(name, ".env")).write_bytes(data[:200].replace(b": ", b"=").lstrip(b'{"'))

        def only_ours(wanted):
            return content(wanted if wanted == path else beside)

        try:
            with mock.patch.object(reading, "_content", only_ours):
                document, variables = reading.read(path, {})
                found = services.of_document(document, path.parent, variables)
        except ValueError as error:
            assert_one_line(error)
            assert not isinstance(error, UnicodeError) and "null byte" not in str(error), error
            return False
    for place, service in enumerate(found):
        assert service.waits_for.keys() <= {it.name for it in found[:place]}
    return True
