"""What runs only with --exhaustive, so that CI ends in good time.

Each file tests what lies above the stream, or real programs, and CI runs it on native and Docker.
Containment runs on every kind of boundary.
"""

from pathlib import Path

_LANGUAGES = {"test_interpreter_languages", "test_python_fork"}
_ON_THE_HOST = {"test_kept_work", "test_pool", "test_tokens", "test_tools", "test_workspace_review"}
_ON_THE_HOST |= {"test_git_layouts", "test_grade", "test_sync"}
FILES = {
    # gVisor under Docker: `gvisor` has the same kernel, and `docker` the same engine.
    "runsc": {
        *(it.stem for it in Path(__file__).parent.glob("contract/test_*.py")),
        *(
            "test_any_image",
            "test_e2b_hosts",
            "test_syscalls",
            "test_keeper",
            "test_root_in_an_image",
        ),
    }
    - {"test_run", "test_mounts"},
    "gvisor": {
        "test_corpus",
        "test_expiry",
        "test_git_layouts",
        "test_manager",
        "test_python_fork",
        "test_interpreter_languages",
        "test_network_clients",
        "test_packages",
    },
    "kubernetes": _LANGUAGES | _ON_THE_HOST,
    "microvm": _LANGUAGES
    | _ON_THE_HOST
    | {"test_interpreter", "test_manager", "test_expiry", "test_root_in_an_image", "test_sudo"},
    # A server's sandboxes are native ones, and `attached` crosses the same protocol.
    "remote": _LANGUAGES | {"test_interpreter", "test_syscalls"},
}
# Each repeats, at another size or step or on another engine, what a test in CI shows.
TESTS = {
    *(
        f"test_a_tool_that_needs_no_privilege_works[{case}]"
        for case in ("cargo-default", "chromium-dev", "go-default", "go-dev", "playwright-default")
    ),
    # These install the latest release of another's program.
    *(
        f"test_a_real_agent_edits_installs_and_tests[{it}]"
        for it in ("claude", "codex", "gemini", "opencode")
    ),
    "test_the_real_aider_edits",
    "test_the_real_claude_works_in_a_container",
    "test_an_uploaded_repository_keeps_its_link_and_is_clean[microvm]",
    "test_containment_holds_with_a_delegated_cgroup[root]",
    "test_memory_and_pids_hold[microvm]",
    "test_the_image_runs_on_each_local_back_end[microvm]",
    "test_the_root_counts_towards_disk[microvm-deleted]",
    "test_the_root_counts_towards_disk[microvm-named]",
    "test_a_capture_starts_copies_that_outlive_it[runsc-flattened]",
    "test_a_kill_at_each_step[docker-destroy]",
    "test_root_on_each_back_end[gvisor]",
    "test_root_on_each_back_end[microvm]",
    "test_root_on_each_back_end[runsc]",
    "test_a_short_soak[docker]",
    "test_a_build_that_a_crash_cuts_short_leaves_no_sandbox",
    "test_an_install_runs_code_on_each_back_end[git]",
    "test_an_ordinary_account_builds[a range]",
    "test_an_outage_of_the_engine_at_each_step[destroy]",
    "test_an_outage_of_the_engine_at_each_step[restore]",
    "test_thousands_of_harmless_runs_all_succeed",
    "test_thousands_of_jobs[native]",
}
