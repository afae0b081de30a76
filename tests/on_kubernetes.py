"""The contract and containment suites on the private cluster of scripts/cluster."""

import functools
import json
import shlex
import subprocess
from pathlib import Path

LEFT_OUT = {
    "test_bound_workspace": "a node has none of the caller's files",
    "test_mounts": "a node has none of the caller's files",
    "test_packages": "`packages` is refused",
    "test_network_clients": "its sandboxes get their tools by mounts",
    "test_mounts_and_the_firewalls_files_are_not_copied": "a node has none of the caller's files",
    "test_git_logs_in_through_a_proxy_that_needs_a_login": "the API's traffic takes the proxy too",
    "test_the_strict_profile_runs_nothing_that_the_code_wrote": "that profile is refused",
    "test_changes_are_seen_and_reach_the_folder_only_by_apply[strict]": "that profile is refused",
    **dict.fromkeys(
        (
            "test_nothing_runs_in_a_pause_and_state_outlives_it",
            "test_deadlines_stop_in_a_pause",
            "test_a_kill_in_a_pause_acts_at_the_resume",
            "test_a_lifetime_ends_a_busy_sandbox_and_starts_again_at_a_resume",
            "test_a_paused_sandbox_runs_nothing_while_its_files_are_read",
            "test_a_sandbox_from_its_creation_to_its_end",
            "test_a_handle_follows_every_step_that_another_client_takes",
        ),
        "a pause is a stop, which test_check.py tests",
    ),
    **dict.fromkeys(
        (
            "test_all_code_is_the_agent_with_no_capability",
            "test_the_guest_has_only_three_capabilities",
            "test_file_calls_have_the_agents_rights_and_no_more",
        ),
        "it expects uid 1000; test_kubernetes.py has its like",
    ),
}
"""Files and tests, each with its reason."""


@functools.cache
def variables():
    found = {}
    for script in ("engines", "cluster"):
        command = [Path(__file__).parent.parent / "scripts" / script, "env"]
        printed = subprocess.run(command, capture_output=True, text=True).stdout
        found.update(word.split("=", 1) for word in shlex.split(printed) if word != "export")
    return {name.removeprefix("FUMEHOOD_TEST_"): value for name, value in found.items()}


def why_unavailable():
    if "KUBECONFIG" not in variables():
        return "the private cluster is not running: as root, run scripts/cluster start"
    return None


def keywords():
    return {
        "backend": "kubernetes",
        "kubeconfig": variables()["KUBECONFIG"],
        "image": variables()["OUR_IMAGE"],
        "pod_network": "remove",
    }


def kubectl(*arguments, give=None):
    found = variables()
    state = Path(found["KUBECONFIG"])
    command = [f"{found['CLUSTER_BIN']}/kubectl", "--kubeconfig", state]
    command += ["--cache-dir", state.parent / "cache", *arguments]
    done = subprocess.run(command, input=give and json.dumps(give), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
