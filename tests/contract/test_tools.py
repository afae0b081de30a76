"""The tools as a model and its loop meet them."""

import asyncio
import base64
import contextlib
import copy
import json
import logging
import os
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import eventually, python_output

import fumehood
from fumehood.tools import ToolPolicy, create_tools

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
NEUTRAL = "Error: the sandbox could not handle this call. If it happens again, tell the user."
native = pytest.mark.backends("native")


@pytest.fixture(scope="module")
def box(options):
    limits = {"memory": "256m"} if os.geteuid() == 0 else {}  # Others may have no cgroup.
    with fumehood.Sandbox(**options, **limits, disk="24m", max_processes=3) as box:
        yield box


def limited(box, **policy):
    return create_tools(box, ToolPolicy(**policy))


def started(result):
    return int(re.search(r"\[Process (\d+)", result)[1])


def test_code_commands_and_files_share_a_sandbox(box):
    tools = create_tools(box)
    assert not tools["write_file"](path="app/a.py", content="x = 41\ny = 2\n").is_error
    assert not tools["edit_file"](path="app/a.py", old_string="41", new_string="42").is_error
    assert tools["read_file"](path="app/a.py") == "x = 42\ny = 2\n"
    assert tools["execute_code"](code="exec(open('app/a.py').read())") == "[No output.]"
    assert tools["execute_code"](code="print(y); x") == "2\n42"
    assert tools["execute_code"](code="6 * 7", language="JS") == "42"
    assert tools["list_files"](path="app") == "a.py (13 bytes)"
    assert tools["list_files"](pattern="**/a.py") == "app/a.py"
    assert tools["search_files"](pattern="X =", path="app", ignore_case=True) == "app/a.py:1:x = 42"
    failed = tools["exec_command"](command="cat; ls >&2; exit 3", cwd="app", stdin="in")
    assert (failed, failed.is_error) == ("in\n[stderr]\na.py\n[Exit code 3.]", True)
    raised = tools["execute_code"](code="1 / 0")
    assert raised.is_error and "ZeroDivisionError" in raised


def test_background_processes_and_ports(box):
    tools = create_tools(box)
    box.files.write("site/index.html", "hello")
    serve = "python3 -u -m http.server 8123 --bind 127.0.0.1"
    server = started(tools["start_process"](command=serve, cwd="site", wait=0))
    url = tools["expose_port"](port=8123).split()[-1]
    assert url in tools["list_processes"]()

    def fetch():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(url, timeout=10) as response:
            return response.read()

    assert eventually(fetch) == b"hello"
    eventually(lambda: "GET /" in tools["read_process"](process_id=server, wait=0))
    assert not tools["close_port"](port=8123).is_error
    assert fetch() is None
    assert "ended" in tools["stop_process"](process_id=server)
    assert box.processes() == []

    id = started(tools["start_process"](command="sort", wait=0))
    answer = tools["write_process"](process_id=id, input="b\na\n", close=True, wait=30)
    assert answer == f"a\nb\n[Process {id} ended with exit code 0.]"
    assert "takes no input" in tools["write_process"](process_id=id, input="c")
    assert "no process 999999" in tools["read_process"](process_id=999999)


@native
def test_background_processes_are_bounded(box):
    tools = create_tools(box)
    flood = tools["start_process"](command="seq 200000", wait=30)
    assert len(flood) <= 8000 and flood.startswith("1\n2\n") and "\n200000\n[Process" in flood
    assert flood.count("characters cut") == 1
    ids = [started(tools["start_process"](command="sleep 100", wait=0)) for _ in range(3)]
    assert "limit of 3" in tools["start_process"](command="true")
    for id in ids:
        tools["stop_process"](process_id=id)
    assert not tools["start_process"](command="true", wait=30).is_error


@native
def test_each_vendors_shape(box):
    tools = create_tools(box)
    for tool, chat, responses, anthropic in zip(
        tools, tools.to_openai(), tools.to_openai(responses=True), tools.to_anthropic(), strict=True
    ):
        jsonschema.Draft202012Validator.check_schema(tool.schema)
        assert (
            chat["function"]["parameters"] == responses["parameters"] == anthropic["input_schema"]
        )
        assert chat["function"]["name"] == responses["name"] == anthropic["name"] == tool.name
        assert 20 < len(tool.description) <= 1024

    name, arguments = "execute_code", {"code": f"display({{'image/png': {PNG}}}, raw=True); 42"}
    text = json.dumps(arguments)
    chat = {"id": "c", "type": "function", "function": {"name": name, "arguments": text}}
    item = {"type": "function_call", "id": "x", "call_id": "c", "name": name, "arguments": text}
    block = {"type": "tool_use", "id": "c", "name": name, "input": arguments}
    sdk_chat = SimpleNamespace(id="c", function=SimpleNamespace(name=name, arguments=text))
    langchain = {"name": name, "args": arguments, "id": "c"}
    said = "42\n[Images shown: 1.]"
    for call in (
        chat,
        item,
        block,
        sdk_chat,
        SimpleNamespace(**block),
        langchain,
        json.dumps(block),
    ):
        result = copy.deepcopy(tools.call(call))
        assert (result, result.call_id, result.images[0].data) == (said, "c", PNG)
    for given_as in (
        arguments,
        text,
        json.dumps(text),
        {**arguments, "timeout": "9", "language": None},
    ):
        assert tools.call(name, given_as) == said

    assert tools.call(chat).to_openai() == {"role": "tool", "tool_call_id": "c", "content": said}
    assert tools.call(item).to_openai()["output"][1]["image_url"].startswith("data:image/png;")
    answer = json.loads(json.dumps(tools.call(block).to_anthropic()))
    assert (answer["tool_use_id"], answer["is_error"]) == ("c", False)
    assert base64.b64decode(answer["content"][1]["source"]["data"]) == PNG


@native
@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("execute_code", {}, "'code' is missing"),
        ("execute_code", {"cod": "1"}, "did you mean 'code'"),
        ("execute_code", {"code": "1", "allow": ["*"]}, "unknown argument 'allow'"),
        ("execute_code", {"code": 1}, "'code' must be a string"),
        ("execute_code", {"code": "1", "language": "cobol"}, "python, javascript, bash"),
        ("execute_code", {"code": "1", "timeout": 0}, "more than 0"),
        ("execute_code", {"code": "1", "timeout": float("nan")}, "must be a number"),
        ("execute_code", {"code": "\ud83d"}, "surrogate"),
        ("execute_code", '{"code": "1', "not valid JSON"),
        pytest.param("execute_code", "[" * 100_000, "not valid JSON", id="deep"),
        ("execute_code", "[1]", "must be a JSON object"),
        ("execute", {}, "did you mean 'execute_code'"),
        (None, None, "names no tool"),
        ("exec_command", {"command": " "}, "is empty"),
        ("exec_command", {"command": "x" * 200_000}, "is over 100,000 bytes"),
        ("read_file", {"path": "a\0"}, "NUL"),
        ("read_file", {"path": ""}, "'path' is empty"),
        ("read_file", {"path": "missing"}, "'missing': No such file"),
        ("read_file", {"path": "."}, "Is a directory"),
        ("read_file", {"path": "../etc/passwd"}, "outside /workspace"),
        ("write_file", {"path": "~/a", "content": ""}, "do not expand '~'"),
        ("list_files", {"pattern": "/etc/*"}, "'/etc/*' leads outside"),
        ("search_files", {"pattern": "("}, "Correct the regular expression"),
        ("expose_port", {"port": 70000}, "is over 65535"),
    ],
)
def test_a_bad_call_says_how_to_mend_it(box, name, arguments, expected):
    result = create_tools(box).call(name, arguments)
    assert result.is_error and expected in result and "\n" not in result


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a(*\0\ud800é", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=2,
)


@native
@settings(deadline=None, max_examples=200, derandomize=True)
@given(data=st.data())
def test_any_arguments_get_an_answer(box, data):
    tools = limited(box, max_timeout=0.5)
    tool = data.draw(st.sampled_from([tool for tool in tools if tool.name != "expose_port"]))
    values = dict.fromkeys(tool.schema["properties"], JUNK)
    required = {name: st.text("a(*é", max_size=3) | JUNK for name in tool.schema["required"]}
    optional = {name: junk for name, junk in values.items() if name not in required}
    result = tool(data.draw(st.fixed_dictionaries(required, optional=optional)))
    assert result != NEUTRAL and 0 < len(result.encode()) <= 32000


@native
def test_output_keeps_its_head_and_tail_and_is_plain_text(box):
    result = create_tools(box)["execute_code"](code="print('A' + 'x' * 50000 + 'Z', end='')")
    head, cut, tail = re.fullmatch(
        r"(Ax+)\n\[... (\S+) characters cut ...]\n(x+Z)", result
    ).groups()
    assert len(result) <= 8000
    assert len(head) + int(cut.replace(",", "")) + len(tail) == 50002
    command = create_tools(box)["exec_command"]
    assert command(command=r"printf '\033[31mred\0\033]0;t\a'") == r"red\x00\x1b]0;t\x07"
    assert "past the limit of 1 MiB" in command(command="seq 300000")


@native
def test_reading_in_pages_misses_nothing(box):
    text = "".join(f"line {number} é\r\n" for number in range(1, 9001))
    box.files.write("long.txt", text)
    for policy in ({}, {"max_read_bytes": 5000}, {"max_read_lines": 400}):
        read, pages, offset = limited(box, **policy)["read_file"], [], 1
        while more := re.search(
            r"\[Lines.*offset=(\d+).]$", page := read(path="long.txt", offset=offset)
        ):
            pages.append(page[: more.start()])
            offset = int(more[1])
        assert "".join(pages) + page == text
        assert max(len(page.encode()) for page in pages) <= policy.get("max_read_bytes", 9000)
        assert max(page.count("\n") for page in pages) <= policy.get("max_read_lines", 2000)
    for offset in (9001, 20000):
        assert "has 9000 lines" in read(path="long.txt", offset=offset)
    for name, data in {"wide": "x" * 10**6 + "\nnext", "binary": b"a\0", "picture": PNG}.items():
        box.files.write(name, data)
    assert read(path="wide").endswith("offset=2.]") and read(path="wide", offset=2) == "next"
    assert "is binary" in read(path="binary")
    assert read(path="picture").images[0].data == PNG


@native
def test_a_picture_that_a_models_api_would_refuse_is_left_out(box):
    tools = create_tools(box)
    tall = PNG[:20] + (8001).to_bytes(4) + PNG[24:]
    for data, said in ((PNG, "mage"), (PNG[:40], "unfinished"), (tall, "8000 pixels")):
        box.files.write("chart.png", data)
        for result in (
            tools["read_file"](path="chart.png"),
            tools["execute_code"](code=f"display({{'image/png': {data}}}, raw=True)"),
        ):
            assert said in result and bool(result.images) == (data == PNG)


@native
def test_edits_are_exact_bounded_and_take_turns(box):
    tools = limited(box, max_write_bytes=10)
    edit = tools["edit_file"]
    box.files.write("e.txt", b"\xef\xbb\xbfa\r\nb\r\nb\xff\r\n")
    assert "occurs 2 times" in edit(path="e.txt", old_string="b", new_string="c")
    assert "not found" in edit(path="e.txt", old_string="z", new_string="c")
    assert "limit of 10" in edit(path="e.txt", old_string="b", new_string="c" * 6, replace_all=True)
    assert "limit of 10" in tools["write_file"](path="e.txt", content="é" * 6)
    assert not edit(path="e.txt", old_string="a\nb", new_string="c\nd").is_error
    assert box.files.read("e.txt") == b"\xef\xbb\xbfc\r\nd\r\nb\xff\r\n"
    box.files.write("e.txt", "abcdefgh")
    with ThreadPoolExecutor(8) as threads:
        threads.map(lambda c: edit(path="e.txt", old_string=c, new_string=c.upper()), "abcdefgh")
    assert box.files.read("e.txt") == b"ABCDEFGH"


@native
def test_only_allowed_commands_start(box):
    tools = limited(box, allowed_commands=["echo", "ls -d"])
    box.files.write("bin/echo", "#!/bin/sh\n: > /workspace/canary\n")
    box.exec("chmod +x bin/echo")
    commands = [
        *(f"echo a{joint}touch /workspace/canary" for joint in ("; ", " && ", " | ", "\n", " & ")),
        "echo $(touch /workspace/canary)",
        "echo `touch /workspace/canary`",
        "echo > /workspace/canary",
        "./echo",
        "/workspace/bin/echo",
        "PATH=. /usr/bin/env echo",
        ["sh", "-c", "touch /workspace/canary"],
        '["touch", "/workspace/canary"]',
    ]
    for command in commands:
        for name in ("exec_command", "start_process"):
            assert "not allowed" in tools[name](command=command, cwd="bin")
        assert not box.files.exists("canary")
        create_tools(box)["exec_command"](command=command, cwd="bin")
        eventually(lambda: box.files.exists("canary"))
        box.files.remove("canary")
    run = tools["exec_command"]
    assert run(command="""echo 'a; b' "$(id)" *""", cwd="bin") == "a; b $(id) *\n"
    assert run(command="ls -d bin") == "bin\n" and "not allowed" in run(command="ls bin")
    assert "unknown argument 'env'" in run(command="echo", env={"PATH": "bin"})
    assert "no tool 'execute_code'" in tools.call("execute_code", code="1")

    python_only = limited(box, allowed_commands=["python3"])["execute_code"]
    assert python_only(code="1") == "1"
    assert "must be one of python," in python_only(code="true", language="bash")
    named = limited(box, allowed_commands=[], tools=["execute_code"])["execute_code"]
    assert named.schema["properties"]["language"]["enum"] == ["python", "javascript"]


@native
async def test_only_an_approved_call_runs(box):
    async def later(name, arguments):
        await asyncio.sleep(0)
        return arguments.pop("path") == "yes"

    def fail(name, arguments):
        raise RuntimeError("/home/someone")

    for approve, expected in [
        (later, "not approved"),
        (lambda *_: None, "not approved"),
        (lambda *_: "ask first", "did not run: ask first"),
        (fail, NEUTRAL),
    ]:
        write = limited(box, approve=approve)["write_file"]
        assert expected in write(path="no", content="")
        assert expected in await write.acall(path="no", content="")
    assert not box.files.exists("no")
    write = limited(box, approve=later)["write_file"]
    assert "Wrote" in write(path="yes", content="") and "Wrote" in await write.acall(
        path="yes", content=""
    )


@native
def test_max_calls_ends_a_loop(box):
    tools = limited(box, max_calls=5, tools=["exec_command"])
    assert "no tool 'read_file'" in tools.call("read_file", path="a")
    assert not tools.exhausted
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(tools[0], [{"command": "echo >> count"}] * 10))
    assert box.files.read("count") == b"\n" * 4
    assert sum("limit of 5 tool calls" in result for result in results) == 6 and tools.exhausted


@native
def test_the_limit_and_the_host_are_named(box):
    tools = limited(box, max_timeout=0.2)
    assert "timeout of 0.2 s" in tools["exec_command"](command="sleep 100", timeout=1000)
    assert "timeout of 0.2 s" in tools["execute_code"](code="while True: pass")
    code = create_tools(box)["execute_code"]
    assert "disk limit of 24 MiB" in code(code="open('big', 'wb').write(bytes(30 << 20))")
    box.files.remove("big")
    if os.geteuid() == 0 and box.protections["memory"].enforced:
        result = code(code="b'x' * (400 << 20)")
        assert "memory limit of 256 MiB" in result and "variables and imports are gone" in result
    assert "24 MiB of disk" in code.description and "no network" in code.description
    box.network.update(allow=["api.example.com"])
    assert "limited to: api.example.com" in code.description
    denied = code(code="import socket; socket.getaddrinfo('other.example.com', 443)")
    assert "[Network access denied: no rule allows other.example.com.]" in denied
    box.network.update(allow=[])


@native
def test_our_own_failure_is_neutral_and_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    tools = create_tools(backend="docker", image="private/image:1.2")
    with caplog.at_level(logging.ERROR, "fumehood.tools"):
        assert tools.call("execute_code", code="1") == NEUTRAL
    assert str(tmp_path) in caplog.text


@native
def test_a_rate_limit_says_when_to_retry_and_a_broken_audit_log_says_nothing(options, tmp_path):
    limiter = fumehood.RateLimiter(rate=0.001, burst=1)
    code = create_tools(**options, rate_limiter=limiter, tenant="acme")[0]
    assert code(code="1") == "1"
    assert re.fullmatch(r"Error: rate limited, .* Try again in \d{3,4} s.", code(code="1"))
    code = create_tools(**options, audit=tmp_path / "log")[0]
    assert code(code="1") == "1"
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    assert code(code="1") == NEUTRAL


@native
def test_a_changed_config_file_widens_no_later_sandbox(options, tmp_path):
    (config := tmp_path / "config.toml").write_text('timeout = 20\nenv = { A = "first" }')
    tools = create_tools(**options, config=config)
    config.write_text('env = { A = "second" }')
    call = {"name": "execute_code", "arguments": {"code": "echo $A", "language": "bash"}}
    assert tools.call(**call) == "first\n"
    assert create_tools(**options, config=config).call(**call) == "second\n"


@native
def test_a_program_may_exit_with_a_process_still_running():
    code = """
        import fumehood
        tools = fumehood.tools.create_tools(fumehood.Sandbox(backend="native"))
        print(tools.call("start_process", command="sleep 100", wait=0.1))
    """
    assert python_output(code) == "[Process 1 is running.]\n"


@native
async def test_without_a_box_each_call_is_fresh(options):
    tools = create_tools(**options, disk="8m")
    assert tools.names == ["execute_code"] and "8 MiB of disk" in tools[0].description
    code = "import os; print(os.listdir()); _ = open('left', 'w')"
    assert [tools[0](code=code), await tools[0].acall(code=code), tools[0](code=code)] == [
        "[]\n"
    ] * 3


@native
async def test_without_a_box_code_is_a_cell_however_it_ends(options):
    code = create_tools(None, ToolPolicy(max_timeout=0.2), **options)[0]
    for ending in ("print(1)", "1"):
        assert "timeout of 0.2 s" in code(code=f"while True: pass\n{ending}", timeout=99)
    code = create_tools(**options)[0]
    assert code(code="print(1)") == await code.acall(code="print(1)") == "1\n"
    assert code(code="print(1); abs(2)") == "1\n2"
    assert code(code="!echo 1\nprint(2)") == "1\n2\n"
    assert code(code=f"display({{'image/png': {PNG}}}, raw=True)\nprint(1)").images
    assert "ZeroDivisionError" in code(code="print(1 / 0)")
    for source in ("print(1) or (2)", "print(1 / 0)", "import sys\nprint(sys.argv)"):
        assert code(code=f"{source}\n") == code(code=f"{source}\n# A comment.")


@native
def test_code_cannot_choose_what_the_next_sandbox_mounts(options, tmp_path, monkeypatch):
    for folder in ("project/data", "data", "elsewhere/data"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "project/out").symlink_to("../data")
    (tmp_path / "link").symlink_to(tmp_path / "project/out")
    (tmp_path / "data/meant").touch()
    (tmp_path / "elsewhere/data/canary").touch()
    monkeypatch.chdir(tmp_path)
    direct = {"workspace": "project", "workspace_mode": "direct"}
    for wrong in (
        {**direct, "mounts": {"project/data": "/data"}},
        {**direct, "mounts": {"link": "/data"}},
        {"workspace": "project/data", "mounts": "project:/project:rw"},
        {**direct, "trust": ["project/ca.pem"]},
    ):
        with pytest.raises(fumehood.ConfigError, match="could replace it"):
            create_tools(**options, **wrong)
    create_tools(**options, workspace="project", mounts="project/data:/data:rw")
    code = create_tools(**options, **direct, mounts={"data": "/data"})[0]
    monkeypatch.chdir("elsewhere")
    monkeypatch.setenv("FUMEHOOD_ENV", "LATER=1")
    assert code(code="ls /data; echo $LATER", language="bash") == "meant\n\n"


@native
@pytest.mark.parametrize("lasting", [True, False])
def test_what_the_policy_refuses_is_audited_without_its_arguments(options, tmp_path, lasting):
    log = tmp_path / "log"
    policy = ToolPolicy(allowed_commands=["python3"], approve=lambda *_: "canary", max_calls=3)
    with fumehood.Sandbox(**options, audit=log) as box:
        tools = create_tools(box, policy) if lasting else create_tools(None, policy, audit=log)
        tools.call("exec_command", command="rm canary")
        for arguments in ({"code": "canary"}, {"mistake": 1}, {"code": "canary"}):
            tools.call("execute_code", arguments)
    denials = [record for record in fumehood.audit.read(log) if record["type"] == "denied"]
    assert [(it["kind"], it["target"], it["reason"].split("`")[1]) for it in denials] == [
        ("tool", "exec_command", "allowed_commands" if lasting else "tools"),
        ("tool", "execute_code", "approve"),
        ("tool", "execute_code", "max_calls"),
    ]
    assert all(("sandbox" in it) == lasting for it in denials) and "canary" not in log.read_text()


async def test_a_hook_has_heard_of_a_refusal_when_the_call_returns():
    events = []
    code = create_tools(None, ToolPolicy(max_calls=0), hooks=[events.append])[0]
    assert code(code="1").is_error and [event.kind for event in events] == ["tool"]
    assert (await code.acall(code="1")).is_error and len(events) == 2


def test_a_name_too_deep_to_show_is_no_exception():
    name = []
    for _ in range(100_000):
        name = [name]
    assert "names no tool" in create_tools().call({"name": name, "input": {}})


@native
async def test_an_async_sandbox_serves_every_caller(options):
    async with fumehood.AsyncSandbox(**options) as box:
        tools = create_tools(box)
        await tools.acall("execute_code", {"code": "x = 1"})
        assert await asyncio.to_thread(tools.call, "execute_code", code="x") == "1"
        assert await asyncio.to_thread(asyncio.run, tools.acall("execute_code", code="x")) == "1"
        with pytest.raises(fumehood.ConfigError, match="acall"):
            tools.call("execute_code", code="x")
        id = started(await tools.acall("start_process", command="cat", wait=0))
        said = await tools.acall("write_process", process_id=id, input="hi", close=True, wait=30)
        assert said.startswith("hi\n")
    assert "the sandbox has ended" in await tools.acall("list_processes")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: ToolPolicy(tools=["readfile"]), "did you mean 'read_file'"),
        (lambda: ToolPolicy(allowed_commands=["ls; rm"]), "give a program"),
        (lambda: ToolPolicy(allowed_commands=["ls,cat"]), "in each entry"),
        (lambda: ToolPolicy(max_output=None), "`max_output` must be"),
        (lambda: ToolPolicy(max_calls=-1), "`max_calls` must be"),
        (lambda: ToolPolicy(approve=True), "`approve` must be"),
        (lambda: create_tools(None, ToolPolicy(tools=["read_file"])), "pass one as `box`"),
        (lambda: create_tools(None, ToolPolicy(allowed_commands=["ls"])), "nothing to run"),
        (lambda: create_tools(memory="lots"), "memory"),
        (lambda: create_tools(fumehood.AsyncSandbox(), memory="1g"), "give it to the sandbox"),
        (lambda: create_tools(ToolPolicy()), "box must be"),
    ],
)
def test_a_wrong_set_up_is_refused_at_once(make, expected):
    with pytest.raises(fumehood.ConfigError, match=expected):
        make()


def test_a_bare_import_reaches_the_tools_and_loads_no_sdk():
    code = "import sys, fumehood; print(fumehood.tools.create_tools(), 'mcp' in sys.modules)"
    assert python_output(code) == "<tools execute_code> False\n"


@native
def test_the_example():
    example = Path(__file__).parents[2] / "examples/agent_tools.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True).stdout
    assert "unknown argument 'source'" in output and output.endswith("The total is 200.\n")


@native
def test_a_model_cannot_ask_what_the_host_has_installed(box, tmp_path, monkeypatch):
    (tmp_path / "canary-tool").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert "the host has" in box.exec("canary-tool").stderr
    result = create_tools(box).call("exec_command", command="canary-tool")
    assert "not found" in result and "host" not in result
    nearly_full = f"yes | head -c {box.options.max_output - 100} >&2; canary-tool"
    result = create_tools(box).call("exec_command", command=nearly_full)
    assert result.endswith("not found\n[Exit code 127.]")
    assert "the host has" not in box.exec([str(tmp_path / "canary-tool")]).stderr
