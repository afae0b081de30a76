"""Git inside, in each way that users keep a repository, and the way back for its commits."""

import hashlib
import os
import shutil
import struct
import zlib

import pytest
from workspaces import Link, Program, found, git, make, repository

from fumehood import ConfigError, FumehoodError, Sandbox
from fumehood.workspace import git_settings, git_traces, gitfiles, host_git
from fumehood.workspace.commits import Commits
from fumehood.workspace.repository import Unproven, at

native = pytest.mark.backends("native")
local = pytest.mark.backends("native", "docker", "gvisor")
TREE = {"a": b"1\n", "d/b": b"2\n"}
ASKED = ("status --short --branch", "log --format=%H", "diff", "diff --cached", "tag")
FILES = ("-c", "protocol.file.allow=always")


@pytest.fixture(autouse=True)
def users_config(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return tmp_path / "gitconfig"


def sh(box, command):
    result = box.exec(["sh", "-ec", command])
    assert result.ok, result.stderr
    return result.stdout


def plain(top):
    return repository(top / "project", TREE)


def sha256(top):
    return repository(top / "project", TREE, "--object-format=sha256")


def linked(top):
    git(repository(top / "main", TREE), "worktree", "add", "-qb", "topic", top / "project")
    return top / "project"


def in_a_bare_one(top):
    git(top, "clone", "-q", "--bare", repository(top / "origin", TREE), "bare")
    git(top / "bare", "worktree", "add", "-q", "one", "main")
    git(top / "bare", "worktree", "add", "-q", "two")
    make(top / "bare/two", {"notes": b"canary"})
    return top / "bare/one"


def submodule(top):
    outer = repository(top / "outer", {"beside": b"canary"})
    git(outer, *FILES, "submodule", "add", "-q", repository(top / "origin", TREE), "lib/sub")
    return outer / "lib/sub"


def separate(top):
    return repository(top / "project", TREE, f"--separate-git-dir={top}/apart")


def borrowing(top):
    origin = repository(top / "origin", TREE)
    git(top, "clone", "-q", "--shared", origin, "project")
    git(make(origin, {"later": b"canary"}), "add", "later")
    return top / "project"


def shallow(top):
    origin = repository(top / "origin", TREE)
    git(origin, "commit", "-qm", "Second", "--allow-empty")
    git(top, "clone", "-q", "--depth=1", f"file://{origin}", "project")
    return top / "project"


def sparse_and_split(top):
    root = repository(top / "project", TREE | {"far/c": b""})
    git(root, "sparse-checkout", "set", "d")
    git(root, "update-index", "--split-index")
    return root


def with_work(root):
    git(root, "tag", "-am", "First", "v1")
    git(make(root, {"staged": b"3\n"}), "add", "staged")
    return make(root, {"a": b"edited\n", "untracked": b""})


def answers(ask):
    return [ask(words) for words in ASKED]


def assert_no_canary(box):
    everything = "git cat-file --batch-all-objects --batch; grep -rs '' /run/git .git || :"
    assert "canary" not in sh(box, everything)


ELSEWHERE = [linked, in_a_bare_one, submodule, separate, borrowing]


@native
@pytest.mark.parametrize("layout", [plain, sha256, *ELSEWHERE, shallow, sparse_and_split])
def test_a_copy_answers_as_the_host_does_and_its_commits_come_back(rich_options, tmp_path, layout):
    root = with_work(layout(tmp_path))
    outside, before = answers(lambda words: git(root, *words.split())), found(root)
    with Sandbox(workspace=root, **rich_options) as box:
        assert answers(lambda words: sh(box, f"git {words}")) == outside
        assert box.changes() == []
        assert_no_canary(box)
        made = sh(box, "git config a.b c; git commit -qam Inside; git rev-parse HEAD")
        assert [it.path for it in box.changes()] in ([], [".git/config"])
        assert [it.path for it in box.fetch_commits("theirs")] == ["a", "staged"]
    assert git(root, "rev-parse", "theirs") == made
    assert answers(lambda words: git(root, *words.split())) == outside and found(root) == before
    git(root, "fsck", "--connectivity-only")


def test_a_linked_working_tree_works_on_every_back_end(rich_options, tmp_path):
    root = linked(tmp_path)
    git(root, "remote", "add", "origin", "https://me:canary@example.com/a.git")
    with Sandbox(workspace=root, **rich_options) as box:
        assert_no_canary(box)
        made = sh(box, "echo 2 >a; git commit -qam Inside; git rev-parse HEAD")
        box.fetch_commits("theirs")
        git(root, "merge", "-q", "--ff-only", "theirs")
        git(make(root, {"new": b""}), "add", "new")
        git(root, "commit", "-qm", "Outside")
        assert box.sync().conflicts == []
        assert sh(box, "git status --short; git rev-parse HEAD~") == made


@local
@pytest.mark.parametrize("layout", ELSEWHERE)
def test_a_direct_workspace_commits_to_a_repository_elsewhere(rich_options, tmp_path, layout):
    root = with_work(layout(tmp_path))
    outside = answers(lambda words: git(root, *words.split()))
    common = root / git(root, "rev-parse", "--git-common-dir").strip()
    guarded = [it for it in (root / ".git", common / "config") if it.is_file()]
    before = [it.read_bytes() for it in guarded], sorted(os.listdir(common / "hooks"))
    with Sandbox(workspace=root, workspace_mode="direct", **rich_options) as box:
        assert answers(lambda words: sh(box, f"git {words}")) == outside
        assert_no_canary(box)
        made = sh(box, "git commit -qam Inside; git repack -adq; git prune; git rev-parse HEAD")
        box.exec("git config core.pager x; echo x >.git")
        assert not box.exec("touch $(git rev-parse --git-common-dir)/hooks/pre-commit").ok
        assert not box.exec("echo x >$(git rev-parse --git-dir)/commondir").ok
    assert git(root, "rev-parse", "HEAD") == made
    assert before == ([it.read_bytes() for it in guarded], sorted(os.listdir(common / "hooks")))
    assert not list(common.glob("**/fumehood-*"))
    git(root, "fsck", "--connectivity-only")


@native
@pytest.mark.parametrize("mode", ["review", "direct"])
def test_the_submodules_of_a_linked_working_tree_work(rich_options, tmp_path, mode):
    root = linked(tmp_path)
    git(root, *FILES, "submodule", "add", "-q", repository(tmp_path / "origin", TREE), "sub")
    with Sandbox(workspace=root, workspace_mode=mode, **rich_options) as box:
        assert sh(box, "git status --short") == git(root, "status", "--short")
        assert sh(box, "cd sub; echo 2 >a; git commit -qam Inside; git log --format=%s") == (
            "Inside\nBegin\n"
        )


@native
def test_a_subfolder_has_its_own_history_alone_and_its_commits_go_back_in_place(
    rich_options, tmp_path
):
    rules = {".gitignore": b"*.o\n/apps/web/out\n/canary\n", ".gitattributes": b"apps/** text\n"}
    top = repository(tmp_path / "all", rules | {"beside": b"canary", "apps/web/a": b"1\n"})
    git(top, "commit", "-q", "--allow-empty", "-m", "canary")
    with Sandbox(workspace=top / "apps/web", **rich_options) as box:
        assert_no_canary(box)
        assert sh(box, "touch x.o out; git status --short; git ls-files") == "a\n"
        sh(box, r"printf 'b\r\n' >b; git add .; git commit -qm One")
        assert [it.path for it in box.fetch_commits("one")] == ["b"]
        assert git(top, "show", "one:apps/web/b", "one:beside") == "b\ncanary"
        assert git(top, "rev-parse", "one~") == git(top, "rev-parse", "main")

        make(top, {"apps/web/a": b"2\n", "beside": b"canary 2"})
        git(top, "commit", "-qam", "canary again")
        assert box.sync().conflicts == ["refs/heads/main"]
        sh(box, "git checkout -q a; git merge -q --no-edit host/main")
        assert_no_canary(box)
        box.fetch_commits("two")
    assert git(top, "diff", "--name-only", "main", "two") == "apps/web/b\n"
    assert git(top, "rev-parse", "two^1", "two^2") == git(top, "rev-parse", "one", "main")


@native
def test_a_repository_can_be_withheld(rich_options, tmp_path):
    for root in (linked(tmp_path), tmp_path / "main/d"):
        with Sandbox(workspace=root, withhold=[".git"], **rich_options) as box:
            assert "not a git repository" in box.exec("git status").stderr


def pointer(root, victim):
    make(root, {".git": f"gitdir: {victim}/.git\n".encode()})


def anothers_pointer(root, victim):
    git(victim, "worktree", "add", "-q", victim.parent / "other")
    shutil.copy(victim.parent / "other/.git", root)


def both_ends(root, victim):
    own = {"HEAD": b"ref: refs/heads/main\n", "gitdir": f"{root}/.git\n".encode()}
    fake = make(root.parent / "worktrees/x", own | {"commondir": f"{victim}/.git\n".encode()})
    make(root, {".git": f"gitdir: {fake}\n".encode()})


def links(root, victim):
    git(root, "init", "-q", "-b", "main")
    tree = {"objects/info/alternates": f"{victim}/.git/objects\n".encode()}
    make(root / ".git", tree | {"refs/heads/main": Link(f"{victim}/.git/refs/heads/main")})


def a_store(root, victim):
    git(root, "init", "-q", "-b", "main")
    make(root / ".git", {"objects/info/alternates": f"{victim}/.git/objects\n".encode()})


def a_linked_commondir(root, victim):
    a_store(root, victim)
    make(root / ".git", {"commondir": Link("way"), "way": f"{victim}/.git\n".encode()})


def a_padded_commondir(root, victim):
    a_store(root, victim)
    make(root / ".git", {"commondir": b" way\n", "way": Link("."), " way": Link(f"{victim}/.git")})


@pytest.mark.parametrize("forge", [a_linked_commondir, a_padded_commondir])
def test_git_is_not_led_to_another_repository_than_the_one_that_was_checked(tmp_path, forge):
    victim, root = repository(tmp_path / "victim", {"a": b"canary"}), make(tmp_path / "mine", TREE)
    forge(root, victim)
    assert git(root, "show", "main:a") == "canary"
    with pytest.raises(Unproven):
        at(str(root))


@pytest.mark.parametrize(
    "forged",
    [
        {"commondir": b"./" * 2048 + b"../../victim/.git\n"},
        {"config": b"[extensions]\nrefStorage = fi\\\nles:///victim/.git\n"},
        {"objects/pack": Link("/victim")},
    ],
)
def test_a_git_folder_that_names_another_place_is_not_used(tmp_path, forged):
    root = plain(tmp_path)
    assert at(str(root))
    (root / ".git/objects/pack").rmdir()
    make(root / ".git", forged)
    with pytest.raises(Unproven):
        at(str(root))


def test_a_workspace_in_a_folder_called_worktrees_makes_no_repository_of_the_one_above(tmp_path):
    root = tmp_path / "worktrees/topic"
    own = {"HEAD": b"ref: refs/heads/main\n", "gitdir": f"{root}/sub/.git\n".encode()}
    make(root, own | {"commondir": b"../..\n", "sub/.git": b"gitdir: ..\n"})
    with pytest.raises(Unproven, match="is no repository"):
        at(f"{root}/sub")


@pytest.mark.parametrize("name", ["index", "config", "objects/pack/a.idx", "../included"])
def test_the_hosts_git_is_not_run_where_it_would_wait_on_a_pipe(tmp_path, monkeypatch, name):
    root, runs = plain(tmp_path), []
    git(root, "config", "include.path", "../first")
    make(root, {"first": b'[include]\npath = inc"lud"ed\n', ".git/fumehood-withheld-0": b"a\0"})
    assert at(str(root))
    (root / ".git" / name).unlink(missing_ok=True)
    os.mkfifo(root / ".git" / name)
    with pytest.raises(Unproven, match="pipe"):
        at(str(root))
    make(root, {".git/fumehood-config-0": b'[branch "a"]\nremote = .\nmerge = refs/heads/b\n'})
    monkeypatch.setattr(git_traces, "git", lambda *words: runs.append(words) or b"")
    git_traces.tidy(str(root / ".git"))
    assert not runs and not (root / ".git/fumehood-config-0").exists()


def test_a_repository_includes_a_name_from_the_host_and_no_more(tmp_path, monkeypatch):
    root = plain(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    make(tmp_path, {"work": b'[user]\nname = At Work\n[filter "x"]\nclean = canary\n'})
    git(root, "config", "filter.y.clean", "control")
    git(root, "config", "include.path", "~/work")
    config = git_settings.of(str(root), at(str(root)).git_dir)["config"]
    assert b"At Work" in config and b"control" in config and b"canary" not in config
    assert host_git.git(f"{root}/.git", "ls-files") == b"a\nd/b\n"


def test_many_indexes_share_one_limit(tmp_path):
    make(tmp_path, {f"sharedindex.{number}": bytes(40) for number in range(9)})
    assert sum(map(len, gitfiles.read_indexes(str(tmp_path), 100))) == 100


@native
@pytest.mark.parametrize(
    ("withhold", "move"),
    [
        ([], "mkdir -p x/.git/refs; mv d x/.git/refs"),
        (["!open"], "mkdir open; mv d open"),
        ([], "rm .bare/HEAD"),
    ],
)
def test_one_sandbox_cannot_uncover_a_secret_for_the_next(rich_options, tmp_path, withhold, move):
    root = repository(tmp_path / "project", TREE, f"--separate-git-dir={tmp_path}/bare")
    (tmp_path / "bare").rename(root / ".bare")
    make(root, {".git": b"gitdir: .bare\n", "d/.env": b"canary", "d/plain": b"control"})
    git(root, "config", "http.extraHeader", "canary")
    options = rich_options | {"workspace": root, "workspace_mode": "direct", "withhold": withhold}
    with Sandbox(**options) as box:
        box.exec(move)
    with Sandbox(**options) as box:
        seen = box.exec("grep -rsh -e canary -e control .").stdout
    assert "control" in seen and "canary" not in seen


@native
def test_a_branch_may_be_named_like_a_secret(rich_options, tmp_path):
    git(root := plain(tmp_path), "checkout", "-qb", "fix.env")
    with Sandbox(workspace=root, **rich_options) as box:
        assert not box.withheld and sh(box, "git log --format=%s") == "Begin\n"


def test_a_subfolder_cannot_pass_itself_off_as_the_top(tmp_path):
    top = repository(tmp_path / "all", {"beside": b"canary", "web/src/a": b"1"})
    root = make(top / "web", {".git": b"gitdir: ../.git\n"})
    (root / "web").mkdir()
    (root / "src").rename(root / "web/src")  # Its files keep their stamps.
    with pytest.raises(Unproven, match="does not know this folder"):
        at(str(root))


def test_a_forged_index_runs_no_filter_on_the_host(tmp_path):
    root, ran = plain(tmp_path), tmp_path / "ran"
    # Git reads a file again if it is no older than the index, and takes any name from there.
    name, info = os.fsencode(root / "a"), (root / "a").stat()
    stamp = [0, 0, *divmod(info.st_mtime_ns, 10**9), 0, 0, 0o100644, 0, 0, info.st_size]
    index = b"DIRC" + struct.pack("!II", 2, 2)
    for path in (name, b"noted"):
        entry = struct.pack("!10I20sH", *stamp, b"1" * 20, len(path)) + path
        index += entry + bytes(8 - len(entry) % 8)
    config = f'[core]\ncheckStat=minimal\ntrustctime=0\n[filter "x"]\nclean=touch {ran}\n'
    forged = {
        "worktrees/x/HEAD": b"ref: refs/heads/main\n",
        "worktrees/x/config": config.encode(),
        "worktrees/x/info/attributes": b"* filter=x\n",
        "worktrees/x/index": index + hashlib.sha1(index).digest(),
        "worktrees/x/fumehood-withheld-0": b"noted\0",
        "worktrees/x/objects/keep": b"",
        "worktrees/x/refs/keep": b"",
    }
    folder = make(root / ".git", forged) / "worktrees/x"
    os.utime(folder / "index", (1, 1))
    git_traces.tidy(str(root / ".git"))
    assert not (folder / "fumehood-withheld-0").exists() and not ran.exists()

    make(root / ".git", forged)
    os.utime(folder / "index", (1, 1))
    git(root, f"--git-dir={folder}", "update-index", "--no-skip-worktree", "noted")
    assert ran.exists()


@native
@pytest.mark.parametrize("mode", ["review", "direct"])
@pytest.mark.parametrize("forge", [pointer, anothers_pointer, both_ends, links, a_store])
def test_a_forged_pointer_brings_nothing_in(rich_options, tmp_path, forge, mode):
    victim = repository(tmp_path / "victim", {"a": b"canary"})
    root = make(tmp_path / "earlier/project", {"a": b"canary"[::-1]})
    forge(root, victim)
    everything = "git cat-file --batch-all-objects --batch"
    assert "canary" in git(root, *everything.split()[1:])  # Git itself follows it.
    with Sandbox(workspace=root, workspace_mode=mode, **rich_options) as box:
        assert "canary" not in box.exec(f"{everything}; cat {victim}/a").stdout
        assert not box.exec(f"test -e {victim}/.git/HEAD || ls /run/git/*/HEAD").ok


@native
@pytest.mark.parametrize("mode", ["review", "direct"])
def test_the_users_own_settings_decide_the_bytes_and_no_login_goes_in(
    rich_options, tmp_path, users_config, mode
):
    make(tmp_path, {"ignore": b"*.log\n", "attributes": b"*.up filter=upper\n"})
    users_config.write_text(f"""
        [user]\nname = "A \\"B\\" C"\nemail = a@example.com
        [core]\nautocrlf = input\nexcludesFile = {tmp_path}/ignore
        attributesFile = {tmp_path}/attributes
        [filter "upper"]\nclean = "touch {tmp_path}/ran; tr a-z A-Z"
        [http]\nextraHeader = canary\n[alias]\nup = !curl -u canary\n[github]\ntoken = canary
    """)
    root = plain(tmp_path)
    with Sandbox(workspace=root, workspace_mode=mode, **rich_options) as box:
        sh(box, r"printf 'x\r\n' | tee x.txt x.up x.log; git add . ; git commit -qm Inside")
        shown = "git log -1 --format=%an --name-only; git cat-file -p :x.txt; git cat-file -p :x.up"
        assert sh(box, shown) == 'A "B" C\n\nx.txt\nx.up\nx\nX\n'
        assert "canary" not in sh(box, "git config --list")
    assert not (tmp_path / "ran").exists()


@native
@pytest.mark.parametrize("mode", ["review", "direct"])
@pytest.mark.parametrize("layout", [plain, linked])
def test_a_repository_that_signs_takes_commits_and_goes_on_signing(
    rich_options, tmp_path, layout, mode
):
    root = layout(tmp_path)
    for name in ("commit.gpgSign", "tag.gpgsign", "tag.forceSignAnnotated"):
        git(root, "config", name, "true")
    before = git(root, "config", "--local", "--list")
    with Sandbox(workspace=root, workspace_mode=mode, **rich_options) as box:
        sh(box, "echo 2 >a; git commit -qam Inside; git tag -am First v1")
    assert git(root, "config", "--local", "--list") == before


@native
def test_settings_in_the_workspace_choose_no_file_of_the_hosts(
    rich_options, tmp_path, users_config
):
    root, secret = plain(tmp_path), make(tmp_path, {"secret": b"canary"}) / "secret"
    git(root, "config", "core.attributesFile", secret)
    make(root, {"dotfile": f"[core]\nexcludesFile = {secret}\n".encode()})
    for included, is_there in (
        (root / "dotfile", False),
        (shutil.copy(root / "dotfile", tmp_path), True),
    ):
        users_config.write_text(f"[include]\npath = {included}\n")
        with Sandbox(workspace=root, **rich_options) as box:
            assert ("canary" in sh(box, "cat ~/.config/git/*")) == is_there


@local
@pytest.mark.parametrize("mode", ["review", "direct", "readonly"])
def test_a_withheld_file_fails_no_command(rich_options, tmp_path, mode):
    root = repository(tmp_path / "project", TREE | {".npmrc": b"old"})
    make(root, {".env": b"canary", "d/.ssh/id": b"canary", ".npmrc": b"canary"})
    outside = git(root, "status", "--short")
    with Sandbox(workspace=root, workspace_mode=mode, **rich_options) as box:
        assert sh(box, "git status --short; git diff; git diff HEAD") == ""
        if mode != "readonly":
            steps = "echo 2 >a; git add .; git stash -q; git stash pop -q; git stash -qu"
            sh(box, f"{steps}; git reset -q --hard; git clean -fdq; echo 3 >a; git commit -qam In")
            assert sh(box, "git show --format= --name-only") == "a\n"
        assert not box.exec("cat .npmrc").ok
    assert git(root, "status", "--short") == outside
    assert (root / ".npmrc").read_bytes() == (root / ".env").read_bytes() == b"canary"


@native
def test_nor_does_one_in_a_sparse_checkout(rich_options, tmp_path):
    root = sparse_and_split(tmp_path)
    git(make(root, {".npmrc": b"canary"}), "add", "-f", ".npmrc")
    with Sandbox(workspace=root, workspace_mode="direct", **rich_options) as box:
        sh(box, "echo 2 >a; git add .; git commit -qam Inside")
        assert sh(box, "git status --short") == ""
    assert git(root, "ls-files", "-t") == "H .npmrc\nH a\nH d/b\nS far/c\n"


@native
def test_of_a_direct_sandboxs_config_only_an_upstream_is_kept(rich_options, tmp_path):
    git(tmp_path, "clone", "-q", repository(tmp_path / "origin", TREE), "project")
    root = tmp_path / "project"
    before = git(root, "config", "--local", "--list").splitlines()
    with Sandbox(workspace=root, workspace_mode="direct", **rich_options) as box:
        assert sh(box, "git checkout -qb topic origin/main; git rev-parse --abbrev-ref @{u}") == (
            "origin/main\n"
        )
        evil = "branch.evil.remote 'ext::sh -c x'; git config branch.evil.merge refs/heads/main"
        sh(box, f"git config core.fsmonitor x; git config {evil}")
    upstream = ["branch.topic.remote=origin", "branch.topic.merge=refs/heads/main"]
    assert git(root, "config", "--local", "--list").splitlines() == before + upstream


@native
def test_commits_come_back_with_no_hook_run_and_their_risky_files_named(rich_options, tmp_path):
    root = plain(tmp_path)
    hook = Program(f"#!/bin/sh\ntouch {tmp_path}/ran\n".encode())
    make(root, {".git/hooks/reference-transaction": hook, "monitor": hook})
    git(root, "config", "core.hooksPath", ".git/hooks")
    with Sandbox(workspace=root, **rich_options) as box:
        with pytest.raises(ConfigError, match="no commits"):
            box.fetch_commits("fix")
        sh(
            box,
            "touch .envrc c; ln -s /etc l; git add -f .envrc c l; git commit -qm One; git tag v9",
        )
        sh(box, "git rm -q .envrc; git commit -qm Two")
        git(root, "config", "core.fsmonitor", root / "monitor")
        for name in ("main", "main/x", "-x", "a b", "HEAD", "../x"):
            with pytest.raises(ConfigError, match="branch"):
                box.fetch_commits(name)
        changes = box.fetch_commits("fix")
    assert {it.path: it.risky for it in changes} == {".envrc": True, "c": False, "l": True}
    assert git(root, "for-each-ref", "--format=%(refname)") == "refs/heads/fix\nrefs/heads/main\n"
    assert not (tmp_path / "ran").exists() and not (root / "c").exists()
    git(root, "branch", "control")
    assert (tmp_path / "ran").exists()


def test_a_bundle_that_git_would_not_pass_is_refused_whole(tmp_path):
    root, theirs = plain(tmp_path), repository(tmp_path / "theirs", TREE)
    blob = git(theirs, "rev-parse", "main:a").strip()
    tree = git(theirs, "mktree", stdin=f"100644 blob {blob}\t.GIT\n".encode()).strip()
    git(theirs, "branch", "bad", git(theirs, "commit-tree", "-m", "Bad", tree).strip())
    git(theirs, "bundle", "create", "bad.bundle", "bad")
    git(theirs, "bundle", "create", "good.bundle", "main")
    good, before = (theirs / "good.bundle").read_bytes(), sorted(root.rglob("*"))
    for bundle in ((theirs / "bad.bundle").read_bytes(), good[:-9], b"", zlib.compress(good)):
        with pytest.raises(FumehoodError):
            Commits(str(root), bundle).put_on("fix", None)
    assert sorted(root.rglob("*")) == before
    Commits(str(root), good).put_on("fix", None)
    assert git(root, "rev-parse", "fix") == git(theirs, "rev-parse", "main")
