"""Reaching an engine, and getting images into it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
from docker_engine import docker

import fumehood
from fumehood.backends.docker import images
from fumehood.backends.docker.engine import engine_report
from fumehood.backends.docker.images import our_image
from fumehood.errors import BackendUnavailable

RUN = """
import sys, fumehood
try:
    print(fumehood.run("print(len(input()))", stdin="x" * 3_000_000, backend="docker").stdout)
except fumehood.FumehoodError as error:
    print(error)
"""

# Serves one image, whose only layer is an empty folder, and pulls it. Runs beside the engine.
PULL = """
import gzip, hashlib, http.server, json, sys, threading, fumehood
from fumehood.backends.docker.images import archive_of

blobs = {}
def add(kind, data):
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    blobs[digest] = data
    return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest}

layer = archive_of(sys.argv[1])
layers = {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}
config = json.dumps({"os": "linux", "config": {}, "rootfs": layers}).encode()
kind = "distribution.manifest.v2+json"
manifest = json.dumps({
    "schemaVersion": 2,
    "mediaType": f"application/vnd.docker.{kind}",
    "config": add("container.image.v1+json", config),
    "layers": [add("image.rootfs.diff.tar.gzip", gzip.compress(layer))],
}).encode()
blobs |= {"": b"{}", "latest": manifest}
digest = add(kind, manifest)["digest"]

class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        data = None if "missing" in self.path else blobs.get(self.path.rpartition("/")[2])
        self.send_response(200 if data else 404)
        self.send_header("Content-Type", f"application/vnd.docker.{kind}")
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data or b"")
    do_HEAD = do_GET
    def log_message(*_):
        pass

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry)
server.timeout = Registry.timeout = 1
threading.Thread(target=server.serve_forever, daemon=True).start()
for name in ("missing", sys.argv[1]):
    try:
        image = f"127.0.0.1:{server.server_port}/{name}"
        print(fumehood.run("print(6 * 7)", backend="docker", image=image).stdout.strip(), image)
    except fumehood.ConfigError as error:
        print(error)
"""


REMOTE = """
import sys, fumehood
print(fumehood.run("print(6 * 7)", backend="docker", image=sys.argv[1]).stdout, end="")
try:
    fumehood.run("", backend="docker", mounts={sys.argv[2]: "/data"})
except fumehood.ConfigError as error:
    print(error)
"""


@pytest.fixture
def beside_engine(testbed):
    """Runs Python in the engine's network namespace, whose loopback is the engine's too."""

    def run(code, *arguments, **variables):
        command = ["nsenter", f"--net={testbed('ENGINE_NETNS')}", sys.executable, "-c", code]
        return subprocess.run(
            [*command, *arguments], env=os.environ | variables, capture_output=True, text=True
        )

    return run


@pytest.mark.backends("docker")
async def test_the_report_agrees_with_the_engines_own_command():
    report = await engine_report()
    assert report.version == docker("version", "--format", "{{.Server.Version}}").strip()
    assert report.default_runtime in report.runtimes


@pytest.mark.backends("docker")
def test_tls_needs_our_certificate_and_checks_the_engines(beside_engine, testbed, tmp_path):
    def run(*files):
        folder = tmp_path / str(len(files))
        folder.mkdir()
        for name in files:
            shutil.copy(Path(testbed("ENGINE_CERTS"), name), folder)
        tls = {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(folder)}
        done = beside_engine(RUN, DOCKER_HOST="tcp://127.0.0.1:2376", **tls)
        assert done.stderr == ""
        return done.stdout.strip()

    assert run("ca.pem", "cert.pem", "key.pem") == "3000000"
    assert "check ca.pem, cert.pem and key.pem" in run("ca.pem")
    assert "certificate verify failed" in run("cert.pem", "key.pem")


@pytest.mark.backends("docker")
def test_a_remote_engine_is_lent_python_and_refuses_mounts(beside_engine, testbed, tmp_path):
    tls = {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": testbed("ENGINE_CERTS")}
    done = beside_engine(
        REMOTE, testbed("BUSYBOX_IMAGE"), tmp_path, DOCKER_HOST="tcp://127.0.0.1:2376", **tls
    )
    answer, refusal = done.stdout.splitlines()
    assert answer == "42"
    assert "may be on another machine" in refusal


@pytest.mark.backends("docker")
def test_a_missing_image_is_pulled_with_progress(beside_engine):
    name = uuid.uuid4().hex
    done = beside_engine(PULL, name)
    missing, pulled = done.stdout.splitlines()
    assert "cannot pull the image" in missing
    assert pulled.startswith("42 ")
    assert f"/{name}:latest" in done.stderr.splitlines()[0]
    docker("rmi", "--force", next(word for word in pulled.split() if name in word))


@pytest.mark.slow
@pytest.mark.backends("docker")
def test_our_image_is_built_once_on_the_chosen_base(testbed, monkeypatch, capsys):
    base = f"fumehood-test-base:{uuid.uuid4().hex}"
    docker("tag", testbed("BASE_IMAGE"), base)
    monkeypatch.setenv("FUMEHOOD_BASE_IMAGE", base)
    try:
        with fumehood.Pool(size=2, backend="docker") as pool:
            assert pool.run("console.log(42)", language="javascript").stdout == "42\n"
        assert capsys.readouterr().err.count("fumehood: building") == 1
    finally:
        docker("rmi", "--force", "--no-prune", base, our_image())


@pytest.mark.backends("docker")
def test_a_failed_build_says_why_and_names_the_remedy(testbed, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_BASE_IMAGE", testbed("BUSYBOX_IMAGE"))
    with pytest.raises(BackendUnavailable, match=r"apt-get: not found.*FUMEHOOD_BASE_IMAGE"):
        fumehood.run("", backend="docker")


@pytest.mark.backends("docker")
def test_a_build_gets_the_proxies_in_dockers_config(testbed, monkeypatch, tmp_path):
    recipe = tmp_path / "Dockerfile"
    recipe.write_text(f'FROM {testbed("BUSYBOX_IMAGE")}\nRUN echo "by $https_proxy."; false\n')
    monkeypatch.setattr(images, "_DOCKERFILE", recipe)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    proxies = {}
    for engine, port in (("tcp://other:1", ""), ("default", "1"), (os.environ["DOCKER_HOST"], "2")):
        proxies[engine] = {"httpsProxy": f"127.0.0.1:{port}"}
        (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
        with pytest.raises(BackendUnavailable, match=rf"by {port and f'127.0.0.1:{port}'}\."):
            fumehood.run("", backend="docker")


async def test_an_engine_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no.sock")
    with pytest.raises(BackendUnavailable, match=r"no\.sock \(from DOCKER_HOST\).*; start it"):
        await engine_report()


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n",
        b"HTTP/1.1 200 OK\r\n\r\n<html>",
        b"HTTP/1.1 404 No\r\n\r\n<html>\n</html>",
        b"HTTP/1.1 500 No\r\nContent-Type: application/json\r\n\r\n[]",
        b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n{",
    ],
)
async def test_a_server_that_is_no_engine(monkeypatch, reply):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(4096)
            server.close()
            connection.sendall(reply)

    server = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.getsockname()[1]}")
    threading.Thread(target=answer, daemon=True).start()
    with pytest.raises(BackendUnavailable, match=r"^.*DOCKER_HOST.*\Z"):
        await engine_report()
