"""What runs only with --exhaustive, so that CI ends in good time.

CI runs each of these files on another back end that shares what it tests. Containment runs on every
kind of boundary.
"""

from pathlib import Path

_CONTRACT = {it.stem for it in Path(__file__).parent.glob("contract/test_*.py")}
_LANGUAGES = {"test_interpreter_languages", "test_python_fork"}
_CELLS = _LANGUAGES | {"test_interpreter"}
_CLIENTS = {"test_corpus", "test_git_layouts", "test_network_clients", "test_packages"}
_LIFECYCLE = {"test_expiry", "test_manager"}
_ON_THE_HOST = {"test_kept_work", "test_pool", "test_tokens", "test_tools", "test_workspace_review"}
_ON_THE_HOST |= {"test_git_layouts", "test_grade", "test_sync"}
_ROOT = {"test_image_workdir", "test_root_in_an_image", "test_sudo"}
FILES = {
    "docker": {"test_corpus", "test_expiry", "test_git_layouts", "test_network_clients"},
    # gVisor under Docker: `gvisor` has the same kernel, and `docker` the same engine.
    "runsc": _CONTRACT - {"test_run"}
    | {"test_any_image", "test_command", "test_disk", "test_doctor", "test_keeper", "test_syscalls"}
    | {"test_docker_containers", "test_docker_storage", "test_e2b_hosts", "test_root_in_an_image"}
    | {"test_limits"},
    "gvisor": _CELLS | _CLIENTS | _LIFECYCLE | _ON_THE_HOST | _ROOT | {"test_e2b_lifecycle"},
    "kubernetes": _CELLS | _LIFECYCLE | _ON_THE_HOST | {"test_services", "test_snapshots"},
    "microvm": _CELLS | _LIFECYCLE | _ON_THE_HOST | _ROOT | {"test_persistent"},
    # A server's sandboxes are native ones, and `attached` crosses the same protocol.
    "remote": _CELLS | _CLIENTS | {"test_expiry", "test_kept_work", "test_syscalls"},
    "e2b": _CELLS | {"test_expiry"},
}
# Those that install the latest release of another's program, slow ones that no promise cites, and
# repeats of a test at another size or on another engine.
TESTS = {
    *(
        f"test_a_tool_that_needs_no_privilege_works[{case}]"
        for case in ("cargo-default", "chromium-dev", "go-default", "go-dev", "playwright-default")
    ),
    *(
        f"test_a_real_agent_edits_installs_and_tests[{it}]"
        for it in ("claude", "codex", "gemini", "opencode")
    ),
    *(
        f"test_an_output_flood_costs_the_host_nothing[{it}]"
        for it in ("daytona", "kubernetes", "remote")
    ),
    "test_a_build_that_a_crash_cuts_short_leaves_no_sandbox",
    "test_a_capture_starts_copies_that_outlive_it[docker-flattened]",
    "test_a_client_that_reads_nothing_holds_its_command_up_and_no_memory",
    "test_a_disk_larger_than_memory_is_guarded[gvisor-far down]",
    "test_a_fork_keeps_variables_servers_and_open_files_and_then_goes_its_own_way[sudo]",
    "test_a_full_disk_at_each_step[fork]",
    "test_a_full_disk_at_each_step[restore]",
    "test_a_holder_that_shuts_down_stops_its_sandboxes_and_hands_over",
    "test_a_kill_at_each_step[docker-destroy]",
    "test_a_kill_at_each_step[native-destroy]",
    "test_a_kill_at_each_step[native-fork]",
    "test_a_kill_at_each_step[native-restore]",
    "test_a_killed_client_leaks_no_sandbox",
    "test_a_lost_claim_is_an_error_and_not_an_empty_sandbox",
    "test_a_machine_is_picked_where_nothing_lighter_is_enough[vm]",
    "test_a_phone_has_keys_scrolls_and_hears_of_a_silent_server[page0]",
    "test_a_pod_passes_though_its_pause_keeps_no_memory",
    "test_a_short_soak[docker]",
    "test_a_third_partys_back_end_runs_the_shipped_suite",
    "test_after_the_holder_is_killed_a_sandbox_starts_elsewhere_with_its_files",
    "test_an_install_runs_code_on_each_back_end[git]",
    "test_an_ordinary_account[subordinate ids]",
    "test_an_ordinary_account_builds[a range]",
    "test_an_ordinary_accounts_root_drops_setuid_bits_beside_a_mount",
    "test_an_outage_of_the_engine_at_each_step[destroy]",
    "test_an_outage_of_the_engine_at_each_step[restore]",
    "test_an_outage_of_the_engine_at_each_step[snapshot]",
    "test_an_outage_of_the_engine_at_each_step[stop]",
    "test_an_output_flood_costs_the_host_nothing[gvisor]",
    "test_an_update_says_when_it_applies_and_is_stored[kubernetes]",
    "test_an_uploaded_repository_keeps_its_link_and_is_clean[microvm]",
    "test_check_passes_or_names_the_one_gap[daytona]",
    "test_containment_holds_with_a_delegated_cgroup[root]",
    "test_containment_holds_with_a_delegated_cgroup[session]",
    "test_cut_and_stalled_streams_lose_and_repeat_nothing[daytona]",
    "test_each_failure_to_start_gives_its_reason",
    "test_empty_files_count[gvisor]",
    "test_events_sockets_and_large_bodies_stream[microvm]",
    "test_every_protection_that_is_claimed_is_seen_to_hold[docker]",
    "test_files_survive_the_death_of_the_daemon[kubernetes]",
    "test_forks_and_pauses_keep_memory_where_the_back_end_can",
    "test_forks_and_snapshots_keep_their_image_when_its_name_moves[microvm]",
    "test_memory_and_pids_hold[microvm]",
    "test_only_changes_are_sent_and_none_is_missed[microvm-stored]",
    "test_real_clients_verify_opened_and_tunnelled_hosts[microvm]",
    "test_root_on_each_back_end[docker]",
    "test_root_on_each_back_end[gvisor]",
    "test_root_on_each_back_end[microvm]",
    "test_root_on_each_back_end[runsc]",
    "test_schemathesis_finds_no_fault",
    "test_snapshots_forks_and_restores[kubernetes]",
    "test_the_code_ends_when_the_lease_lapses_and_gaps_are_told[daytona]",
    "test_the_containment_suite_passes_in_an_image",
    "test_the_image_runs_on_each_local_back_end[microvm]",
    "test_the_pod_of_a_dead_owner_ends_and_is_collected[silent]",
    "test_the_real_aider_edits",
    "test_the_real_claude_works_in_a_container",
    "test_the_root_counts_towards_disk[microvm-deleted]",
    "test_the_root_counts_towards_disk[microvm-named]",
    "test_the_same_commands_work_on_a_server",
    "test_thousands_of_harmless_runs_all_succeed",
    "test_thousands_of_jobs[native]",
    "test_timeout_keeps_the_output_so_far[microvm]",
}
