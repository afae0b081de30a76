"""Builds that have no RUN, and so need no sandbox. tests/peers compares the rest with Docker."""

import gzip
import os
import re
import sys
import tarfile

import pytest
from registries import Made, entry, folder, link, tar

import fumehood
from fumehood import ConfigError
from fumehood.builds.context import Context
from fumehood.builds.words import Refused, expand
from fumehood.images import upkeep
from fumehood.images.work import Work

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a build needs Linux")


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


@pytest.fixture
def build(context):
    def build(text, files=(), **keywords):
        for name in files:
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            (context / name).write_text(name)
        (context / "Dockerfile").write_bytes(text if isinstance(text, bytes) else text.encode())
        return upkeep.find(fumehood.build_image(context, **keywords))

    return build


def files_of(image):
    return sorted(path for path, it in image.walk() if it.kind != "folder")


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("$A ${A}x \\$A '$A' \"$A\"", "a.b.c a.b.cx $A $A a.b.c"),
        ("${NONE:-${A}} ${EMPTY-x}${EMPTY:-y} ${A:+set}${NONE+set}", "a.b.c y set"),
        ("${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A/./-} ${A//./}", "b.c c a.b a a-b.c abc"),
        ('"\\d \\" \'" $ 1$', "\\d \" ' $ 1$"),
    ],
)
def test_variables_and_quotes(text, expanded):
    assert expand(text, {"A": "a.b.c", "EMPTY": ""}, "\\") == expanded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_any_case_ending_and_encoding(build, context, encoding, newline):
    text = "arg V=1\nfrom scratch As one\narg V\nenv A=$V \\ \n# no\n B=é\n"
    text += "copy <<E /f\n$V\nE\nCopy k* /"
    (context / ".dockerignore").write_bytes(f"k1{newline}k2{newline}".encode(encoding))
    image = build(text.replace("\n", newline).encode(encoding), ["k1", "k2", "k3"])
    assert (image.env["A"], image.env["B"], image.read("f")) == ("1", "é", b"1\n")
    assert files_of(image) == ["f", "k3"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FORM x", "'FORM' is no instruction"),
        ("COPY --parents a b", "--parents is not supported"),
        ("RUN --mount=type=ssh true", "type=ssh is not supported"),
        ("RUN --network=host true", "--network=host is not supported"),
        ("RUN --mount=type=secret,id=key,required true", "'key' was not given"),
        ("RUN --mount=type=cache,target=/proc/x true", "nothing can be mounted"),
        ("RUN <<END\ntrue", "has no end"),
        ("ADD git@example.com:a/b.git /", "only that of a file"),
        ("FROM --platform=linux/mips scratch", "builds only for"),
        ("COPY missing /", "'missing' is not in the context"),
        ("COPY --from=0 a /", "needs itself"),
        ("COPY --chown=nobody Dockerfile /", "no user 'nobody'"),
        ("COPY --chmod=rwx Dockerfile /", "is no mode"),
        ("COPY Dockerfile /.wh.etc", "no image can have"),
        ('COPY ["\\u0000", "/"]', "has a NUL"),
        ("ENV A='open", "is not closed"),
        ("ENV A=${B:?why}", "B is not set"),
        ("SHELL sh -c", "JSON list"),
        ("EXPOSE http", "is no port"),
        pytest.param("ENV A=" + "${A:-" * 40 + "}" * 40, "more than 32 deep", id="nested"),
        pytest.param("EXPOSE" + " 1-65535" * 9, "expands past 2m", id="ports"),
        pytest.param("WORKDIR " + "a/" * 300, "too deep", id="deep"),
        pytest.param("ENV A=" + "x" * 140_000, "over 128k", id="long"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_line(build, text, cause):
    with pytest.raises(ConfigError, match=rf"^cannot build \S+, line 3: .*{re.escape(cause)}.*$"):
        build(f"FROM scratch\n\n{text}")


@pytest.mark.parametrize(
    ("text", "keywords", "cause"),
    [
        ("", {}, "has no FROM"),
        ("#" * (1 << 20) + "\n", {}, "over 1m"),
        ("FROM scratch\n" + "ARG A\n" * 2000, {}, "over 2000 instructions"),
        ("FROM scratch\n" * 101, {}, "over 100 stages"),
        ("FROM scratch\nENV A=xx\n" + "ENV A=$A$A\n" * 40, {}, "expand past 128k"),
        ("# syntax=example.com/other\nFROM scratch", {}, "line 1: the syntax"),
        ("FROM scratch", {"file": "/nonexistent/Dockerfile"}, "that is no file"),
        ("FROM scratch", {"target": "none"}, "no stage 'none'"),
        ("FROM scratch", {"mounts": ["/usr:/x"]}, "takes no `mounts`"),
        ("FROM scratch", {"isolation": "vm"}, "weaker boundary"),
        ("FROM scratch", {"secrets": {"a": bytes(501 << 10)}}, "over 500k"),
    ],
    ids=lambda it: it[:20] if isinstance(it, str) else "",
)
def test_limits_and_wrong_arguments(build, text, keywords, cause):
    with pytest.raises(ConfigError, match=cause):
        build(text, **keywords)


def test_dockerignore(build, context):
    names = ".env a.py x/.env x/a.pyc x/y/b.pyc logs/1 logs/keep t1 t22 x/z.log " + "a" * 200
    rules = "/.env\n# a.py\n**/*.pyc\nlogs/\n!logs/keep\nt[0-9]\n**.log\n.d*\nD*\n"
    # One expression for that pattern would not end.
    (context / ".dockerignore").write_text(rules + "*a" * 40 + "b")
    image = build("FROM scratch\nCOPY . /", names.split())
    assert files_of(image) == ["a.py", "a" * 200, "logs/keep", "t22", "x/.env"]
    with pytest.raises(ConfigError, match="not in the context"):
        build("FROM scratch\nCOPY .env /")
    (context / "Dockerfile.dockerignore").write_text("*\n!.env")
    assert files_of(build("FROM scratch\nCOPY . /")) == [".env"]
    (context / "Dockerfile.dockerignore").write_text("a\n" * 2001)
    with pytest.raises(ConfigError, match="over 2,000 names"):
        build("FROM scratch")


def test_stages_owners_and_settings(build):
    image = build(
        """
        FROM scratch AS first
        COPY --chown=5:6 --chmod=640 tree /made/
        FROM scratch AS unused
        COPY missing /
        FROM scratch
        ARG PLACE=/wrong
        WORKDIR $PLACE
        COPY --from=first /made/a .
        COPY --chmod=u+x tree/a b
        USER 7
        CMD ["run"]
        """,
        ["tree/a"],
        build_args={"PLACE": "/app"},
    )
    found = {path: (it.uid, it.gid, it.mode & 0o700) for path, it in image.walk()}
    assert found == {"app": (0, 0, 0o700), "app/a": (5, 6, 0o600), "app/b": (0, 0, 0o700)}
    assert (image.workdir, image.user, image.settings["Cmd"]) == ("/app", "7", ["run"])


def test_a_step_is_cached_until_what_it_copies_changes(build, context):
    def made_again(**keywords):
        said = []
        build("FROM scratch\nCOPY a /\nCOPY b /", on_output=said.append, **keywords)
        return [line.split()[2] for line in said[1:] if not line.endswith("(cached)")]

    build("FROM scratch", "ab")
    assert made_again() == ["a", "b"]
    os.utime(context / "a", (1, 1))
    assert made_again() == []
    (context / "b").write_text("c")
    assert made_again() == ["b"]
    (context / "a").chmod(0o700)
    assert made_again() == made_again(no_cache=True) == ["a", "b"]
    upkeep.prune(everything=False)
    assert made_again() == ["a", "b"]


def test_nothing_outside_the_context_is_read(build, context, tmp_path):
    (canary := tmp_path / "canary").write_text("FROM scratch\nENV CANARY=1")
    for name, target in {"up": "..", "out": canary, "near": "../canary", "in": "a"}.items():
        (context / name).symlink_to(target)
    os.mkfifo(context / "pipe")
    assert build("FROM scratch\nCOPY in /", "a").read("in") == b"a"
    for source in ("../canary", canary, "out", "near", "up/canary", "o*", "pipe"):
        for step in (f"COPY {source} /", f"RUN --mount=source={source},target=/x true"):
            with pytest.raises(ConfigError, match="not in the context"):
                build(f"FROM scratch\n{step}")
    whole = build("FROM scratch\nCOPY . /\nCOPY up/can* /")
    assert [it.kind for path, it in whole.walk() if path in ("out", "canary", "pipe")] == ["link"]
    assert "CANARY" in upkeep.find(fumehood.build_image(context, file=canary)).env
    (context / "Dockerfile").unlink()
    (context / "Dockerfile").symlink_to(canary)
    with pytest.raises(ConfigError, match="a link out of its folder"):
        fumehood.build_image(context)


@pytest.mark.parametrize("swapped", ["a", "a/b"])
def test_a_file_that_is_swapped_for_a_link_is_not_followed(context, tmp_path, swapped):
    (context / "a").mkdir()
    (context / "a/b").write_text("own")
    files = Context(str(context), Work(""))
    with files.open(found := files.get("a/b")) as file:
        assert file.read() == b"own"
    (context / swapped).symlink_to((context / swapped).rename(tmp_path / "moved"))
    with pytest.raises(Refused, match="cannot read"):
        files.open(found)


def test_an_archive_stays_inside_the_image(build, context, tmp_path, monkeypatch):
    def add(data):
        (context / "pack").write_bytes(data)
        return build("FROM scratch\nADD pack /to/")

    (outside := tmp_path / "outside").mkdir()
    image = add(gzip.compress(tar(folder("."), link("way", outside), entry("way/a", b"1"))))
    assert (image.read(f"{outside}/a"), os.listdir(outside)) == (b"1", [])
    with pytest.raises(ConfigError, match="reaches outside"):
        add(tar(entry("../../a")))
    with pytest.raises(ConfigError, match="links to no file"):
        add(tar(link("a", context / "pack", tarfile.LNKTYPE)))
    monkeypatch.setenv("FUMEHOOD_MAX_IMAGE_SIZE", "2m")
    with pytest.raises(ConfigError, match="expands past 2m"):
        add(gzip.compress(tar(entry("a", bytes(8 << 20)))))


def test_a_base_is_an_allowed_name(build, tmp_path):
    build("FROM scratch\nCOPY a /", "a", tag="own:1")
    archive = Made(tar(entry("a"))).archive(tmp_path / "base.tar")
    for text in ("FROM {}", "FROM scratch\nCOPY --from={} a /"):
        assert build(text.format("own:1"), allowed_images=["own:1"]).read("a") == b"a"
        with pytest.raises(fumehood.PolicyDenied):
            build(text.format("own:1"), allowed_images=["registry.example.com"])
        with pytest.raises(ConfigError, match="not an image name"):
            build(text.format(archive))
