"""File calls stay inside their roots, and a download stays inside its target."""

import os
from contextlib import suppress

import pytest

from fumehood import PolicyDenied, Sandbox
from fumehood.supervisor.host_trees import unpack
from fumehood.wire import tree
from fumehood.wire.frames import ProtocolError


@pytest.fixture(scope="module")
def box(options):
    with Sandbox(**options, file_roots=["/tmp/open"]) as box:
        box.exec("for d in open shut; do mkdir /tmp/$d; echo $d >/tmp/$d/f; ln -s /tmp/$d $d; done")
        yield box


@pytest.mark.parametrize("way", ["/tmp/{}/f", "../tmp/{}/f", "{}/f", "open/../{}/f"])
def test_a_path_that_leaves_the_roots_is_denied(box, way, tmp_path):
    files = box.files
    assert files.read(way.format("open")) == b"open\n"
    for call in (
        *(files.read, files.stat, files.exists, files.list, files.mkdir, files.remove, files.watch),
        lambda path: files.write(path, "x"),
        lambda path: files.chmod(path, 0o600),
        lambda path: files.move(path, "x"),
        lambda path: files.move("open/f", path),
        lambda path: files.glob(path),
        lambda path: files.grep("x", path),
        lambda path: files.upload(__file__, path),
        lambda path: files.download(path, tmp_path),
    ):
        with pytest.raises(PolicyDenied):
            call(way.format("shut"))


def test_a_link_swapped_during_the_call_is_denied(box):
    swap = "import os\nwhile 1:\n for d in 'open','shut': os.symlink(d,'t'); os.rename('t','s')"
    swapper, seen = box.spawn(["python3", "-c", swap]), []
    while len(seen) < 200 or len(set(seen)) < 2:
        with suppress(FileNotFoundError, IsADirectoryError):
            try:
                seen.append(box.files.read("s/f"))
            except PolicyDenied:
                seen.append("denied")
    swapper.kill()
    assert set(seen) == {b"open\n", "denied"}


def record(kind, depth, name=b"", payload=b"", mode=0o755):
    return tree.HEADER.pack(kind, depth, mode, len(name), 0, len(payload)) + name + payload


async def receive(target, *records, **keywords):
    async def batches():
        yield record(tree.FOLDER, 0) + b"".join(records)

    limits = {"max_file": 10, "max_bytes": 15, "max_entries": 3}
    return await unpack(batches(), str(target), **limits, **keywords)


@pytest.mark.parametrize(
    "records",
    [
        [record(tree.FILE, 1, b"../x")],
        [record(tree.FOLDER, 1, b".."), record(tree.FILE, 2, b"x")],
        [record(tree.LINK, 1, b"l", b".."), record(tree.FILE, 2, b"x")],
        [record(tree.LINK, 1, b"l", b".."), record(tree.FOLDER, 1, b"l")],
        [record(tree.LINK, 1, b"l", b"../x"), record(tree.FILE, 1, b"l")],
        [record(tree.FILE, 1, b"a", bytes(11))],
        [record(tree.FILE, 1, name, bytes(8)) for name in (b"a", b"b")],
        [record(tree.FILE, 1, name) for name in (b"a", b"b", b"c", b"d")],
        [record(tree.FIRST, 1, b"a", b"x")],
    ],
)
async def test_a_hostile_download_leaves_nothing(tmp_path, records):
    with pytest.raises((OSError, ProtocolError)):
        await receive(tmp_path / "to", *records, outside_links=True)
    assert os.listdir(tmp_path) == []


async def test_a_download_makes_nothing_dangerous_and_follows_no_link(tmp_path):
    (tmp_path / "canary").write_text("old")
    (to := tmp_path / "to").mkdir()
    (to / "f").symlink_to("../canary")
    links = record(tree.LINK, 1, b"in", b"f"), record(tree.LINK, 1, b"out", b"../canary")
    done = await receive(to, record(tree.FILE, 1, b"f", b"new", 0o6755), *links)
    assert (done.skipped, (to / "in").read_text()) == (("out",), "new")
    assert (to / "f").lstat().st_mode == 0o100755
    (to / "up").symlink_to("..")
    with pytest.raises(OSError):
        await receive(to, record(tree.FOLDER, 1, b"up"), record(tree.FILE, 2, b"canary"))
    assert (tmp_path / "canary").read_text() == "old"
