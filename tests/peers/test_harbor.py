"""The real Harbor, with our environment and with its Docker one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harbor_tasks import OURS, reward, trials, write_task

TASKS = {
    "sum": {
        "dockerfile": "FROM BOOKWORM\nWORKDIR /app\nCOPY numbers .\nENV UNIT=kg",
        "files": {"numbers": "1\n2\n39"},
        "solution": "echo $(($(paste -sd+ numbers))) $UNIT >sum; cp sum /logs/artifacts/",
        "check": 'test "$(cat /app/sum)" = "42 kg"',
    },
    "users": {
        "dockerfile": "FROM BOOKWORM\nRUN useradd -m agent && install -d -o agent /workspace"
        " && echo key >/key && chmod 600 /key\nWORKDIR /workspace",
        "settings": '[agent]\nuser = "agent"\n[verifier]\nuser = "root"',
        "solution": "echo $(id -un) $HOME >who; cat /key >>who || true",
        "check": 'test "$(cat who) $(stat -c %U who) $(cat /key)" = "agent /home/agent agent key"',
    },
    "images-user": {
        "dockerfile": "FROM BOOKWORM\nRUN useradd -m app\nUSER app\nWORKDIR /home/app",
        "settings": '[environment.env]\nWORD = "given"',
        "solution": "echo $WORD >word",
        "check": 'test "$(id -un) $(cat word)" = "app given"',
    },
    "memory": {
        "dockerfile": "FROM BOOKWORM",
        "settings": "[environment]\ncpus = 1\nmemory_mb = 256\nstorage_mb = 1024",
        "solution": "for size in 50 600; do python3 -c \"b'x' * ($size << 20)\" &&"
        " echo $size >>/fits || true; done",
        "check": 'test "$(cat /fits)" = 50',
    },
    "service": {
        "dockerfile": 'FROM BOOKWORM\nCOPY --chmod=755 start /\nENTRYPOINT ["/start"]\n'
        "HEALTHCHECK --interval=1s CMD bash -c ': </dev/tcp/127.0.0.1/8000'",
        "files": {"start": '#!/bin/sh\npython3 -m http.server -d /srv 8000 &\nexec "$@"'},
        "solution": ": </dev/tcp/127.0.0.1/8000; echo up >/srv/page",
        "check": 'python3 -c "import urllib.request as it;'
        " assert it.urlopen('http://127.0.0.1:8000/page').read() == b'up\\n'\"",
    },
    "prebuilt": {
        "dockerfile": None,
        "settings": '[environment]\ndocker_image = "BOOKWORM"\nworkdir = "/srv"',
        "files": {"given": "text"},
        "solution": "cp given taken",
        "check": "test $PWD = /srv; cmp given taken",
    },
}


@pytest.mark.parametrize("environment", [OURS, "docker"], ids=["fumehood", "docker"])
@pytest.mark.parametrize(("agent", "score"), [("oracle", 1), ("nop", 0)])
def test_the_oracle_scores_1_and_nop_0(environment, agent, score, tmp_path):
    for name, task in TASKS.items():
        write_task(tmp_path / "tasks" / name, **task)
    (tmp_path / "tasks/prebuilt").rename(tmp_path / "prebuilt")
    done = trials(tmp_path / "tasks", environment, agent, tmp_path, "-n", 2)
    done += trials(tmp_path / "prebuilt", environment, agent, tmp_path)
    assert {it["task_name"]: reward(it) for it in done} == dict.fromkeys(TASKS, score)
    (summed,) = (it["folder"] for it in done if it["task_name"] == "sum")
    assert "42 kg" in (summed / "verifier/test-stdout.txt").read_text()
    assert [it.read_text() for it in summed.glob("artifacts/**/sum")] == ["42 kg\n"] * score


def test_a_trial_has_the_mounts_that_it_is_given(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("given")
    check = 'test "$(cat /data/file)" = given; if touch /data/new; then exit 1; fi; touch /new'
    task = write_task(tmp_path / "task", "FROM BOOKWORM", check=check)
    mount = {"type": "bind", "source": f"{tmp_path}/data", "target": "/data", "read_only": True}
    (done,) = trials(task, OURS, "oracle", tmp_path, "--mounts", json.dumps([mount]))
    assert reward(done) == 1


@pytest.fixture
def server():
    class Notes(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add(self.path[1:])
            self.send_response(200)
            self.end_headers()

    seen = set()
    with ThreadingHTTPServer(("127.0.0.1", 0), Notes) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening.server_port, seen
        listening.shutdown()


def test_the_network_follows_the_tasks_policy_within_the_users(server, tmp_path):
    port, seen = server

    def fetch(task, phase):
        """Each name leads to the test's own server."""
        return "; ".join(
            f'python3 -c "import urllib.request as it;'
            f" it.urlopen('http://{host}:{port}/{task}-{phase}-{host}')\" || true"
            for host in ("a.test", "b.test", "c.test", "127.0.0.1")
        )

    policies = {
        "public": "",
        "shut": '[environment]\nnetwork_mode = "no-network"',
        "listed": '[environment]\nnetwork_mode = "allowlist"\n'
        'allowed_hosts = ["a.test", "c.test", "127.0.0.1"]',
        "phases": '[agent]\nnetwork_mode = "no-network"',
    }
    for name, settings in policies.items():
        build, agent, tests = (fetch(name, it) for it in ("build", "agent", "tests"))
        write_task(tmp_path / "tasks" / name, f"FROM BOOKWORM\nRUN {build}", agent, tests, settings)
    pins = ",".join(f'"{it}.test":"127.0.0.1"' for it in "abc")
    flags = ("--ek", f"allow=a.test:{port},b.test:{port}", "--ek", f"hosts={{{pins}}}")
    done = trials(tmp_path / "tasks", OURS, "oracle", tmp_path, *flags)
    assert list(map(reward, done)) == [1] * 4
    both = [*(f"{it}-build" for it in policies), "public-agent", "public-tests", "phases-tests"]
    wanted = {f"{it}-{host}.test" for it in both for host in "ab"}
    assert seen == wanted | {"listed-agent-a.test", "listed-tests-a.test"}


@pytest.mark.parametrize(("allow", "is_open"), [("", False), ("*:*", True)])
def test_an_empty_allow_is_no_internet(server, tmp_path, allow, is_open):
    port, seen = server
    fetch = f"import urllib.request as it; it.urlopen('http://a.test:{port}/page')"
    write_task(tmp_path / "task", "FROM BOOKWORM", f'python3 -c "{fetch}" || true')
    flags = ("--ek", f"allow={allow}", "--ek", 'hosts={"a.test":"127.0.0.1"}')
    (done,) = trials(tmp_path / "task", OURS, "oracle", tmp_path, *flags)
    assert (reward(done), bool(seen)) == (1, is_open)


def test_what_cannot_run_is_an_error_of_its_trial(tmp_path):
    tasks, archive = tmp_path / "tasks", f'[environment]\ndocker_image = "{tmp_path}/x.tar"'
    write_task(tasks / "broken", "FROM BOOKWORM\nRUN echo wh''y; exit 3")
    write_task(tasks / "path", None, settings=archive, files={"a": ""})
    write_task(tasks / "slow", "FROM BOOKWORM", "sleep 60", settings="[agent]\ntimeout_sec = 1")
    done = {it["task_name"]: it["exception_info"] for it in trials(tasks, OURS, "oracle", tmp_path)}
    assert "2: the step exited with 3; see its output\nwhy" in done["broken"]["exception_message"]
    assert "not an image name" in done["path"]["exception_message"]
    assert done["slow"]["exception_type"] == "AgentTimeoutError"
