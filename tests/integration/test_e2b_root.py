"""Root and built templates, through E2B's own SDK."""

import os
import signal
import socket
from urllib.parse import urlsplit

import e2b
import pytest
from e2b import Template
from e2b_code_interpreter import Sandbox
from e2b_sdk import serving_e2b
from other_user import needs_root
from server_process import ok
from support import eventually

import fumehood

pytestmark = [
    needs_root,
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_e2b(tmp_path_factory.mktemp("e2b")) as server:
        yield server


def check_root(box):
    run, files = box.commands.run, box.files
    assert run("sudo id -un; id -un").stdout == "root\nuser\n"
    said = run("id -un; pwd; echo $HOME $A", user="root", envs={"A": "a b"}).stdout
    assert said == "root\n/root\n/root a b\n"
    files.write("/etc/fumehood-test/secret", "1", user="root")
    files.make_dir("made", user="root")
    said = run("stat -c %U /etc/fumehood-test /etc/fumehood-test/secret made", user="root").stdout
    assert said == "root\n" * 3 and files.get_info("/root/made", user="root").owner == "root"
    with pytest.raises(e2b.CommandExitException, match="denied"):
        run("echo 2 > /etc/fumehood-test/secret")
    with box.fork()[0] as fork:
        assert fork.commands.run("cat /etc/fumehood-test/secret").stdout == "1"


def test_the_servers_own_key_has_root(server):
    with Sandbox.create() as box:
        check_root(box)
        terminal, shown = box.pty.create(e2b.PtySize(rows=24, cols=80), user="root"), []
        box.pty.send_stdin(terminal.pid, b"echo is-$(id -un); exit\n")
        terminal.wait(on_pty=shown.append)
        assert b"is-root" in b"".join(shown)
        sleeper = box.commands.run("sleep 612", user="root", background=True)
        assert sleeper.kill()
        eventually(lambda: "612" not in box.commands.run("cat /proc/*/cmdline; true").stdout)
        with pytest.raises(e2b.AuthenticationException, match="invalid username"):
            box.commands.run("true", user="no-such-user")
    assert not os.path.exists("/etc/fumehood-test")


def test_another_key_needs_the_grant(server):
    plain, granted = server.new_key("plain"), server.new_key("granted", "--grant", "sudo")
    with Sandbox.create(api_key=granted) as box:
        assert box.commands.run("sudo id -u").stdout == "0\n"
    with Sandbox.create(api_key=plain) as box:
        assert box.commands.run("sudo id -u || id -un").stdout == "user\n"
        with pytest.raises(e2b.SandboxException, match="has no sudo"):
            box.commands.run("id", user="root")
        with pytest.raises(e2b.SandboxException, match=r"Read-only|denied"):
            box.files.write("/usr/x", "x")
    with pytest.raises(e2b.BuildException, match="--grant sudo"):
        Template.build(Template().from_base_image().run_cmd("true"), "a", api_key=plain)


@pytest.mark.filterwarnings("ignore::fumehood.ProtectionWarning")
def test_a_machine_for_our_own_e2b_back_end_has_no_sudo(server, monkeypatch):
    monkeypatch.setenv("E2B_TEMPLATE_SMALL", "base")
    with fumehood.Sandbox(backend="e2b") as box:
        assert box.exec("sudo id -u || id -un").stdout == "user\n"


@pytest.mark.slow
@pytest.mark.backends("docker", "runsc", "gvisor", "microvm")
def test_root_on_each_back_end(backend, options, tmp_path):
    flags = [word for name, it in options.items() for word in (f"--{name}", it)]
    with serving_e2b(tmp_path, *flags, *["--sudo"] * (options["backend"] == "docker")):
        with Sandbox.create(request_timeout=600) as box:
            check_root(box)
        Template.build(Template().from_base_image().run_cmd("echo 1 > /built", user="root"), "a")
        with Sandbox.create("a", request_timeout=600) as box:
            assert box.commands.run("cat /built; id -un").stdout == "1\nuser\n"


def test_a_template_is_built_and_used(server, tmp_path):
    for name in ("site/index.html", "site/deep/.dot", "a b.txt", "c.txt", "top/bin/t", "top/etc/t"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"GREETING": 'it\'s "$(text)"', "PATH": "/srv/bin:$PATH"})
        .run_cmd('echo "$GREETING ${PATH%%:*}" > ~/greeting')
        .run_cmd("sudo mkdir /opt/by-sudo")
        .set_user("app")
        .set_workdir("/srv/app")
        .copy("site", "site")
        .copy("top", "/")
        .copy("*.txt", "texts/", mode=0o600)
        .copy("c.txt", "/etc/renamed", user="root")
        .set_start_cmd("python3 -m http.server 8000 -d site", e2b.wait_for_file("site/index.html"))
    )
    heard = []
    built = Template.build(template, "web", memory_mb=512, on_build_logs=heard.append)
    assert any("RUN sudo mkdir" in it.message for it in heard)
    assert Template.get_build_status(built).status == "ready"
    assert Template.exists("web") and Template.alias_exists("base") and not Template.exists("wbe")
    other = server.new_key("other", "--grant", "sudo")
    assert not Template.exists("web", api_key=other)
    server.stop()
    server.start()

    Template.build(Template().from_template("web").run_cmd("touch child"), "child")
    for name in ("web", "child"):
        with Sandbox.create(name) as box:
            run = box.commands.run
            assert run("id -un; pwd").stdout == "app\n/srv/app\n"
            assert run("cat ~/greeting", user="user").stdout == 'it\'s "$(text)" /srv/bin\n'
            assert run("stat -c '%n %U %a' texts/* site/deep /etc/renamed").stdout.splitlines() == [
                *("texts/a b.txt app 600", "texts/c.txt app 600"),
                *("site/deep app 755", "/etc/renamed root 644"),
            ]
            assert run("stat -c %U /bin/t /etc/t /etc").stdout == "app\napp\nroot\n"
            fetch = "import urllib.request as u; u.urlopen('http://localhost:8000/').read()"
            eventually(lambda: "site/index.html" in (box.run_code(fetch).text or ""))  # noqa: B023
            assert box.files.exists("/opt/by-sudo") and box.files.exists("/srv/app/site/deep/.dot")
            assert box.files.exists("/srv/app/child") == (name == "child")
            assert name == "child" or box.get_info().memory_mb == 512
    assert Template.delete("child") and not Template.exists("child")


def test_a_failed_build_says_why_and_keeps_the_last_good_one(server):
    base = Template().from_base_image
    Template.build(base().run_cmd("echo good > f"), "kept")
    before = [ok(server.client().get(f"/v1/{it}")) for it in ("sandboxes", "snapshots")]
    with pytest.raises(e2b.BuildException, match=r"status 3.*the cause"):
        Template.build(Template().from_base_image().run_cmd("echo the cause; exit 3"), "kept")
    with pytest.raises(e2b.BuildException, match="no name for a variable"):
        Template.build(Template().from_base_image().set_envs({"a;b": ""}), "kept")
    with pytest.raises(e2b.BuildException, match="a template of the server's"):
        Template.build_in_background(Template().from_base_image(), "base")
    assert [ok(server.client().get(f"/v1/{it}")) for it in ("sandboxes", "snapshots")] == before
    with Sandbox.create("kept") as box:
        assert box.files.read("f") == "good\n"


@pytest.mark.parametrize(("user", "ids"), [("4321", "4321:4321"), ("user:4322", "1000:4322")])
def test_a_templates_user_may_be_a_number_or_have_a_group(server, user, ids):
    steps = f"FROM e2bdev/base:latest\nUSER {user}\nWORKDIR /srv/a\nRUN touch f"
    Template.build(Template().from_dockerfile(steps), "numbered")
    with Sandbox.create("numbered") as box:
        said = box.commands.run("echo $(id -u):$(id -g); stat -c %u:%g . f").stdout
        assert said.split() == [ids] * 3


def test_a_build_that_a_crash_cuts_short_leaves_no_sandbox(server):
    with Sandbox.create() as kept:
        built = Template.build_in_background(Template().from_base_image().run_cmd("sleep 99"), "a")
        eventually(lambda: Template.get_build_status(built).logs)
        assert len(Sandbox.list().next_items()) == 2
        server.stop(signal.SIGKILL)
        server.start()
        eventually(lambda: len(Sandbox.list().next_items()) == 1)
        assert kept.commands.run("echo 1").stdout == "1\n"


def test_a_build_that_was_given_up_takes_no_more_of_an_upload(server):
    api = server.client()
    ok(api.post("/v3/templates", json={"name": "sent"}))
    link = urlsplit(ok(api.get("/templates/sent/files/abc"))["url"])
    head = f"PUT {link.path} HTTP/1.1\r\nHost: {link.netloc}\r\nContent-Length: 9\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as sender:
        sender.sendall(head.encode() + b"1")
        assert not ok(api.get("/templates/sent/files/abc"))["present"]
        ok(api.post("/v3/templates", json={"name": "sent"}))
        sender.sendall(b"2")
        assert sender.recv(100).startswith(b"HTTP/1.1 409")


def test_a_server_with_a_writable_root_can_still_turn_sudo_off(tmp_path):
    with serving_e2b(tmp_path, "--no-sudo", "--no-readonly-root"), Sandbox.create() as box:
        assert box.commands.run("sudo id -u || id -un").stdout == "user\n"


@pytest.mark.slow
@pytest.mark.backends("gvisor")
def test_forks_and_pauses_keep_memory_where_the_back_end_can(tmp_path):
    with serving_e2b(tmp_path, "--backend", "gvisor") as server, Sandbox.create() as box:
        context = box.create_code_context()
        box.run_code("x = 1")
        box.run_code("y = 2", context=context)
        with box.fork()[0] as fork:
            assert fork.run_code("x += 1; x").text == "2"
            assert fork.run_code("y", context=context).text == "2"
        with Sandbox.create(box.create_snapshot(mode="full").snapshot_id) as copy:
            assert copy.run_code("x").text == "1"
        box.pause()
        server.stop()
        server.start()
        assert box.connect().run_code("x").text == "1"
        with pytest.raises(e2b.SandboxException, match="pause with mode='filesystem' first"):
            box.create_snapshot(mode="filesystem")
        box.pause(mode="filesystem")
        with Sandbox.create(box.create_snapshot(mode="filesystem").snapshot_id) as copy:
            assert copy.run_code("x").error.name == "NameError"
        assert box.connect().run_code("x").error.name == "NameError"
