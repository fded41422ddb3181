//! A repository goes in, and its commits come home.

mod head;

use std::fs;

use sandmount_testkit::wait_for;

use super::{Feature, can, create, hosts, lacks, run, wait_for_status};
use crate::common::{Host, Ran};

/// Shell functions for both sides. `put FILE TEXT` commits one file.
const PRELUDE: &str = r#"set -e; put() { echo "$2" > "$1"; git add "$1"; git commit -qm "$1: $2"; }; "#;

/// Plants a script as every kind of program that git runs, in tracked files and in the sandbox's `.git`.
pub(crate) const PLANT: &str = r#"
    mkdir -p hooks; printf '#!/bin/sh\ntouch "$HOME/ran"; cat\n' > run.sh; chmod +x run.sh
    for hook in post-merge post-checkout post-index-change reference-transaction pre-merge-commit; do
        cp run.sh hooks/$hook
    done
    echo '* filter=project merge=project' > .gitattributes
    git add .; git commit -qm planted
    cp hooks/* "$(git rev-parse --git-path hooks)"
    git config core.sshCommand ./run.sh; git config uploadpack.packObjectsHook ./run.sh"#;

/// The host's own settings point at tracked files, as many projects' do.
pub(crate) const TRUST: &str = "git config core.hooksPath hooks; git config core.fsmonitor ./run.sh
    for key in filter.project.smudge filter.project.clean merge.project.driver; do git config $key ./run.sh; done";

/// A user with an identity, whose `repo` has `a` and `b` in two commits on `main`.
pub(crate) struct Rig {
    pub(crate) host: Host,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::of(Host::new())
    }

    pub(crate) fn of(host: Host) -> Self {
        let rig = Self::without_commits(host);
        rig.sh("put a 1; put b 1");
        rig
    }

    pub(crate) fn without_commits(host: Host) -> Self {
        let settings = "[user]\nname = Test O'User\nemail = user@example.com\n[init]\ndefaultBranch = main\n";
        fs::write(host.home().join(".gitconfig"), settings).unwrap();
        host.mkdir("repo");
        let rig = Self { host };
        rig.sh("git init -q");
        rig
    }

    /// Runs a script in the host's repository.
    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        let mut shell = self.host.program("sh");
        let shell = shell.args(["-c", &format!("{PRELUDE}{script}")]).current_dir(self.host.path("repo"));
        Ran::of(shell).ok().trim_end().to_owned()
    }

    #[track_caller]
    pub(crate) fn create(&self, options: &[&str]) -> String {
        create(&self.host, &[&["--git", "repo"], options].concat())
    }

    #[track_caller]
    pub(crate) fn exec(&self, name: &str, script: &str) -> String {
        self.host.exec(name, &format!("{PRELUDE}{script}")).ok().trim_end().to_owned()
    }

    pub(crate) fn run_on(&self, repo: &str, options: &[&str], script: &str) -> Ran {
        run(&self.host, &[&["--git", repo], options].concat(), &format!("{PRELUDE}{script}"))
    }

    pub(crate) fn run(&self, options: &[&str], script: &str) -> Ran {
        self.run_on("repo", options, script)
    }

    /// The subjects of the commits that came home.
    #[track_caller]
    pub(crate) fn sync(&self, name: &str) -> Vec<String> {
        let synced = self.host.json(&["sync", name]);
        synced["commits"]
            .as_array()
            .unwrap()
            .iter()
            .map(|commit| commit["subject"].as_str().unwrap().into())
            .collect()
    }

    pub(crate) fn refs(&self) -> String {
        self.sh("git for-each-ref --format='%(refname)' | tr '\\n' ' '")
    }
}

#[test]
fn a_merge_a_binary_and_a_crlf_file_keep_their_commit_ids() {
    for rig in hosts().map(Rig::of) {
        rig.sh(r"printf '\211PNG\0\1' > logo.png; git add .; git commit -qm logo; git tag -am one v1");
        let script = r"
            start=$(git branch --show-current); echo $PWD $(git describe)
            git checkout -qb side; printf '\211PNG\0\2' > logo.png; git commit -qam png
            git checkout -q $start; printf 'x\r\n' > dos; git add dos; git commit -qm dos
            git merge -q --no-commit side 2>&1 >/dev/null | :; put own 1
            git rev-parse HEAD";
        let ran = rig.run(&[], script).fails(0, "3 new commits on main").fails(0, "own: 1");
        assert_eq!(ran.stdout, format!("/workspace v1\n{}\n", rig.sh("git rev-parse main")));
        assert_eq!(fs::read(rig.host.path("repo/logo.png")).unwrap(), b"\x89PNG\0\x02");
        assert_eq!((rig.host.read("repo/dos"), rig.host.read("repo/own")), ("x\r\n".into(), "1\n".into()));
        assert_eq!(
            rig.sh("git log -1 --format='%an <%ae>'; git status --short"),
            "Test O'User <user@example.com>"
        );
        assert_eq!(rig.refs(), "refs/heads/main refs/tags/v1");
        assert!(rig.host.sandbox_folders().is_empty());
    }
}

#[test]
fn each_commit_arrives_once_and_a_later_sync_sends_only_what_is_new() {
    let rig = Rig::new();
    let name = rig.create(&[]);
    let info = rig.host.json(&["inspect", &name]);
    assert_eq!((&info["worktreePath"], &info["git"]["branch"]), (&"/workspace".into(), &"main".into()));
    rig.exec(&name, "head -c 2000000 /dev/urandom > big; git add big; put c 1");
    assert_eq!(rig.sync(&name), ["c: 1"]);
    assert!(rig.sync(&name).is_empty());

    let stored = || rig.sh("cat .git/objects/pack/*.pack | wc -c").parse::<u64>().unwrap();
    let before = stored();
    rig.exec(&name, "put c 2; put d 1");
    rig.host.sandmount(&["hibernate", &name]).ok();
    assert_eq!(rig.sync(&name), ["c: 2", "d: 1"]);
    assert!(stored() - before < 10_000);
    assert_eq!(rig.sh("git rev-list --count main; git fsck --no-dangling"), "5");
    rig.host.sandmount(&["rm", &name]).ok();
}

#[test]
fn a_fork_has_the_commits_so_far_and_a_branch_of_its_own() {
    if lacks(Feature::Fork) {
        return;
    }
    let rig = Rig::new();
    rig.create(&["--name", "base", "--strategy", "branch"]);
    rig.exec("base", "put shared 1");
    rig.host.sandmount(&["fork", "base", "one"]).ok();
    rig.host.sandmount(&["fork", "base", "two", "--branch", "second"]).ok();
    rig.host.sandmount(&["fork", "base", "three", "--strategy", "head"]).fails(1, "cannot change");
    for name in ["one", "two"] {
        rig.exec(name, &format!("put try {name}"));
        assert_eq!(rig.sync(name), ["shared: 1".into(), format!("try: {name}")]);
    }
    assert_eq!(rig.sh("git show sandmount/one:try second:try"), "one\ntwo");
}

#[test]
fn rm_refuses_unsynced_commits_however_the_sandbox_stopped() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    rig.exec("job", "put c 1; echo draft > d");
    rig.host.sandmount(&["rm", "job"]).fails(3, "sandmount sync job");
    assert_eq!(rig.host.status("job"), "running");
    rig.host.kill_supervisor("job");
    for _ in 0..2 {
        rig.host.sandmount(&["rm", "job"]).fails(3, "commits that the host lacks");
        assert_eq!(rig.host.status("job"), "hibernated");
    }
    if can(Feature::Fork) {
        rig.host.sandmount(&["fork", "job", "copy"]).ok();
        rig.host.sandmount(&["rm", "--force", "copy"]).ok();
    }
    assert_eq!(rig.sh("git rev-list --all --count"), "2");

    rig.sync("job");
    rig.host.sandmount(&["rm", "job"]).fails(0, "sandmount/job-uncommitted");
    assert!(rig.host.sandbox_folders().is_empty());
}

#[test]
fn a_ttl_removes_only_a_sandbox_with_nothing_to_bring_home() {
    if lacks(Feature::Fork) {
        return;
    }
    let rig = Rig::new();
    rig.create(&["--name", "busy"]);
    rig.exec("busy", "put c 1");
    rig.host.sandmount(&["fork", "busy", "old", "--ttl", "1ms"]).ok();
    wait_for_status(&rig.host, "old", "hibernated");
    assert_eq!(rig.host.sandmount(&["prune"]).ok(), "");
    assert_eq!(rig.sync("old"), ["c: 1"]);
    wait_for("its removal", || (rig.host.sandbox_folders() == ["busy"]).then_some(()));
}

#[test]
fn no_mount_lets_the_sandbox_write_to_the_hosts_repository() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::new();
    for source in [".", "./repo", "./repo/.git/hooks"] {
        rig.run(&["-v", &format!("{source}:/host")], "true").fails(125, "write to the host's .git");
    }
    let name = rig.create(&["-v", "./repo:/seen:ro"]);
    rig.host.sandmount(&["mounts", "add", &name, "-v", "./repo:/host"]).fails(1, "write to the host's .git");
}
