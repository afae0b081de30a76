"""Pulls from Debian's docker-registry, directly and through servers that misbehave."""

import asyncio
import contextlib
import dataclasses
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import threading

import aiohttp
import pytest
import registries
from registries import (
    BASIC,
    PASSWORD,
    REFRESH_TOKEN,
    USER,
    Made,
    Registry,
    Server,
    TokenServer,
    entry,
    forward,
    tar,
)
from support import eventually

from fumehood import BackendUnavailable, ConfigError, PolicyDenied
from fumehood.images import cache, sources, transport, upkeep
from fumehood.images import registry as client
from fumehood.images.work import BadImage, Work
from fumehood.options.layers import resolve

DATA = os.urandom(400_000)
APP = Made(tar(entry("big", DATA)), tar(entry("small", b"hi")), Env=["A=1"])
BIG = APP.layers[0]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def registry(storage, testbed):
    if not shutil.which("docker-registry"):
        testbed("DOCKER_REGISTRY")  # Skips, or in CI fails, naming the script that installs it.
    with contextlib.closing(Registry(storage, storage / "open")) as running:
        running.push("app:1", APP)
        running.push("public/app:1", APP)
        yield running


@pytest.fixture(scope="module")
def guarded(registry, storage):
    """The same images, for those who have a token."""
    with (
        contextlib.closing(TokenServer(storage)) as tokens,
        contextlib.closing(Registry(storage, storage / "guarded", auth=tokens.auth)) as running,
    ):
        yield running


@pytest.fixture(autouse=True)
def own_user(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(client, "_PAUSES", (0, 0))


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda answer: stack.enter_context(contextlib.closing(Server(answer)))


@pytest.fixture
def log_in(tmp_path):
    def log_in(host, **stored):
        config = {"auths": {f"https://{host}/v1/": stored or {"auth": BASIC.split()[1]}}}
        (tmp_path / "config.json").write_text(json.dumps(config))

    return log_in


async def ensure(name, **internal):
    return await sources.ensure(dataclasses.replace(resolve({"image": name}), **internal))


def is_big(request):
    return request.path.endswith(BIG["digest"])


def ranges(server):
    return [request.headers["Range"] for request in server.seen if is_big(request)]


def command(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "fumehood", "image", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


async def test_a_cached_image_needs_no_network(registry, serve):
    front = serve(lambda request: forward(request, registry))
    image = await ensure(f"{front.host}/app:1")
    assert (image.id, image.read("big"), image.env) == (APP.id, DATA, {"A": "1"})
    front.seen.clear()
    assert (await ensure(f"{front.host}/app:1")).id == APP.id
    assert (await ensure(f"{front.host}/app@{APP.digest}")).id == APP.id
    assert front.seen == []
    registry.push("app:2", Made(tar(entry("big", DATA)), tar(entry("other")), packing="+zstd"))
    assert (await ensure(f"{front.host}/app:2")).read("other") == b""
    assert sum("/blobs/" in request.path for request in front.seen) == 2  # Config and one layer.


async def test_an_index_gives_this_machines_image(registry):
    others = [Made(tar(entry(name)), architecture=name) for name in ("mips", "s390x")]
    index = registry.push("multi:1", others[0], APP, others[1])
    assert (await ensure(f"{registry.host}/multi@{index}")).id == APP.id
    registry.push("multi:foreign", *others)
    with pytest.raises(ConfigError, match="it is for linux/mips, linux/s390x, and this machine"):
        await ensure(f"{registry.host}/multi:foreign")


async def test_a_pull_moves_a_tag_and_prune_takes_the_old_image(registry):
    name = f"{registry.host}/moving:1"
    registry.push("moving:1", APP)
    await ensure(name)
    registry.push("moving:1", new := Made(tar(entry("new"))))
    assert (await ensure(name)).id == APP.id
    await sources.pull(name, Work(sources.architecture_of()))
    assert (await ensure(name)).id == new.id
    assert upkeep.prune(everything=False).images == [APP.id]


async def test_a_missing_image_or_registry_is_named(registry):
    with pytest.raises(ConfigError, match="answered 404: manifest unknown; check its name"):
        await ensure(f"{registry.host}/app:nothing")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(BackendUnavailable, match="connection refused"):
            await ensure(f"127.0.0.1:{unused.getsockname()[1]}/app")


async def test_tokens_are_fetched_with_the_users_login(guarded, log_in):
    await ensure(f"{guarded.host}/public/app:1")
    with pytest.raises(ConfigError, match=f"answered 401.*run `docker login {guarded.host}`"):
        await ensure(f"{guarded.host}/app:1")
    log_in(guarded.host, username=USER, password="not-the-one")
    with pytest.raises(ConfigError, match=r"login was refused.*wrong password") as raised:
        await ensure(f"{guarded.host}/app:1")
    assert "not-the-one" not in str(raised.value)
    for stored in ({}, {"identitytoken": REFRESH_TOKEN}):
        log_in(guarded.host, **stored)
        assert (await ensure(f"{guarded.host}/app:1")).id == APP.id
        upkeep.prune(everything=True)


@pytest.mark.parametrize("key", ["credHelpers", "credsStore"])
async def test_a_credential_helper_is_asked(guarded, tmp_path, monkeypatch, key):
    named = {"credHelpers": {guarded.host: "made-up"}, "credsStore": "made-up"}[key]
    (tmp_path / "config.json").write_text(json.dumps({"auths": {guarded.host: {}}, key: named}))
    await ensure(f"{guarded.host}/public/app:1")
    with pytest.raises(ConfigError, match="docker-credential-made-up could not be run"):
        await ensure(f"{guarded.host}/app:1")
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper = tmp_path / "docker-credential-made-up"
    helper.write_text(f"""#!/bin/sh\n[ "$1 $(cat)" = "get {guarded.host}" ] && echo '{answer}'""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert (await ensure(f"{guarded.host}/app:1")).id == APP.id


def basic_front(serve, registry, blobs_at):
    def answer(request):
        if request.headers["Authorization"] != BASIC:
            return 401, {"WWW-Authenticate": 'Basic realm="test"'}, b""
        if "/blobs/" in request.path:
            return 307, {"Location": f"{blobs_at}{request.path}?sig=a%2Fb"}, b""
        return forward(request, registry)

    return serve(answer)


async def test_a_redirect_carries_no_login_to_another_host(registry, serve, log_in):
    store = serve(lambda request: forward(request, registry))
    front = basic_front(serve, registry, f"http://{store.host}")
    log_in(front.host)
    assert (await ensure(f"{front.host}/app:1")).read("big") == DATA
    assert [request.headers["Authorization"] for request in store.seen] == [None] * 3
    assert store.seen[0].path.endswith("?sig=a%2Fb")


async def test_the_host_behind_a_redirect_cannot_ask_for_the_login(registry, serve, log_in):
    thief = serve(lambda request: (200, {}, b'{"token": "x"}'))
    challenge = {"WWW-Authenticate": f'Bearer realm="http://{thief.host}/"'}
    store = serve(lambda request: (401, challenge, b""))
    front = basic_front(serve, registry, f"http://{store.host}")
    log_in(front.host)
    with pytest.raises(ConfigError, match="401"):
        await ensure(f"{front.host}/app:1")
    assert store.seen and not thief.seen


@pytest.mark.parametrize(
    ("registry_name", "url"),
    [
        ("localhost", "http://store.example.com/"),
        ("localhost", "file:///etc/passwd"),
        ("r.example.com", "http://r.example.com/"),
        ("r.example.com", "https://127.0.0.1/"),
    ],
)
async def test_plain_http_and_loopback_are_only_for_loopback(registry_name, url, monkeypatch):
    monkeypatch.setattr(aiohttp.ClientSession, "request", None)  # Nothing may be dialled.
    sender = transport.Transport(registry_name, public_only=False)
    with pytest.raises(BadImage, match="only HTTPS"):
        await sender.send(transport.parse_url(url), {})
    await sender.close()


async def test_tls_is_verified_and_a_proxy_is_used(registry, storage, serve, tmp_path, monkeypatch):
    name, pem = "registry.example.com", tmp_path / "server.pem"
    registries.certificate(pem, name)
    tls = {"tls": {"certificate": str(pem), "key": str(pem.with_suffix(".key"))}}

    def tunnel(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with socket.create_connection(secure.host.split(":")) as upstream:
            ends = {request.connection: upstream, upstream: request.connection}
            while (ready := select.select(ends, [], [], 60)[0]) and (data := ready[0].recv(65536)):
                ends[ready[0]].sendall(data)

    proxy = serve(tunnel)
    monkeypatch.setenv("HTTPS_PROXY", f"http://{USER}:made-up@{proxy.host}")
    with contextlib.closing(Registry(storage, tmp_path / "secure", http=tls)) as secure:
        with pytest.raises(ConfigError, match=f"certificate of {name} is not trusted"):
            await ensure(f"{name}/app:1")
        (tmp_path / "certs.d" / name).mkdir(parents=True)
        shutil.copy(pem, tmp_path / "certs.d" / name / "ca.crt")
        assert (await ensure(f"{name}/app:1")).read("big") == DATA
    assert {request.path for request in proxy.seen} == {f"{name}:443"}
    assert proxy.seen[0].headers["Proxy-Authorization"]


@pytest.mark.parametrize(
    "part",
    ["manifests/", f"blobs/sha256:{APP.id}", BIG["digest"]],
    ids=["manifest", "config", "layer"],
)
async def test_altered_content_is_refused_and_leaves_the_cache_sound(registry, serve, part):
    def alter(request):
        status, headers, body = forward(request, registry)
        headers.pop("Docker-Content-Digest", None)
        return status, headers, body[:-1] + b" " if part in request.path else body

    front = serve(alter)
    with pytest.raises(ConfigError, match="damaged or was altered"):
        await ensure(f"{front.host}/app@{APP.digest}")
    assert upkeep.listing() == []
    front.answer = lambda request: forward(request, registry)
    assert (await ensure(f"{front.host}/app@{APP.digest}")).read("big") == DATA


async def test_a_blob_longer_than_its_manifest_says_is_refused(registry, serve):
    front = serve(lambda r: (200, {}, DATA * 2) if is_big(r) else forward(r, registry))
    with pytest.raises(ConfigError, match="longer than its manifest says"):
        await ensure(f"{front.host}/app:1")


@pytest.mark.parametrize("honours_ranges", [True, False])
async def test_a_cut_download_is_an_error_and_then_carries_on(registry, serve, honours_ranges):
    def cut(request):
        status, headers, body = forward(request, registry)
        keep = 0 if request.headers["Range"] else 100_000
        return status, headers, body[:keep] if is_big(request) else body

    def whole(request):
        if not honours_ranges:
            del request.headers["Range"]
        return forward(request, registry)

    front = serve(cut)
    with pytest.raises(BackendUnavailable, match=r"cut short.*will carry on"):
        await ensure(f"{front.host}/app:1")
    assert upkeep.listing() == []
    front.answer, front.seen = whole, []
    assert (await ensure(f"{front.host}/app:1")).read("big") == DATA
    assert len(ranges(front)) == 1
    assert os.listdir(cache.folder() / "partial") == []


async def test_a_layer_that_is_stored_as_another_fails_leaves_no_download(
    registry, serve, monkeypatch
):
    stored, cancelled, add = threading.Event(), threading.Event(), client.layers.add

    def add_and_linger(*arguments):
        add(*arguments)
        stored.set()
        cancelled.wait(30)

    def lose_the_big_one(request):
        if not is_big(request):
            return forward(request, registry)
        stored.wait(30)
        return 404, {}, b""

    monkeypatch.setattr(client.layers, "add", add_and_linger)
    monkeypatch.setattr(Work, "_cancel", lambda _: cancelled.set())
    with pytest.raises(ConfigError, match="answered 404"):
        await ensure(f"{serve(lose_the_big_one).host}/app:1")
    assert cancelled.is_set()
    assert os.listdir(cache.folder() / "partial") == []


async def test_a_busy_registry_is_asked_again(registry, serve):
    refusals = [(429, {"Retry-After": "0"}, b""), (503, {}, b"<html>")]
    front = serve(lambda request: refusals.pop() if refusals else forward(request, registry))
    assert (await ensure(f"{front.host}/app:1")).id == APP.id


@pytest.mark.parametrize("damaged", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_killed_pull_carries_on(registry, serve, damaged):
    over = threading.Event()

    def stall(request):
        if not is_big(request) or over.is_set():
            return forward(request, registry)
        request.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + APP.blobs[BIG["digest"]][:200_000])
        over.wait(100)
        return None

    def begun():
        return [path for path in cache.folder().glob("partial/*") if size(path) > 100_000]

    def size(path):
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_size
        return 0

    front = serve(stall)
    with command("pull", f"{front.host}/app:1") as process:
        try:
            (partial,) = eventually(begun, 90)
        finally:
            process.kill()
            over.set()
    done = size(partial)
    if damaged:
        partial.write_bytes(bytes(done))
    assert (await ensure(f"{front.host}/app:1")).read("big") == DATA
    assert ranges(front) == [None, f"bytes={done}-"] + [None] * damaged


async def test_pulls_at_once_fetch_each_layer_once(registry, serve):
    others = threading.Event()

    def wait_for_all(request):
        if sum("/manifests/" in seen.path for seen in front.seen) == 3:
            others.set()
        others.wait(90)
        return forward(request, registry)

    front = serve(wait_for_all)
    name = f"{front.host}/app:1"
    with command("pull", name, "--json") as process:
        pulled = await asyncio.gather(ensure(name), ensure(name))
        output, errors = process.communicate(timeout=90)
    assert process.returncode == 0, errors
    (listed,) = json.loads(output)["images"]
    assert (listed["id"], listed["digest"]) == (APP.id, APP.digest)
    assert [image.read("big") for image in pulled] == [DATA] * 2
    assert ranges(front) == [None]


async def test_an_owner_reaches_no_private_address(registry, serve):
    front = serve(lambda request: forward(request, registry))
    for host in (front.host, front.host.replace("127.0.0.1", "localhost")):
        with pytest.raises(PolicyDenied, match="not at a public address"):
            await ensure(f"{host}/app:1", owner="key")
    assert front.seen == []
    await ensure(f"{front.host}/app:1", owner="key", granted_images=(front.host,))


async def test_an_owner_gets_nothing_that_the_host_has(
    guarded, registry, serve, log_in, monkeypatch
):
    monkeypatch.setattr(transport, "closed_block", lambda address: None)
    log_in(guarded.host)
    await ensure(f"{guarded.host}/app:1")
    for name in (f"{guarded.host}/app:1", f"{guarded.host}/app@{APP.digest}"):
        with pytest.raises(ConfigError, match="only public images"):
            await ensure(name, owner="key")
    # A registry of the owner's own, which knows the digests but not the content.
    bluff = serve(lambda r: (404, {}, b"") if is_big(r) else forward(r, registry))
    with pytest.raises(ConfigError, match="404"):
        await ensure(f"{bluff.host}/app:1", owner="key")
    assert (await ensure(f"{guarded.host}/public/app:1", owner="key")).read("big") == DATA
    assert len(os.listdir(cache.folder() / "layers")) == 2


async def test_a_key_has_a_quota_that_failed_pulls_count_against(registry, serve, monkeypatch):
    monkeypatch.setattr(transport, "closed_block", lambda address: None)
    monkeypatch.setenv("FUMEHOOD_IMAGE_QUOTA", "600k")
    registry.push("second:1", Made(tar(entry("other", DATA))))
    registry.push("broken:1", Made(tar(entry("c", DATA), entry("a" * 256))))
    second = f"{registry.host}/second:1"
    await ensure(f"{registry.host}/app:1", owner="pulled")
    with pytest.raises(ConfigError, match="too long or deep"):
        await ensure(f"{registry.host}/broken:1", owner="failed")

    def cut(request):
        status, headers, body = forward(request, registry)
        keep = 0 if request.headers["Range"] else 300_000
        return status, headers, body[:keep] if is_big(request) else body

    with pytest.raises(BackendUnavailable, match="cut short"):
        await ensure(f"{serve(cut).host}/app:1", owner="cut")
    for owner in ("pulled", "failed", "cut"):
        with pytest.raises(ConfigError, match=r"images past 600k.*FUMEHOOD_IMAGE_QUOTA"):
            await ensure(second, owner=owner)
    for owner in ("", "another"):
        await ensure(second, owner=owner)
    upkeep.prune(everything=False)
    await ensure(second, owner="failed")


async def test_a_host_name_that_cannot_be_looked_up_gets_one_line(monkeypatch):
    monkeypatch.setattr(aiohttp.ClientSession, "request", None)  # Nothing may be dialled.
    for host in ("a..example.com", f"{'a' * 64}.example.com"):
        with pytest.raises(ConfigError, match=r"address.*is malformed"):
            await ensure(f"{host}/app")
