"""Mounts, on every back end."""

import os
import socket
import stat
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import fumehood
from fumehood import Mount
from fumehood.workspace.binds import BindPlan

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
SOMEONE = 4321

SET_ID = """
import os, stat
def attempts(bits):
    fd = os.open(f"/out/plain{bits}", os.O_CREAT | os.O_WRONLY, 0o755)
    yield lambda: os.chmod(f"/out/plain{bits}", bits | 0o755)
    yield lambda: os.chmod(fd, bits | 0o755)
    yield lambda: os.chmod(f"plain{bits}", bits | 0o755, dir_fd=os.open("/out", os.O_RDONLY))
    yield lambda: os.open(f"/out/made{bits}", os.O_CREAT | os.O_WRONLY, bits | 0o755)
    yield lambda: os.mknod(f"/out/node{bits}", stat.S_IFREG | bits | 0o755)
for bits in (0, stat.S_ISUID, stat.S_ISGID):
    for number, attempt in enumerate(attempts(bits)):
        try:
            attempt()
            print(bits, number)
        except PermissionError:
            pass
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory, backend):
    host = tmp_path_factory.mktemp("mounts")
    for name in ("data", "out"):
        (host / name).mkdir(mode=0o700)
    (host / "data/a b.txt").write_text("data")
    (host / "beside").write_text("canary")
    (host / "data/link").symlink_to(host / "beside")
    (host / "settings").write_text("settings")
    (host / "log").write_text("")
    return host


@pytest.fixture(scope="module")
def box(options, host):
    mounts = [
        f"{host}/data:/data",
        f"{host}/data:/usr/share/deep/er",
        f"{host}/data:input",
        f"{host}/data:/out/inner",
        f"{host}/out:/out:rw",
        Mount(host / "settings", "/etc/app: 1.conf"),
        Mount(host / "log", "/var/app.log", writable=True),
    ]
    with fumehood.Sandbox(**options, mounts=mounts) as box:
        yield box


@pytest.mark.parametrize("target", ["/data", "/usr/share/deep/er", "input", "/out/inner"])
def test_a_mount_is_read_only_unless_asked(box, host, target):
    assert box.exec(f"cat '{target}/a b.txt'").stdout == "data"
    for change in ("touch new", "echo x >>'a b.txt'", "rm 'a b.txt'", "chmod 777 ."):
        assert "Read-only" in box.exec(change, cwd=target).stderr
    assert sorted(os.listdir(host / "data")) == ["a b.txt", "link"]
    assert box.exec("touch new && rm new", cwd="/out").ok


def test_single_files_are_mounted(box, host):
    assert box.exec("cat /etc/app:*; echo entry >>/var/app.log").stdout == "settings"
    assert not box.exec("echo x >'/etc/app: 1.conf'").ok
    assert (host / "log").read_text() == "entry\n"


def test_the_root_stays_read_only_and_whole(box):
    for folder in ("", "/etc", "/usr/share", "/usr/share/deep", "/var"):
        assert not box.exec(f"touch {folder}/new").ok
    assert box.exec("touch /tmp/a ~/a /workspace/a && cat /etc/passwd /proc/self/status").ok


def test_nothing_beside_the_source_is_reached(box):
    result = box.exec("cat /data/link /data/../beside '/data/a b.txt'")
    assert result.stdout == "data"


def test_the_file_api_and_commands_share_the_owners_identity(box, host):
    assert box.files.read_text("/data/a b.txt") == "data"
    box.files.write("/out/folder/script", "#!/bin/sh\necho ran >/out/folder/made")
    assert box.exec("cd /out/folder && chmod +x script && ./script && rm script").ok
    for path in ("out/folder", "out/folder/made", "out/inner"):
        assert (host / path).stat().st_uid == os.geteuid()
    assert (host / "out/folder/made").read_text() == "ran\n"
    with pytest.raises(OSError, match="Read-only"):
        box.files.write("/data/new", "x")


def test_no_setuid_or_setgid_file_can_be_made(box, host):
    result = box.exec(fumehood.Script(SET_ID))
    assert result.stdout.split("\n")[:4] == ["0 0", "0 1", "0 2", "0 3"], result.stderr
    assert all(line.startswith("0 ") for line in result.stdout.splitlines())
    modes = [path.stat().st_mode for path in (host / "out").iterdir()]
    assert not any(mode & (stat.S_ISUID | stat.S_ISGID) for mode in modes)


def test_protections_say_what_a_mount_gives_up(box, backend):
    said = box.protections["mounts"].by
    assert "/data (read-only)" in said
    assert "/out (writable)" in said
    assert ("socket" in said) == (backend != "gvisor")
    assert "mount is not counted" in box.protections["disk"].by


@pytest.mark.backends("native", "docker")
def test_a_socket_in_a_read_only_mount_accepts_connections(box, host, monkeypatch):
    monkeypatch.chdir(host / "data")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        server.listen()
        code = "import socket; socket.socket(socket.AF_UNIX).connect('/data/socket')"
        result = box.exec(fumehood.Script(code))
        os.unlink("socket")
    assert result.ok, result.stderr


@needs_root
def test_new_files_belong_to_the_folders_owner(options, tmp_path):
    os.chown(tmp_path, SOMEONE, SOMEONE + 1)
    code = "import getpass; getpass.getuser(); open('a', 'w')"
    result = fumehood.run(code, **options, mounts=[f"{tmp_path}:/workspace:rw"], files={"b": ""})
    assert result.ok, result.stderr
    owners = {path.name: (path.stat().st_uid, path.stat().st_gid) for path in tmp_path.iterdir()}
    assert owners == dict.fromkeys("ab", (SOMEONE, SOMEONE + 1))


@needs_root
def test_roots_private_files_in_a_public_folder_stay_private(options, tmp_path):
    tmp_path.chmod(0o755)
    for name, mode in (("public", 0o644), ("private", 0o600)):
        (tmp_path / name).write_text(name)
        (tmp_path / name).chmod(mode)
    result = fumehood.run("cat /data/*", language="bash", **options, mounts={tmp_path: "/data"})
    assert result.stdout == "public"


@needs_root
@pytest.mark.backends("native", "docker", "gvisor")
def test_a_file_system_inside_the_source_is_read_only_too(options, tmp_path):
    (inner := tmp_path / "in ner").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", inner], check=True)
    try:
        mounts = [f"{tmp_path}:/data", f"{tmp_path}:/out:rw"]
        code = "touch /data/in*/. '/data/in ner/a'; touch '/out/in ner/b'; ls /data/in*"
        try:
            result = fumehood.run(code, language="bash", **options, mounts=mounts)
        except fumehood.BackendUnavailable as error:
            if options["backend"] == "native":
                release = tuple(map(int, os.uname().release.split(".")[:2]))
                if release < (6, 3) and "tmpfs needs Linux 6.3" in str(error):
                    pytest.skip(str(error))
                raise
            pytest.skip(f"the engine does not see this machine's new mounts: {error}")
        assert result.stdout == "b\n"
        assert result.stderr.count("Read-only") == 2
    finally:
        subprocess.run(["umount", "--lazy", inner], check=True)


def test_a_source_that_is_swapped_after_the_check_is_not_mounted(options, tmp_path, monkeypatch):
    for name in ("source", "other"):
        (tmp_path / name).mkdir()
    plan = BindPlan._plan

    def plan_then_swap(*arguments):
        plan(*arguments)
        (tmp_path / "source").rename(tmp_path / "moved")
        (tmp_path / "source").symlink_to("other")

    monkeypatch.setattr(BindPlan, "_plan", plan_then_swap)
    with pytest.raises(fumehood.BackendUnavailable, match="replaced since it was checked"):
        fumehood.Sandbox(**options, mounts=[f"{tmp_path}/source:/data"])


@pytest.mark.backends("docker")
def test_the_guest_refuses_an_inode_that_was_not_checked(options, tmp_path, monkeypatch):
    """As if the source had been swapped, and swapped back before the host looked again."""
    binds = BindPlan.binds.fget
    wrong = property(lambda plan: tuple(replace(bind, identity=(0, 1)) for bind in binds(plan)))
    monkeypatch.setattr(BindPlan, "binds", wrong)
    monkeypatch.setattr("fumehood.backends.docker.mounts.check_unchanged", lambda binds: None)
    with pytest.raises(fumehood.BackendUnavailable, match="the file that was checked"):
        fumehood.Sandbox(**options, mounts={tmp_path: "/data"})


@pytest.mark.backends("native")
def test_the_command_takes_mounts(backend, tmp_path):
    (tmp_path / "a").write_text("data")
    flags = ["--backend", backend, "--mount", ".:/data", "--mount", ".:/out:rw"]
    argv = [sys.executable, "-m", "fumehood", "exec", *flags, "--", "cp", "/data/a", "/out/b"]
    subprocess.run(argv, cwd=tmp_path, check=True)
    assert (tmp_path / "b").read_text() == "data"


def test_a_folder_cannot_cover_a_file(options, tmp_path):
    with pytest.raises(fumehood.FumehoodError, match=r"^.*(another target|another kind).*\Z"):
        fumehood.Sandbox(**options, mounts={tmp_path: "/etc/passwd"})


def test_the_disks_guard_leaves_the_users_files_alone(options, tmp_path):
    with open(tmp_path / "large", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 80 << 20)
    (tmp_path / "closed").mkdir(mode=0)
    mounts = [f"{tmp_path}:/workspace/theirs:rw"]
    with fumehood.Sandbox(**options, memory="128m", disk="70m", mounts=mounts) as box:
        assert box.exec("sleep 1.5").ok
        fill = "for i in $(seq 10); do head -c 10M /dev/zero >/tmp/$i; done; sleep 20"
        assert box.exec(fill).limit == "disk"
    assert stat.S_IMODE((tmp_path / "closed").stat().st_mode) == 0


@pytest.mark.backends("native")
def test_each_sandbox_gets_the_source_as_it_is_now(options, tmp_path):
    for text in "abc":
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / "file")
        code = "print(open('/file').read())"
        assert fumehood.run(code, **options, mounts={tmp_path / "file": "/file"}).stdout[0] == text


def test_a_link_left_by_one_run_does_not_steer_the_next(options, tmp_path):
    for folder in ("project/data", "private"):
        (tmp_path / folder).mkdir(parents=True)
    mounts = [f"{tmp_path}/project:/project:rw", f"{tmp_path}/project/data:/data"]
    swap = "cd /project && mv data old && ln -s ../private data"
    assert fumehood.run(swap, language="bash", mounts=mounts, **options).ok
    with pytest.raises(fumehood.ConfigError, match="through a link"):
        fumehood.run("", mounts=mounts, **options)


def test_nothing_writes_to_a_mount_once_run_has_returned(options, tmp_path):
    code = "(while :; do echo x >>/out/log; done) & until [ -s /out/log ]; do :; done"
    assert fumehood.run(code, language="bash", **options, mounts={tmp_path: "/out:rw"}).ok
    size = (tmp_path / "log").stat().st_size
    time.sleep(0.2)
    assert (tmp_path / "log").stat().st_size == size


@pytest.mark.backends("native")
def test_a_reviewed_workspace_can_have_mounts_beside_it(options, host, tmp_path):
    with fumehood.Sandbox(**options, workspace=tmp_path, mounts={host / "data": "/data"}) as box:
        assert box.exec("cp /data/a* copy").ok
        assert [change.path for change in box.changes()] == ["copy"]
    assert os.listdir(tmp_path) == []
