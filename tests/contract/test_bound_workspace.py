"""The workspace modes `direct` and `readonly`, on every back end."""

import asyncio
import os
import re
import subprocess
import threading

import pytest
import workspaces
from support import eventually, python_process

import fumehood
from fumehood import home
from fumehood.workspace.binds import BindPlan
from fumehood.workspace.git_guard import _is_mounted

GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
SECRETS = (".env", "app/.env", ".ssh/id", "deploy/.aws/credentials")


def git(folder, *arguments):
    command = [*GIT, "-c", "protocol.file.allow=always", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def repository(folder):
    write(folder, {"code.py": "old\n", ".gitignore": ".env\n.ssh\ndeploy\napp*\n"})
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory, backend):
    project = repository(tmp_path_factory.mktemp("project"))
    git(project, "submodule", "add", repository(tmp_path_factory.mktemp("library")), "lib/sub")
    git(project, "commit", "-m", "Second")
    git(project, "remote", "add", "origin", "https://canary@example.com/project")
    git(project, "config", "core.hooksPath", ".husky")
    git(project, "config", "include.path", "../team.gitconfig")
    write(project, dict.fromkeys(SECRETS, "canary") | {"check.sh": "", "team.gitconfig": ""})
    (project / ".git/hooks/pre-push").symlink_to("../../check.sh")
    with open(project / ".git/logs/HEAD", "a") as log:
        log.write(f"{'0' * 40} {'0' * 40} a <a> 1 +0000\tclone: https://canary@example.com/\n")
    return project


@pytest.fixture(scope="module")
def direct(rich_options, project):
    with fumehood.Sandbox(**rich_options, workspace=project, workspace_mode="direct") as box:
        yield box


def test_edits_and_commits_reach_the_folder_at_once(direct, project):
    commit = f"echo new >code.py; echo >added; git add added && {' '.join(GIT)} commit -am Inside"
    result = direct.exec(commit)
    assert result.ok, result.stderr
    assert (project / "code.py").read_text() == "new\n"
    assert (project / "added").stat().st_uid == os.geteuid()
    assert git(project, "log", "-1", "--format=%s") == "Inside\n"
    assert git(project / "lib/sub", "status", "--short") == ""


@pytest.mark.parametrize(
    "change",
    [
        "echo /elsewhere >.git/objects/info/alternates",
        "cp code.py .git/new && mv .git/new .git/config",
        "touch .git/hooks/pre-commit",
        "mv .git/hooks .git/aside",
        "mv .git aside",
        "echo ../aside >.git/commondir",
        "rm .git/commondir",
        "touch .git/modules/lib/sub/hooks/pre-commit",
        "echo x >>.git/modules/lib/sub/config",
        "echo ../aside >.git/modules/lib/sub/commondir",
        "mv .git/modules .git/aside",
        "mv .git/modules/lib .git/modules/aside",
        "echo x >lib/sub/.git",
        "mv lib aside",
        "touch .husky/pre-commit",
        "echo x >team.gitconfig",
        "echo x >check.sh",
    ],
)
def test_what_the_hosts_git_would_run_cannot_be_changed(direct, change):
    result = direct.exec(change)
    assert re.search("Read-only|busy|Permission denied", result.stderr)
    assert direct.exec("touch .git/other lib/sub/other && rm .git/other lib/sub/other").ok


def test_the_hosts_config_stays_as_it_is(direct, project):
    before = (project / ".git/config").read_bytes()
    direct.exec("git config core.pager x; echo '# x' >>.git/config")
    assert (project / ".git/config").read_bytes() == before


def assert_withheld(box, project):
    for name in SECRETS:
        result = box.exec(f"cat {name} || chmod 600 {name} || echo x >{name} || rm -f {name}")
        assert not result.ok
        assert (project / name).read_text() == "canary"
        with pytest.raises(PermissionError):
            box.files.read(name)
    assert box.exec("grep -rs canary .; grep -c example.com/project .git/config").stdout == "1\n"


def test_withheld_files_are_unreadable_and_unchangeable(direct, project):
    assert_withheld(direct, project)
    assert not direct.exec("mv .env x || ln .env x || mv deploy x || mv deploy/.aws x").ok


def test_what_is_withheld_is_reported(direct):
    assert {item.path for item in direct.withheld} == {
        *(".env", "app/.env", ".ssh", "deploy/.aws/credentials", ".git/config", ".git/logs/HEAD")
    }


def test_a_withheld_file_stays_covered_when_its_folder_moves(direct):
    result = direct.exec("mv app app2; sleep 0.1; cat app2/.env; echo app2/.e*; mv app2 app")
    assert result.stdout == "app2/.env\n"


def test_readonly_changes_nothing_and_withholds_too(options, project):
    with fumehood.Sandbox(**options, workspace=project, workspace_mode="readonly") as box:
        assert box.files.read("code.py") == (project / "code.py").read_bytes()
        assert "Read-only" in box.exec("touch new").stderr
        assert box.exec(fumehood.Script("open('/tmp/new', 'w')")).ok
        assert_withheld(box, project)


def test_a_secret_can_be_let_in(options, project):
    bound = {"workspace": project, "workspace_mode": "readonly", "withhold": ["!.env"]}
    assert fumehood.run("cat .env", language="bash", **options, **bound).stdout == "canary"


@pytest.mark.backends("native")
def test_the_last_sandbox_to_end_leaves_the_repository_as_it_was(options, tmp_path):
    write(repository(tmp_path), {".env": "canary"})
    before = set(tmp_path.rglob("*")), set(home.state_folder().glob("covers-*/*"))
    bound = {**options, "workspace": tmp_path, "workspace_mode": "direct"}
    with fumehood.Sandbox(**bound) as second:
        assert fumehood.run("pass", **bound).ok
        assert not second.exec("echo ../aside >.git/commondir").ok
    assert set(tmp_path.rglob("*")) == before[0]
    ours = [path for path in home.state_folder().glob("covers-*/*") if path not in before[1]]
    assert ours == []


@pytest.mark.backends("native", "docker", "gvisor", "runsc")
def test_a_killed_owner_leaves_the_repository_as_it_was(options, tmp_path):
    root = repository(tmp_path / "a project")
    before, bound = set(root.rglob("*")), {**options, "workspace": str(root)}
    owner = python_process(f"""
        import fumehood
        box = fumehood.Sandbox(**{bound}, workspace_mode="direct")
        box.spawn("while :; do echo ../aside > .git/commondir; done")
        print(flush=True)
        input()
    """)
    with owner:
        owner.stdout.readline()
        assert _is_mounted(str(root.resolve() / ".git/commondir"))
        owner.kill()
    eventually(lambda: set(root.rglob("*")) == before, 60)
    assert not _is_mounted(str(root.resolve() / ".git/commondir"))


@pytest.mark.backends("native")
def test_hundreds_of_withheld_files_are_covered_and_too_many_are_refused(options, tmp_path):
    bound = {**options, "workspace": tmp_path, "workspace_mode": "direct"}
    write(tmp_path, {f"{number}.key": "canary" for number in range(400)})
    result = fumehood.run("cat *.key", language="bash", **bound)
    assert (result.stdout, result.stderr.count("Permission denied")) == ("", 400)
    write(tmp_path, {f"{number}.env": "canary" for number in range(101)})
    with pytest.raises(fumehood.ConfigError, match="over 500 mounts"):
        fumehood.run("pass", **bound)


@pytest.mark.backends("native")
def test_a_file_that_the_host_replaces_is_no_longer_covered_and_protections_says_so(
    options, tmp_path
):
    write(tmp_path, {".env": "old", "draft": "new"})
    with fumehood.Sandbox(**options, workspace=tmp_path, workspace_mode="readonly") as box:
        (tmp_path / "draft").replace(tmp_path / ".env")
        assert box.exec("cat .env").stdout == "new"
        assert "replaces later" in box.protections["mounts"].by


async def test_a_cancelled_start_leaves_the_repository_as_it_was(tmp_path, monkeypatch):
    commondir = repository(tmp_path) / ".git/commondir"
    cancelled = threading.Event()
    monkeypatch.setattr(BindPlan, "_add_inner_mounts", lambda plan: cancelled.wait(30))
    box = fumehood.AsyncSandbox(workspace=tmp_path, workspace_mode="direct")
    starting = asyncio.ensure_future(box.start())
    await asyncio.to_thread(eventually, commondir.exists)
    starting.cancel()
    await asyncio.wait([starting])
    cancelled.set()
    await asyncio.to_thread(eventually, lambda: not commondir.exists())


def test_hooks_behind_a_link_are_refused(tmp_path):
    hooks = repository(tmp_path) / ".git/hooks"
    hooks.rename(tmp_path / "hooks")
    hooks.symlink_to("../hooks")
    with pytest.raises(fumehood.ConfigError, match="link that the code could replace"):
        fumehood.Sandbox(workspace=tmp_path, workspace_mode="direct")


@pytest.mark.backends("native")
@pytest.mark.parametrize("part", ["project/web", "linked"])
def test_hooks_of_a_repository_elsewhere_are_guarded(options, tmp_path, part):
    files = dict.fromkeys(["h/pre-push", "script", "monitor", "plain"], b"")
    project = workspaces.repository(tmp_path / "project", {"a": b""})
    workspaces.git(project, "worktree", "add", "-q", tmp_path / "linked")
    root = workspaces.make(tmp_path / part, files)
    workspaces.git(project, "config", "core.hooksPath", "h" if part == "linked" else "web/h")
    workspaces.git(project, "config", "core.fsmonitor", root / "monitor")
    (project / ".git/hooks/pre-commit").symlink_to(root / "script")
    with fumehood.Sandbox(workspace=root, workspace_mode="direct", **options) as box:
        assert [name for name in files if box.exec(f"echo new > {name}").ok] == ["plain"]


@pytest.mark.backends("native")
@pytest.mark.parametrize(("target", "cause"), [("link", "could replace"), ("gone", "is missing")])
def test_a_hook_whose_script_the_code_could_supply_is_refused(options, tmp_path, target, cause):
    root = workspaces.repository(tmp_path, {"script": b"", "link": workspaces.Link("script")})
    (root / ".git/hooks/pre-commit").symlink_to(f"../../{target}")
    with pytest.raises(fumehood.ConfigError, match=cause):
        fumehood.Sandbox(workspace=root, workspace_mode="direct", **options).start()
