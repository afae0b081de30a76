"""The user's later edits go in, and `apply` merges with them."""

import os
import random
import shutil

import pytest
from workspaces import Link, Program, described, found, git, make, repository

from fumehood import ApplyConflict, ConfigError, Sandbox

native = pytest.mark.backends("native")
TEXT = b"".join(b"%d\n" % number for number in range(1, 21))


def sh(box, command):
    result = box.exec(["sh", "-ec", command])
    assert result.ok, result.stderr
    return result.stdout


def edited(**lines):
    rows = TEXT.splitlines()
    for word, number in lines.items():
        rows[number - 1] = word.encode()
    return b"".join(row + b"\n" for row in rows)


def test_edits_go_in_and_each_conflict_is_named(options, tmp_path):
    names = ["same", "theirs", "gone", "d/e/f", "merged", "clash", "deleted", "to folder", "x/a"]
    root = make(tmp_path / "project", dict.fromkeys(names, TEXT) | {"l": Link("same")})
    with Sandbox(workspace=root, **options) as box:
        box.files.write("merged", edited(inside=2))
        sh(box, "echo inside | tee theirs clash deleted both")
        for name in ("gone", "deleted", "to folder", "l"):
            (root / name).unlink()
        shutil.rmtree(root / "d")
        (root / "x").rename(root / "y")
        new = {"to folder/é": Program(os.urandom(700_000)), "l": Link("y"), "empty": b""}
        make(root, new | {"merged": edited(host=19), ".env": b"canary"})
        make(root, dict.fromkeys(["clash", "both"], b"host\n"))
        before = found(root)

        done = box.sync()
        assert done.conflicts == ["both", "clash", "deleted"] == box.sync().conflicts
        assert {it.path for it in done.changes} == {
            *(*new, "gone", "d/e/f", "to folder", "x/a", "y/a", "merged")
        }
        assert found(root) == before
        assert box.files.read("merged") == edited(inside=2, host=19)
        assert box.files.read("to folder/é") == new["to folder/é"]
        assert sh(box, "cat clash deleted; ls -A . l/; test -x to*/*").split("\n") == [
            *("inside", "inside", ".:", "both", "clash", "deleted", "empty", "l", "merged"),
            *("same", "theirs", "to folder", "y", "", "l/:", "a", ""),
        ]
        assert [it.path for it in box.changes()] == ["both", "clash", "deleted", "merged", "theirs"]

        with pytest.raises(ConfigError, match="'same' has not changed"):
            box.sync(["same"])
        assert box.sync(["both", "clash", "deleted"]).conflicts == []
        assert sh(box, "cat clash *.sandbox; rm *.sandbox") == "host\n" + "inside\n" * 3
        assert [it.path for it in box.changes()] == [it.path for it in box.apply()]
    both = {"merged": edited(inside=2, host=19), "theirs": b"inside\n"}
    assert found(root) == before | described(both)


@native
def test_a_link_that_the_code_left_leads_no_edit_astray(options, tmp_path):
    root = make(tmp_path, {"d/a": b"1", "e/a": b"1"})
    with Sandbox(workspace=root, **options) as box:
        sh(box, "rm -r d; ln -s e d")
        make(root, {"d/a": b"2"})
        assert box.sync().conflicts == ["d/a"]
        assert box.files.read("e/a") == b"1"


@native
def test_apply_merges_and_undo_leaves_the_users_edit_safe(options, tmp_path):
    root = make(tmp_path, {"a": TEXT, "binary": b"\0" + TEXT})
    with Sandbox(workspace=root, **options) as box:
        box.files.write("a", edited(inside=2))
        box.files.write("binary", b"\0" + edited(inside=2))
        make(root, {"a": Program(edited(host=19)), "binary": b"\0" + edited(host=19)})
        with pytest.raises(ApplyConflict) as raised:
            box.apply()
        assert raised.value.paths == ("binary",)
        for _ in range(2):
            box.changes()
            box.apply(["a"])
            assert found(root)["a"] == ("Program", edited(inside=2, host=19))
            box.undo()
            assert (root / "a").read_bytes() == edited(host=19)
        make(root, {"a": edited(host=2)})
        with pytest.raises(ApplyConflict):
            box.apply(["a"])


@native
@pytest.mark.parametrize("is_undone", [False, True])
def test_changes_older_than_a_sync_leave_the_users_edit_theirs(options, tmp_path, is_undone):
    root = make(tmp_path, {"a": TEXT})
    with Sandbox(workspace=root, **options) as box:
        box.files.write("a", edited(inside=2))
        box.changes()
        make(root, {"a": edited(host=19)})
        box.sync()
        box.apply()
        assert (root / "a").read_bytes() == edited(inside=2, host=19)
        if is_undone:
            box.undo()
        make(root, {"a": TEXT if is_undone else edited(inside=2)})  # The user thinks again.
        assert box.sync().conflicts == []
        box.changes()
        box.apply()
    assert (root / "a").read_bytes() == edited(inside=2)


@native
def test_a_restore_takes_back_no_edit_that_was_synced_since(rich_options, tmp_path):
    root = repository(tmp_path / "project", {"a": TEXT, "gone": b"1", "early": b"1"})
    with Sandbox(workspace=root, **rich_options) as box:
        make(root, {"early": b"2"})
        box.sync()
        box.files.write("a", edited(inside=2))
        snapshot = box.snapshot()
        (make(root, {"a": edited(host=19), "new": b"1"}) / "gone").unlink()
        git(root, "commit", "-qam", "Second")
        box.sync()
        box.restore(snapshot)
        snapshot.delete()
        assert [it.path for it in box.changes()] == ["a"]
        assert {it.path for it in box.sync().changes} == {"a", "gone", "new"}
        assert sh(box, "git rev-parse HEAD") == git(root, "rev-parse", "HEAD")
        box.changes()
        assert [it.path for it in box.apply()] == ["a"]
    assert (root / "a").read_bytes() == edited(inside=2, host=19)


@native
def test_commits_and_a_checkout_go_in(rich_options, tmp_path):
    root = repository(tmp_path / "project", {"a": b"1\n", "b": b"1\n", ".npmrc": b"old"})
    state = "git status --short --branch; git log --format=%H; git tag"

    def outside():
        return "".join(git(root, *part.split()[1:]) for part in state.split(";"))

    with Sandbox(workspace=root, **rich_options) as box:
        git(make(root, {"a": b"2\n", ".npmrc": b"new"}), "commit", "-qam", "Second")
        git(root, "tag", "-am", "Second", "v2")
        assert box.sync().refs == ["refs/heads/main", "refs/tags/v2"]
        assert sh(box, state) == outside() and box.bundle() is None

        git(root, "checkout", "-qb", "topic", "main~")
        assert box.sync().conflicts == []
        assert sh(box, state) == outside()

        own = sh(box, "echo 2 >b; git commit -qam Inside; git rev-parse HEAD")
        git(make(root, {"a": b"3\n"}), "commit", "-qam", "Third")
        assert box.sync().conflicts == ["refs/heads/topic"]
        assert sh(box, "git rev-parse HEAD host/topic") == own + git(root, "rev-parse", "HEAD")
        assert sh(box, "cat a b") == "3\n2\n"


@native
@pytest.mark.parametrize("seed", range(3))
def test_no_line_is_lost_by_any_order_of_edits_syncs_and_applies(options, tmp_path, seed):
    """Each side writes lines of its own, far apart, so all must meet in the end."""
    dice, names = random.Random(seed), ["a", "b", "d/c"]
    blank = [b"%d\n" % number for number in range(200)]
    root = make(tmp_path, dict.fromkeys(names, b"".join(blank)))
    expected, free = {name: list(blank) for name in names}, dice.sample(range(0, 200, 4), 50)
    with Sandbox(workspace=root, **options) as box:
        for step in range(40):
            name, action = dice.choice(names), dice.choice(["host", "inside", "sync", "apply"])
            if action == "sync":
                assert box.sync().conflicts == []
            elif action == "apply":
                if box.changes() and box.apply() and dice.random() < 0.3:
                    box.undo()
            else:
                read = (root / name).read_bytes() if action == "host" else box.files.read(name)
                rows, at = read.splitlines(keepends=True), free.pop()
                rows[at] = expected[name][at] = f"{action} {step}\n".encode()
                if action == "host":
                    make(root, {name: b"".join(rows)})
                else:
                    box.files.write(name, b"".join(rows))
        assert box.sync().conflicts == []
        box.changes()
        box.apply()
        for name in names:
            assert (root / name).read_bytes() == box.files.read(name) == b"".join(expected[name])


@native
def test_a_file_that_was_applied_is_withheld_like_any_other(options, tmp_path):
    root = repository(tmp_path / "project", {"a": b""})
    make(root, {"secrets/old": b""})
    with Sandbox(workspace=root, withhold=["secrets"], **options) as box:
        sh(box, "mkdir secrets; echo blank | tee secrets/token plain; git config a.b c")
        box.apply(["secrets/token", "plain", ".git/config"])
        make(root, {"secrets/token": b"canary", "plain": b"control"})
        git(root, "config", "http.extraHeader", "canary")
        assert [it.path for it in box.sync().changes] == ["plain"]
        assert "canary" not in sh(box, "cat secrets/token .git/config")


@native
def test_a_branch_that_goes_or_becomes_a_folder_does_so_inside(rich_options, tmp_path):
    root = repository(tmp_path / "project", {"a": b""})
    for name in ("old", "worked", "remade"):
        git(root, "branch", name)
    git(root, "checkout", "-qb", "topic")
    with Sandbox(workspace=root, **rich_options) as box:
        sh(box, "git branch own; git branch -f worked $(git commit-tree -m New HEAD^{tree})")
        git(root, "branch", "-D", "old", "worked", "remade")
        git(root, "branch", "-m", "topic/one")
        for name in ("remade/x", "own/x"):
            git(root, "branch", name)
        assert box.sync().conflicts == ["refs/heads/own/x"]
        assert sh(box, "git branch --all; git status --short").split() == [
            *("main", "own", "remade/x", "*", "topic/one", "worked", "remotes/host/own/x")
        ]


@native
@pytest.mark.parametrize("way", ["merge", "rebase"])
def test_what_the_host_has_finished_is_no_longer_under_way(rich_options, tmp_path, way):
    root = repository(tmp_path / "project", {"a": b""})
    git(root, "branch", "other")
    for name in ("main", "other"):
        git(root, "checkout", "-q", name)
        git(make(root, {"a": name.encode()}), "commit", "-qam", name)
    with pytest.raises(AssertionError):
        git(root, way, "main")  # It stops at the conflict.
    with Sandbox(workspace=root, **rich_options) as box:
        sh(box, "echo both >a; git add a")
        box.apply()
        git(root, "add", "a")
        git(root, "-c", "core.editor=true", way, "--continue")
        assert box.sync().conflicts == []
        assert sh(box, "git status") == git(root, "status")
