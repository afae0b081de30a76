"""The store of layers: what it keeps, what it lets go, and what a kill leaves."""

import asyncio
import itertools
import os
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import pytest
from registries import Made, entry, tar
from support import python_output

from fumehood import BackendUnavailable, ConfigError, home
from fumehood.images import cache, sources, upkeep, work
from fumehood.options import resolve
from fumehood.storage import collection, layers
from fumehood.storage.kinds import BASES, CAPTURES, IMAGES, PACKAGES

MIB = 1 << 20


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))


def add(kind, id, age=0, **facts):
    with kind.draft() as draft:
        (draft.path / "data").write_bytes(os.urandom(MIB))
        layer = draft.publish(id, **facts)
    os.utime(layer.path, (time.time() - age,) * 2)
    return layer


def left():
    collection.collect()
    return sorted(it.id for it in collection.listing())


async def load(tmp_path, text, name="app:1"):
    path = Made(tar(entry("which", text))).archive(tmp_path / "image.tar")
    with path.open("rb") as file:
        return (await sources.load_as(file, [name], work.Work(sources.architecture_of()), None))[0]


def test_past_the_size_the_least_lately_used_go_and_none_that_is_in_use(monkeypatch):
    for age, id in enumerate("abcde"):
        held = add(PACKAGES, id, 100 * age)
    PACKAGES.pin("sandbox", "d")
    assert left() == list("abcde")
    PACKAGES.find("c").release()
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "2500k")
    assert left() == list("acde")
    held.release()
    layers.unpin("sandbox")
    assert left() == list("ac")
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "much")
    with pytest.raises(ConfigError, match="FUMEHOOD_CACHE_SIZE"):
        left()


async def test_a_new_layer_makes_room_and_is_made_once(monkeypatch):
    async def fill(folder):
        made.append(folder)
        await asyncio.sleep(0)

    made = []
    add(PACKAGES, "old")
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "1k")
    both = await asyncio.gather(PACKAGES.once("new", fill), PACKAGES.once("new", fill))
    assert (len(made), both[0].path) == (1, both[1].path)
    assert os.listdir(PACKAGES.folder) == ["new"]


def test_a_layer_keeps_those_below_it_and_a_base_goes_with_its_image():
    below = add(CAPTURES, "below")
    add(CAPTURES, "top", needs=[below.id])
    CAPTURES.pin("snapshot", "top")
    below.release()
    add(IMAGES, "image")
    add(BASES, "base", of="image")
    add(BASES, "stale", age=8 * 86400)
    assert left() == ["base", "below", "image", "top"]
    layers.unpin("snapshot")
    IMAGES.remove("image")
    assert left() == []


def test_a_removed_layer_stays_whole_for_whoever_holds_it():
    held = add(PACKAGES, "a")
    folder = os.open(held.path, os.O_RDONLY)
    PACKAGES.remove("a")
    assert (left(), os.stat("data", dir_fd=folder).st_size) == ([], MIB)
    os.close(folder)
    held.release()
    assert (left(), os.listdir(PACKAGES.folder)) == ([], [])


async def test_the_size_never_takes_an_image_that_cannot_be_fetched_again(tmp_path, monkeypatch):
    loaded = (await load(tmp_path, b"loaded")).id
    pulled = (await load(tmp_path, b"pulled", "app:2")).record
    cache.write_record(pulled._replace(source="registry"))
    assert {loaded, pulled.id} <= set(left())
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "1")
    assert {loaded, pulled.id} & set(left()) == {loaded}
    image = await sources.ensure(resolve({"image": "app:1"}))
    assert [Path(it.data).read_bytes() for _, it in image.walk()] == [b"loaded"]


async def test_all_of_an_image_is_on_the_disk_before_it_has_a_name(tmp_path, monkeypatch):
    def fsync(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)

    def checking(rename):
        def checked(source, target):
            if not Path(target).name.startswith("draft-"):
                named.append(Path(target).parent.name)
                assert {it.stat().st_ino for it in (source, *source.rglob("*"))} <= flushed
            return rename(source, target)

        return checked

    flushed, named = set(), []
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "rename", checking(Path.rename))
    monkeypatch.setattr(Path, "replace", checking(Path.replace))
    await load(tmp_path, b"text")
    assert named == ["layers", "images", "names"]


async def test_a_stored_sandbox_never_takes_another_image_for_its_own(tmp_path):
    options = replace(resolve({"image": "app:1"}), storage="00ff")
    first = (await load(tmp_path, b"first")).id
    await sources.ensure(options)
    await load(tmp_path, b"second")
    assert (await sources.ensure(options)).id == first
    IMAGES.remove(first)  # As if the cache were deleted.
    with pytest.raises(BackendUnavailable, match="app:1 is now another"):
        await sources.ensure(options)
    await load(tmp_path, b"first", "any:name")
    assert (await sources.ensure(options)).read("which") == b"first"


async def test_the_first_image_cache_still_opens(monkeypatch):
    async def which(**internal):
        options = replace(resolve({"image": "app:1"}), **internal)
        image = await sources.ensure(options, architecture="amd64")
        entries = dict(image.walk())
        assert (entries["again"].uid, Path(entries["again"].data).read_text()) == (33, "base")
        return image.read("which")

    with tarfile.open(Path(__file__).parent / "data/images-v1.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "fully_trusted_filter", None)
        archive.extractall(home.cache_folder())
    monkeypatch.setenv("FUMEHOOD_CACHE_SIZE", "1")
    assert len(upkeep.prune(everything=False).images) == 1
    assert (await which(), await which(storage="00ff")) == (b"named", b"pinned")
    cache.unpin("00ff")
    assert len(upkeep.prune(everything=False).images) == 1


def test_a_kill_at_any_step_leaves_the_old_image_or_the_new(tmp_path):
    for text in ("old", "new"):
        Made(tar(entry("a", b"same")), tar(entry("b", text.encode()))).archive(tmp_path / text)
    seen = python_output(f"""
        import asyncio, itertools, os, pathlib, sys
        from fumehood.images import archives, cache, sources, upkeep, work
        from fumehood.options import resolve
        os.fsync = lambda descriptor: None  # A kill loses nothing that was written.

        def load(text):
            with open({str(tmp_path)!r} + "/" + text, "rb") as file:
                adding = work.Work(sources.architecture_of())
                asyncio.run(sources.load_as(file, ["a"], adding, None))
            upkeep.prune(everything=False)

        def die_at(steps, event, arguments):
            is_write = event == "open" and arguments[2] & os.O_CREAT
            if is_write or event in ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"):
                if "-v1" in str(arguments[0]) or arguments[-1] != -1:
                    next(steps) or os._exit(9)

        for step in itertools.count():
            load("old")
            if not (child := os.fork()):
                steps = itertools.count(step, -1)
                sys.addaudithook(lambda *event: die_at(steps, *event))
                load("new")
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            upkeep.prune(everything=False)
            image = asyncio.run(sources.ensure(resolve({{"image": "a"}})))
            texts = [pathlib.Path(it.data).read_bytes() for _, it in image.walk()]
            assert texts == [b"same", image.read("b")]
            assert len([*cache.folder().glob("layers/*"), *cache.folder().glob("images/*")]) == 3
            print(image.read("b").decode())
            image.release()
            if status != 9:
                sys.exit(status)
    """).split()
    assert [text for text, _ in itertools.groupby(seen)] == ["old", "new"]
    assert min(seen.count("old"), seen.count("new")) > 5
