//! Where commits land, beside the host's own work.

use crate::common::Ran;
use crate::conformance::git::Rig;
use crate::conformance::{create, provider};

#[test]
fn a_git_that_cannot_start_is_no_conflict_and_the_next_sync_lands() {
    let rig = Rig::new();
    let name = rig.create(&[]);
    rig.exec(&name, "put c 1");
    // It exits as git's own sandbox does when that cannot start.
    rig.sh(r#"mkdir ../broken; cd ../broken; real=$(command -v git)
        printf '#!/bin/sh\ncase "$*" in *--ff-only*) exit 125; esac; exec %s "$@"' "$real" > git; chmod +x git"#);
    let path = format!("{}:/usr/bin:/bin", rig.host.path("broken").display());
    Ran::of(rig.host.command(&["sync", &name]).env("PATH", path)).fails(1, "cannot run git");
    assert_eq!(rig.sync(&name), ["c: 1"]);
}

#[test]
fn the_locks_that_a_killed_sync_left_do_not_stop_the_next() {
    let rig = Rig::new();
    let name = rig.create(&[]);
    let locks = "packed-refs.lock refs/sandmount/last.lock refs/sandmount/landed/$(git rev-parse HEAD).lock";
    rig.exec(&name, &format!("put c 1; cd .git; mkdir -p refs/sandmount/landed; touch {locks}"));
    assert_eq!(rig.sync(&name), ["c: 1"]);
    assert!(rig.sync(&name).is_empty());
    rig.host.sandmount(&["rm", &name]).ok();
}

#[test]
fn the_locks_that_a_killed_sync_left_on_the_host_do_not_stop_the_next() {
    let rig = Rig::new();
    let name = rig.create(&[]);
    let tip = rig.exec(&name, "put c 1; git rev-parse HEAD");
    rig.sh(&format!("mkdir -p .git/refs/sandmount/in; touch .git/refs/sandmount/in/{tip}.lock"));
    assert_eq!(rig.sync(&name), ["c: 1"]);
    assert_eq!(rig.refs(), "refs/heads/main");

    // This one may be the user's own git's, so it stays.
    rig.exec(&name, "put c 2");
    rig.sh("touch .git/packed-refs.lock");
    assert_eq!(rig.sync(&name), ["c: 2"]);
    rig.host.sandmount(&["rm", &name]).ok();
    assert!(rig.host.path("repo/.git/packed-refs.lock").exists());
}

#[test]
fn what_the_host_commits_meanwhile_is_merged() {
    let rig = Rig::new();
    let name = rig.create(&[]);
    let theirs = rig.exec(&name, "put a 2; git rev-parse HEAD");
    let ours = rig.sh("put b 2; git rev-parse HEAD");
    assert_eq!(rig.sync(&name), ["a: 2"]);
    assert_eq!(
        rig.sh("git log -1 --format=%P; cat a b; git status --short"),
        format!("{ours} {theirs}\n2\n2")
    );
}

#[test]
fn on_a_conflict_the_work_stays_on_a_branch_and_the_host_is_not_mid_merge() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    let theirs = rig.exec("job", "put a theirs; git rev-parse HEAD");
    let ours = rig.sh("put a ours; git rev-parse HEAD");
    rig.host.sandmount(&["sync", "job"]).fails(3, "both sides changed a").fails(3, "git merge sandmount/job");
    assert_eq!(rig.sh("git rev-parse HEAD sandmount/job; git status --short"), format!("{ours}\n{theirs}"));
    assert!(!rig.host.path("repo/.git/MERGE_HEAD").exists());

    rig.sh("git merge -qs ours -m settled sandmount/job");
    assert!(rig.sync("job").is_empty());
    assert_eq!(rig.refs(), "refs/heads/main");
}

#[test]
fn the_hosts_uncommitted_edits_are_never_stashed_reset_or_overwritten() {
    let rig = Rig::new();
    rig.sh("put .gitignore .env; git config merge.autoStash true; echo mine > b; echo staged > s; git add s");
    let created =
        rig.host.sandmount(&["create", "--provider", &provider(), "--name", "job", "--git", "repo"]);
    created.fails(0, "without your edits to b, s");
    rig.exec("job", "put a 2");
    assert_eq!(rig.sync("job"), ["a: 2"]);
    assert_eq!(rig.sh("git status --short"), " M b\nA  s");

    for (file, undo) in [("b", "git checkout -q b"), ("untracked", "rm untracked"), (".env", "rm .env")] {
        rig.sh(&format!("echo mine > {file}"));
        rig.exec("job", &format!("echo theirs > {file}; git add -f {file}; git commit -qm {file}"));
        rig.host.sandmount(&["sync", "job"]).fails(3, file);
        assert_eq!(rig.sh(&format!("cat {file}; git stash list")), "mine");
        rig.sh(undo);
        assert_eq!(rig.sync("job"), [file]);
    }
}

#[test]
fn a_named_branch_is_made_and_then_continued() {
    let rig = Rig::new();
    assert_eq!(rig.run(&["--branch", "agent/fix"], "put c 1; git branch --show-current").ok(), "agent/fix\n");
    assert_eq!(
        rig.run(&["--branch", "agent/fix"], "cat c; put c 2").fails(0, "1 new commit on agent/fix").stdout,
        "1\n"
    );
    rig.run(&["--name", "job", "--strategy", "branch"], "put d 1").ok();
    assert_eq!(
        rig.sh("git log --format=%s main..agent/fix; git log --format=%s main..sandmount/job"),
        "c: 2\nc: 1\nd: 1"
    );
    assert_eq!(rig.sh("git branch --show-current; ls"), "main\na\nb");
}

#[test]
fn five_sandboxes_syncing_at_once_lose_nothing() {
    let rig = Rig::new();
    let names = ["p", "q", "r", "s", "t"];
    for name in names {
        rig.create(&["--name", name]);
        rig.exec(name, &format!("put {name} 1"));
    }
    std::thread::scope(|scope| {
        for name in names {
            let rig = &rig;
            scope.spawn(move || assert_eq!(rig.sync(name), [format!("{name}: 1")]));
        }
    });
    assert_eq!(rig.sh("echo *; git status --short; git fsck --no-dangling"), "a b p q r s t");
    assert_eq!(rig.refs(), "refs/heads/main");
}

#[test]
fn a_profile_gives_each_key_its_branch() {
    let rig = Rig::new();
    rig.host.write("config.toml", "[profiles.fix]\ngit = 'repo'\nbranch = 'fix/{key}'\n");
    let name = create(&rig.host, &["--config", "config.toml", "--profile", "fix", "--key", "17"]);
    rig.exec(&name, "put c 1");
    rig.host.sandmount(&["hibernate", &name]).ok();
    create(&rig.host, &["--config", "config.toml", "--profile", "fix", "--key", "17"]);
    assert_eq!(rig.sync(&name), ["c: 1"]);
    assert_eq!(rig.sh("git show fix/17:c"), "1");
}

#[test]
fn what_an_amend_took_out_is_not_merged_back_in() {
    let rig = Rig::new();
    rig.create(&["--name", "job", "--branch", "fix"]);
    rig.exec("job", "echo 1 > secret; git add secret; put c 1");
    rig.sync("job");
    rig.exec("job", "git rm -q secret; git commit -q --amend -m amended");
    rig.host.sandmount(&["sync", "job"]).fails(3, "the sandbox has replaced the commit");
    rig.sh("git branch -f fix sandmount/job");
    rig.exec("job", "put d 1");
    assert_eq!(rig.sync("job"), ["d: 1"]);
    assert_eq!(rig.sh("git ls-tree --name-only fix"), "a\nb\nc\nd");
}
