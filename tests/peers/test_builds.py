"""Each Dockerfile is built by BuildKit and by us, and the two images must be the same."""

import gzip
import hashlib
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

CASES = dict(
    case.split("\n", 1)
    for case in Path(__file__).with_name("dockerfiles.txt").read_text().split("\n== ")[1:]
)
FILES = """
    a.txt b.txt run.sh secret tree/note.md tree/sub/deep tree/sub/x.pyc x.pyc logs/1 logs/keep
    logs/old/keep t1 t22 .env tree/.env build/out/a.log docs/a/b
"""
LINKS = {"inside": "a.txt", "absolute": "/b.txt", "to-tree": "tree", "tree/out": "../../nowhere"}
IGNORED = "/.env\n# a.txt\n**/*.pyc\nlogs/\n!logs/keep\n!**/old/keep\nt[0-9]\n**.log\ndocs/**"
BUILDX = ("docker", "buildx", "build", ".", "--network=none")  # The test engine has no bridge.
# Each builder mounts or makes these for a RUN, and BuildKit leaves some behind, empty.
STUBS = {"proc", "sys", "dev", "etc"}


def run(*argv, **keywords):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stderr[-600:]
    return done.stdout


def make_context(folder):
    for name in (*FILES.split(), "with space"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the text of {name}\n")
    for name, target in LINKS.items():
        (folder / name).symlink_to(target)
    (folder / "tree/empty").mkdir()
    for name, mode in {"run.sh": 0o775, "tree": 0o750, "tree/sub": 0o700, "b.txt": 0o600}.items():
        (folder / name).chmod(mode)
    os.chown(folder / "tree/note.md", 123, 456)
    for packing in ("", "gz", "bz2", "xz"):
        with tarfile.open(folder / f"pack.tar.{packing}".rstrip("."), f"w:{packing}") as archive:
            archive.add(folder / "tree", f"packed{packing}")
            archive.add(folder / "a.txt", "implied/folders/a")
    (folder / "not-a-pack.gz").write_bytes(gzip.compress(b"only text" * 100))


def described(archive):
    """Each path's type, mode, owner, target and content, and all the names of its file."""
    found = {}
    for it in archive:
        name = os.path.normpath(it.name)
        if it.islnk():
            found[name] = found[os.path.normpath(it.linkname)]
        else:
            data = archive.extractfile(it).read() if it.isfile() else b""
            content = data if len(data) < 1000 else hashlib.sha256(data).hexdigest()
            found[name] = (it.type, oct(it.mode), it.uid, it.gid, it.linkname, content, set())
        found[name][-1].add(name)
    holders = {name.partition("/")[0] for name in found if "/" in name}
    return {name: it for name, it in found.items() if name not in STUBS - holders}


def settings_of(tag):
    config = json.loads(run("docker", "inspect", tag))[0]["Config"]
    # That one is only for Windows.
    return {name: it for name, it in config.items() if it and name != "ArgsEscaped"}


@pytest.mark.parametrize("case", CASES)
def test_the_image_is_the_same_as_dockers(case, tmp_path):
    (folder := tmp_path / "context").mkdir()
    make_context(folder)
    text = CASES[case].replace("BUSYBOX", os.environ["FUMEHOOD_TEST_BUSYBOX_IMAGE"])
    text = text.replace("BOOKWORM", os.environ["FUMEHOOD_TEST_BASE_IMAGE"])
    if case == "from windows":
        text = "\ufeff" + text.replace("\n", "\r\n")
    (folder / "Dockerfile").write_bytes(text.encode())
    if case == "ignored":
        (folder / ".dockerignore").write_text(IGNORED)
    flags = ("--" + case.partition(" --")[2]).split() if " --" in case else []
    theirs, ours = (f"fumehood-test-{os.urandom(6).hex()}:1" for _ in range(2))
    flat, saved = tmp_path / "flat.tar", tmp_path / "saved.tar"
    try:
        run(*BUILDX, "--no-cache", "-t", theirs, *flags, cwd=folder)
        run(*BUILDX, "-o", f"type=tar,dest={flat}", *flags, cwd=folder)
        run("fumehood", "image", "build", "-t", ours, *flags, cwd=folder)
        run("fumehood", "image", "save", ours, "-o", saved)
        run("docker", "load", "-i", saved)
        settings = settings_of(ours), settings_of(theirs)
    finally:
        subprocess.run(["docker", "rmi", theirs, ours], capture_output=True)
    with tarfile.open(flat) as wanted, tarfile.open(saved) as archive:
        (layer,) = json.load(archive.extractfile("manifest.json"))[0]["Layers"]
        with tarfile.open(fileobj=archive.extractfile(layer)) as made:
            mine, dockers = described(made), described(wanted)
    flat.unlink(), saved.unlink()
    names = sorted(mine.keys() | dockers.keys())
    assert len(names) > 2
    unlike = [
        (it, mine.get(it), dockers.get(it)) for it in names if mine.get(it) != dockers.get(it)
    ]
    assert not unlike, "\n".join(f"{a!r}\n ours   {b}\n theirs {c}" for a, b, c in unlike[:12])
    assert settings[0] == settings[1]
