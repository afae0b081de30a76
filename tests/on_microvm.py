"""The contract and containment suites in emulated microVMs, on the kernel of scripts/engines."""

import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace

from fumehood import AsyncSandbox
from fumehood.client.handle import Handle
from fumehood.options import resolve
from fumehood.supervisor.core import Supervisor

LEFT_OUT = {
    "test_bound_workspace": "a machine shares no folder of the host",
    "test_mounts": "a machine shares no folder of the host",
    "test_packages": "`packages` is refused",
    "test_network_clients": "its sandboxes get their tools by mounts",
    "test_mounts_and_the_firewalls_files_are_not_copied": "a machine shares no folder of the host",
    "test_a_copy_is_of_one_moment_and_the_processes_go_on": "they go on in the copy too",
    **dict.fromkeys(
        ("test_each_chart_comes_once_with_its_own_cell", "test_rich_objects"),
        "under emulation, matplotlib takes minutes to start",
    ),
    "test_corpus": "it tests the seccomp list, which is the same, and would only time emulation",
}
"""Files and tests, each with its reason."""


def why_unavailable():
    if "FUMEHOOD_TEST_KERNEL" not in os.environ or not shutil.which("qemu-system-x86_64"):
        return "QEMU or the tests' kernel is missing: as root, run scripts/engines start"
    return None


def stretch(options):
    """How many times longer to make a deadline by which the code must have done something."""
    return 8 if options.get("accelerator") == "emulation" else 1


def keywords():
    kernel = os.environ["FUMEHOOD_TEST_KERNEL"]
    return {"backend": "microvm", "kernel": kernel, "accelerator": "emulation"}


@asynccontextmanager
async def started(keywords, **internal):
    supervisor = await Supervisor.start(replace(resolve(keywords), **internal))
    try:
        yield supervisor, Handle.around(supervisor).as_a(AsyncSandbox)
    finally:
        await supervisor.close()
