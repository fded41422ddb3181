//! Nothing that the sandbox put in its repository runs on the host, or reaches its terminal.

use crate::conformance::git::{PLANT, Rig, TRUST};

#[test]
fn hooks_filters_and_merge_drivers_from_the_sandbox_do_not_run() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    rig.exec("job", &format!("{PLANT}; exec </dev/null"));
    rig.sh(&format!("put b 2; {TRUST}"));
    assert_eq!(rig.sync("job"), ["planted"]);
    rig.exec("job", "exec </dev/null; put a 2");
    assert_eq!(rig.sync("job"), ["a: 2"]);
    rig.exec("job", "exec </dev/null; put b 3");
    rig.host.sandmount(&["sync", "job"]).fails(3, "both sides changed b");
    rig.run(&[], "true").ok();
    assert!(!rig.host.home().join("ran").exists());

    // Left to itself, git does run them.
    rig.sh("git status");
    assert!(rig.host.home().join("ran").exists());
}

#[test]
fn a_commit_that_would_write_into_dot_git_is_refused() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    let script = r#"
        inner=$(printf '100644 blob %s\tconfig\n' $(git rev-parse HEAD:a) | git mktree)
        tree=$(printf '040000 tree %s\t.git\n' $inner | git mktree)
        git update-ref HEAD $(git commit-tree -p HEAD -m bad $tree)"#;
    rig.exec("job", script);
    rig.host.sandmount(&["sync", "job"]).fails(1, "did not pass git's checks");
    assert_eq!(rig.sh("git rev-list --all --count"), "2");
}

#[test]
fn a_subject_cannot_inject_terminal_escapes() {
    let rig = Rig::new();
    let ran = rig.run(&[], r#"git commit -q --allow-empty -m "$(printf 'x\033[2Jy')""#).fails(0, "[2Jy");
    assert!(!ran.stderr.contains('\x1b'));
}
