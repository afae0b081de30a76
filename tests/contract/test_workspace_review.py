"""`workspace=` in the mode review, on every back end."""

import os
import shutil

import pytest
from support import eventually
from workspaces import Link, Program, described, found, git, make, repository

from fumehood import ApplyConflict, AsyncSandbox, ConfigError, PolicyDenied, Sandbox, SandboxGone

native = pytest.mark.backends("native")


def sh(box, command):
    result = box.exec(["sh", "-ec", command])
    assert result.ok, result
    return result.stdout


def kinds(changes):
    return {change.path: change.kind for change in changes}


@pytest.mark.parametrize("profile", ["default", "strict"])
def test_changes_are_seen_and_reach_the_folder_only_by_apply(options, tmp_path, profile):
    names = ["same", "sly", "gone", "touched", "chmod", "d/e/f", "x/a", "y/a", "to folder"]
    before = {name: name.encode() for name in names} | {"l": Link("d"), "run": Program(b"echo hi")}
    root = make(tmp_path / "project", before)
    with Sandbox(workspace=root, profile=profile, **options) as box:
        assert box.changes() == [] and box.diff() == ""
        assert sh(box, "cat l/e/f; find run -perm 755") == "d/e/frun\n"
        sh(
            box,
            """cp -p sly /tmp/was; printf SLY > sly; touch -r /tmp/was sly
            rm gone; touch touched; chmod +x chmod; mv d moved; mv x z; mv y x; mv z y
            rm 'to folder'; mkdir 'to folder' empty
            printf '\\0\\377' > 'to folder/é'; mkfifo pipe""",
        )
        expected = {
            **dict.fromkeys(["sly", "chmod", "x/a", "y/a"], "modified"),
            **dict.fromkeys(["gone", "d/e/f", "to folder"], "deleted"),
            **dict.fromkeys(["moved/e/f", "to folder/é"], "added"),
        }
        assert kinds(box.changes()) == expected
        patched = make(tmp_path / "patched", before)
        git(patched, "apply", stdin=box.diff().encode())
        assert found(root) == described(before)

        assert kinds(box.apply()) == expected
        assert found(root) == found(patched)
        assert (root / "x/a").read_bytes() == b"y/a" and not (root / "d").exists()
        assert box.changes() == []
        box.undo()
        assert found(root) == described(before)
        assert kinds(box.changes()) == expected


def test_git_works_inside_and_secrets_stay_out(rich_options, tmp_path):
    tree = {"a": b"1\n", "build/kept": b"1\n", ".npmrc": b"tracked", ".gitignore": b"build/\n*.o\n"}
    root = repository(tmp_path / "project", tree | {".env.example": b"", "d/l": Link("../build")})
    make(root, {".env": b"KEY=hunter2", "build/old": b"", ".git/info/exclude": b".env\n"})
    git(root, "remote", "add", "origin", "https://me:hunter2@example.com/a.git")
    git(root, "tag", "-am", "First", "v1")
    with Sandbox(workspace=root, **rich_options) as box:
        assert [item.path for item in box.withheld] == [".env", ".git/config", ".npmrc"]
        assert box.exec("grep -r hunter2 .").exit_code == 1
        assert sh(box, "git status -s; cat build/old .env.example") == ""
        assert (box.changes(), box.bundle()) == ([], None)
        sh(
            box,
            """echo 2 | tee a build/kept build/old build/new x.o .env hidden
            echo hidden >> .gitignore
            git checkout -qb fix; git commit -qam Fix; echo 'exit 1' > .git/hooks/pre-commit""",
        )
        bundle = box.bundle()
        safe = dict.fromkeys([".gitignore", "a", "build/kept"], "modified") | {"hidden": "added"}
        ignored = {"build/old": "modified", "build/new": "added", "x.o": "added"}
        safe |= ignored
        changes = box.changes()
        assert kinds(changes) == safe | dict.fromkeys([".git/hooks/pre-commit", ".env"], "added")
        assert {it.path for it in changes if it.ignored} == {*ignored, ".env", "hidden"}
        git(root, "apply", "--check", stdin=box.diff(list(safe)).encode())
        assert kinds(box.apply()) == safe
    assert (root / ".env").read_bytes() == b"KEY=hunter2"
    assert git(root, "branch") == "* main\n" and not (root / ".git/hooks/pre-commit").exists()
    (tmp_path / "bundle").write_bytes(bundle)
    git(root, "fetch", tmp_path / "bundle", "fix:fix")
    assert git(root, "diff", "--name-only", "main", "fix").split() == [
        ".gitignore",
        "a",
        "build/kept",
    ]


@native
def test_a_secret_can_be_let_in(options, tmp_path):
    make(tmp_path, {".env": b"KEY=hunter2", "notes": b""})
    with Sandbox(workspace=tmp_path, withhold=["!.env", "notes"], **options) as box:
        assert sh(box, "cat .env; ls") == "KEY=hunter2"


@native
def test_a_risky_change_must_be_named(options, tmp_path):
    root = repository(tmp_path, {"a": b""})
    with Sandbox(workspace=root, **options) as box:
        sh(
            box,
            "mkdir .vscode; touch b .vscode/tasks.json .git/hooks/pre-push; ln -s /etc/passwd l",
        )
        risky = [change for change in box.changes() if change.risky]
        assert [change.path for change in risky] == [
            ".git/hooks/pre-push",
            ".vscode/tasks.json",
            "l",
        ]
        assert all(change.reason for change in risky)
        assert box.apply([".vscode"]) == box.apply([]) == []
        assert kinds(box.apply()) == {"b": "added"}
        assert not any(os.path.lexists(root / change.path) for change in risky)
        assert box.apply(change.path for change in risky) == risky
        assert all(os.path.lexists(root / change.path) for change in risky)
        with pytest.raises(ConfigError, match="'nothing' has no change"):
            box.apply("nothing")


@native
def test_a_file_that_changed_on_the_host_is_refused(options, tmp_path):
    root = make(tmp_path, {"a": b"start\n", "b": b"start\n", "c": b"start\n"})
    with Sandbox(workspace=root, **options) as box:
        sh(box, "echo agent | tee a b new")
        mine = dict.fromkeys(["a", "c", "new"], b"mine\n")
        make(root, mine)
        assert box.diff("a").endswith("-start\n+agent\n")
        with pytest.raises(ApplyConflict) as raised:
            box.apply()
        assert raised.value.paths == ("a", "new")
        assert found(root) == described(mine | {"b": b"start\n"})
        box.apply(["/workspace/b"])
        sh(box, "echo again > b")
        assert box.diff(["./b"]).endswith("-agent\n+again\n")
        box.apply(["b"])
        assert found(root) == described(mine | {"b": b"again\n"})


@native
def test_apply_writes_the_bytes_that_were_reviewed(options, tmp_path):
    with Sandbox(workspace=tmp_path, **options) as box:
        sh(box, "echo good > a")
        assert "+good" in box.diff()
        sh(box, "echo evil | tee a b")
        box.apply()
        assert found(tmp_path) == described({"a": b"good\n"})

        box.diff()
        sh(box, "echo worse > a")
        box.changes()
        with pytest.raises(ApplyConflict, match="after diff"):
            box.apply()
        assert found(tmp_path) == described({"a": b"good\n"})


def test_what_cannot_be_brought_out_is_listed_and_stops_nothing(options, tmp_path):
    with Sandbox(workspace=make(tmp_path, {"shut/a": b""}), max_file="1k", **options) as box:
        deep = "/".join("d" * 140)
        sh(box, f"truncate -s 1G big; touch ok locked shut/b; chmod 0 locked shut; mkdir -p {deep}")
        reasons = {change.path: change.reason for change in box.changes()}
        assert "`max_file`" in reasons.pop("big") and "cannot be read" in reasons.pop("locked")
        assert "too deeply" in reasons.pop(deep[:255])
        assert reasons == {"ok": None, "shut/b": None}
        with pytest.raises(PolicyDenied, match="max_file"):
            box.apply(["big"])
        box.apply()
    assert set(found(tmp_path)) == {"ok", "shut/a", "shut/b"}


@native
def test_a_remade_folder_is_copied_out_only_when_named(options, tmp_path):
    root = make(tmp_path, {"node_modules/old/i.js": b"1"})
    with Sandbox(workspace=root, **options) as box:
        assert box.changes() == []
        sh(box, "cd node_modules; mkdir new; echo 2 > new/run; chmod +x new/run; touch ../a")
        assert kinds(box.changes()) == {"a": "added", "node_modules": "modified"}
        sh(box, "echo unseen > a")
        assert kinds(box.apply(["a", "node_modules"])) == {
            "a": "added",
            "node_modules/new/run": "added",
        }
        assert kinds(box.changes()) == {"a": "modified"}
    assert found(root)["node_modules/new/run"] == ("Program", b"2\n")
    assert (root / "a").read_bytes() == b""


@native
def test_by_default_a_file_of_any_size_is_brought_back(options, tmp_path):
    size = 257 << 20
    with Sandbox(workspace=tmp_path, **options) as box:
        assert box.options.max_file < size
        sh(box, f"truncate -s {size} model.pt")
        assert kinds(box.apply()) == {"model.pt": "added"}
    assert (tmp_path / "model.pt").stat().st_size == size
    (tmp_path / "model.pt").unlink()


@native
def test_a_review_goes_on_while_code_churns(options, tmp_path):
    churn = "while :; do mkdir a; echo 1 > a/f; mv a b; rm -r b; echo 1 > a; rm a; done"
    with Sandbox(workspace=tmp_path, **options) as box:
        box.spawn(f"touch steady; {churn}")
        eventually(box.changes)
        for _ in range(50):
            assert "steady" in kinds(box.changes())


@native
async def test_bad_workspaces_and_calls_are_refused(options, tmp_path):
    root = make(tmp_path / "project", {"big": bytes(2 << 20)})
    for keywords, says in (
        ({"workspace": "/"}, "whole file system"),
        ({"workspace": "~"}, "home folder"),
        ({"workspace": root / "big"}, "not a folder"),
        ({"workspace": root, "disk": "1m"}, "raise `disk`"),
    ):
        with pytest.raises(ConfigError, match=says):
            await AsyncSandbox(**keywords, **options).start()
    async with AsyncSandbox(**options) as box:
        with pytest.raises(ConfigError, match="give `workspace`"):
            await box.changes()
    async with AsyncSandbox(workspace=root, **options) as box:
        with pytest.raises(ConfigError, match="nothing to undo"):
            await box.undo()
        assert await box.bundle() is None
        await box.exec("touch new")
        shutil.rmtree(root)
        with pytest.raises(ConfigError, match="put the folder back"):
            await box.apply()
    with pytest.raises(SandboxGone):
        await box.changes()


@native
def test_a_change_is_named_by_any_of_its_paths(options, tmp_path):
    with Sandbox(workspace=tmp_path, **options) as box:
        sh(box, "touch a b c d")
        applied = box.apply(["./a", "/workspace/b", tmp_path / "c"])
    assert list(kinds(applied)) == sorted(found(tmp_path)) == ["a", "b", "c"]
