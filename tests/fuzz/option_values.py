"""Each option's value, as a client would send it. A row is [name, value]."""

import json
import os
from unittest import mock

from fuzz._inputs import assert_one_line, lines, rows

from fumehood import ConfigError
from fumehood.manager import codec
from fumehood.options import parse_option
from fumehood.options.layers import complete
from fumehood.options.table import OPTIONS

COVERS = [f"options.{it}" for it in ("values", "table", "mounts", "services", "images", "python")]
COVERS += [f"options.{it}" for it in ("network", "network_credentials", "parsers", "remote")]
COVERS += ["manager.codec"]
_SECRET = "0123456789abcdef" * 2
EXAMPLES = {
    "backend": ["native"],
    "profile": ["strict"],
    "image": ["example.com:5000/a/b:c", "[::1]:5000/a", "~/image.tar"],
    "timeout": ["1m 30s", 1.5, "none"],
    "memory": ["1.5 GiB", 1 << 30],
    "cpus": [0.5],
    "pids": ["64"],
    "file_roots": ["/tmp, /a/../b", ["/a"]],
    "env": ["A=b, C=d", {"A": 1, "B": True}, ["A=b"]],
    "preload": ["a.b c"],
    "packages": ["a[b,c]>=1, <2 npm:@d/e@1", ["a; python_version > '3'", "https://example.com/a"]],
    "mounts": ["/a:/b:rw, c", {"/a": "/b:ro"}, [{"source": "/a", "target": "b"}, ["/c", "/d"]]],
    "unsafe_mounts": ["/a, ~"],
    "workspace": ["~/a"],
    "withhold": ["a/, !b"],
    "allow": [["GET example.com/a", "@pip"]],
    "credentials": [
        "host=example.com,header=a,from=SECRET,prefix=Bearer,env=A",
        [{"host": "example.com", "user": "a", "from": "SECRET", "methods": ["GET"], "path": "/a"}],
    ],
    "hosts": [{"db.internal": "10.0.0.5"}],
    "trust": [["a.pem"]],
    "max_upload": ["1m"],
    "readonly_root": ["no", True],
    "capabilities": [["cap_chown"]],
    "user": [1000, "a:b"],
    "audit": ["a.jsonl"],
    "rate_limiter": ["rate=10/m,burst=5", {"max_live": 2}, {"rate": 0.5}],
    "tenant": [7],
    "resources": ["small"],
    "setup": [["ls"]],
    "services": ["port=80,command=ls", [{"command": "ls", "name": "a", "url": "http://localhost"}]],
    "snapshot": ["a"],
    "agent_user": ["agent"],
    "tokens": ["audience=a,from=SECRET", {"audience": "a", "from": "SECRET", "lifetime": 60}],
    "image_sha256": [_SECRET * 2],
    "allowed_images": [["example.com/a/*", "python:3", _SECRET * 2, "[::1]:5000"]],
    "kernel": ["/a"],
    "kubeconfig": ["~/a"],
    "tolerations": ["a=b:noschedule"],
    "url": ["https://example.com:443/a/"],
    "api_key": ["key"],
}
SEEDS = [lines([name, value]) for name, values in EXAMPLES.items() for value in values]


def check(data):
    # `hooks` imports the module that it names, so it is not for a fuzzer to choose.
    given = [row for row in rows(data) if len(row) == 2 and row[0] in [*OPTIONS.keys() - {"hooks"}]]
    try:
        with mock.patch.dict(os.environ, SECRET=_SECRET):
            options = complete({name: parse_option(name, value) for name, value in given})
    except ConfigError as error:
        assert_one_line(error)
        assert _SECRET not in str(error) or _SECRET.encode() in data
        options = None
    if options:
        _check_round_trip(options)
    try:
        codec.from_wire({"version": 1, "options": dict(given), "asked": []})
    except ConfigError as error:
        assert_one_line(error)
    return options is not None


def _check_round_trip(options):
    """What is accepted here can be given to the system, and means the same to a daemon."""
    sent = json.dumps(codec.to_wire(options), allow_nan=False, ensure_ascii=False)
    os.fsencode(sent)
    back = codec.from_wire(json.loads(sent))
    assert codec.to_wire(back) == json.loads(sent)
    stored = codec.to_stored(options)
    codec.from_stored(json.loads(json.dumps(stored)))
    assert _SECRET not in json.dumps([stored["options"][it] for it in ("credentials", "tokens")])
