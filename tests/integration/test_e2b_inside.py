"""E2B's own Python SDKs against our server: commands, terminals, files and code."""

import asyncio
import base64
import io
import json
import os
import shutil

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox
from e2b_sdk import envd, serving_e2b
from support import eventually

from fumehood.backends import connect

pytestmark = [
    pytest.mark.backends("native"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_e2b(tmp_path_factory.mktemp("e2b"), "--max-file", "20m") as server:
        yield server


@pytest.fixture(scope="module")
def box(server):
    with Sandbox.create(envs={"GIVEN": "at create"}, timeout=3600) as box:
        yield box


def test_programs_find_what_they_expect(box):
    said = box.commands.run(
        "id -un; id -gn; pwd; echo $HOME $USER; umask; echo $GIVEN $OWN $E2B_SANDBOX_ID",
        envs={"OWN": "own"},
    )
    assert said.stdout.splitlines() == [
        *("user", "user", "/home/user", "/home/user user", "0022"),
        f"at create own {box.sandbox_id}",
    ]
    assert box.commands.run("pwd", cwd="/tmp", user="user").stdout == "/tmp\n"
    with pytest.raises(e2b.InvalidArgumentException, match="does not exist"):
        box.commands.run("pwd", cwd="/nowhere")


def test_a_command_streams_fails_and_times_out(box):
    heard = []
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("echo é; echo no >&2; exit 3", on_stdout=heard.append)
    assert (failed.value.exit_code, failed.value.stderr, heard) == (3, "no\n", ["é\n"])
    assert len(box.commands.run("head -c 5000000 /dev/zero").stdout) == 5_000_000
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.3)
    eventually(lambda: box.commands.list() == [])


def test_a_background_process_outlives_its_stream(box):
    first = box.commands.run("echo early $$; cat", background=True, stdin=True, timeout=0)
    assert next(iter(first))[0] == f"early {first.pid}\n"
    first.disconnect()
    assert [(it.pid, it.args[-1]) for it in box.commands.list()] == [
        (first.pid, "echo early $$; cat")
    ]
    again = box.commands.connect(first.pid)
    box.commands.send_stdin(first.pid, "a")
    again.send_stdin(b"b")
    box.commands.stream_input(first.pid, iter([b"c", "d"]))
    box.commands.close_stdin(first.pid)
    assert again.wait().stdout == "abcd"
    with pytest.raises(e2b.NotFoundException):
        box.commands.connect(first.pid)

    reader = box.commands.run("cat", background=True, stdin=True)
    reader.close_stdin()
    assert reader.wait().exit_code == 0
    sleeper = box.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin=True"):
        sleeper.send_stdin("x")
    assert sleeper.kill() and not box.commands.kill(sleeper.pid)
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert killed.value.exit_code == -1


def test_a_terminal(box):
    first = box.pty.create(e2b.PtySize(rows=24, cols=80), envs={"ABC": "123"}, cwd="/tmp")
    first.disconnect()
    terminal, shown = box.pty.connect(first.pid), []
    box.pty.resize(first.pid, e2b.PtySize(rows=30, cols=100))
    box.pty.send_stdin(first.pid, b"echo $ABC $PWD $(stty size)\n")
    box.pty.stream_input(first.pid, [b"exit", b" 0\n"])
    terminal.wait(on_pty=shown.append)
    assert b"123 /tmp 30 100" in b"".join(shown)
    assert box.pty.kill(box.pty.create(e2b.PtySize(rows=24, cols=80)).pid)


def test_files_are_written_and_read_in_every_way(box):
    files, large = box.files, os.urandom(3 << 20)
    assert files.write("a/b.txt", "héllo").path == "/home/user/a/b.txt"
    assert files.read("~/a/b.txt") == box.commands.run("cat a/b.txt").stdout == "héllo"
    for data, how in ((large, {}), (io.BytesIO(large), {}), (large, {"gzip": True})):
        files.remove("/tmp/large")
        files.write("/tmp/large", data, **how)
        assert files.read("/tmp/large", format="bytes", **how) == large
    assert b"".join(files.read("/tmp/large", format="stream")) == large
    names = ['/tmp/many/a "quoted" é; b', "/tmp/many/empty", "/tmp/many/back\\slash"]
    written = files.write_files([{"path": it, "data": it * ("empty" not in it)} for it in names])
    assert [it.path for it in written] == names
    assert [files.read(it) for it in names] == [names[0], "", names[2]]

    with pytest.raises(e2b.FileNotFoundException):
        files.read("missing")
    with pytest.raises(e2b.InvalidArgumentException):
        files.read("a")
    with pytest.raises(e2b.SandboxException, match="larger than 20m"):
        files.write("a/b.txt", bytes(21 << 20))
    assert [it.name for it in files.list("a")] == ["b.txt"] and files.read("a/b.txt") == "héllo"


def test_entries_have_owners_modes_links_and_metadata(box):
    files = box.files
    assert files.make_dir("tree/inner") and not files.make_dir("tree/inner")
    assert files.write("tree/inner/f", "12345", metadata={"k": "v"}).metadata == {"k": "v"}
    box.commands.run("ln -s inner tree/link; touch tree/$'\\xff'")
    info = files.get_info("tree/inner/f")
    assert (info.size, info.mode, info.permissions) == (5, 0o644, "-rw-r--r--")
    assert (info.owner, info.group, info.metadata) == ("user", "user", {"k": "v"})
    assert [(it.path[16:], it.type.value, it.mode) for it in files.list("tree", depth=2)] == [
        *(("inner", "dir", 0o755), ("inner/f", "file", 0o644)),
        *(("link", "symlink", 0o755), ("?", "file", 0o644)),
    ]
    assert len(files.list("tree")) == 3
    assert files.get_info("tree/link").symlink_target == "/home/user/tree/inner"
    files.write("tree/inner/f", "again")
    assert not files.rename("tree/inner/f", "/tmp/moved/f").metadata
    assert files.exists("/tmp/moved/f") and files.exists("/") and not files.exists("/tmp/moved/f/x")
    with pytest.raises(e2b.FileNotFoundException):
        files.rename("tree/inner/f", "g")
    files.remove("tree")
    assert not files.exists("tree")


def test_a_watcher_has_each_event_as_soon_as_it_has_happened(box):
    box.files.make_dir("watched")
    watcher = box.files.watch_dir("watched", recursive=True, include_entry=True)

    def events():
        return [(it.type.value, it.name) for it in watcher.get_new_events()]

    box.files.write("watched/f", "1")
    first = watcher.get_new_events()
    assert [it.type.value for it in first] == ["create", "chmod", "write"]
    assert first[-1].entry.size == 1
    box.files.write("watched/f", "2")
    assert events() == [("chmod", "f"), ("write", "f")]
    box.commands.run("cd watched; echo >>f; chmod 600 f; mv f g; rm g; mkdir d")
    assert events() == [
        *(("write", "f"), ("chmod", "f"), ("rename", "f")),
        *(("create", "g"), ("remove", "g"), ("create", "d")),
    ]
    box.commands.run("mkdir watched/d/e")
    assert events() == [("create", "d/e")] and events() == []
    watcher.stop()
    with pytest.raises(e2b.FileNotFoundException):
        box.files.watch_dir("missing")


def test_a_signed_url_opens_one_path_in_one_way_for_a_time(box):
    upload, download = box.upload_url("s é.txt"), box.download_url("s é.txt", "user", 600)
    with httpx.Client(trust_env=False, timeout=90) as client:
        assert client.post(upload, files={"file": ("other", b"signed")}).is_success
        assert client.get(download).text == "signed" and not box.files.exists("other")
        expired = box.download_url("s é.txt", use_signature_expiration=-5)
        for wrong in (upload, expired, download.replace("s+", "t+").replace("s%20", "t%20")):
            assert client.get(wrong).status_code == 401
        assert client.get(expired).json()["message"] == "signature is already expired"
        assert client.post(download, content=b"x").status_code == 401


def test_a_port_is_reached_with_the_traffic_token(server, box):
    box.files.write("site/index.html", "served")
    web = box.commands.run("python3 -m http.server 8123 -d site", background=True)
    # Only as a header: the request itself goes to the server's own address.
    client, host = server.client(None), {"Host": box.get_host(8123)}
    token = {"E2B-Traffic-Access-Token": box.traffic_access_token}
    eventually(lambda: client.get("/", headers=host | token).text == "served")
    assert client.get("/", headers=host).status_code == 401
    web.kill()


def test_code_keeps_its_state_in_contexts(box):
    heard = []
    ran = box.run_code("import os; x = 1; print('a', 1); os.getcwd()", on_stdout=heard.append)
    assert (ran.text, "".join(ran.logs.stdout)) == ("/home/user", "a 1\n")
    assert [it.line for it in heard] == ran.logs.stdout
    assert box.run_code("x + 1").execution_count == ran.execution_count + 1
    assert box.run_code("os.getenv('ONCE') + os.getenv('GIVEN')", envs={"ONCE": "1"}).text == (
        "1at create"
    )
    assert box.run_code("os.getenv('ONCE')").results == []
    error = box.run_code("1 / 0").error
    assert error.name == "ZeroDivisionError" and "1 / 0" in error.traceback
    with pytest.raises(e2b.TimeoutException):
        box.run_code("while True: pass", timeout=0.5)
    assert box.run_code("x").text == "1"

    context = box.create_code_context(cwd="/tmp")
    assert box.run_code("x", context=context).error.name == "NameError"
    assert box.run_code("import os; y = os.getcwd(); y", context=context).text == "/tmp"
    assert [it.id for it in box.list_code_contexts()][-1] == context.id
    box.restart_code_context(context)
    assert box.run_code("y", context=context).error.name == "NameError"
    assert box.run_code("import os; os._exit(3)", context=context).error.name == "InterpreterExit"
    box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        box.run_code("1", context=context)

    assert box.run_code("echo $GIVEN", language="bash").logs.stdout == ["at create\n"]
    if shutil.which("node", path="/usr/local/bin:/usr/bin"):
        assert box.run_code("[1, 2].length", language="js").text == "2"
    with pytest.raises(e2b.SandboxException, match="does not serve the language 'r'"):
        box.run_code("1", language="r")


@pytest.mark.parametrize("call", ["command", "cell"])
def test_a_kill_during_a_run_is_told_as_the_sdk_expects(server, call):
    box = Sandbox.create()
    with pytest.raises(e2b.TimeoutException, match="killed"):
        if call == "cell":
            box.run_code("import time; print(1); time.sleep(600)", on_stdout=lambda _: box.kill())
        else:
            box.commands.run("echo 1; sleep 600", on_stdout=lambda _: box.kill())


def test_rich_results(box):
    shown, main = box.run_code(
        "display({'text/html': '<b>\u2028</b>', 'text/x-own': 'o'}, raw=True)\n"
        "{'a': [1, float('nan')]}"
    ).results
    assert (shown.html, shown.extra) == ("<b>\u2028</b>", {"text/x-own": "o"})
    assert (shown.is_main_result, main.is_main_result) == (False, True)
    assert (main.json, main.text) == ({"a": [1, None]}, "{'a': [1, nan]}")


@pytest.mark.slow
def test_tables_and_charts(box):
    (table,) = box.run_code("import pandas; pandas.DataFrame({'a': [1, 2]})").results
    assert table.data == {"a": [1, 2]} and "<table" in table.html
    line, several = box.run_code("""
import datetime, matplotlib.pyplot as plt
plt.plot([1, 2], [3, 4], label='up'); plt.title('T'); plt.xlabel('Time (s)'); plt.show()
_, axes = plt.subplots(1, 4)
axes[0].bar(['a', 'b'], [5, 6]); axes[1].pie([1, 3], labels=['p', 'q'])
axes[2].scatter([datetime.date(2020, 1, 1)], [2]); axes[3].boxplot([[1, 2, 3, 4, 50]]);
""").results
    assert base64.b64decode(line.png).startswith(b"\x89PNG")
    assert (line.chart.type, line.chart.title, line.chart.x_unit) == ("line", "T", "s")
    assert [(it.label, it.points) for it in line.chart.elements] == [("up", [(1, 3), (2, 4)])]
    bar, pie, scatter, boxes = several.chart.elements
    assert [(it.label, it.value) for it in bar.elements] == [("a", 5), ("b", 6)]
    assert [(it.label, round(it.angle)) for it in pie.elements] == [("p", 90), ("q", 270)]
    assert scatter.elements[0].points == [("2020-01-01T00:00:00+00:00", 2)]
    assert [(it.min, it.median, it.max, it.outliers) for it in boxes.elements] == [(1, 3, 4, [50])]


@pytest.mark.slow
def test_git(box):
    git, repo = box.git, "/home/user/repo"
    git.configure_user("A", "a@example.com")
    git.set_config("pull.rebase", "false")
    assert git.get_config("user.name") == "A"
    git.init("/tmp/origin", bare=True, initial_branch="main")
    git.init(repo, initial_branch="main")
    box.files.write("repo/f", "1")
    git.add(repo)
    git.commit(repo, "one")
    git.remote_add(repo, "origin", "/tmp/origin")
    assert git.remote_get(repo, "origin") == "/tmp/origin"
    git.push(repo, "origin", "main")
    git.clone("/tmp/origin", "/tmp/copy")
    git.pull("/tmp/copy")
    assert box.files.read("/tmp/copy/f") == "1"
    git.create_branch(repo, "side")
    git.checkout_branch(repo, "main")
    git.delete_branch(repo, "side")
    assert git.branches(repo).branches == ["main"]
    for undo in (lambda: git.restore(repo, ["f"]), lambda: git.reset(repo, "hard")):
        box.files.write("repo/f", "2")
        assert not git.status(repo).is_clean
        undo()
        assert git.status(repo).is_clean
    git.dangerously_authenticate("name", "canary", host="example.com")
    assert "canary" in box.files.read(".git-credentials")


def test_the_async_sdk(server):
    async def main():
        async with await AsyncSandbox.create() as box:
            assert (await box.run_code("6 * 7")).text == "42"
            events = asyncio.Queue()
            watcher = await box.files.watch_dir(".", events.put_nowait)
            await box.files.write("f", "text")
            assert (await asyncio.wait_for(events.get(), 90)).name == "f"
            await watcher.stop()
            cat = await box.commands.run("cat f -", background=True, stdin=True)
            await box.commands.send_stdin(cat.pid, "!")
            await cat.close_stdin()
            assert (await cat.wait()).stdout == "text!"
            assert await box.pause() and not await box.is_running()
            assert await (await box.connect()).files.read("f") == "text"
        assert not await box.is_running()

    asyncio.run(main())


def test_a_quiet_stream_is_kept_alive_and_a_tag_finds_a_process(server, box):
    client, deframer, seen = envd(server, box), connect.Deframer(1 << 20), []
    asked = {"process": {"cmd": "sleep", "args": ["600"]}, "tag": "mine"}
    headers = {"Content-Type": connect.STREAM_TYPE, "Keepalive-Ping-Interval": "1"}
    with client.stream(
        "POST", "/process.Process/Start", content=connect.frame(asked), headers=headers
    ) as answer:
        for data in answer.iter_raw():
            seen += [json.loads(it) for _, it in deframer.feed(data)]
            if seen[-1] == {"event": {"keepalive": {}}}:
                signal = {"process": {"tag": "mine"}, "signal": "SIGNAL_SIGTERM"}
                client.post("/process.Process/SendSignal", json=signal)
    assert seen[-2]["event"]["end"]["status"] == "signal: terminated" and seen[-1] == {}


ODD = [None, True, -1, 1e99, 10**30, "", "\0", "\ud800", "x" * 70_000, [], [[]], {}, {"": {}}]
CALLS = {
    "/process.Process/Start": {
        "process": {"cmd": "true", "args": [], "envs": {"A": ""}, "cwd": "."},
        "pty": {"size": {"rows": 1}},
        "stdin": False,
        "tag": "t",
    },
    "/process.Process/Connect": {"process": {"pid": 99999}},
    "/process.Process/StreamInput": {"start": {"process": {"tag": "none"}}},
    "/process.Process/SendInput": {"process": {"tag": "cat"}, "input": {"stdin": ""}},
    "/process.Process/Update": {"process": {"tag": "cat"}, "pty": {"size": {"cols": 1}}},
    "/filesystem.Filesystem/Stat": {"path": "."},
    "/filesystem.Filesystem/ListDir": {"path": ".", "depth": 1},
    "/filesystem.Filesystem/MakeDir": {"path": "odd"},
    "/filesystem.Filesystem/Move": {"source": "odd", "destination": "odd"},
    "/filesystem.Filesystem/Remove": {"path": "odd"},
    "/filesystem.Filesystem/CreateWatcher": {"path": "none", "recursive": True},
    "/filesystem.Filesystem/GetWatcherEvents": {"watcherId": "none"},
    "/execute": {"code": "", "context_id": None, "env_vars": {"A": ""}},
    "/contexts": {"cwd": "none"},
}


def spoiled(body):
    """Copies of `body`, each with one value replaced."""
    for name, value in body.items():
        for other in (*ODD, *(spoiled(value) if isinstance(value, dict) else ())):
            yield {**body, name: other}


@pytest.mark.slow
def test_bad_input_is_refused_in_the_callers_shape(server):
    box = Sandbox.create()
    client, streams = envd(server, box), ("Start", "Connect", "StreamInput")
    cat = connect.frame({"process": {"cmd": "cat"}, "tag": "cat"})
    with client.stream("POST", "/process.Process/Start", content=cat):
        pass
    for path, good in CALLS.items():
        wrap = connect.frame if path.endswith(streams) else lambda it: json.dumps(it).encode()
        for body in (*map(wrap, spoiled(good)), b"\0\xff\xff\xff\xff", b"\1\0\0\0\0", b"[" * 9999):
            answer = client.post(path, content=body)
            assert answer.status_code < 500, (path, body[:200])
            if not answer.is_success:
                assert type(answer.json()["code"]) is (str if "." in path else int)
    for kind in ("multipart/form-data", "multipart/form-data; boundary=b"):
        part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="cut"\r\n\r\nhalf'
        for body in (b"", b"--b\r\n\xff\r\n\r\n", part):
            answer = client.post("/files", content=body, headers={"Content-Type": kind})
            assert answer.status_code == 400, (kind, body)
    assert not box.files.exists("cut") and box.kill()
