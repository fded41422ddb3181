//! `apply` and `discard`.

use std::fs;
use std::process::Stdio;

use sandmount::{ApplyOptions, ErrorKind, MountSpec, SandboxSpec};
use sandmount_testkit::{Bucket, Fault, Proxy, Server, wait_for};

use super::super::{Feature, can, create, lacks, sandbox};
use super::{EDIT, EDITED, Rig, SHOW, UNTOUCHED};
use crate::common::Host;

#[test]
fn a_hibernated_sandboxs_changes_are_applied_or_discarded_by_path_without_waking_it() {
    for rig in Rig::on_each_source() {
        rig.stage(EDIT);
        assert_eq!(rig.source(), UNTOUCHED);
        assert_eq!(rig.changes("job"), ["modified a", "deleted b", "added dir/new"]);
        assert_eq!(rig.sandmount("apply job /workspace/dir").ok(), "A /workspace/dir/new\n");
        assert_eq!(rig.sandmount("discard job b").ok(), "D /workspace/b\n");
        assert_eq!(rig.source(), "a:a b:b dir/c:c dir/new:new\n");
        assert_eq!(rig.host.status("job"), "hibernated");

        assert_eq!(
            rig.host.exec("job", &format!("echo more >> a; {SHOW}")).ok(),
            "a:edited a:more b:b dir/c:c dir/new:new\n"
        );
        rig.sandmount("apply job").fails(0, "applied 1 change");
        rig.sandmount("rm job").ok();
        assert_eq!(rig.source(), "a:edited a:more b:b dir/c:c dir/new:new\n");
    }
}

#[test]
fn work_goes_on_in_a_running_or_paused_sandbox_after_apply_and_discard() {
    for rig in Rig::on_each_source() {
        rig.start(EDIT);
        rig.sandmount("apply job").ok();
        assert_eq!(rig.source(), EDITED);
        rig.host.exec("job", "echo again > a; mv dir moved; cat a moved/c").ok();
        if can(Feature::Pause) {
            rig.sandmount("pause job").ok();
        }
        assert_eq!(rig.changes("job").len(), 5);
        rig.sandmount("discard job").ok();
        assert_eq!(rig.host.status("job"), if can(Feature::Pause) { "paused" } else { "running" });
        assert_eq!(rig.host.exec("job", SHOW).ok(), EDITED);
        rig.sandmount("diff job").fails(0, "no staged changes");
    }
}

#[test]
fn a_conflict_writes_nothing_and_exits_with_3_unless_forced() {
    for rig in Rig::on_each_source() {
        rig.stage(EDIT);
        rig.outside("echo theirs > a");
        rig.sandmount("apply job").fails(3, "/workspace/a");
        assert_eq!(rig.source(), "a:theirs b:b dir/c:c\n");
        rig.sandmount("apply --force job").ok();
        assert_eq!(rig.source(), EDITED);
    }
}

#[test]
fn a_digest_refuses_anything_but_what_was_shown() {
    let Some(rig) = Rig::any() else { return };
    rig.start(EDIT);
    let digest = || rig.host.json(&["diff", "job"])["digest"].as_str().unwrap().to_owned();
    let shown = digest();
    rig.sandmount("diff job").fails(0, &shown);
    rig.host.exec("job", "echo EDITED > a").ok();
    rig.sandmount(&format!("apply --force --digest {shown} job")).fails(3, "");
    assert_eq!(rig.source(), UNTOUCHED);
    let shown = digest();
    rig.sandmount("hibernate job").ok();
    rig.sandmount(&format!("apply --digest {shown} job")).ok();
    assert_eq!(rig.outside("cat a"), "EDITED\n");
}

#[test]
fn read_only_keys_are_enough_to_stage_and_other_keys_can_apply() {
    let Some((bucket, admin)) = Bucket::with_limited_keys(Server::Minio).zip(Bucket::minio()) else { return };
    let (host, proxy) = (Host::new(), Proxy::to(&bucket));
    let mut bucket = bucket.through(&proxy);
    bucket.put("allowed/review/page", "old\n");
    let mount = |bucket: &Bucket| bucket.mount("allowed/review", "path=/site,mode=staged");
    create(&host, &["--name", "job", "--mount", &mount(&bucket)]);
    host.exec("job", "echo new > /site/page; sync /site/page").ok();
    for command in ["mounts flush job", "hibernate job", "fork job copy", "rm --force copy"] {
        if command.contains("copy") && !can(Feature::Fork) {
            continue;
        }
        host.sandmount(&command.split(' ').collect::<Vec<_>>()).ok();
    }
    assert!(host.sandmount(&["diff", "job"]).ok().ends_with("-old\n+new\n"));
    assert!(proxy.take_requests().iter().all(|request| ["GET", "HEAD"].contains(&request.method.as_str())));

    host.sandmount(&["apply", "job"]).fails(1, "nothing was applied");
    bucket.credentials = admin.credentials;
    host.sandmount(&["mounts", "add", "job", "--mount", &mount(&bucket)]).ok();
    host.sandmount(&["apply", "job"]).ok();
    assert_eq!(bucket.text("allowed/review/page").unwrap(), "new\n");
}

#[test]
fn a_killed_apply_to_a_bucket_finishes_when_run_again() {
    let Some(bucket) = Bucket::minio() else { return };
    let proxy = Proxy::to(&bucket);
    let rig = Rig::new(Host::new(), bucket.through(&proxy).mount("", "refresh=0s"));
    rig.stage(EDIT);
    // One write is made and never acknowledged, and another is never made.
    proxy.set_rule(|request| match (request.method.as_str(), request.key.as_str()) {
        ("PUT", "dir/new") => Some(Fault::LoseReply),
        // It comes next, and might land only after the second apply has looked.
        ("PUT", "a") => Some(Fault::Drop),
        ("DELETE" | "POST", _) => Some(Fault::Stall),
        _ => None,
    });
    let mut apply = rig.host.command(&["apply", "job"]).stdout(Stdio::null()).spawn().unwrap();
    wait_for("a part to be applied", || bucket.get("dir/new"));
    apply.kill().unwrap();
    apply.wait().unwrap();
    assert!(bucket.get("b").is_some());

    proxy.set_rule(|_| None);
    rig.sandmount("apply job").ok();
    assert_eq!((rig.source(), rig.changes("job").len()), (EDITED.into(), 0));
}

#[test]
fn a_killed_apply_to_a_folder_finishes_when_run_again() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::folder();
    rig.stage("rm b; mkdir many; cd many; for n in $(seq 400); do echo $n > $n; done");
    let mut apply = rig.host.command(&["apply", "job"]).stdout(Stdio::null()).spawn().unwrap();
    wait_for("a part to be applied", || fs::read_dir(rig.host.path("source/many")).ok()?.nth(1).map(drop));
    apply.kill().unwrap();
    apply.wait().unwrap();

    rig.sandmount("apply job").ok();
    assert_eq!(
        rig.outside("echo $(ls -A); ls -A many | wc -l; cat many/* | sort -u | wc -l"),
        "a dir many\n400\n400\n"
    );
    rig.sandmount("rm job").ok();
}

#[tokio::test]
async fn the_library_reviews_and_close_says_what_kept_the_sandbox() {
    let Some(rig) = Rig::any() else { return };
    let mount = MountSpec::parse_long(format!("{},mode=staged", rig.mount)).unwrap();
    let sandbox = sandbox(&rig.host, SandboxSpec::new().with_mount(mount)).await;
    sandbox.exec().run(EDIT).await.unwrap();
    let closed = sandbox.close().await.unwrap();
    assert_eq!((closed.removed, closed.staged_changes), (false, 3));
    assert_eq!(sandbox.remove().await.unwrap_err().kind(), ErrorKind::Conflict);

    let (list, diff) =
        (sandbox.changes().list(None).await.unwrap(), sandbox.changes().diff(None).await.unwrap());
    assert_eq!((&list.digest, &list.changes[0].patch), (&diff.digest, &None));
    assert_eq!(diff.changes[0].patch.as_deref(), Some("@@ -1 +1 @@\n-a\n+edited\n"));
    let applied = sandbox.changes().apply(ApplyOptions::new().with_digest(diff.digest)).await.unwrap();
    assert_eq!(applied.changes, list.changes);
    assert!(sandbox.close().await.unwrap().removed);
}
