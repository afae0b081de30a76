"""`run` and `Script`: code in three languages, with its input, files and output."""

import asyncio
import hashlib
import os

import pytest
from support import eventually

import fumehood
from fumehood import ConfigError, Script


@pytest.fixture(scope="module")
def box(options):
    with fumehood.Sandbox(**options, max_output=1000, env={"FROM_OPTIONS": "1"}) as sandbox:
        yield sandbox


def test_each_run_has_a_sandbox_of_its_own(options):
    code = """if 1:
        import os, sys
        places = ["/workspace", "/tmp", "/dev/shm", os.environ["HOME"]]
        print(sys.stdin.read(), open("my data/q 1.csv").read())
        print([place for place in places if os.path.exists(f"{place}/mark")])
        for place in places:
            open(f"{place}/mark", "w").close()
    """
    for _ in range(2):
        result = fumehood.run(code, stdin="in", files={"my data/q 1.csv": b"a,b"}, **options)
        assert (result.stdout, result.stderr, result.ok) == ("in a,b\n[]\n", "", True)
        assert (result.status, result.limit, result.truncated) == ("exited", None, False)


async def test_runs_can_overlap(options):
    results = await asyncio.gather(*(fumehood.arun(f"print({n})", **options) for n in range(3)))
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n"]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import sys; print(input(), sys.argv[1]); sys.exit(3)"),
        ("Python", "\ufeffimport sys\r\nprint(input(), sys.argv[1])\r\nsys.exit(3)\r\n"),
        ("bash", 'read word; echo "$word" "$1"; exit 3'),
        ("sh", '\ufeffread word\r\necho "$word" "$1"\r\nexit 3\r\n'),
        (
            "javascript",
            "console.log(require('fs').readFileSync(0, 'utf8'), process.argv[2]);"
            " if (require.main === module) process.exitCode = 3",
        ),
        (
            "js",
            "import fs from 'fs'; await 0;"
            " console.log(fs.readFileSync(0, 'utf8'), process.argv[2]); process.exitCode = 3",
        ),
    ],
)
def test_languages(box, language, code):
    result = box.exec(Script(code, language, args=["$(two) 'words'"]), stdin="one")
    assert (result.stdout, result.stderr, result.exit_code) == ("one $(two) 'words'\n", "", 3)


def test_a_script_finds_the_files_sent_with_it(box):
    files = {"helper.py": "x = 1", "helper.js": "exports.x = 2", "data.txt": "3"}
    python = """if 1:
        import helper, pathlib
        print(helper.x, (pathlib.Path(__file__).parent / "data.txt").read_text())
    """
    assert box.exec(Script(python), files=files).stdout == "1 3\n"
    assert box.exec(Script("console.log(require('./helper.js').x)", "js")).stdout == "2\n"


def test_files_written_beside_the_script_reach_the_working_folder(box):
    code = "import pathlib; (pathlib.Path(__file__).parent / 'beside.txt').write_text('kept')"
    assert box.exec(Script(code)).ok
    assert box.exec(["cat", "beside.txt"]).stdout == "kept"


def test_a_file_of_the_codes_own_comes_before_a_module_that_the_guest_loaded(box):
    files = {"own/resource.py": "print('mine')"}
    assert box.exec(Script("import resource"), cwd="own", files=files).stdout == "mine\n"


def test_a_late_reader_is_told_what_it_missed(box):
    process = box.spawn("head -c 5000000 /dev/zero")
    process.wait()
    pieces = list(process.stream())
    assert sum(piece.skipped + len(piece.data) for piece in pieces) == 5_000_000
    assert any(piece.skipped for piece in pieces)


@pytest.mark.backends("native")
def test_a_paused_reader_does_not_hide_the_sandboxs_end(options):
    with fumehood.Sandbox(**options) as box:
        process = box.spawn("head -c 50000000 /dev/zero")
        next(paused := process.stream())
        box.exec("sleep 0.3")
    with pytest.raises(fumehood.SandboxGone):
        process.wait()
    paused.close()


def test_stopping_every_process_does_not_stop_the_next_command(box):
    box.exec("(until [ -e go ]; do sleep 0.05; done; kill -STOP -1; : > stopped) > /dev/null &")
    box.files.write("go", "")
    eventually(lambda: box.files.exists("stopped"))
    assert box.exec("echo next", timeout=10).stdout == "next\n"


def test_code_is_in_no_argument(box):
    code = "grep -l 'needle-[0-9]' /proc/[0-9]*/cmdline; true # needle-1"
    assert box.exec(Script(code, "bash")).stdout == ""
    assert box.exec(code).stdout != ""


def test_a_large_snippet_runs(box):
    assert box.exec(Script(f"print(len('{'x' * 300_000}'))")).stdout == "300000\n"
    assert box.exec(f"x={'x' * 300_000}; echo ${{#x}}").stdout == "300000\n"


def test_large_input_arrives_whole(box):
    data = os.urandom(5 << 20)
    assert box.exec(["sha256sum"], stdin=data).stdout[:64] == hashlib.sha256(data).hexdigest()
    assert box.exec(["true"], stdin=data).ok


def test_output_is_exact(box):
    result = box.exec(r"printf 'one\377two'; printf done >&2; exit 4")
    assert (result.stdout_bytes, result.stdout) == (b"one\xfftwo", "one\ufffdtwo")
    assert (result.stderr, result.exit_code, result.ok) == ("done", 4, False)


@pytest.mark.parametrize(("size", "cut"), [(1000, False), (1001, True), (20_000_000, True)])
def test_output_past_the_cap_is_dropped_while_the_code_runs_on(box, size, cut):
    result = box.exec(f"head -c {size} /dev/zero && echo finished >&2")
    assert (len(result.stdout_bytes), result.stderr, result.ok) == (1000, "finished\n", True)
    assert (result.truncated, result.limit) == (cut, "max_output" if cut else None)


def test_a_signal_is_reported(box):
    result = box.exec("kill -SEGV $$")
    assert (result.status, result.exit_code) == ("signalled", 139)


def test_usage_is_reported(box):
    code = "import time\nx = b'1' * (64 << 20)\nwhile time.process_time() < 0.2: pass"
    result = box.exec(Script(code))
    assert result.duration > 0.1
    assert result.cpu_time > 0.1
    assert result.peak_memory > 64 << 20


def test_variables_come_from_the_options_and_the_call(box):
    assert box.exec("echo $FROM_OPTIONS $OWN", env={"OWN": "2"}).stdout == "1 2\n"


def test_a_missing_command_or_folder_is_a_result(box):
    result = box.exec(["no-such-command"])
    assert (result.exit_code, result.stderr) == (
        127,
        "fumehood: no-such-command: command not found\n",
    )
    result = box.exec(["true"], cwd="nowhere")
    assert result.exit_code == 126
    assert "/workspace/nowhere: No such file" in result.stderr


def test_protections_are_all_named_and_hold(box, backend):
    names = "files network processes privileges syscalls memory cpus pids disk timeout max_output"
    assert set(names.split()) <= set(box.protections)
    kinds = {"gvisor": "gvisor", "runsc": "gvisor", "microvm": "vm"}
    assert box.protections.isolation == kinds.get(backend, "process")
    assert box.protections["files"].enforced
    assert box.protections.fingerprint.startswith("sha256:")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"language": "cobol"}, "use python, javascript or bash"),
        ({"backend": "dokcer"}, "unknown back end 'dokcer'; use auto, native, gvisor, docker"),
        ({"backend": "native", "runtime": "runsc"}, "use backend='gvisor' or 'docker'"),
        ({"memory": "lots"}, "memory"),
        ({"memroy": "1g"}, "memory"),
        ({"stdin": 5}, "stdin must be text or bytes"),
        ({"files": ["a"]}, "files must map names to contents"),
        ({"files": {"a": b"12"}, "max_file": 1}, "max_file"),
        ({"code": None}, "the code must be text or bytes"),
        ({"code": "\ud800"}, "surrogate"),
        ({"code": "#" * (17 << 20)}, "larger than 16m"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_name_the_remedy(arguments, words):
    with pytest.raises(ConfigError, match=words) as caught:
        fumehood.run(**{"code": "pass", **arguments})
    assert "\n" not in str(caught.value)


def test_a_module_that_cannot_be_preloaded_is_named(options):
    with pytest.raises(ConfigError, match="cannot preload 'no_such_module'"):
        fumehood.run("pass", preload=["no_such_module"], **options)
