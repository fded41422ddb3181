//! Repositories of every shape work, or get a clear message.

use crate::common::Host;
use crate::conformance::git::Rig;
use crate::conformance::{Feature, Storage, create, lacks};
use crate::images::registry::busybox_root;

#[test]
fn a_linked_worktree_gets_its_own_branchs_commits() {
    let rig = Rig::new();
    rig.sh("git worktree add -q ../linked -b topic; mkdir ../linked/inner");
    rig.run_on("linked/inner", &[], "put c 1").fails(0, "1 new commit on topic");
    assert_eq!(rig.sh("echo *; cd ../linked; cat c; git status --short"), "a b\n1");
    rig.run(&["--branch", "topic"], "put d 1").fails(125, "topic is checked out in another working tree");
}

#[test]
fn a_detached_head_moves_on_unless_the_host_has_gone_elsewhere() {
    let rig = Rig::new();
    rig.sh("git checkout -q --detach");
    rig.create(&["--name", "job"]);
    rig.exec("job", "put c 1");
    assert_eq!(rig.sync("job"), ["c: 1"]);
    assert_eq!(rig.sh("cat c; git rev-list --count main..HEAD"), "1\n1");
    rig.sh("git checkout -q main");
    rig.exec("job", "put c 2");
    rig.host.sandmount(&["sync", "job"]).fails(3, "detached HEAD has moved");
}

#[test]
fn commits_go_to_the_first_branch_when_the_host_has_switched_and_wait_out_a_merge() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    rig.exec("job", "put c 1");
    rig.sh("git checkout -qb other; put d 1");
    rig.sync("job");
    assert_eq!(rig.sh("git show main:c; echo *"), "1\na b d");
    rig.sh("git checkout -q main; git merge -q --no-commit other");
    rig.exec("job", "put c 2");
    rig.host.sandmount(&["sync", "job"]).fails(3, "in the middle of a merge");
}

#[test]
fn a_repository_with_no_commits_gets_its_first() {
    let rig = Rig::without_commits(Host::new());
    for name in ["one", "two"] {
        rig.create(&["--name", name]);
        assert!(rig.sync(name).is_empty());
        rig.exec(name, &format!("put {name} 1"));
    }
    rig.sh("echo one > .git/info/exclude; echo mine > one");
    rig.host.sandmount(&["sync", "one"]).fails(3, "the host's own one would be overwritten");
    rig.sh("rm one");
    assert_eq!([rig.sync("one"), rig.sync("two")], [["one: 1"], ["two: 1"]]);
    assert_eq!(rig.sh("echo *; git status --short"), "one two");
}

#[test]
fn bare_shallow_and_sha256_repositories_work() {
    let rig = Rig::new();
    rig.sh("git clone -q --bare . ../bare; git clone -q --depth 1 file://$PWD ../shallow
        git init -q --object-format=sha256 ../sha256; cd ../sha256; put a 1");
    for repo in ["bare", "shallow", "sha256"] {
        let id = rig.run_on(repo, &[], "put c 1; git log >/dev/null; git rev-parse HEAD").ok();
        assert_eq!(rig.sh(&format!("git -C ../{repo} rev-parse main")), id.trim());
    }
}

#[test]
fn commits_arrive_though_the_host_has_pruned_the_earlier_ones() {
    let rig = Rig::new();
    rig.create(&["--name", "job", "--branch", "work"]);
    rig.exec("job", "put c 1");
    rig.sync("job");
    rig.sh("git branch -qD work; git gc -q --prune=now");
    rig.exec("job", "put c 2");
    assert_eq!(rig.sync("job"), ["c: 1", "c: 2"]);
}

#[test]
fn submodules_and_lfs_files_are_named_in_warnings_both_ways() {
    let rig = Rig::new();
    let add = |module: &str, file: &str| {
        format!(
            "mkdir {module}; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),{module}
            put {file} 'version https://git-lfs.github.com/spec/v1'"
        )
    };
    rig.sh(&format!("put .gitattributes '*.bin filter=lfs'; {}", add("vendor", "model.bin")));
    rig.run(&[], &add("extra", "more.bin"))
        .fails(0, "submodules are empty folders in the sandbox: vendor")
        .fails(0, "LFS files are only pointers in the sandbox: model.bin")
        .fails(0, "not their files: extra")
        .fails(0, "only pointers came home for these LFS files: more.bin");
}

#[test]
fn wrong_options_are_refused_before_anything_starts() {
    let rig = Rig::new();
    rig.host.mkdir("plain");
    let Some(storage) = Storage::new(&rig.host, "data") else { return };
    rig.run_on("plain", &[], "true").fails(125, "not a git repository");
    rig.run_on("missing", &[], "true").fails(125, "cannot use the repository at missing");
    rig.run(&["--branch", "a..b"], "true").fails(125, "cannot be the name of a branch");
    rig.run(&["--branch", "b", "--strategy", "head"], "true").fails(125, "takes no branch");
    rig.run(&["--strategy", "merge"], "true").fails(125, "did you mean `merge-to-head`?");
    rig.run(&["--mount", &storage.mount("/workspace", "rw")], "true")
        .fails(125, "nothing can be mounted at /workspace");
    rig.run(&["--branch", "main/fix"], "true").fails(125, "beside the branch main");
    rig.host.run(&["--branch", "b"], "true").fails(125, "add --git REPO");
    assert!(rig.host.sandbox_folders().is_empty());
    rig.host.sandmount(&["sync", &create(&rig.host, &[])]).fails(1, "has no repository");
}

#[test]
fn an_image_without_git_gets_a_clear_error() {
    if lacks(Feature::FolderImages) {
        return;
    }
    let rig = Rig::new();
    let Some(_) = busybox_root(&rig.host, "image") else { return };
    rig.run(&["--image", "./image"], "true").fails(125, "the sandbox's image has no git");
    assert!(rig.host.sandbox_folders().is_empty());
    assert_eq!(rig.refs(), "refs/heads/main");
}
