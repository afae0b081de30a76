"""Builds whose steps run. tests/peers compares them with Docker's."""

import asyncio
import os
import subprocess
import sys

import pytest
from docker_engine import docker
from network_servers import NAMES, PINS, Web, host_network_variables, serving
from other_user import as_nobody, installed, needs_root, with_subordinate_ids  # noqa: F401
from registries import digest

import fumehood
from fumehood import ConfigError, Credential
from fumehood.backends.native import identity
from fumehood.images import upkeep
from fumehood.storage import collection

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")]
SECRET = f"canary-{os.urandom(8).hex()}"  # No layer that another test left can have it.
USERS = """
RUN mkdir -p /workspace /tmp /gone/a && echo 1 >/tmp/kept && chown 5:6 /workspace
RUN rm -r /gone /bin/vi && mkdir /gone && touch /set && chmod 4755 /set && ln /set /hard
USER 5:6
RUN touch /dev/shm/a && ls /gone >/workspace/seen && cat /tmp/kept >>/workspace/seen \\
    && echo done >/dev/stdout
"""


@pytest.fixture(scope="module")
def busybox(testbed):
    return testbed("BUSYBOX_IMAGE")


@pytest.fixture
def write(busybox, tmp_path):
    def write(text, name="context"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        # The variable keeps one test's steps from being another's.
        (folder / "Dockerfile").write_text(f"FROM {busybox}\nENV OF={tmp_path.name}\n{text}")
        return folder

    return write


@pytest.fixture
def build(write):
    return lambda text, **keywords: upkeep.find(fumehood.build_image(write(text), **keywords))


def is_stored(text):
    """Whether any file of a step or a layer has it. Other tests' large layers are passed over."""
    small = [it.path for it in collection.listing() if it.size < 1 << 20]
    return subprocess.run(["grep", "-rqF", text, *small]).returncode == 0


def test_steps_see_and_keep_what_earlier_ones_did(build):
    said = []
    image = build(USERS, on_output=said.append)
    found = dict(image.walk())
    assert (image.read("workspace/seen"), said[-1]) == (b"1\n", "  done")
    assert found.keys().isdisjoint({"bin/vi", "gone/a", "home", "etc", "proc", ".fumehood"})
    assert found["set"] is found["hard"] and found["set"].mode == 0o4755
    assert (found["workspace/seen"].uid, found["workspace/seen"].gid) == (5, 6)
    assert found["workspace"].uid == (5 if identity.ranges()[0] else 0)
    said.clear()
    assert build(USERS, on_output=said.append).id == image.id
    assert sum(line.endswith("(cached)") for line in said) == 3 and "  done" not in said


def test_a_cached_build_loads_no_back_end(write):
    fumehood.build_image(folder := write("RUN true"))
    program = "import sys, fumehood; fumehood.build_image(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, folder], text=True).split()
    assert "fumehood.builds.stages" in loaded
    assert not [name for name in loaded if name.endswith(".backend")]


async def test_builds_at_once_run_a_step_once(write):
    folder, said = write("RUN echo ran && cat /proc/sys/kernel/random/uuid >/own"), []
    builds = (fumehood.abuild_image(folder, on_output=said.append) for _ in range(3))
    assert len(set(await asyncio.gather(*builds))) == said.count("  ran") == 1


@pytest.mark.backends("native", "gvisor", "docker", "microvm")
def test_the_image_runs_on_each_local_back_end(build, options):
    image = build("WORKDIR /app\nRUN echo built >file")
    try:
        result = fumehood.run("cat file", language="sh", **options | {"image": image.name})
    finally:
        subprocess.run(["docker", "rmi", f"fumehood-image:{image.id}"], capture_output=True)
    assert result.stdout == "built\n", result


def test_docker_loads_what_the_command_builds_and_saves(write, tmp_path):
    tag, saved = f"fumehood-test-{os.urandom(6).hex()}:1", tmp_path / "saved.tar"
    folder = write('RUN --mount=type=secret,id=a wc -c </run/secrets/a >/n\nCMD ["cat", "/n"]')
    command = [sys.executable, "-m", "fumehood", "image"]
    flags = ["-t", tag, "--secret", "id=a,env=WORD"]
    subprocess.run(
        [*command, "build", folder, *flags], env=os.environ | {"WORD": "abc"}, check=True
    )
    subprocess.run([*command, "save", tag, "-o", saved], check=True)
    try:
        docker("load", "-i", saved)
        assert docker("run", "--rm", "--network=none", tag).strip() == "3"
    finally:
        docker("rmi", tag)
    subprocess.run(
        ["tar", "--delete", "-f", saved, "manifest.json"], check=True
    )  # Only OCI's stay.
    assert fumehood.run("cat /n", language="sh", image=saved, backend="native").stdout == "3\n"


@pytest.mark.parametrize(
    ("command", "keywords", "cause", "output"),
    [
        ("printf 'a\\033[2Jb\\nlast' >&2; exit 3", {}, "exited with 3", "ab\nlast"),
        ("sleep 600", {"timeout": 0.2}, "hit its `timeout`", None),
        ("truncate -s 3M /a /b", {"disk": "4m"}, "larger than `disk`", None),
        ("touch /.wh.bin", {}, "No image can have", None),
    ],
    ids=["status", "timeout", "disk", "name"],
)
def test_a_failed_step_says_why(build, command, keywords, cause, output):
    build("RUN true")  # Now it is cached, and cannot run into the limit itself.
    with pytest.raises(ConfigError, match=f"line 4: .*{cause}") as failure:
        build(f"RUN true\nRUN {command}", **keywords)
    assert output is None or failure.value.__notes__ == [output]


def test_a_step_reaches_no_file_of_the_hosts(build, tmp_path):
    (canary := tmp_path / "canary").write_text(SECRET)
    image = build(
        f"RUN ! cat {canary} && ln -s {canary} /file && ln -s {tmp_path} /folder\n"
        f"COPY Dockerfile /folder/canary\nRUN cat /file >/seen"
    )
    assert canary.read_text() == SECRET and not is_stored(SECRET)
    assert image.read("seen").startswith(b"FROM")


def test_steps_are_under_the_firewall_and_keep_no_credential(build, tmp_path, monkeypatch):
    for name in host_network_variables():
        monkeypatch.delenv(name)
    with serving(Web) as web:
        (tmp_path / "ca.pem").write_bytes(web.authority.certificate)
        place = f"{NAMES[0]}:{web.port}"
        shut = {"hosts": PINS, "trust": [tmp_path / "ca.pem"]}
        rules = shut | {"allow": [place]}
        fetch = f"wget -qO /got http://{place}/echo && env >/env"
        for step, given in (
            (f"RUN {fetch}", shut),
            (f"ADD https://{place}/file /", shut),
            (f"RUN --network=none {fetch}", rules),
        ):
            with pytest.raises(ConfigError, match="exited with 1"):
                build(step, **given)
        assert web.seen == []
        add = f"ADD --checksum={{}} https://{place}/file /"
        with pytest.raises(ConfigError) as failure:
            build(add.format(digest(b"other")), **rules)
        assert digest(b"hello") in failure.value.__notes__[0]
        assert build(add.format(digest(b"hello")), **rules).read("file") == b"hello"

        roots = "etc/ssl/certs/ca-certificates.crt"
        text = f"COPY <<END /{roots}\nroots\nEND\nRUN {fetch}"
        login = Credential(NAMES[0], "x-api-key", SECRET, env="KEY", plain_http=True)
        image = build(text, credentials=[login], **rules)
        assert web.seen[-1][2]["x-api-key"] == SECRET and not is_stored(SECRET)
        assert b"KEY=" in image.read("env") and image.read(roots) == b"roots\n"
        assert build(text, **rules).read("got") == b'{"key": "none"}'


def test_no_secret_is_stored(build):
    mount, given = "--mount=type=secret,id=key", {"secrets": {"key": f"{SECRET}\n"}}
    image = build(f"RUN {mount} tr a-z A-Z </run/secrets/key >/upper", **given)
    assert is_stored(SECRET.upper()) and "run" not in dict(image.walk())
    for leak in (
        f"{mount} cp /run/secrets/key /left",
        f"{mount},env=KEY --mount=type=cache,target=/cache env >/cache/left",
    ):
        with pytest.raises(ConfigError, match="left the secret 'key' in a file"):
            build(f"RUN {leak}", **given)
    assert not is_stored(SECRET)
    sizes = (build(f"RUN {mount},env={it} echo ${{#A}} >/n", **given).read("n") for it in "BA")
    assert list(map(int, sizes)) == [0, len(SECRET) + 1]  # Each way of giving it is cached apart.


def test_a_cache_mount_belongs_to_its_folder(write):
    def seen(folder, word):
        step = f"touch /var/c/{word} && rm -f /var/c/b && ls /var/c /in >/seen && touch /in/new"
        mounts = "--mount=type=cache,target=/var/c --mount=target=/in,rw"
        image = upkeep.find(fumehood.build_image(write(f"RUN {mounts} {step}", folder)))
        assert {"var", "in"}.isdisjoint(dict(image.walk()))
        return image.read("seen").decode().split()[1:]

    assert seen("one", "a") == ["Dockerfile", "/var/c:", "a"]
    assert seen("one", "c")[2:] == ["a", "c"]
    assert seen("two", "c")[2:] == ["c"]


@needs_root
@pytest.mark.parametrize("has_range", [False, True], ids=["one id", "a range"])
def test_an_ordinary_account_builds(write, busybox, as_nobody, has_range):  # noqa: F811
    home = as_nobody["cwd"]
    docker("save", busybox, "-o", home / "base.tar")
    (home / "base.tar").chmod(0o644)
    (home / "task").mkdir()
    closed = "RUN mkdir -m 0 /workspace/closed"
    (home / "task/Dockerfile").write_text(f"FROM base\n{USERS}{closed}")
    program = """if 1:
        import subprocess, sys, fumehood
        from fumehood.images import upkeep
        image = [sys.executable, "-m", "fumehood", "image"]
        subprocess.run([*image, "load", "base.tar", "-t", "base"], check=True)
        built = upkeep.find(fumehood.build_image("task", on_output=print))
        print([(path, it.uid) for path, it in built.walk() if path.startswith("workspace")])
        built.release()
        subprocess.run([*image, "prune", "--all"], check=True, stdout=sys.stderr)
    """
    how = with_subordinate_ids(as_nobody) if has_range else dict(as_nobody)
    done = subprocess.run(
        [how.pop("python"), "-uc", program], capture_output=True, text=True, **how
    )
    assert done.returncode == 0, done.stderr
    owners = [("workspace", 5 * has_range), ("workspace/seen", 5), ("workspace/closed", 5)]
    assert done.stdout.splitlines()[-1] == repr(owners)
    assert ("no range of ids" in done.stdout) != has_range
