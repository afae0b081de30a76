"""The host's side of a review, with a second folder in the place of the sandbox's copy."""

import errno
import functools
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reviews import begin, changes, changes_between
from workspaces import Link, Program, described, found, git, make, repository

from fumehood import ApplyConflict, ConfigError, FumehoodError, PolicyDenied
from fumehood.wire import tree as wire_tree
from fumehood.wire.frames import ProtocolError
from fumehood.workspace import comparison, store
from fumehood.workspace.apply import apply, undo
from fumehood.workspace.changes import Edit
from fumehood.workspace.ignored import Ignored
from fumehood.workspace.patch import hunks, patch
from fumehood.workspace.target import Target


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / "state"))


NAMES = ["a", "b", "c d", " ", "-x", 'q"\\', "t\tn\nr\r", "é", "\udcff", "a b/a b", "dev/null"]
LINES = [b"a\n", b"b\n", b"c\r\n", b"\n", b"\r", b"-- x\n", b"\\ x\n", b"\xc3\xa9\x0c\n", b"end "]
texts = st.lists(st.sampled_from(LINES), max_size=25).map(b"".join)
contents = st.one_of(
    texts,
    texts.map(Program),
    st.binary(max_size=130),
    # No link to itself: git cannot replace one with a folder.
    st.sampled_from(["z", "../x", "/etc", "c d\n", "\udcfe"]).map(Link),
)
paths = st.lists(st.sampled_from(NAMES[:2]) | st.sampled_from(NAMES), min_size=1, max_size=3)
trees = st.dictionaries(paths.map("/".join), contents, max_size=7).map(
    lambda tree: {
        path: tree[path] for path in tree if not any(p.startswith(f"{path}/") for p in tree)
    }
)


def check_round_trip(before, after):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        edits = changes(folder, before, after)
        assert bool(edits.edits) == (described(before) != described(after))
        if edits.edits:
            text = "".join(patch(edits)).encode()
            git(make(folder / "patched", before), "apply", stdin=text)
            assert found(folder / "patched") == described(after), text
            journal = apply(store.kept.load(store.kept.save(edits)))
            assert found(folder / "host") == described(after)
            assert apply(edits) is None
            undo(journal)
            assert found(folder / "host") == described(before)


@pytest.mark.parametrize("after", [{"a/a": Link("z")}, {"b": Link("z"), "a/x": b"new"}])
def test_a_link_that_moves_can_give_way_to_a_folder(after):
    check_round_trip({"a": Link("z")}, after)


@settings(deadline=None, max_examples=60)
@given(trees, trees)
def test_git_apply_and_apply_reach_the_copy_and_undo_goes_back(before, after):
    check_round_trip(before, after)


@settings(deadline=None, max_examples=40)
@given(st.dictionaries(st.sampled_from(NAMES), st.tuples(contents, contents)))
def test_the_same_for_files_changed_in_place(pairs):
    check_round_trip(*({name: pair[side] for name, pair in pairs.items()} for side in (0, 1)))


def test_the_same_for_large_files():
    lines = [b"%d\n" % (number % 7000) for number in range(9000)]
    before = {"text": b"".join(lines), "data": os.urandom(600_000)}
    lines[10:12], lines[4000:4000], lines[-1] = [], [b"new\n"], b"last"
    check_round_trip(before, {"text": b"".join(lines), "data": os.urandom(1_100_000)})


def test_a_small_edit_gives_a_small_hunk():
    old = [f"{number}\n" for number in range(100_000)]
    new = ["first\n", *old[1:50_000], *old[50_001:]]
    assert [line for line in hunks(old, new) if line[0] != " "] == [
        *("@@ -1,4 +1,4 @@\n", "-0\n", "+first\n"),
        *("@@ -49998,7 +49998,6 @@\n", "-50000\n"),
    ]


def test_a_binary_patch_suits_a_sha256_repository(tmp_path):
    root = repository(tmp_path / "host", {"a": b"\0a"}, "--object-format=sha256")
    copy = shutil.copytree(root, tmp_path / "copy")
    edits = changes_between(root, make(copy, {"a": b"\0b"}))
    git(root, "apply", stdin="".join(patch(edits)).encode())
    assert (root / "a").read_bytes() == b"\0b"


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_ignored_files_are_those_that_git_ignores(tmp_path, index):
    root = repository(tmp_path / "host", dict.fromkeys(["build/kept", "old.log", "x" * 200], b""))
    rules = b"\xef\xbb\xbf*.log\r\n!keep.log\nbuild/\n/top\nout/**\n!out/keep\ndoc/*.txt\n[\n\\#a\n"
    names = """a.log keep.log d/a.log d/b.log d/local d/e/local build/new build/keep.log top d/top
        out/a out/keep out/e/a doc/a.txt doc/e/a.txt #a mine d/build all/a.c all/e/a.c all/e/a.o"""
    files = {
        ".gitignore": rules,
        "d/.gitignore": b"!b.log\n/local",
        "all/.gitignore": b"*\n!*/\n!*.c\n",
        ".git/info/exclude": b"mine\n",
    }
    make(root, dict.fromkeys(names.split(), b"") | files)
    git(root, "add", "-N", "doc/e/a.txt")
    git(root, "update-index", index)
    ignored = Ignored(str(root))
    for folder in ("", "d", "all"):
        ignored.learn(folder, os.listdir(root / folder))
    by_git = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    assert {path for path in found(root) if ignored.file(path)} == set(by_git.split("\0")[:-1])
    assert ignored.folder("out/e") and not ignored.folder("build") and not ignored.folder("out")


PATTERN_PARTS = (
    ["", "!"],
    ["", "/", "**/", "a/", "*/", "a/**/"],
    ["a", "b", "*", "**", "*.c", "?", "[ab]", "a/b", "[!a]", "[a-c]*", "*.*c", "**/b", "\\a"],
    ["", "/", "/*", "/**", " "],
)


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(*(st.sampled_from(parts) for parts in PATTERN_PARTS)), max_size=5))
def test_any_rules_ignore_what_git_ignores(parts):
    rules = "\n".join(map("".join, parts)).encode()
    files = ["a/a/a", "a/a/b.c", "a/b", "a/b.c/a", "b/a/b/a", "b/b", "b.c"]
    with tempfile.TemporaryDirectory() as name:
        root = make(Path(name, "host"), dict.fromkeys(files, b"") | {".gitignore": rules})
        git(root, "init", "-q", "--template=")
        ignored = Ignored(str(root))
        ignored.learn("", os.listdir(root))
        by_git = git(root, "ls-files", "--others", "--ignored", "--exclude-standard").split()
        assert set(filter(ignored.file, found(root))) == set(by_git)


def test_hostile_ignore_rules_cannot_hold_up_the_host(tmp_path):
    rules = {".gitignore": b"*a" * 40 + b"*b\n" + b"**/a/" * 30 + b"b\n"}
    kept = ["a/" * 100 + "c", "a" * 200]
    after = dict.fromkeys([*kept, "a" * 200 + "b", "a/" * 100 + "b"], b"")
    edits = changes(tmp_path, rules, rules | after).edits
    assert {edit.path: edit.ignored for edit in edits} == {it: it not in kept for it in after}


def test_too_many_rules_of_the_codes_own_make_every_new_file_ignored(tmp_path):
    rules = b"".join(b"*%d\n" % number for number in range(100_000))
    after = {f"f{number}x": b"" for number in range(500)} | {"run": Program(b"")}
    edits = changes(tmp_path, {}, after | {".gitignore": rules}).edits
    assert all(edit.ignored for edit in edits)
    assert [edit.path for edit in edits if edit.risk] == ["run"]


RISKY = """.git/hooks/pre-commit .git/config sub/.git/config .github/workflows/ci.yml .gitlab-ci.yml
    .vscode/tasks.json a/.VSCode/tasks.json .idea/workspace.xml .bashrc .envrc .claude/settings.json
    .mcp.json AGENTS.md .husky/pre-push .gitattributes Jenkinsfile a/b.pyc .env
    fumehood.toml .fleet/run.json"""


def test_files_that_run_on_the_host_are_risky(tmp_path):
    plain = ["src/app.py", "Makefile", "docs/github/workflows.md", ".gitignore", "x/HEAD"]
    before = {"z/.git/config": b"[core]\n hooksPath = tools/hooks\n", ".zshrc": Link("dot/zsh")}
    indirect = {"z/tools/hooks/pre-push": b"", "dot/zsh": b"", "bare/HEAD": b"ref: refs/heads/a"}
    after = dict.fromkeys([*RISKY.split(), *plain], b"x") | before | indirect
    edits = changes(tmp_path, before, after).edits
    assert {edit.path for edit in edits if edit.risk} == {*RISKY.split(), *indirect}
    assert {edit.path for edit in edits if not edit.risk} == set(plain)


@pytest.mark.parametrize(
    ("workspace", "before"),
    [
        ("", {".git/config": b"[core]\nhooksPath = ROOT/s\n"}),
        ("", {".git/config": b"[include]\npath = ../i", "i": b"[core] hooksPath = s"}),
        ("", {".git/config": b"[core]\nhooksPath = h", "h/pre-push": Link("../s/x")}),
        ("", {".git/hooks/pre-push": Link("ROOT/s/x")}),
        ("", {".git/hooks/pre-push": Link("../../m"), "m": Link("d/x"), "d": Link("s")}),
        ("", {".gitignore": b".vscode/", ".vscode/tasks.json": Link("../s/x")}),
        ("", {".git": b"gitdir: b", "b/hooks": Link("../s")}),
        ("", {"b/HEAD": b"", "b/objects/a": b"", "b/refs/a": b"", "b/config": Link("../s/x")}),
        ("web", {".git/config": b"[core]\nhooksPath = web/s"}),
        ("web", {".git/hooks/pre-push": Link("../../web/s/x")}),
    ],
)
def test_what_the_host_runs_under_another_name_is_risky(tmp_path, workspace, before):
    top = tmp_path.resolve() / "host"
    for path, content in before.items():
        if isinstance(content, Link):
            make(top, {path: Link(content.replace("ROOT", str(top)))})
        else:
            make(top, {path: content.replace(b"ROOT", bytes(top))})
    root = make(top / workspace, {"s/x": b"", "plain": b""})
    copy = shutil.copytree(root, tmp_path / "copy", symlinks=True)
    edits = changes_between(root, make(copy, {"s/x": b"new", "plain": b"new"})).edits
    assert {edit.path: bool(edit.risk) for edit in edits} == {"s/x": True, "plain": False}


def test_links_that_could_lead_out_are_risky(tmp_path):
    before = {"out": Link("/etc"), "in": Link("d"), "d/f": b"", ".env": b"x"}
    safe = {"a": "d/f", "d/b": "../in/f", "here": ".", "c": "missing"}
    risky = {"r1": "/etc/passwd", "r2": "..", "d/r3": "../../x", "r4": "out/passwd"}
    risky["too long to follow"] = "a/" * 400
    risky |= {"r5": "here/..", "r6": "r2", "r7": ".env", "r8": ".git/hooks", ".github": "d"}
    after = before | {path: Link(target) for path, target in (safe | risky).items()}
    del after[".env"]
    edits = changes(tmp_path, before, after).edits
    assert {edit.path: bool(edit.risk) for edit in edits} == {
        path: path in risky for path in safe | risky
    }


@pytest.mark.parametrize(
    "path",
    [
        *(".GIT/config", ".git./hooks/x", ".git /x", "GIT~1/config", ".g\u200cit/config"),
        *(".git::$INDEX_ALLOCATION/config", "a\\.git\\config", "a/.git", "..\\x"),
    ],
)
def test_git_internals_are_never_written_under_any_spelling(tmp_path, path):
    edits = changes(tmp_path, {}, {path: b"x", "plain": b"x"})
    assert [edit.path for edit in edits.chosen(None).edits] == ["plain"]
    with pytest.raises(PolicyDenied):
        apply(edits.chosen([path, "plain"]))
    assert os.listdir(edits.root) == []
    git(edits.root, "apply", stdin="".join(patch(edits)).encode())
    assert os.listdir(edits.root) == ["plain"]


@pytest.mark.parametrize("path", ["../x", "/x", "a//b", ".git/objects/x", ".git/hooks/../index"])
def test_apply_checks_paths_itself(tmp_path, path):
    edits = changes(tmp_path, {}, {"a": b"x"})
    with pytest.raises(PolicyDenied):
        apply(edits.having([Edit(path, None, edits.edits[0].new)]))


def test_apply_never_writes_through_a_link(tmp_path):
    edits = changes(tmp_path, {"d/a": b"1", "h": b"1"}, {"d/a": b"2", "d/b": b"2", "h": b"2"})
    host, outside = tmp_path / "host", tmp_path / "outside"
    (host / "d").rename(outside)
    (host / "d").symlink_to(outside)
    os.link(host / "h", outside / "h")
    with pytest.raises(ApplyConflict) as raised:
        apply(edits)
    assert raised.value.paths == ("d/a", "d/b")
    with Target(str(host)) as target, pytest.raises(OSError):  # As if swapped after the check.
        target.write("d/b", edits.edits[0].new, None, exact=False)
    apply(edits.chosen(["h"]))
    assert (host / "h").read_bytes() == b"2"
    assert found(outside) == described({"a": b"1", "h": b"1"})


def test_a_folder_with_files_of_the_users_is_not_replaced(tmp_path):
    edits = changes(tmp_path, {"d/a": b"1", "d/.env": b"secret"}, {"d": b"file"})
    with pytest.raises(ApplyConflict, match="in the way"):
        apply(edits)
    assert set(found(edits.root)) == {"d/a", "d/.env"}


def test_modes_are_the_users_and_undo_restores_them(tmp_path):
    edits = changes(tmp_path, {"a": b"1", "gone": b"1"}, {"a": Program(b"2"), "empty/new": b""})
    host = tmp_path / "host"
    (host / "empty").mkdir()
    for name in ("a", "gone"):
        (host / name).chmod(0o640)
    journal = apply(edits)
    assert (host / "a").stat().st_mode & 0o7777 == 0o750
    (host / "a").write_bytes(b"later work")
    with pytest.raises(ApplyConflict, match="after the apply"):
        undo(journal)
    (host / "a").write_bytes(b"2")
    undo(journal)
    assert [(host / name).stat().st_mode & 0o7777 for name in ("a", "gone")] == [0o640, 0o640]
    assert os.listdir(host / "empty") == []


BEFORE = {"a": b"old", "gone": b"old", "d/x": b"old", "f": b"old"}
AFTER = {"a": b"new", "n/e/w": b"new", "d": b"new", "f/x": Link("new")}


def fail_at(step, fail, patch):
    calls = itertools.count()

    def counted(real, *arguments, **keywords):
        if next(calls) == step:
            fail()
        return real(*arguments, **keywords)

    for name in ("fsync", "rename", "replace", "unlink", "mkdir", "rmdir", "symlink", "fchown"):
        patch.setattr(os, name, functools.partial(counted, getattr(os, name)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("then", ["apply", "undo"])
def test_a_crash_at_any_step_leaves_whole_files_and_a_way_on(tmp_path, monkeypatch, then):
    seen = set()
    for step in itertools.count():
        monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path / f"state{step}"))
        edits = changes(tmp_path / str(step), BEFORE, AFTER)
        if not (child := os.fork()):
            try:
                fail_at(step, lambda: os._exit(9), monkeypatch)
                apply(edits)
                os._exit(0)
            finally:
                os._exit(1)
        if not (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
            break
        assert status == 9
        left = {item for item in found(edits.root).items() if "fumehood" not in item[0]}
        assert left <= {*described(BEFORE).items(), *described(AFTER).items()}
        assert "a" in dict(left)
        seen.add(frozenset(left))
        if then == "apply":
            apply(edits)
        else:
            for journal in store.journals.ids():
                undo(journal)
        assert found(edits.root) == described(AFTER if then == "apply" else BEFORE), step
    assert len(seen) > 5


def test_a_full_disk_at_any_step_leaves_all_or_nothing(tmp_path):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    failures = 0
    for step in range(60):
        edits = changes(tmp_path / str(step), BEFORE, AFTER)
        with pytest.MonkeyPatch.context() as patch:
            fail_at(step, fail, patch)
            try:
                apply(edits)
                expected = AFTER
            except (OSError, ConfigError):
                expected, failures = BEFORE, failures + 1
        assert found(edits.root) == described(expected), step
    assert failures > 10


def test_a_record_of_version_1_is_read_and_others_are_refused(tmp_path):
    side = {"mode": 0o100644, "size": 3}
    edit = {"path": "a", "old": side, "new": side, "risk": None, "unread": False}
    root = make(tmp_path / "host", {"a": b"old"})
    manifest = {"root": str(root), "object_format": "sha1", "folders": [], "edits": [edit]}

    def load(version, contents):
        text = json.dumps({"version": version, **manifest}).encode()
        make(store.kept.path("0123abcd"), {"changes.json": text, "contents": contents})
        return store.kept.load("0123abcd")

    apply(load(1, b"oldnew"))
    assert (root / "a").read_bytes() == b"new"
    with pytest.raises(ConfigError, match="upgrade"):
        load(2, b"oldnew")
    with pytest.raises(ConfigError, match="damaged"):
        load(1, b"oldn")
    with pytest.raises(ConfigError, match="not an id"):
        store.kept.load("../undo")


@pytest.mark.parametrize(
    "listing", [b"1/..\0.\0", b"1/../x\0.\0", b"d//x\0.\0", b"1/a\0", b".\0.\0", b"1/a", b""]
)
def test_a_malformed_listing_is_refused(tmp_path, listing):
    with pytest.raises(ProtocolError):
        begin(make(tmp_path / "host", {"a": b"1"})).listed(listing)


def record(kind, depth, name, payload=b""):
    return wire_tree.HEADER.pack(kind, depth, 0o6777, len(name), 0, len(payload)) + name + payload


def test_the_host_does_not_take_the_guests_word(tmp_path, monkeypatch):
    root = make(tmp_path / "host", {"same": Program(b"1"), ".env": b"secret"})
    compared = begin(root, max_file=10)
    compared.listed(b"9/same 1/small =/new . ".replace(b" ", b"\0"))
    assert set(compared.wanted) == {"same", "small", "new"}
    top = record(wire_tree.FOLDER, 0, b"")
    sent = {b"same": b"1", b"small": b"x" * 11, b"new": b"2"}
    compared.fetched(top + b"".join(record(wire_tree.FILE, 1, *item) for item in sent.items()))
    edits = compared.result()
    assert [(edit.path, edit.unread) for edit in edits.edits] == [("new", False), ("small", True)]
    apply(edits.chosen(None))
    assert not (root / "new").stat().st_mode & 0o7000

    compared = begin(root)
    compared.listed(b"1/same\0.\0")
    with pytest.raises(ProtocolError, match="not asked for"):
        compared.fetched(top + record(wire_tree.FILE, 1, b".env", b"x"))

    monkeypatch.setattr(comparison, "MAX_NEW", 2)
    with pytest.raises(FumehoodError, match="too many files"):
        begin(root).listed(b"d/a\0d/b\0d/c\0.\0")
    crowded = changes(tmp_path / "crowded", {}, dict.fromkeys(["a", "d/1", "d/2"], b""))
    assert [(edit.path, edit.unread) for edit in crowded.edits] == [("a", False), ("d", True)]
