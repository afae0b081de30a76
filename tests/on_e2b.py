"""The contract and containment suites on `e2b`, against our own `fumehood serve`."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

LEFT_OUT_ON_PROVIDERS = {
    **dict.fromkeys(
        ("test_bound_workspace", "test_mounts", "test_network_clients"),
        "a rented machine has none of the caller's files",
    ),
    "test_packages": "`packages` is refused",
    "test_an_update_says_when_it_applies_and_is_stored": "a change of `memory` is refused",
    **dict.fromkeys(
        (
            *("test_memory", "test_memory_is_named", "test_a_memory_kill_never_takes_the_guest"),
            "test_a_busy_sandbox_still_answers",
            "test_options_that_differ_are_named_and_those_left_out_are_the_stored_ones",
        ),
        "less memory than the smallest machine's is refused; test_providers.py tests the poll",
    ),
    "test_a_full_disk_leaves_the_old_file_whole[{'disk': '130m', 'memory': '256m'}]": "for time",
    "test_syscalls": "its controls need calls that the machine's own filter refuses",
    "test_corpus": "it tests the seccomp list, which is the same",
    **dict.fromkeys(
        (
            *("test_audit", "test_pool", "test_tokens", "test_tools", "test_workspace_review"),
            "test_kept_work",
            *("test_interpreter_front", "test_interpreter_languages", "test_interpreter_network"),
            *("test_python_fork", "test_file_paths", "test_snapshots"),
        ),
        "for time: it tests what lies above the stream, with many a machine",
    ),
    "test_manager": "for time: test_providers.py takes a named sandbox through its life",
}
LEFT_OUT = {
    **LEFT_OUT_ON_PROVIDERS,
    # Our server's sandboxes have no root, so the guest can make no namespace in them.
    "test_keeper": "`agent_user` is refused without root",
    "test_the_code_has_no_privileges": "only root can empty the bounding set",
    "test_limits": "for time: `daytona` runs it, and `fumehood check` tries each limit here",
    **dict.fromkeys(
        (
            "test_signals_do_not_reach_the_guest",
            "test_stopping_every_process_does_not_stop_the_next_command",
        ),
        "`kill -1` reaches the guest, as `protections` says",
    ),
    **dict.fromkeys(
        (
            "test_no_network_is_reported_and_opens_for_a_running_process",
            "test_real_clients_verify_opened_and_tunnelled_hosts",
            "test_refusals_name_the_host_and_no_lookup_leaves",
            "test_the_server_name_and_every_host_header_must_match",
            "test_a_server_may_speak_first_and_the_codes_own_are_direct",
            "test_events_sockets_and_large_bodies_stream",
            "test_an_update_closes_only_what_it_no_longer_allows",
        ),
        "it looks names up, and without namespaces only the proxy works; `daytona` runs it",
    ),
}
"""Files and tests, each with its reason."""


def why_unavailable():
    return None if sys.platform == "linux" else "the server's sandboxes need Linux"


@functools.cache
def variables():
    """Of one server, which lasts as long as this process."""
    from server_process import serving

    atexit.register((stack := ExitStack()).close)
    stack.callback(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="fumehood-e2b-")))
    server = stack.enter_context(serving(folder))
    return {
        **dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL"), server.url),
        "E2B_API_KEY": server.key,
        "E2B_TEMPLATE_SMALL": "base",
        "E2B_TEMPLATE_LARGE": "code-interpreter-v1",
    }


def keywords():
    os.environ.update(variables())
    return {"backend": "e2b"}
