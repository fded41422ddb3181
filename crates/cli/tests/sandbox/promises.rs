//! The tests behind each promise in `docs/security.md`. A new row there needs its tests here.
//!
//! A new test should be seen to fail, once, with its guard taken out.

use std::fs;
use std::path::Path;

const PAGE: &str = include_str!("../../../../docs/security.md");

/// The page's words, and then each test as its file and its name.
const PROMISES: &[(&str, &[&str])] = &[
    (
        "See the host's files, processes or loopback servers",
        &[
            "sandbox/conformance/isolation the_hosts_files_processes_and_servers_are_out_of_reach",
            "sandbox/native every_namespace_is_the_sandboxs_own",
        ],
    ),
    (
        "Be the host's root",
        &[
            "sandbox/conformance/isolation the_workload_is_never_the_hosts_root",
            "sandbox/confinement the_host_sees_the_workload_as_its_caller_or_as_an_id_that_nobody_has",
        ],
    ),
    (
        "Write through, remount, unmount or get under a mount",
        &[
            "sandbox/conformance/isolation nothing_gets_through_a_read_only_mount",
            "sandbox/conformance/isolation the_workloads_user_namespace_owns_none_of_its_others",
            "sandbox/native read_only_reaches_the_mounts_nested_in_a_folder",
            "stores/safety nothing_gets_through_a_read_only_mount",
        ],
    ),
    (
        "Read a store's keys",
        &[
            "sandbox/conformance/isolation a_read_only_bucket_holds_and_its_keys_are_out_of_reach",
            "sandbox/native state_is_private_and_works_under_a_long_path",
            "sandbox/providers/rented/mounts keys_are_kept_from_the_workload_and_from_the_disk_and_the_executable_is_sent_once",
            "stores/safety the_keys_are_in_no_environment_file_or_process",
        ],
    ),
    (
        "Read your variables, descriptors or terminal",
        &[
            "sandbox/confinement neither_pid_1_nor_a_command_inherits_a_variable_or_a_descriptor",
            "sandbox/run the_environment_is_only_what_was_asked_for",
            "sandbox/terminal without_t_the_hosts_terminal_stays_outside",
        ],
    ),
    (
        "Leave a setuid file, a file capability or a device in a host folder",
        &["sandbox/conformance/isolation no_setuid_file_capability_or_device_can_be_left_in_a_folder"],
    ),
    (
        "Gain privileges",
        &[
            "sandbox/confinement a_setuid_program_gives_nothing_and_every_mount_is_nosuid",
            "sandbox/conformance/isolation pid_1_is_closed_to_the_workload",
        ],
    ),
    (
        "Use the kernel's riskiest interfaces",
        &[
            "sandbox/conformance/isolation the_filter_refuses_the_kernels_risky_interfaces",
            "sandbox/conformance/isolation a_32_bit_system_call_kills_its_program",
        ],
    ),
    (
        "Take over pid 1, or change the `sandmount` executable",
        &[
            "sandbox/conformance/isolation pid_1_is_closed_to_the_workload",
            "sandbox/confinement pid_1_is_closed_to_debuggers_whatever_their_capabilities",
            "sandbox/native the_executable_cannot_be_changed_through_proc",
        ],
    ),
    (
        "Reach sandmount's state through a mounted folder",
        &[
            "sandbox/conformance/isolation sandmounts_own_state_is_masked_and_cannot_be_moved_aside",
            "sandbox/conformance/served_folders a_served_folder_never_shows_sandmounts_own_state",
            "sandbox/native a_workload_cannot_plant_a_configuration_where_there_is_none_yet",
        ],
    ),
    (
        "Make the host follow its links",
        &[
            "sandbox/conformance/files cp_follows_no_link_that_the_sandbox_made",
            "sandbox/confinement a_link_that_appears_during_a_copy_is_not_followed",
            "sandbox/confinement a_served_folder_follows_no_link_that_takes_a_folders_place",
            "sandbox/conformance/mounts a_source_that_became_a_link_is_not_followed",
            "sandbox/review/apply apply_never_follows_a_link_out_of_the_source",
        ],
    ),
    (
        "Change a staged or scratch mount's source, or reach a hidden path",
        &[
            "sandbox/conformance/served_folders real_programs_work_on_a_staged_folder_and_survive_hibernation_and_a_crash",
            "sandbox/conformance/served_folders a_scratch_mount_is_writable_and_goes_with_its_sandbox",
            "sandbox/conformance/served_folders hidden_paths_stay_out_of_reach_in_every_mode",
        ],
    ),
    (
        "Run code on the host through git",
        &[
            "sandbox/git/safety hooks_filters_and_merge_drivers_from_the_sandbox_do_not_run",
            "sandbox/git/safety a_commit_that_would_write_into_dot_git_is_refused",
            "sandbox/conformance/git/mod no_mount_lets_the_sandbox_write_to_the_hosts_repository",
            "sandbox/conformance/git/head the_hosts_dot_git_is_out_of_reach_in_a_main_and_a_linked_worktree",
        ],
    ),
    (
        "Put escape sequences in sandmount's own messages",
        &[
            "sandbox/git/safety a_subject_cannot_inject_terminal_escapes",
            "sandbox/review/diff names_and_contents_cannot_inject_terminal_escapes_or_lines",
        ],
    ),
    (
        "A server answers only those who have its API key",
        &["sandbox/server/callers every_route_but_health_needs_the_key"],
    ),
    (
        "of its machine only [what the operator allows]",
        &[
            "sandbox/server/callers only_paths_in_an_allowed_folder_can_be_used",
            "sandbox/server/callers a_private_address_needs_its_flag",
            "sandbox/server/callers a_caller_gets_the_servers_storage_keys_only_through_a_profile",
        ],
    ),
    (
        "in a root process that the workload cannot read",
        &[
            "sandbox/conformance/isolation a_read_only_bucket_holds_and_its_keys_are_out_of_reach",
            "sandbox/providers/rented/mounts keys_are_kept_from_the_workload_and_from_the_disk_and_the_executable_is_sent_once",
        ],
    ),
    (
        "a server's callers get it only through a profile",
        &["sandbox/server/e2b/guards the_policy_and_the_limits_hold"],
    ),
    (
        "whose confinement also holds in a microVM, a container and [a pod]",
        &["sandbox/providers/kubernetes/pods the_workload_has_only_the_network_that_its_rules_give"],
    ),
    (
        "whatever its image",
        &[
            "sandbox/providers/kubernetes/pods nothing_of_the_image_runs_before_the_agent_has_confined_itself",
            "sandbox/providers/kubernetes/failures a_sidecar_that_is_linked_dynamically_is_refused",
        ],
    ),
    ("It is still not the host's root", &["sandbox/confinement a_privileged_root_is_not_the_hosts"]),
    (
        "cannot make a read-only mount writable",
        &["sandbox/native a_privileged_root_mounts_its_own_filesystems_but_cannot_unlock_ours"],
    ),
];

#[test]
fn every_promise_has_its_tests() {
    let rows = PAGE.lines().skip_while(|line| !line.starts_with("| The workload cannot")).skip(2);
    let rows: Vec<_> = rows.map_while(|row| row.strip_prefix("| ")?.split(" | ").next()).collect();
    assert!(!rows.is_empty());
    for row in rows {
        assert!(PROMISES.iter().any(|(words, _)| *words == row), "no test is named for: {row}");
    }
    for (words, tests) in PROMISES {
        assert!(PAGE.replace('\n', " ").contains(words), "the page does not say: {words}");
        for (file, name) in tests.iter().map(|test| test.split_once(' ').unwrap()) {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(file).with_extension("rs");
            let source = fs::read_to_string(path).unwrap_or_default();
            let before = source.split_once(&format!("fn {name}() {{")).map(|(before, _)| before);
            let attributes = before.and_then(|before| before.rsplit("\n\n").next()).unwrap_or_default();
            assert!(attributes.contains("test]") && !attributes.contains("#[ignore"), "{file} has no {name}");
        }
    }
}
