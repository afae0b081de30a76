import subprocess
import sys

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from fumehood.integrations.inspect_ai import FumehoodEnvironment

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def start(tmp_path):
    started = []

    async def start(options="", name="options.toml"):
        (config := tmp_path / name).write_text(options)
        started.append(await FumehoodEnvironment.sample_init("task", str(config), {}))
        return started[-1]["default"]

    yield start
    for environments in started:
        await FumehoodEnvironment.sample_cleanup("task", None, environments, False)
        assert not environments["default"].box.alive


@pytest.fixture(params=["plain", "sudo", pytest.param("Dockerfile", marks=pytest.mark.exhaustive)])
async def sandbox_env(start, request):
    """For Inspect's own checks. Three of them need a default user that is not root."""
    if request.param == "Dockerfile":
        base = request.getfixturevalue("images")["base"]
        steps = f"FROM {base}\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent"
        return await start(steps, "Dockerfile")
    if request.param == "plain" and request.node.originalname in NEED_ROOT:
        reason = "it adds a user as root, and a sandbox with no options has one user"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError))
    return await start("sudo = true" if request.param == "sudo" else "")


def test_the_entry_point_registers_it():
    code = "from inspect_ai.util._sandbox.registry import *; registry_find_sandboxenv('fumehood')"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_only_the_sandboxs_own_user_is_accepted(start):
    sandbox_env = await start()
    for user in ("sandbox", "1000"):
        assert (await sandbox_env.exec(["whoami"], user=user)).stdout == "sandbox\n"
    with pytest.raises(SandboxUserUnsupportedError):
        await sandbox_env.write_file("a", "", user="root")


async def test_the_config_file_sets_the_limits(start):
    small = await start('max_output = "1k"\nmax_file = "1k"\nfile_roots = ["/tmp"]')
    with pytest.raises(OutputLimitExceededError):
        await small.exec(["sh", "-c", "seq 10000 | tee long"])
    with pytest.raises(OutputLimitExceededError):
        await small.read_file("long")
    with pytest.raises(PermissionError):
        await small.read_file("/etc/passwd")
    assert "sandbox" in await (await start()).read_file("/etc/passwd")


async def test_failures_are_those_that_inspect_hands_to_the_model(start):
    sandbox_env = await start()
    assert "NUL" in (await sandbox_env.exec(["echo", "\0"])).stderr
    with pytest.raises(PermissionError):
        await sandbox_env.write_file("/etc/new", "")
    await sandbox_env.box.close()
    with pytest.raises(SandboxUnavailableError, match=r"^the sandbox is not available$"):
        await sandbox_env.exec(["true"])


def test_samples_are_set_up_apart_and_get_inspects_own_tools(tmp_path):
    def scripted(messages, tools, tool_choice, config):
        output = {
            1: ModelOutput.for_tool_call("m", "bash", {"command": "cat in >> log"}),
            3: ModelOutput.for_tool_call(
                "m", "text_editor", {"command": "view", "path": "/workspace/log"}
            ),
            5: ModelOutput.from_content("m", messages[-1].text),
        }[len(messages)]
        output.usage = ModelUsage()
        return output

    samples = [
        Sample("Go.", files={"in": f"{word}!"}, setup="#!/bin/sh\necho set up >> log")
        for word in ("apple", "pear")
    ]
    task = Task(samples, solver=[use_tools(bash(), text_editor()), generate()], sandbox="fumehood")
    model = get_model("mockllm/model", custom_outputs=scripted)
    [log] = eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.error is None
    first, second = (sample.output.completion for sample in log.samples)
    assert "set up" in first and "apple!" in first and "pear!" not in first
    assert "set up" in second and "pear!" in second and "apple!" not in second
