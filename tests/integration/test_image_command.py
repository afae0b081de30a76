"""`fumehood image`, and the ways between the cache and a real engine."""

import dataclasses
import json
import os
import pty
import subprocess
import sys

import pytest
from registries import Made, digest, entry, tar

import fumehood
from fumehood.backends import engine_images
from fumehood.backends.docker.engine import Engine
from fumehood.images import sources
from fumehood.options.layers import resolve

COMMAND = [sys.executable, "-m", "fumehood", "image"]


@pytest.fixture(autouse=True)
def own_user(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))


@pytest.fixture
def busybox(testbed):
    return testbed("BUSYBOX_IMAGE")


@pytest.fixture
def tag(busybox):
    name = f"fumehood-test-{os.urandom(6).hex()}:1"
    yield name
    subprocess.run(["docker", "rmi", name], capture_output=True)


def image(*arguments, fails=False, **keywords):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, timeout=100, **keywords)
    assert done.returncode == (125 if fails else 0), done.stderr
    return done.stderr.decode().splitlines()[-1] if fails else done.stdout.decode()


def docker(*arguments, **keywords):
    return subprocess.run(
        ["docker", *arguments], check=True, capture_output=True, **keywords
    ).stdout


def test_load_list_and_remove(tmp_path):
    made = Made(tar(entry("a", bytes(5000))))
    path = made.archive(tmp_path / "x.tar", "docker.io/library/demo:1")
    assert image("load", path).startswith(f"demo:1: {made.id[:12]}")
    image("load", "-", "-t", "other", input=path.read_bytes())
    rows = [line.split()[:2] for line in image("ls").splitlines()[1:3]]
    assert rows == [["demo:1", made.id[:12]], ["other:latest", made.id[:12]]]
    assert "no image missing" in image("rm", "demo:1", "missing", fails=True)
    assert json.loads(image("rm", "demo:1", "--json"))["images"] == []
    removed = json.loads(image("prune", "--all", "--json"))
    assert (removed["names"], removed["images"]) == (["other:latest"], [made.id])


def test_a_pull_obeys_allowed_images(monkeypatch):
    monkeypatch.setenv("FUMEHOOD_ALLOWED_IMAGES", "registry.example.com")
    assert "not in allowed_images" in image("pull", "invalid_host:0/app", fails=True)


def test_a_terminal_gets_bars(tmp_path):
    path = Made(tar(entry("a"))).archive(tmp_path / "x.tar", "demo:1")
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as terminal:
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
        subprocess.run([*COMMAND, "load", path], stderr=terminal, env=environment, check=True)
        assert "━".encode() in screen.read(65536)


async def test_an_engines_image_is_copied_and_followed(tag, monkeypatch):
    monkeypatch.setattr(engine_images, "_RECHECK_SECONDS", 0)
    options = resolve({"image": tag})
    for text in (b"first", b"second"):
        subprocess.run(["docker", "rmi", tag], capture_output=True)
        docker("import", "-c", "ENV A=1", "-", tag, input=tar(entry("a", text)))
        found = await engine_images.ensure_image(options)
        assert (found.read("a"), found.env) == (text, {"A": "1"})

    async def refuse(name, work):
        raise fumehood.ConfigError(f"pulled for {work.owner}")

    monkeypatch.setattr(sources, "pull", refuse)
    with pytest.raises(fumehood.ConfigError, match="pulled for key"):
        await engine_images.ensure_image(dataclasses.replace(options, owner="key"))
    docker("rmi", tag)
    assert (await engine_images.ensure_image(options)).id == found.id


@pytest.mark.slow
async def test_a_dockerfile_is_built_into_the_cache(busybox, tmp_path):
    tag = "built:1"
    (folder := tmp_path / "context").mkdir()
    for name, text in {"kept": "1", "secret": "2", ".dockerignore": "secret"}.items():
        (folder / name).write_text(text)
    recipe = f"FROM {busybox}\nARG WORD\nWORKDIR /app\nCOPY . .\nRUN echo $WORD >w && rm /bin/vi"
    (dockerfile := tmp_path / "Recipe").write_text(recipe)
    output = image("build", folder, "-f", dockerfile, "-t", tag, "--build-arg", "WORD=hi", "--json")
    built = await sources.ensure(resolve({"image": tag}))
    assert (built.id, built.workdir) == (json.loads(output)["images"][0]["id"], "/app")
    assert sorted(os.listdir(built.root / "app")) == [".dockerignore", "kept", "w"]
    assert (built.read("app/w"), built.read("bin/vi")) == (b"hi\n", None)
    dockerfile.write_text("NONSENSE x")
    assert "cannot build" in image("build", folder, "-f", dockerfile, "-t", tag, fails=True)


@pytest.mark.slow
async def test_an_oci_archive_is_loaded_into_an_engine_under_our_name(busybox, tag, tmp_path):
    (saved := tmp_path / "saved.tar").write_bytes(docker("save", busybox))
    with (tmp_path / "flat").open("wb") as flat:
        (await sources.ensure(resolve({"image": saved}))).write_tar(flat)
    made = Made((tmp_path / "flat").read_bytes(), packing="+zstd", Env=[f"WORD={tag}"])
    path = made.archive(tmp_path / "oci.tar", tag)
    async with Engine.connected() as engine:
        with pytest.raises(fumehood.ConfigError, match="its SHA-256 is"):
            wrong = resolve({"image": path, "image_sha256": "0" * 64})
            await engine_images.name_in_engine(engine, wrong)
        right = resolve({"image": path, "image_sha256": digest(path.read_bytes())})
        name = await engine_images.name_in_engine(engine, right)
        try:
            said = docker("run", "--rm", "--network=none", name, "/bin/sh", "-c", "echo $WORD")
        finally:
            image("rm", path)
        assert said.decode() == f"{tag}\n"
        assert not await engine.find(f"images/{name}/json")
        assert not await engine.find(f"images/{tag}/json")


@pytest.mark.backends("native", "docker")
def test_a_back_end_obeys_allowed_images_and_image_sha256(backend, busybox, tmp_path):
    with pytest.raises(fumehood.PolicyDenied, match="not in allowed_images"):
        fumehood.Sandbox(backend=backend, image=busybox, allowed_images=["registry.example.com"])
    path = Made(tar()).archive(tmp_path / "x.tar")
    with pytest.raises(fumehood.ConfigError, match="its SHA-256 is"):
        fumehood.Sandbox(backend=backend, image=path, image_sha256="0" * 64)
