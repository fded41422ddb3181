//! No way of ending a sandbox drops its work, short of force.

use sandmount::{GitSpec, SandboxSpec};

use crate::conformance::git::Rig;
use crate::conformance::{Storage, sandbox};

#[test]
fn uncommitted_work_other_branches_and_stashes_are_saved_and_named() {
    let rig = Rig::new();
    let Some(data) = Storage::new(&rig.host, "data") else { return };
    data.write("keep", "");
    let script = "put .gitignore junk; git checkout -qb idea; put idea 1; git checkout -q -
        echo stashed > a; git stash -q
        echo edited > a; rm b; echo new > new; touch junk; git init -q nested; echo 1 > nested/n";
    let ran = rig.run(&["--name", "job", "--mount", &data.mount("/workspace/da ta", "rw")], script);
    ran.fails(0, "uncommitted work is saved on the branch sandmount/job-uncommitted")
        .fails(0, "branch idea is saved on the branch sandmount/job-idea")
        .fails(0, "a stash is saved");
    assert_eq!(
        rig.sh("git diff --no-renames --name-status main sandmount/job-uncommitted"),
        "M\ta\nD\tb\nA\tnested/n\nA\tnew"
    );
    assert_eq!(rig.sh("git show sandmount/job-idea:idea sandmount/job-stash:a; cat a"), "1\nstashed\n1");
    assert!(rig.host.sandbox_folders().is_empty());

    rig.run(&["--name", "job"], "echo again > a").fails(0, "sandmount/job-uncommitted-2");
    assert_eq!(rig.sh("git show sandmount/job-uncommitted:a sandmount/job-uncommitted-2:a"), "edited\nagain");
}

#[test]
fn commits_come_home_from_wherever_head_is_and_whatever_the_exit_code() {
    let rig = Rig::new();
    rig.run(&[], "git checkout -qb feature; put c 1; exit 7").fails(7, "c: 1");
    rig.run(&[], "put d 1; git checkout -q HEAD~2").fails(0, "d: 1");
    assert_eq!((rig.sh("echo *"), rig.refs()), ("a b c d".into(), "refs/heads/main".into()));
}

#[test]
fn run_keeps_a_sandbox_whose_commits_did_not_land() {
    let rig = Rig::new();
    rig.sh("echo mine > a");
    rig.run(&["--name", "job"], "put a 2").fails(125, "sandbox job is kept").fails(125, "sandmount sync job");
    assert_eq!(rig.host.status("job"), "hibernated");
    rig.host.sandmount(&["rm", "job"]).ok();
    assert_eq!(rig.sh("git show sandmount/job:a; cat a"), "2\nmine");
}

#[tokio::test]
async fn close_reports_what_came_home() {
    let rig = Rig::new();
    let spec = SandboxSpec::new().with_git(GitSpec::new(rig.host.path("repo")).with_branch("work"));
    for (spec, removed) in [(spec.clone().with_name("kept".parse().unwrap()), false), (spec, true)] {
        let sandbox = sandbox(&rig.host, spec).await;
        sandbox.exec().run("git commit --allow-empty -m done; touch draft").await.unwrap();
        let closed = sandbox.close().await.unwrap();
        let synced = closed.synced.unwrap();
        assert_eq!((closed.removed, synced.saved.len()), (removed, usize::from(removed)));
        assert_eq!(synced.commits[0].id, rig.sh("git rev-parse work"));
    }
}

#[test]
fn work_in_the_sandboxs_linked_worktrees_is_saved() {
    let rig = Rig::new();
    rig.create(&["--name", "job"]);
    rig.exec(
        "job",
        "git worktree add -q /tmp/one -b side; echo x > /tmp/one/new
        git worktree add -q --detach '/tmp/t wo'; cd '/tmp/t wo'; put c 1",
    );
    rig.host.sandmount(&["hibernate", "job"]).ok();
    rig.host.sandmount(&["rm", "job"]).ok();
    assert_eq!(rig.sh("git show sandmount/job-uncommitted:new sandmount/job-detached:c"), "x\n1");
}
