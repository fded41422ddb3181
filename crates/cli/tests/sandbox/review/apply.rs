//! What `apply` refuses, and what it warns of.

use std::fs;
use std::os::unix::fs::symlink;

use crate::conformance::review::{EDIT, EDITED, Rig, UNTOUCHED};
use crate::conformance::{Feature, lacks};

#[test]
fn a_conflict_in_one_mount_keeps_every_mount_unwritten() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::folder();
    rig.host.write("zone/z", "z");
    rig.run_as(
        "staged",
        &["--name", "job", "-v", "./zone:/zone:staged"],
        &format!("{EDIT}; echo ours > /zone/z"),
    )
    .ok();
    rig.host.write("zone/z", "theirs");
    assert!(rig.sandmount("diff job").ok().contains("! /zone/z has changed in the source too"));
    rig.sandmount("apply job").fails(3, "/zone/z");
    assert_eq!(rig.source(), UNTOUCHED);
    rig.sandmount("apply job /workspace").ok();
    assert_eq!((rig.source(), rig.host.read("zone/z")), (EDITED.into(), "theirs".into()));
}

#[test]
fn apply_warns_of_what_would_run_on_the_host() {
    let Some(rig) = Rig::any() else { return };
    rig.stage("mkdir -p .git/hooks; echo 'echo hi' > .git/hooks/pre-commit; echo '[core]' > .git/config; echo x > a");
    let ran = rig.sandmount("apply job").fails(0, "warning: /workspace/.git/hooks/pre-commit is a git hook");
    assert_eq!(
        ran.fails(0, "warning: /workspace/.git/config holds git's settings")
            .stderr
            .matches("warning")
            .count(),
        2
    );
}

#[test]
fn apply_never_follows_a_link_out_of_the_source() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::folder();
    let elsewhere = rig.host.mkdir("elsewhere");
    rig.stage("echo new > dir/new");
    fs::remove_dir_all(rig.host.path("source/dir")).unwrap();
    symlink(&elsewhere, rig.host.path("source/dir")).unwrap();
    rig.sandmount("apply job").fails(3, "/workspace/dir");
    rig.sandmount("apply --force job");
    assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 0);
}

#[test]
fn paths_that_hold_no_change_are_refused() {
    let Some(rig) = Rig::any() else { return };
    rig.stage(EDIT);
    rig.sandmount("apply job a typo").fails(1, "typo");
    rig.sandmount("discard job /etc").fails(1, "/etc");
    rig.sandmount("apply job ../x").fails(1, "contains `..`");
    rig.sandmount("diff nobody").fails(1, "no sandbox named nobody");
    assert_eq!((rig.source(), rig.changes("job").len()), (UNTOUCHED.into(), 3));
}

#[test]
fn apply_warns_of_links_that_stand_in_for_settings_or_lead_out() {
    let Some(rig) = Rig::any() else { return };
    rig.stage("ln -s dir .vscode; ln -s . here; ln -s here/../x out; ln -s ../a dir/in");
    let ran = rig
        .sandmount("apply job")
        .fails(0, ".vscode is a link in the place of")
        .fails(0, "out is a link that can");
    assert_eq!(ran.stderr.matches("warning").count(), 2);
}
