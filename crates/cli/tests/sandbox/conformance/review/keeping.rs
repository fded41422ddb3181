//! Staged changes outlast all but a forced removal.

use super::super::{Feature, lacks, wait_for_status};
use super::{EDIT, EDITED, Rig, SHOW, UNTOUCHED};

#[test]
fn run_keeps_only_a_sandbox_with_changes_and_says_what_to_type() {
    let Some(rig) = Rig::any() else { return };
    rig.run_as("staged", &[], "cat a; echo b > b; touch gone; rm gone").ok();
    assert_eq!(rig.run_as("scratch", &[], &format!("{EDIT}; {SHOW}")).ok(), EDITED);
    assert!(rig.host.sandbox_folders().is_empty());

    // What is still open, or is written as the sandbox stops, counts too.
    let ran = rig.run_as("staged", &["--name", "job"], "exec 3> open; echo 1 >&3; sleep 600 & exit 7");
    ran.fails(7, "1 staged change").fails(7, "sandmount apply job").fails(7, "sandmount discard job");
    assert_eq!(rig.host.status("job"), "hibernated");
    assert_eq!((rig.changes("job"), rig.source()), (vec!["added open".into()], UNTOUCHED.into()));
}

#[test]
fn rm_and_unmounting_refuse_to_drop_them() {
    let Some(rig) = Rig::any() else { return };
    rig.start(EDIT);
    for status in ["running", "hibernated"] {
        rig.sandmount("rm job").fails(3, "3 staged changes");
        rig.sandmount("mounts rm job /workspace").fails(3, "staged change");
        assert_eq!(rig.host.status("job"), status);
        rig.sandmount("hibernate job").ok();
    }
    assert_eq!(rig.sandmount("prune").ok(), "");
    rig.sandmount("rm --force job").ok();
    assert_eq!((rig.host.sandbox_folders().len(), rig.source()), (0, UNTOUCHED.into()));
}

#[test]
fn a_ttl_waits_until_they_are_dealt_with() {
    if lacks(Feature::Fork) {
        return;
    }
    let Some(rig) = Rig::any() else { return };
    rig.stage(EDIT);
    rig.sandmount("fork job old --ttl 1ms").ok();
    wait_for_status(&rig.host, "old", "hibernated");
    assert_eq!(rig.sandmount("prune").ok(), "");
    rig.sandmount("apply old").ok();
    assert_eq!((rig.sandmount("prune").ok(), rig.source()), ("old\n".into(), EDITED.into()));
}

#[test]
fn they_survive_a_crash() {
    let Some(rig) = Rig::any() else { return };
    rig.start(EDIT);
    rig.host.kill_supervisor("job");
    assert_eq!(rig.changes("job"), ["modified a", "deleted b", "added dir/new"]);
    assert_eq!(rig.host.exec("job", SHOW).ok(), EDITED);
}

#[test]
fn forks_from_before_and_after_a_crash_try_different_things() {
    if lacks(Feature::Fork) {
        return;
    }
    for rig in Rig::on_each_source() {
        rig.start(EDIT);
        rig.sandmount("fork job one").ok();
        rig.host.kill_supervisor("job");
        assert_eq!(rig.changes("job"), ["modified a", "deleted b", "added dir/new"]);
        assert!(!rig.sandmount("fork job two").fails(0, "").stderr.contains("is shared"));
        for name in ["one", "two"] {
            assert_eq!(rig.host.exec(name, &format!("{SHOW}; echo {name} >> a")).ok(), EDITED);
        }
        assert_eq!(rig.source(), UNTOUCHED);
        rig.sandmount("apply two").ok();
        rig.sandmount("apply one").fails(3, "/workspace/a");
        assert_eq!(rig.source(), "a:edited a:two dir/c:c dir/new:new\n");
    }
}

#[test]
fn a_fork_that_replaces_the_mount_starts_clean() {
    if lacks(Feature::Fork) || lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::folder();
    rig.stage(EDIT);
    rig.host.mkdir("other");
    rig.sandmount("fork job copy -v ./other:/workspace:staged").ok();
    assert_eq!((rig.changes("copy").len(), rig.host.exec("copy", "ls").ok()), (0, String::new()));
}
