//! `head` shares the host's working tree, and never its `.git`.

use super::super::{Feature, can, hosts};
use super::{PLANT, Rig, TRUST};

const HEAD: &[&str] = &["--name", "job", "--strategy", "head"];

/// A provider that shares no disk must say so instead.
fn is_supported(rig: &Rig) -> bool {
    let shares_disk = can(Feature::HostFolders);
    if !shares_disk {
        rig.run(HEAD, "true").fails(125, "shares no disk");
    }
    shares_disk
}

#[test]
fn edits_show_at_once_and_commits_come_at_a_sync() {
    for rig in hosts().map(Rig::of).filter(is_supported) {
        rig.sh("echo mine > b; echo staged > s; git add s");
        rig.create(HEAD);
        assert_eq!(
            rig.exec("job", "git branch --show-current; cat b; put a 2; echo draft > d"),
            "main\nmine"
        );
        assert_eq!(rig.sh("cat a; git rev-list --count HEAD"), "2\n2");
        rig.host.sandmount(&["hibernate", "job"]).ok();
        assert_eq!(rig.sync("job"), ["a: 2"]);
        assert_eq!(rig.sh("git status --short"), " M b\nA  s\n?? d");

        rig.sh("git commit -qam both");
        rig.exec("job", "put c 1");
        rig.host.sandmount(&["fork", "job", "copy"]).fails(0, "/workspace is shared with job");
        assert_eq!(rig.sync("copy"), ["c: 1"]);
        assert!(rig.sync("job").is_empty());
        rig.host.sandmount(&["rm", "job", "copy"]).ok();
        assert_eq!((rig.sh("git status --short"), rig.refs()), ("?? d".into(), "refs/heads/main".into()));
    }
}

#[test]
fn the_hosts_dot_git_is_out_of_reach_in_a_main_and_a_linked_worktree() {
    for rig in hosts().map(Rig::of).filter(is_supported) {
        rig.sh(&format!("git worktree add -q ../linked -b topic; git config secret.token hunter2; {TRUST}"));
        let describe = "cat .git/config ../linked/.git; ls .git/hooks";
        let before = rig.sh(describe);
        let script =
            format!("git config secret.token && exit 1; mv .git moved 2>/dev/null && exit 1; {PLANT}");
        rig.run_on("repo", HEAD, &script).fails(0, "1 new commit on main");
        rig.run_on("linked", HEAD, &script).fails(0, "1 new commit on topic");
        assert_eq!(rig.sh(describe), before);
        assert!(!rig.host.home().join("ran").exists());
    }
}
