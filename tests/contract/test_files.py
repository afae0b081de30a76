"""File calls, on every back end."""

import asyncio
import errno
import os
import subprocess

import pytest
from workspaces import Link, Program, repository

from fumehood import AsyncSandbox, ConfigError, FileEvent, Sandbox


@pytest.fixture(scope="module")
def shared(options):
    with Sandbox(**options, file_roots=["/tmp"], max_file="6m") as box:
        yield box


@pytest.fixture
def box(shared):
    for entry in shared.files.list():
        shared.files.remove(entry.path, recursive=True)
    return shared


def test_files_and_commands_share_one_identity(box):
    data = os.urandom(5 << 20)
    box.files.write("my data/q 1.csv", data)
    assert box.files.read("/workspace/my data/q 1.csv") == data
    assert box.files.read("my data/q 1.csv", offset=7, size=3) == data[7:10]
    box.files.write("new/s", "#!/bin/sh\necho é")
    assert box.exec("chmod 750 new/s && new/s").stdout == "é\n"
    box.files.write("new/s", "")
    assert [(e.name, e.mode, e.size) for e in box.files.list("new")] == [("s", 0o750, 0)]
    assert box.exec("rm -r new").ok and not box.files.exists("new")


def test_chmod(box):
    box.exec("echo 'echo ran' >script; ln -s script link")
    for path, mode in (("script", 0), ("link", 0o750)):
        box.files.chmod(path, mode)
        assert box.files.stat("script").mode == mode
    assert box.exec("./script").stdout == "ran\n"
    with pytest.raises(ConfigError, match="mode"):
        box.files.chmod("script", 0o4755)
    with pytest.raises(FileNotFoundError):
        box.files.chmod("missing", 0o600)


def test_links_that_stay_inside_work(box):
    box.exec("mkdir d; echo hi >d/f; ln -s d/f near; ln -s /workspace/d far")
    assert box.files.read_text("near") == box.files.read_text("far/../far/f") == "hi\n"
    box.files.write("near", "new")
    assert box.files.stat("near", follow_links=False).target == "d/f"
    box.files.remove("far", recursive=True)
    assert box.files.read("d/f") == b"new"


def test_errors_are_built_ins_with_the_path(box):
    box.exec("mkdir d; touch d/f; mkfifo pipe; ln -s loop loop; truncate -s 7M big")
    files = box.files
    for call, path, number in [
        (files.read, "none", errno.ENOENT),
        (files.read, "d", errno.EISDIR),
        (files.read, "d/f/x", errno.ENOTDIR),
        (files.read, "pipe", errno.ENXIO),
        (files.read, "loop", errno.ELOOP),
        (files.read, "big", errno.EFBIG),
        (files.list, "d/f", errno.ENOTDIR),
        (files.remove, "d", errno.ENOTEMPTY),
        (files.mkdir, "d/f", errno.EEXIST),
        (lambda path: files.write(path, "x"), "pipe", errno.ENXIO),
        (lambda path: files.write(path, bytes(7 << 20)), "d/f", errno.EFBIG),
    ]:
        with pytest.raises(OSError) as caught:
            call(path)
        assert (caught.value.errno, caught.value.filename) == (number, f"/workspace/{path}")


def test_move_crosses_file_systems_and_remove_takes_any_depth(box):
    box.files.write("a/b/c", "x")
    box.files.move("a", "/tmp/moved")
    box.files.move("/tmp/moved", "z/")
    assert box.files.glob("**") == ["z", "z/moved", "z/moved/b", "z/moved/b/c"]
    assert box.exec(["mkdir", "-p", "z/" + "d/" * 300]).ok
    box.files.remove("z", recursive=True)
    assert box.files.list() == []


def test_glob_and_grep(box):
    box.exec("mkfifo pipe", files={"a.py": "x\r\nHit\r\n", "s/b.py": "hit", "s/c": b"hit\0"})
    assert box.files.glob("**/*.py") == ["a.py", "s/b.py"]
    assert box.files.glob("*.py", "s") == box.files.glob("s/*.py") == ["s/b.py"]
    found = box.files.grep("hit$", ignore_case=True)
    assert [(m.path, m.line, m.text) for m in found] == [("a.py", 2, "Hit"), ("s/b.py", 1, "hit")]
    assert not found.truncated and box.files.grep(".", limit=1).truncated
    with pytest.raises(ConfigError, match="bad pattern"):
        box.files.grep("(")
    box.files.write("slow", "a" * 60 + "!")
    with pytest.raises(TimeoutError, match="timeout"):
        box.files.grep("(a+)+$", timeout=0.3)
    assert box.files.exists("slow")


def test_watch(box):
    with box.files.watch() as watcher:
        assert watcher.get(0.01) is None
        box.files.write("d/f", "1")
        assert watcher.get(30) == FileEvent("created", "/workspace/d", True)
        assert watcher.get(30) == FileEvent("created", "/workspace/d/f", False)
        box.exec("rm d/f")
        assert any(event.kind == "deleted" for event in iter(lambda: watcher.get(30), None))
    assert list(watcher) == []


def test_an_uploaded_repository_keeps_its_link_and_is_clean(rich_options, tmp_path):
    tree = {"lib/a": b"1\n", "run": Program(b"true\n"), "src/lib": Link("../lib")}
    with Sandbox(**rich_options) as box:
        box.files.upload(repository(tmp_path / "repo", tree))
        result = box.exec("git status --short && readlink src/lib && cat src/lib/a", cwd="repo")
    assert (result.stdout, result.stderr) == ("../lib\n1\n", "")


def test_a_tree_comes_back_the_same(box, tmp_path):
    source = tmp_path / "tree"
    (source / "d/empty").mkdir(parents=True)
    (source / "d/big").write_bytes(os.urandom(1 << 20))
    (source / "d/big").chmod(0o444)
    (source / "run").touch(0o755)
    (source / "link").symlink_to("d")
    for _ in range(2):  # The second time merges.
        assert box.files.upload(source) == (2, 1 << 20, ())
        assert box.files.download("tree", tmp_path / "back") == (2, 1 << 20, ())
    subprocess.run(["diff", "-r", source, tmp_path / "back"], check=True)
    assert os.readlink(tmp_path / "back/link") == "d"
    assert (tmp_path / "back/d/big").stat().st_mode & 0o777 == 0o444
    box.files.download("tree/run", tmp_path)
    assert (tmp_path / "run").stat().st_mode == (source / "run").stat().st_mode


@pytest.mark.parametrize("limits", [{"disk": "4m"}, {"disk": "130m", "memory": "256m"}], ids=str)
async def test_a_full_disk_leaves_the_old_file_whole(options, limits):
    async with AsyncSandbox(**options, **limits) as box:
        await asyncio.gather(*(box.files.write(name, "old") for name in "ab"))
        with pytest.raises(OSError, match="raise `disk`"):
            await box.files.write("a", bytes(box.options.disk + (1 << 20)))
        assert await box.files.read("a") == b"old"
        assert [entry.name for entry in await box.files.list()] == ["a", "b"]
