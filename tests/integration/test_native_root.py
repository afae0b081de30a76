"""A root with users on the native back end: its layers, its accounts, and real package managers."""

# ruff: noqa: F811 - fixtures are imported

import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest
from image_archives import archive
from other_user import as_nobody, installed, needs_root, with_subordinate_ids  # noqa: F401
from package_servers import PUBLIC, add_deb, serving_index
from support import python_output

import fumehood
from fumehood import Sandbox
from fumehood.backends.native import folders, garbage, host_system
from fumehood.backends.native.stack import _find_user
from fumehood.firewall import presets
from fumehood.storage import collection
from fumehood.storage.kinds import BASES, CAPTURES

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning"),
]
on_debian = pytest.mark.skipif(not os.path.exists(host_system.DATABASE), reason="needs dpkg")
STAT = """import os, sys
for it in map(os.stat, sys.argv[1:]): print(it.st_uid, oct(it.st_mode), it.st_nlink)"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with tarfile.open(fileobj=(layer := BytesIO()), mode="w") as tar:
        for name, uid, mode in (("srv/own", 33, 0o640), ("root/key", 0, 0o600)):
            (info := tarfile.TarInfo(name)).uid, info.mode = uid, mode
            tar.addfile(info, BytesIO())
        (link := tarfile.TarInfo("srv/again")).type, link.linkname = tarfile.LNKTYPE, "srv/own"
        tar.addfile(link)
    entries = {
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\nweb:x:33:34::/srv:/bin/sh\n",
        "etc/group": b"root:x:0:\nextra:x:35:web\n",
        "workspace/app/code": b"code",
        "tmp/left": b"left",
    }
    path = tmp_path_factory.mktemp("image") / "image.tar"
    return archive(path, entries, layer.getvalue(), WorkingDir="/workspace/app", Env=["A=1"])


def run(box, code, *args):
    result = box.exec(fumehood.Script(code, args=args))
    return result.stdout + result.stderr


@needs_root
def test_root_in_an_image_is_as_under_docker_run(image):
    look = "import os; print(os.getuid(), os.getcwd(), *map(os.getenv, ('HOME', 'A')), end=' ')"
    look += "; print(open('code').read(), open('/tmp/left').read()); open('/root/key', 'w')"
    with Sandbox(backend="native", image=image, user="root", readonly_root=False) as box:
        assert run(box, look) == "0 /workspace/app /root 1 code left\n"
        assert run(box, STAT, "/srv/own", "/root/key") == "33 0o100640 2\n0 0o100600 1\n"


@needs_root
def test_another_user_and_a_capability_on_a_read_only_root(image):
    look = "import os; print(os.getuid(), os.getgid(), os.getgroups()); open('/srv/own').read()"
    with Sandbox(backend="native", image=image, user="web") as box:
        assert run(box, look) == "33 34 [35]\n"
        assert "Permission denied" in run(box, "open('/root/key')")
        assert "Read-only file system" in run(box, "open('/srv/own', 'w')")
    with Sandbox(backend="native", image=image, user="web", capabilities=["DAC_OVERRIDE"]) as box:
        assert run(box, "open('/root/key')") == ""
    for wrong, words in (({"user": "nemo"}, "no user 'nemo'"), ({"capabilities": "BPF"}, "BPF")):
        with pytest.raises(fumehood.ConfigError, match=words):
            Sandbox(backend="native", image=image, **wrong)


@needs_root
def test_snapshots_share_what_has_not_changed_and_leave_nothing(image):
    def captures():
        return sorted(CAPTURES.folder.glob("*"), key=os.path.getmtime)

    settings = {"backend": "native", "image": image, "user": "root", "readonly_root": False}
    before = captures()
    with Sandbox(**settings) as box:
        run(box, "open('/srv/large', 'w').write('1' * 99999); open('/srv/small', 'w').write('1')")
        first = box.snapshot()
        run(box, "import shutil; open('/srv/small', 'w').write('2'); shutil.rmtree('/root')")
        second = box.snapshot()
    newest = captures()[-1] / "files/root/srv"
    assert [(newest / it).stat().st_nlink for it in ("large", "small")] == [2, 1]
    look = "import os; print(open('/srv/small').read(), os.path.exists('/root/key'))"
    for snapshot, expected in ((first, "1 True\n"), (second, "2 False\n")):
        with Sandbox(**settings, snapshot=snapshot) as box:
            snapshot.delete()
            assert run(box, look) == expected
    assert captures() == before


def test_a_later_snapshot_has_what_was_written_through_memory():
    with Sandbox(backend="native", user="root", readonly_root=False) as box:
        box.run("import mmap; file = open('/etc/data', 'w+b'); file.truncate(1)")
        box.run("memory = mmap.mmap(file.fileno(), 1)")
        for digit in "12":
            assert box.run(f"memory[:] = b'{digit}'").ok
            with box.fork() as fork:
                assert fork.exec("cat /etc/data").stdout == digit


def test_a_root_whose_workspace_link_was_replaced_still_starts(tmp_path):
    with Sandbox.open("replaced-link", backend="native", sudo=True, workspace=tmp_path) as box:
        try:
            assert box.exec("echo work > new; sudo rm /workspace && sudo touch /workspace").ok
            box.stop()
            box.start()
            assert box.exec("cat /workspace/new").stdout == "work\n"
        finally:
            box.destroy()


def test_an_images_workspace_that_does_not_fit_names_disk(tmp_path):
    image = archive(tmp_path / "image.tar", {"workspace/large": bytes(17 << 20)})
    with pytest.raises(fumehood.BackendUnavailable, match="do not fit; raise `disk`"):
        Sandbox(backend="native", image=image, sudo=True, disk="16m").start()


def test_a_snapshot_says_what_keeps_its_root_out():
    with Sandbox(backend="native", sudo=True) as box:
        assert box.exec(f"sudo mkdir -p /etc/deep{'/d' * 200}").ok
        with pytest.raises(fumehood.BackendUnavailable, match=r"200 deep .* remove that folder"):
            box.snapshot()
        assert box.exec("sudo rm -r /etc/deep").ok
        snapshot = box.snapshot()
    with pytest.warns(UserWarning, match="left out; they need sudo=True, as when"):
        Sandbox(backend="native", snapshot=snapshot).start().close()
    snapshot.delete()


@needs_root
def test_sandboxes_from_one_snapshot_copy_nothing_and_share_nothing_that_they_write(image):
    settings = {"backend": "native", "image": image, "user": "root", "readonly_root": False}
    with Sandbox(**settings) as box:
        run(box, "open('/srv/large', 'w').write('1' * (8 << 20)); open('/srv/own', 'w').write('1')")
        snapshot = box.snapshot()
    for _ in range(4):  # The later ones are spares.
        with Sandbox(**settings, snapshot=snapshot) as box:
            assert run(box, "print(open('/srv/own').read(), open('/srv/own', 'a').write('2'))") == (
                "1 1\n"
            )
            assert box.stats().disk < 1 << 20
    snapshot.delete()
    assert not (CAPTURES.folder / snapshot.id.removeprefix("snap-")).exists()


def test_no_spare_is_used_whose_base_has_been_removed(image):
    def look():
        with Sandbox(backend="native", image=image, user="root", readonly_root=False) as box:
            return run(box, "print(open('/root/key').read() or 'there')")

    assert [look() for _ in range(3)] == ["there\n"] * 3
    used = max(BASES.folder.glob("*"), key=os.path.getmtime)
    os.utime(used, (0, 0))
    assert used in [it.path for it in collection.collect(remove=garbage.remove_folder)]
    assert look() == "there\n"


def test_a_root_that_has_lost_a_layer_does_not_pass_for_whole(tmp_path):
    from fumehood.backends.native.stack import Stack
    from fumehood.options import resolve

    stack = Stack(resolve({"sudo": True}), None, "/home/sandbox")
    stack.keep_in(tmp_path / "root")
    origin = tmp_path / "root/origin"
    origin.write_text(origin.read_text().replace('"capture": null', '"capture": "lost"'))
    with pytest.raises(fumehood.BackendUnavailable, match="a layer of it is gone"):
        stack.keep_in(tmp_path / "root")


def test_our_sudo_takes_the_place_of_the_real_one():
    with Sandbox(backend="native", sudo=True) as box:
        assert box.exec("sudo cp --remove-destination /bin/false /usr/bin/sudo").ok
        assert not box.exec("/usr/bin/sudo true").ok
        with box.fork() as fork:
            assert fork.exec("/usr/bin/sudo id -u").stdout == "0\n"


def test_sudo_runs_nothing_in_another_folder_than_was_asked_for():
    with Sandbox(backend="native", sudo=True) as box:
        result = box.exec("sudo -D /etc pwd; sudo -D /missing pwd")
    assert (result.stdout, result.exit_code) == ("/etc\n", 1)
    assert "cannot enter /missing" in result.stderr


def test_a_prune_of_all_images_takes_the_bases_that_are_not_in_use(image, tmp_path, monkeypatch):
    def bases_after_a_prune():
        subprocess.run([sys.executable, "-m", "fumehood", "image", "prune", "--all"], check=True)
        return len(list(BASES.folder.glob("*")))

    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    with Sandbox(backend="native", image=image, user="root", spares=0):
        assert bases_after_a_prune() == 1
    assert bases_after_a_prune() == 0


def test_a_hostile_layer_is_copied_within_its_room_and_through_no_link(tmp_path):
    for name in ("source", "copy", "again", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside/canary").write_text("secret")
    (tmp_path / "source/link").symlink_to(tmp_path / "outside")
    with open(tmp_path / "source/sparse", "wb") as file:
        file.seek(1 << 34)
        file.write(b"end")
    folders.Copier(1 << 20).copy(str(tmp_path / "source"), str(tmp_path / "copy"))
    assert (tmp_path / "copy/link").is_symlink()
    assert (tmp_path / "copy/sparse").stat().st_size == (1 << 34) + 3
    (tmp_path / "source/dense").write_bytes(bytes(2 << 20))
    with pytest.raises(OSError, match="No space"):
        folders.Copier(1 << 20).copy(str(tmp_path / "source"), str(tmp_path / "again"))


@needs_root
@on_debian
def test_root_gets_nothing_private_of_the_hosts_system(tmp_path, monkeypatch):
    """The canaries lie in a mount namespace of the test's own, where the base must be made."""
    monkeypatch.setenv("FUMEHOOD_HOME", str(tmp_path))
    code = """if 1:
        import fumehood
        with fumehood.Sandbox(backend="native", sudo=True) as box:
            print(box.exec("sudo cat /usr/local/share/* /usr/local/src/* /etc/issue").stdout)
            print(box.exec("sudo cat /etc/issue.net").ok)
    """
    script = """
        for folder in share src; do mount -t tmpfs -o mode=755 none /usr/local/$folder; done
        echo public >/usr/local/share/public
        echo canary | tee /usr/local/share/private >/usr/local/src/beside
        chmod 600 /usr/local/share/private
        mount --bind /usr/local/src/beside /etc/issue
        exec "$0" -c "$1"
    """
    argv = ["unshare", "--mount", "sh", "-ec", script, sys.executable, code]
    assert subprocess.check_output(argv, text=True).split() == ["public", "True"]


@on_debian
def test_apt_installs_and_a_change_of_the_hosts_packages_stops_the_sandbox(tmp_path, monkeypatch):
    from fumehood.backends.native.stack import Stack
    from fumehood.options import resolve

    with serving_index(tmp_path) as server:
        add_deb(server, "own")
        source = f"deb [trusted=yes] https://{PUBLIC}:{server.port}/own ./\n"
        (tmp_path / "sources.list").write_text(source)
        monkeypatch.setattr(presets, "APT_FOLDER", str(tmp_path))
        with Sandbox(backend="native", sudo=True, allow=["@apt"], **server.settings) as box:
            box.exec(
                "sudo rm /etc/apt/sources.list.d/*; sudo tee /etc/apt/sources.list", stdin=source
            )
            assert box.exec("sudo rm /usr/bin/sudo").ok
            result = box.exec("sudo apt-get update && sudo apt-get install -y own", timeout=200)
            assert box.exec("cat /opt/own").stdout == "own", result
            assert box.exec("/usr/bin/sudo true").ok

    def start():
        Stack(resolve({"sudo": True}), None, "/home/sandbox").keep_in(tmp_path / "root")

    def as_if_upgraded():
        origin = tmp_path / "root/origin"
        origin.write_text(origin.read_text().replace("host:", "host:old"))

    start()
    as_if_upgraded()
    start()
    Path(database := f"{tmp_path}/root/volume/upper/root{host_system.DATABASE}").parent.mkdir(
        parents=True
    )
    Path(database).touch()
    start()
    as_if_upgraded()
    with pytest.raises(fumehood.BackendUnavailable, match=r"packages have changed.*`mv "):
        start()


@on_debian
@pytest.mark.parametrize("mode", ["review", "direct"])
def test_a_package_with_a_setuid_file_installs_beside_a_workspace(mode, tmp_path):
    script = r"""
        mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
        printf '%s: %s\n' Package own Version 1 Architecture all Maintainer - Description - \
            >DEBIAN/control
        printf '#!/bin/sh -e\ninstall -d -m 2775 /var/lib/own\n' >DEBIAN/postinst
        chmod 755 DEBIAN/postinst
        tar czf ../control.tar.gz -C DEBIAN .
        printf '#!/bin/sh\necho ran\n' >usr/bin/own
        tar czf ../data.tar.gz --mode 4755 --owner 0 --group 0 ./usr/bin/own
        cd ..; echo 2.0 >debian-binary; ar rc own.deb debian-binary control.tar.gz data.tar.gz
        sudo apt-get install -y ./own.deb >&2
        own; stat -c %a /usr/bin/own /var/lib/own
    """
    with Sandbox(backend="native", profile="dev", workspace=tmp_path, workspace_mode=mode) as box:
        result = box.exec(["sh", "-ec", script], timeout=110)
    modes = {"review": ["4755", "2775"], "direct": ["755", "775"]}
    assert result.stdout.split() == ["ran", *modes[mode]], result


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("has_range", [False, True], ids=["one id", "subordinate ids"])
def test_an_ordinary_account(as_nobody, has_range):
    output = python_output(
        """
        import warnings, fumehood
        warnings.simplefilter("ignore")
        change = "mkdir -m 700 /srv/d; echo kept >/srv/d/f; chown -R 42 /srv/d; rm /usr/bin/tac"
        with fumehood.Sandbox.open("mine", sudo=True) as box:
            print("not real" in box.protections["privileges"].by)
            print(box.exec(f"id -u; sudo id -u; sudo sh -ec '{change}'").stdout, end="")
            box.stop()
        with fumehood.Sandbox.open("mine") as box:
            box.snapshot().delete()
            box.exec("sudo chmod 0 /srv/d/f /srv/d")  # Now not even their owner can read them.
            snapshot = box.snapshot()
            box.destroy()
        with fumehood.Sandbox(sudo=True, snapshot=snapshot, pids=16, disk="64m") as box:
            print(box.exec("sudo cat /srv/d/f; sudo stat -c %u /srv/d; ls /usr/bin/tac").stdout)
            hidden = "for n in $(seq 10 99); do eval exec $n\\\\>/opt/$n; rm /opt/$n;"
            hidden += " head -c 4M /dev/zero >&$n; done; sleep 20"
            print(box.exec(["sudo", "bash", "-c", hidden]).limit)
            # Slowly, so that each has its own uid, and so its own count, before the next comes.
            crowd = "for n in $(seq 45); do setpriv --reuid $n sleep 99 & sleep 0.1; done"
            print("fork" in box.exec(["sudo", "sh", "-c", crowd]).stderr)
        snapshot.delete()
        """,
        **with_subordinate_ids(as_nobody) if has_range else as_nobody,
    )
    owner = "42" if has_range else "0"
    assert output.split() == [str(not has_range), "1000", "0", "kept", owner, "disk", "True"]
    state = as_nobody["cwd"] / ".local/state/fumehood"
    assert [*state.glob("layers-v1/captures/*"), *state.glob("native-storage-v1/*")] == []


@needs_root
@pytest.mark.slow
def test_an_ordinary_accounts_root_drops_setuid_bits_beside_a_mount(as_nobody):
    output = python_output(
        """
        import os, tempfile, warnings, fumehood
        warnings.simplefilter("ignore")
        with tempfile.TemporaryDirectory() as out:
            with fumehood.Sandbox(sudo=True, mounts=[f"{out}:/out:rw"]) as box:
                box.exec("touch /out/it; sudo chmod 6751 /out/it")
                print(box.exec("sleep 99", timeout=1).status, box.exec("true").ok)
            print(oct(os.stat(f"{out}/it").st_mode))
        """,
        **as_nobody,
    )
    assert output == "timeout True\n0o100751\n"


def test_a_user_is_found_in_hostile_account_tables():
    passwd = f"big:x:{'0' * 9}{'9' * 10}:1::/:\nme:x:7:8::/home/me:\n"
    group = f"long:x:{'9' * 5000}:me\nstaff:x:50:me\nfar:x:70000:me\n"
    assert _find_user("me", passwd, group) == ("me", 7, 8, [50], "/home/me")
    assert _find_user("9", passwd, group) == ("9", 9, 9, [], "/")
    for wanted in ("big", "me:long", "me:far", "70000"):
        with pytest.raises(fumehood.ConfigError, match="has no user"):
            _find_user(wanted, passwd, group)
