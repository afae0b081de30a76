"""Runs a test's unnamed sandboxes in the daemon, so that each call crosses the protocol."""

import os
import signal
from dataclasses import replace
from pathlib import Path

from support import eventually

# The contract suite's files that need nothing of the process that runs the sandbox.
ALWAYS = {"test_processes"}
SLOW = {
    "test_audit",
    "test_bound_workspace",
    "test_files",
    "test_grade",
    "test_host_functions",
    "test_interpreter",
    "test_kept_work",
    "test_mounts",
    "test_network",
    "test_ports",
    "test_run",
    "test_tools",
    "test_workspace_review",
}
ALSO_IF_ONLY_NATIVE = {"test_audit", "test_host_functions", "test_ports", "test_processes"}
# These patch the code, or the environment, of the process that runs the sandbox, or need a
# pool's tenants.
IN_PROCESS_ONLY = {
    "test_apply_and_undo",  # Attached, the copy going in is recorded too, as an upload.
    "test_a_pool_charges_a_tenant_only_for_what_it_takes",
    "test_code_cannot_flood_the_log",
    "test_a_source_that_is_swapped_after_the_check_is_not_mounted",
    "test_git_logs_in_through_a_proxy_that_needs_a_login",
}


class _Native(str):
    pass


NATIVE = _Native("native")
"""What the fixture `backend` gives: tests see the back end, and `options` knows this object."""


def endpoint(options):
    from fumehood.daemon import client

    daemon = client.endpoint()
    return replace(daemon, prepare=lambda given: daemon.prepare(replace(given, backend="native")))


def covers(item):
    marker = item.get_closest_marker("backends")
    if marker and ("native" not in marker.args or item.path.stem not in ALSO_IF_ONLY_NATIVE):
        return False
    return item.path.stem in ALWAYS | SLOW and item.originalname not in IN_PROCESS_ONLY


def daemon_of(home):
    """The process id of the daemon for this FUMEHOOD_HOME, or None if there is none."""
    if os.name != "posix":
        return None
    import fcntl

    try:
        with open(Path(home, "state/holder/lock")) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read() or 0) or None
    except FileNotFoundError:
        pass
    return None


def stop_daemon(home, how=signal.SIGTERM):
    if pid := daemon_of(home):
        os.kill(pid, how)
        eventually(lambda: daemon_of(home) != pid, 60)


async def call(peer, op, /, **arguments):
    """Ask for an operation by its name, with arguments that no honest client would send."""
    async with peer.exchange(op, arguments) as exchange:
        return await exchange.receive()
