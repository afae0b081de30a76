"""Names, archives, layers and the cache: all that needs no registry and no engine."""

import asyncio
import dataclasses
import gc
import gzip
import io
import json
import os
import stat
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from registries import PACKERS, Made, digest, entry, folder, link, tar
from support import python_output

from fumehood import BackendUnavailable, ConfigError, PolicyDenied
from fumehood.images import cache, sources, tars, tree, upkeep, work
from fumehood.options import images as names
from fumehood.options.layers import resolve
from fumehood.storage.layers import pins_folder

HEX = "ab" * 32


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))


@pytest.fixture
def load(tmp_path):
    async def load(*layers, name="image.tar", storage=None, **settings):
        path = Made(*layers, **settings).archive(tmp_path / name)
        return await sources.ensure(dataclasses.replace(resolve({"image": path}), storage=storage))

    return load


def listing(image):
    return sorted(str(path.relative_to(image.root)) for path in image.root.rglob("*"))


def contents(part):
    return [path.name for path in (cache.folder() / part).glob("*")]


@pytest.mark.parametrize(
    ("text", "registry", "repository", "shown"),
    [
        ("python", "docker.io", "library/python", "python:latest"),
        ("index.docker.io/library/python:3.12", "docker.io", "library/python", "python:3.12"),
        ("team/app:V1", "docker.io", "team/app", "team/app:V1"),
        ("docker.io/a.example/app", "docker.io", "a.example/app", "docker.io/a.example/app:latest"),
        ("localhost/app", "localhost", "app", "localhost/app:latest"),
        ("R.Example.com:5000/a/b__c", "r.example.com:5000", "a/b__c", None),
        (f"[::1]:5000/a:1@sha256:{HEX}", "[::1]:5000", "a", f"[::1]:5000/a@sha256:{HEX}"),
    ],
)
def test_a_reference_is_read_as_docker_reads_it(text, registry, repository, shown):
    parsed = names.reference(text)
    assert parsed[:2] == (registry, repository)
    assert str(parsed) == (shown or f"{text.lower()}:latest")
    assert names.reference(str(parsed))[:2] == parsed[:2]


@pytest.mark.parametrize(
    "text", ["", "Python", "a/../b", "a//b", "a:", "a@sha256:12", "h:99999/a", "a:b?c", "a" * 600]
)
def test_a_bad_reference_is_refused(text):
    with pytest.raises(ValueError, match="is not an image name"):
        names.reference(text)


def test_the_spelling_tells_a_path_from_a_name(tmp_path):
    for path in ("./x", "../x", "/x y", "~/x", "x.tar", "out/x.tar.gz", tmp_path):
        assert names.is_archive(names.image(path))
    for name in ("x", "team/x", "x:1.tar"):
        assert names.image(name) == name


@pytest.mark.parametrize(
    ("source", "inside", "outside"),
    [
        ("r.example.com", "r.example.com/a/b:1", "r.example.com.evil.example/a"),
        ("R.example.com:5000/", "r.example.com:5000/a", "r.example.com/a"),
        ("r.example.com/team/*", "r.example.com/team/a", "r.example.com/teammate/a"),
        ("r.example.com/a/b", "r.example.com/a/b:1", "r.example.com/a/b/../c"),
        ("docker.io/library", "python:3", "team/python"),
        ("docker.io", "team/python", "sha256:abab"),
        ("python", "docker.io/library/python:3", "python2"),
        ("python:3.12", "python:3.12", f"python:3.12@sha256:{HEX}"),
        (HEX.upper(), f"a@sha256:{HEX}", "a:latest"),
        ("/images/a.tar", "/images/a.tar", "/images/b.tar"),
    ],
)
def test_allowed_images_admits_only_what_it_lists(source, inside, outside):
    assert names.allowed(names.allowed(source)) == names.allowed(source)
    sources.admit(resolve({"image": inside, "allowed_images": [source]}))
    with pytest.raises(PolicyDenied, match="not in allowed_images"):
        sources.admit(resolve({"image": outside, "allowed_images": [source]}))


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
async def test_an_archive_gives_its_files_and_settings(load, packing, format):
    long, data = "d" * 90 + "/é" + "f" * 90, os.urandom(1000) * 3000
    layer = tar(entry(long, data, mtime=1234), entry("/abs", b"a"), format=format)
    image = await load(layer, packing=packing, Env=["A=b=c", "B"], WorkingDir="app/", Cmd=["x"])
    assert (image.read(long), image.read("abs")) == (data, b"a")
    assert (image.root / long).stat().st_mtime == 1234
    assert (image.env, image.workdir) == ({"A": "b=c"}, "/app")


async def test_whiteouts_hide_only_lower_layers(load):
    lower = tar(
        *(entry(name) for name in ("gone", "tree/a", "opaque/sub/old", "both", "kept/a", "was/a")),
        link("swapped", "kept"),
    )
    upper = tar(
        *(entry(name) for name in (".wh.gone", ".wh.tree", "opaque/sub/new", "both", ".wh.both")),
        *(entry(name) for name in ("opaque/.wh..wh..opq", ".wh.never", "was", ".wh..wh.plnk/1")),
        folder("swapped"),
        entry("swapped/.wh..wh..opq"),
    )
    expected = "both kept kept/a opaque opaque/sub opaque/sub/new swapped was"
    assert listing(await load(lower, upper)) == expected.split()


async def test_links_are_followed_inside_the_image(load):
    lower = tar(
        folder("usr/lib"), link("lib", "/usr/lib"), link("usr/up", "../lib"), entry("a", b"1")
    )
    hard = link("b", "./a", tarfile.LNKTYPE)
    image = await load(lower, tar(entry("usr/up/new/x", b"x"), hard, entry("a", b"2")))
    assert (image.root / "usr/lib/new/x").read_bytes() == image.read("/usr/up/new/x") == b"x"
    assert os.readlink(image.root / "lib") == "/usr/lib"
    assert (image.read("a"), image.read("b")) == (b"2", b"1")


async def test_reading_never_leaves_the_image(load, tmp_path):
    (canary := tmp_path / "canary").write_text("secret")
    image = await load(tar(link("a", canary), link("b", f"{'../' * 20}{canary}"), link("c", "c")))
    assert (image.root / "a").read_text() == (image.root / "b").read_text() == "secret"
    assert [image.read(name) for name in "abc"] == [None] * 3


async def test_the_host_gets_no_setuid_or_device_but_the_tar_has_them(load):
    capability = {"SCHILY.xattr.security.capability": "\x01\x00\udcff"}
    image = await load(
        tar(
            entry("sudo", b"x", mode=0o6755, pax_headers=capability),
            link("sudoedit", "sudo", tarfile.LNKTYPE),
            entry("shadow", b"s", mode=0, uid=3_000_000, gid=42),
            folder("shut", 0o2000),
            entry("shut/in"),
            folder("tmp", 0o1777),
            entry("disk", type=tarfile.BLKTYPE, devmajor=8, devminor=1),
            entry("pipe", type=tarfile.FIFOTYPE),
        )
    )
    modes = {path.name: path.lstat().st_mode for path in cache.folder().rglob("*")}
    assert not any(mode & 0o6000 for mode in modes.values())
    assert {stat.S_IFMT(mode) for mode in modes.values()} == {stat.S_IFREG, stat.S_IFDIR}
    assert [modes[name] & 0o7777 for name in ("sudo", "tmp", "root")] == [0o755, 0o1777, 0o755]
    image.write_tar(buffer := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as flat:
        found = {info.name: info for info in flat}
        assert flat.extractfile("shadow").read() == b"s"
    assert (found["sudo"].mode, found["shut"].mode) == (0o6755, 0o2000)
    assert capability.items() <= found["sudo"].pax_headers.items()
    assert (found["shadow"].mode, found["shadow"].uid, found["shadow"].gid) == (0, 3_000_000, 42)
    assert found["sudoedit"].islnk() and found["pipe"].isfifo()
    assert (found["disk"].isblk(), found["disk"].devmajor) == (True, 8)


ESCAPES = {
    "dots": lambda out: [tar(entry(f"{'../' * 20}{out}/new"))],
    "link": lambda out: [tar(link("a", out), entry("a/new"))],
    "earlier link": lambda out: [tar(link("a", out)), tar(entry("a/canary", b"changed"))],
    "relative link": lambda out: [tar(link("a", f"{'../' * 20}{out}")), tar(entry("a/new"))],
    "hard link": lambda out: [tar(link("a", out / "canary", tarfile.LNKTYPE))],
    "hard link by link": lambda out: [tar(link("a", out), link("b", "a/canary", tarfile.LNKTYPE))],
    "whiteout": lambda out: [tar(entry(f"{'../' * 20}{out}/.wh.canary"))],
    "loop": lambda out: [tar(link("a", "a"), entry("a/new"))],
}


@pytest.mark.parametrize("way", ESCAPES)
async def test_a_layer_that_reaches_outside_its_root_is_refused(load, tmp_path, way):
    (outside := tmp_path / "outside").mkdir()
    (outside / "canary").write_text("whole")
    with pytest.raises(ConfigError, match="do not trust it"):
        await load(*ESCAPES[way](outside))
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("canary", "whole")]
    assert contents("images") == contents("names") == []
    assert listing(await load(tar(entry("a")))) == ["a"]


@pytest.mark.parametrize(
    "layer",
    [tar(entry("zeros", bytes(3 << 20))), tar(entry("a")) + bytes(3 << 20)],
    ids=["file", "padding"],
)
async def test_a_layer_that_expands_past_the_limit_is_refused(load, monkeypatch, layer):
    monkeypatch.setenv("FUMEHOOD_MAX_IMAGE_SIZE", "2MiB")
    with pytest.raises(ConfigError, match=r"expands past 2m.*FUMEHOOD_MAX_IMAGE_SIZE"):
        await load(layer)
    assert contents("layers") == []
    monkeypatch.setenv("FUMEHOOD_MAX_IMAGE_SIZE", "4m")
    await load(layer)


async def test_files_and_implied_folders_are_counted(load, monkeypatch):
    monkeypatch.setattr(work, "MOST_ENTRIES", 20)
    for layer in (tar(*(entry(str(n)) for n in range(21))), tar(entry("a/" * 30 + "b"))):
        with pytest.raises(ConfigError, match="more than 20 files"):
            await load(layer)


async def test_following_links_has_a_budget(load, monkeypatch):
    monkeypatch.setattr(tree, "_MOST_LINK_STEPS", 1000)
    await load(tar(link("a", "./" * 600), entry("a/1")))
    with pytest.raises(ConfigError, match="too many links"):
        await load(tar(link("a", "./" * 600), entry("a/1"), entry("a/2")))


async def test_a_prune_takes_nothing_from_an_image_that_is_being_added(load, monkeypatch):
    def after_a_prune(*arguments):
        upkeep.prune(everything=True)
        return record(*arguments)

    record = sources._record
    monkeypatch.setattr(sources, "_record", after_a_prune)
    assert [path for path, _ in (await load(tar(entry("a")))).walk()] == ["a"]


@pytest.mark.parametrize(
    ("layer", "settings", "message"),
    [
        (tar(), {"architecture": "mips"}, "it is for linux/mips, and this machine is linux/"),
        (tar(), {"diff_ids": [f"sha256:{HEX}"]}, "damaged or was altered"),
        (tar(), {"diff_ids": ["../../x"]}, "does not list its layers"),
        (tar(), {"Env": [1]}, "malformed"),
        (tar(), {"Env": ["A=\0"]}, "not text"),
        (b"junk" * 200, {}, "not a tar archive"),
        (tar(entry("a", bytes(2000)))[:1000], {}, "cut short"),
        (gzip.compress(tar(entry("a")))[:-9], {"packing": ""}, "compression is damaged"),
        (tar(entry("a", pax_headers={"x": "y" * (2 << 20)})), {}, "damaged"),
        (tar(entry("a" * 256)), {}, "too long or deep"),
        (tar(entry("a/" * 300 + "b")), {}, "too long or deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_image_gets_one_line(load, layer, settings, message):
    with pytest.raises(ConfigError, match=message) as raised:
        await load(layer, **settings)
    assert "\n" not in str(raised.value)
    assert contents("images") == []


@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2047), st.binary(min_size=1, max_size=4)), max_size=6))
def test_a_damaged_tar_is_read_or_refused(changes):
    data = bytearray(tar(entry("é", b"x", uid=1 << 30, mtime=1.5)))
    for place, new in changes:
        data[place : place + len(new)] = new
    for start in (0, 1024):
        data[start + 148 : start + 156] = b"%07o\0" % tars._checksum(data[start : start + 512])
    reader = tars.Reader(tars.Hashed(io.BytesIO(data), lambda _: None))
    try:
        for _, found in reader:
            assert len(b"".join(reader.content(found.size))) == found.size
    except work.BadImage:
        assert changes


async def test_a_blob_that_is_not_its_digest_is_refused(tmp_path):
    made = Made(tar(entry("a", b"1")), packing="")
    made.blobs[made.layers[0]["digest"]] = tar(entry("a", b"2"))
    with pytest.raises(ConfigError, match="has the digest sha256:"):
        await sources.ensure(resolve({"image": made.archive(tmp_path / "x.tar")}))


async def test_an_archive_is_held_to_its_sha256_even_once_cached(tmp_path):
    path = Made(tar(entry("a", b"1"))).archive(tmp_path / "x.tar")
    path.write_bytes(gzip.compress(path.read_bytes()))
    right = digest(path.read_bytes())
    pinned = resolve({"image": path, "image_sha256": right.upper(), "allowed_images": [right]})
    assert (await sources.ensure(pinned)).read("a") == b"1"
    with pytest.raises(ConfigError, match=f"its SHA-256 is {right[7:]}, not the {HEX}"):
        await sources.ensure(resolve({"image": path, "image_sha256": HEX}))
    Made(tar(entry("a", b"2"))).archive(path)
    assert (await sources.ensure(resolve({"image": path}))).read("a") == b"2"
    with pytest.raises(ConfigError, match="its SHA-256 is"):
        await sources.ensure(pinned)
    with pytest.raises(ConfigError, match="image_sha256 is for an archive"):
        await sources.ensure(resolve({"image": "python", "image_sha256": HEX}))


async def test_an_owner_gets_an_archive_only_by_a_grant(tmp_path):
    path = Made(tar()).archive(tmp_path / "x.tar")
    guest = dataclasses.replace(resolve({"image": path}), owner="key")
    await sources.ensure(dataclasses.replace(guest, granted_images=(str(path),)))
    with pytest.raises(PolicyDenied, match="only images from a public registry"):
        await sources.ensure(guest)


async def test_layers_are_stored_once_and_removed_with_their_last_image(load):
    base = tar(entry("base", bytes(100_000)))
    one = await load(base, tar(entry("one")), name="one.tar")
    two = await load(base, tar(entry("two")), name="two.tar", packing="+zstd")
    assert (one.root / "base").samefile(two.root / "base")
    one.release()
    assert upkeep.remove([one.name]).freed < 100_000
    assert (len(contents("layers")), len(two.read("base"))) == (2, 100_000)
    two.release()
    assert upkeep.remove([two.id[:12]]).freed >= 100_000
    assert contents("layers") == contents("images") == contents("names") == []


async def test_an_image_is_kept_while_a_sandbox_is_live_or_stored(load, tmp_path):
    async def is_refused():
        with pytest.raises(ConfigError, match="a sandbox uses the image"):
            upkeep.remove([image.name])
        return upkeep.prune(everything=True).images == []

    image = await load(tar(entry("a")))
    assert await is_refused()
    image.release()
    (await load(tar(entry("a")), storage="00ff")).release()
    assert await is_refused()
    # The stored sandbox starts again from the image that it had.
    assert (await load(tar(entry("b")), storage="00ff")).id == image.id
    cache.unpin("00ff")
    assert upkeep.prune(everything=False).images == []
    (tmp_path / "image.tar").unlink()
    assert upkeep.prune(everything=False).images == [image.id]


def test_the_cache_works_without_root(tmp_path):
    layer = tar(folder("shut", 0), entry("shut/shadow", b"s", mode=0, uid=5))
    path = Made(layer, tar(entry("shut/more"))).archive(tmp_path / "x.tar")
    script = f"""
        import asyncio, concurrent.futures.thread, fcntl, glob, os, tempfile, encodings.utf_8_sig
        from fumehood.images import archives, sources, upkeep, work
        file = open({str(path)!r}, "rb")
        if os.geteuid() == 0:
            os.setgid(65534), os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as os.environ["FUMEHOOD_HOME"]:
            loading = sources.load_as(file, ["a"], work.Work(sources.architecture_of()), None)
            print(asyncio.run(loading)[0].read("shut/shadow"), upkeep.remove(["a"])[0])
    """
    assert python_output(script) == "b's' ['a:latest']\n"


async def test_a_cached_image_needs_no_heavy_import(load):
    image = await load(tar())
    loaded = python_output(f"""
        import asyncio, json, sys
        from fumehood.backends.engine_images import ensure_image
        from fumehood.options.layers import resolve
        asyncio.run(ensure_image(resolve({{"image": {image.name!r}}})))
        print(json.dumps(list(sys.modules)))
    """)
    assert not {"aiohttp", "zstandard", "tarfile"} & set(json.loads(loaded))


async def test_a_cache_that_a_power_cut_damaged_says_how_to_mend_it(load):
    (await load(tar(entry("a", b"1")))).release()
    for name in ("cost", "image.json"):
        (damaged,) = cache.folder().glob(f"*/*/{name}")
        damaged.write_bytes(b"")
        with pytest.raises(BackendUnavailable, match=r"damaged.*prune --all"):
            await load(tar(entry("a", b"1")))
        await asyncio.sleep(0)  # The error, which holds the image, is let go.
        gc.collect()
        upkeep.prune(everything=True)
        assert (await load(tar(entry("a", b"1")))).read("a") == b"1"


async def test_a_pin_that_cannot_be_written_gets_one_line(load):
    image = await load(tar())
    pins_folder().parent.touch()
    with pytest.raises(BackendUnavailable, match="cannot write the image cache"):
        image.pin("ab")


@pytest.mark.parametrize(
    ("beside", "is_an_image"),
    [
        ({}, True),
        ({"platform": {"os": "linux", "architecture": "mips"}}, False),
        ({"platform": {"os": "unknown", "architecture": "unknown"}}, False),
        ({"artifactType": "application/vnd.example.signature"}, False),
        ({"mediaType": "application/xml"}, False),
    ],
    ids=["second", "foreign", "attestation", "signature", "unknown"],
)
@pytest.mark.parametrize("has_platforms", [False, True])
async def test_an_oci_layout_must_hold_one_image(tmp_path, beside, is_an_image, has_platforms):
    ours, other = Made(tar(entry("a"))), Made(tar(entry("b")))
    platform = {"platform": ours.platform} if has_platforms else {}
    listed = [other.descriptor | platform | beside, ours.descriptor | platform]
    index = json.dumps({"schemaVersion": 2, "manifests": listed}).encode()
    blobs = (ours.blobs | other.blobs).items()
    members = [entry(f"blobs/sha256/{name[7:]}", data) for name, data in blobs]
    (path := tmp_path / "x.tar").write_bytes(tar(*members, entry("index.json", index)))
    if is_an_image:
        with pytest.raises(ConfigError, match="it holds 2 images"):
            await sources.ensure(resolve({"image": path}))
    else:
        assert (await sources.ensure(resolve({"image": path}))).id == ours.id
