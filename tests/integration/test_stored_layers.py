"""The store of layers under real sandboxes: names that move, and a disk that fills."""

import json
import os
import subprocess
import sys

import pytest
from docker_engine import docker
from image_archives import archive
from other_user import needs_root

import fumehood
from fumehood import Sandbox
from fumehood.storage.kinds import CAPTURES
from fumehood.storage.layers import pins_folder

pytestmark = pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
WHICH = fumehood.Script("print(open('/which').read(), end='')")


def command(*arguments):
    argv = [sys.executable, "-m", "fumehood", *arguments, "--json"]
    return json.loads(subprocess.check_output(argv))


@pytest.mark.backends("native", "docker", "microvm")
@pytest.mark.slow("docker")
@pytest.mark.filterwarnings("ignore:the snapshot's memory")
def test_forks_and_snapshots_keep_their_image_when_its_name_moves(backend, options, tmp_path):
    def point_at(text):
        path = archive(tmp_path / "image.tar", {"which": text.encode(), "salt": salt})
        if backend != "docker":
            return path
        docker("tag", docker("load", "-q", "-i", path).split()[-1], tag)
        return tag

    salt = os.urandom(8)
    tag = f"fumehood-test-{salt.hex()}:1"
    settings = {**options, "image": point_at("first")}
    with Sandbox(**settings) as box:
        point_at("second")
        snapshot = box.snapshot()
        if backend == "native":
            with box.fork(tag[:-2]) as fork, fork.fork() as again:
                assert again.exec(WHICH).stdout == "first"
                snapshot.export(tmp_path / "exported")
                fork.restore(imported := fumehood.import_snapshot(tmp_path / "exported"))
                assert fork.exec(WHICH).stdout == "first"
                imported.delete()
                fork.destroy()
    try:
        with Sandbox(**settings) as box:
            assert box.exec(WHICH).stdout == "second"
        # With another size, a microVM cannot use the snapshot's memory.
        with Sandbox(**settings, snapshot=snapshot, pids=99) as box:
            assert box.exec(WHICH).stdout == "first"
    finally:
        snapshot.delete()
        if backend == "docker":
            assert snapshot.id[5:] not in docker("images")
            docker("rmi", tag)
    assert not list(pins_folder().glob(f"{snapshot.id[5:]}*"))


@pytest.mark.backends("native")
def test_the_listing_shows_what_takes_the_space(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    image = archive(tmp_path / "image.tar", {"large": bytes(2 << 20)})
    with Sandbox(backend="native", image=image, user="root", readonly_root=False, spares=0) as box:
        box.exec(fumehood.Script("open('/more', 'w').write('1' * (3 << 20))"))
        snapshot = box.snapshot()
    listed = command("image", "ls")
    found = {it["kind"]: (it["label"], it["size"] >> 20, it["in_use"]) for it in listed["layers"]}
    assert found["base"] == (image, 2, False)
    assert found["snapshot layer"] == (snapshot.id, 3, True)
    assert listed["total"] > 7 << 20
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "1")
    assert [it for it in command("gc")["removed"]["layers"] if it.startswith("base ")]
    assert [it["name"] for it in command("image", "ls")["images"]] == [image]
    snapshot.delete()
    assert command("image", "ls")["images"] == []


ON_A_SMALL_DISK = """if 1:
    import asyncio, contextlib, os, pathlib, shutil, sys, warnings
    import fumehood
    from fumehood.images import sources, upkeep, work
    from fumehood.options import resolve

    warnings.simplefilter("ignore")
    home = pathlib.Path(os.environ["FUMEHOOD_HOME"])

    def with_more_and_more_room(step, rooms, is_as_before):
        for refused, room in enumerate(rooms):
            with open(home / "filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(home).free - room)
            try:
                made = step()
                print(refused)
                return made
            except fumehood.FumehoodError as error:
                assert "\\n" not in str(error)
            finally:
                (home / "filler").unlink()
            assert is_as_before() and not list(home.glob("*/*-v1/*/draft-*"))

    def load(path):
        with open(path, "rb") as file:
            asyncio.run(sources.load_as(file, ["a"], work.Work(sources.architecture_of()), None))

    def is_old():
        upkeep.prune(everything=False)
        return asyncio.run(sources.ensure(resolve({"image": "a"}))).read("which") == b"old"

    load(sys.argv[1])
    with_more_and_more_room(lambda: load(sys.argv[2]), range(0, 1 << 20, 4096), is_old)
    assert not is_old()

    def size_in(box):
        return box.run("import os; os.path.getsize('/data')").value

    settings = dict(backend="native", image="a", user="root", readonly_root=False, spares=0)
    with fumehood.Sandbox(**settings) as box:
        box.run("open('/data', 'w').write('1')")
        first = box.snapshot()
        box.run("open('/data', 'w').write('1' * (70 << 20))")
        second = with_more_and_more_room(
            box.snapshot,
            [mib << 20 for mib in (1, 40, 68, 170)],
            lambda: [it.id for it in fumehood.list_snapshots()] == [first.id],
        )
    for snapshot in first, second:
        with fumehood.Sandbox(**settings, snapshot=snapshot) as box:
            print(size_in(box))
"""


@needs_root
@pytest.mark.backends("native")
def test_a_full_disk_at_any_step_leaves_the_old_state_or_the_new(tmp_path):
    images = [archive(tmp_path / f"{it}.tar", {"which": it.encode()}) for it in ("old", "new")]
    (home := tmp_path / "home").mkdir()
    mount = 'mount -t tmpfs -o size=400m none "$FUMEHOOD_HOME" && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", mount, "sh", sys.executable, "-c", ON_A_SMALL_DISK]
    environment = os.environ | {"FUMEHOOD_HOME": str(home)}
    said = subprocess.check_output([*argv, *images], env=environment)
    refused_loads, refused_snapshots, *sizes = map(int, said.split())
    assert refused_loads > 5 and refused_snapshots > 1
    assert sizes == [1, 70 << 20]


@pytest.mark.backends("native")
@pytest.mark.slow
@pytest.mark.parametrize("step", ["Draft.publish", "Kind.pin", "Snapshot.finish"])
def test_a_kill_during_a_snapshot_leaves_the_one_before(step, tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    code = f"""if 1:
        import os, fumehood
        from fumehood.snapshots.draft import Draft as Snapshot
        from fumehood.storage.layers import Draft, Kind
        with fumehood.Sandbox(backend="native", sudo=True) as box:
            box.exec("echo first | sudo tee /which")
            box.snapshot("first")
            box.exec("echo second | sudo tee /which")
            {step} = lambda *_, **__: os.kill(os.getpid(), 9)
            box.snapshot("second")
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    (first,) = fumehood.list_snapshots()
    assert os.listdir(CAPTURES.folder) == [first.id.removeprefix("snap-")]
    with Sandbox(backend="native", sudo=True, snapshot=first, spares=0) as box:
        assert box.exec(WHICH).stdout == "first\n"
