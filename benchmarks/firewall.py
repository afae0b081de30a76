"""The firewall: requests with a credential, a download, `pip install`, and a sandbox's start.

mitmproxy is an optional peer. Install it in an environment of its own, and put `mitmdump` on the
PATH or name it in MITMDUMP.
"""

import multiprocessing
import os
import random
import resource
import shlex
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness import BACKENDS, command, race, report, start

import fumehood

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from network_servers import Web, host_network_variables, serving
from package_servers import PUBLIC, Index, add_wheel

HOST = "api.example.test"
KEY = "sk-benchmark-0123456789"
MEGABYTES = 256
WHEELS = 20

CLIENT = """
import http.client, os, ssl, sys, time
host, port, count, fresh = sys.argv[1], *map(int, sys.argv[2:])
context = ssl.create_default_context(cafile=os.environ["NODE_EXTRA_CA_CERTS"])
client = http.client.HTTPSConnection(os.environ["https_proxy"][7:], context=context)
client.set_tunnel(host, port)
began = time.perf_counter()
for _ in range(count):
    client.request("GET", "/echo")
    assert b"none" not in client.getresponse().read()
    if fresh:
        client.close()
print(time.perf_counter() - began)
"""
DOWNLOAD = """
import socket, sys
client, room, size = socket.create_connection((sys.argv[1], sys.argv[2])), bytearray(1 << 20), 0
while count := client.recv_into(room):
    size += count
print(size >> 20)
"""
SINK = "import os\nwhile os.read(0, 1 << 20): pass"


class Flood(socketserver.BaseRequestHandler):
    def handle(self):
        block = bytes(1 << 20)
        for _ in range(MEGABYTES):
            self.request.sendall(block)


def serve(pipe):
    """In a process of its own, so as not to share the firewall's interpreter lock."""
    with serving(Web) as web, serving(Flood) as flood, serving(Index) as index:
        index.authority, index.files = web.authority, {}
        for number in range(WHEELS):
            data = {f"part{number}.bin": random.Random(number).randbytes(1 << 20)}
            add_wheel(index, f"part{number}", more=data)
        add_wheel(index, "whole", requires=[f"part{number}" for number in range(WHEELS)])
        pipe.send((web.port, flood.port, index.port, web.authority.certificate))
        pipe.recv()


def inside(box, code, *arguments):
    """What the code prints."""
    result = box.exec(fumehood.Script(code, args=list(map(str, arguments))))
    assert result.ok, result
    return result.stdout


def start_mitmproxy(stack, folder):
    """The variables that lead a client through it, or None if it is not installed."""
    if not (program := os.environ.get("MITMDUMP") or shutil.which("mitmdump")):
        return None
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = (f"confdir={folder}", f"ssl_verify_upstream_trusted_ca={folder}/ca.pem")
    argv = [program, "-q", "--listen-host=127.0.0.1", f"--listen-port={port}"]
    argv += [f"--modify-headers=/~q/x-api-key/{KEY}", *(f"--set={it}" for it in settings)]
    stack.callback(stack.enter_context(subprocess.Popen(argv)).terminate)
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.1)
    return {
        "https_proxy": f"http://127.0.0.1:{port}",
        "NODE_EXTRA_CA_CERTS": f"{folder}/mitmproxy-ca-cert.pem",
    }


def requests(boxes, port, peer_variables):
    for title, count, fresh in (("kept alive", 500, 0), ("each on a new connection", 50, 1)):
        arguments = list(map(str, (port, count, fresh)))
        rivals = {name: partial(inside, it, CLIENT, HOST, *arguments) for name, it in boxes.items()}
        targets = dict.fromkeys(rivals, 0.5) if peer_variables else None
        if peer_variables:
            argv = (sys.executable, "-c", CLIENT, "127.0.0.1", *arguments)
            rivals["mitmproxy"] = partial(subprocess.check_output, argv, env=peer_variables)
        peer = "mitmproxy" if peer_variables else next(iter(rivals))
        # By the client's own clock, which leaves out the start of its Python.
        rounds = [{name: float(call()) for name, call in rivals.items()} for _ in range(4)]
        times = {name: [it[name] for it in rounds[1:]] for name in rivals}
        report(f"{count} HTTPS requests with a credential, {title}", times, peer, targets)


def download(name, box, port):
    def tunnel():
        assert int(inside(box, DOWNLOAD, "files.example.test", port)) == MEGABYTES

    def raw_stream():
        process, block = box.spawn(fumehood.Script(SINK)), bytes(4 << 20)
        for _ in range(MEGABYTES // 4):
            process.write(block)
        process.close_stdin()
        assert process.wait().ok

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = race({"standard input": raw_stream, "tunnel": tunnel}, 3 if name == "native" else 1)
    report(f"{MEGABYTES} MiB into a {name} sandbox", times, "standard input", {"tunnel": 2})
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"On {name}, the host's peak grew {grown >> 10} MiB.")


def installing(port, folder):
    """The same Python and pip on both sides, which a container would not have."""
    for variable in [it for it in os.environ if it.startswith(("PIP_", "UV_"))]:
        del os.environ[variable]
    os.environ.update(PIP_CONFIG_FILE=os.devnull, PIP_INDEX_URL=f"https://{PUBLIC}:{port}/simple")
    outside = {"PIP_INDEX_URL": f"https://127.0.0.1:{port}/simple", "PIP_CERT": f"{folder}/ca.pem"}
    options = {"allow": ["@pip"], "hosts": {PUBLIC: "127.0.0.1"}, "trust": [f"{folder}/ca.pem"]}
    install = "-m pip install -q --no-cache-dir --disable-pip-version-check --target new whole"
    script = f"rm -rf new && {shlex.quote(sys.executable)} {install} && ls new/*.bin | wc -l"
    with fumehood.Sandbox(backend="native", **options) as box:

        def ours():
            assert (result := box.exec(script)).stdout == f"{WHEELS}\n", (result, result.network)

        peer = command("sh", "-c", script, expect=str(WHEELS), cwd=folder, env=os.environ | outside)
        times = race({"directly": peer, "`@pip`, native": ours}, 10)
    title = f"`pip install` of {WHEELS} wheels of 1 MiB"
    report(title, times, "directly", {"`@pip`, native": 1.15})


def starting(name):
    def rival(**options):
        return lambda: fumehood.run("pass", **BACKENDS[name], **options).ok or sys.exit("it failed")

    credentials = [fumehood.Credential(HOST, "x-api-key", KEY)]
    rivals = {
        "no network": rival(),
        "`allow`": rival(allow=[HOST]),
        "`allow` and a credential": rival(allow=[HOST], credentials=credentials),
    }
    times = race(rivals, 100 if name == "native" else 5, 0.03)
    report(f"A fresh {name} sandbox", times, "no network", {"`allow`": 1.3})


def main(backends):
    for name in host_network_variables():
        del os.environ[name]
    start()
    with ExitStack() as stack:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(theirs,), daemon=True).start()
        web, flood, index, certificate = ours.recv()
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "ca.pem").write_bytes(certificate)
        options = {
            "allow": [f"{HOST}:{web}", f"files.example.test:{flood}"],
            "hosts": {HOST: "127.0.0.1", "files.example.test": "127.0.0.1"},
            "trust": [f"{folder}/ca.pem"],
            "credentials": [fumehood.Credential(HOST, "x-api-key", KEY)],
        }
        boxes = {
            name: stack.enter_context(fumehood.Sandbox(**BACKENDS[name], **options))
            for name in backends
        }
        requests(boxes, web, start_mitmproxy(stack, folder))
        for name, box in boxes.items():
            download(name, box, flood)
        if "native" in backends:
            installing(index, folder)
    starting(backends[0])  # Beside a container's start, the firewall's is lost in the noise.


if __name__ == "__main__":
    main(sys.argv[1:] or list(BACKENDS))
