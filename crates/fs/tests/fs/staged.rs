//! Staged and scratch mounts: what a review shows, and what apply and discard do.

use std::sync::Arc;

use sandmount_fs::{Errno, SetAttr, SetTime, Staging, copy_staged, staged_changes};
use sandmount_spec::{ErrorKind, MetadataMode, Side};
use sandmount_store::{Attributes, Nature, Store};

use crate::rig::{Rig, globs, let_refresh_pass, paths};
use crate::store::{Fault, LOCAL, Op, PLAIN, POSIX, TestStore};

const NATURES: [Nature; 4] = [Nature::OBJECTS, PLAIN, POSIX, LOCAL];
const NOTHING: [&str; 0] = [];

fn store(nature: Nature, files: &[(&str, &str)]) -> Arc<TestStore> {
    let store = TestStore::of(nature);
    files.iter().for_each(|(key, text)| store.plant(key, text));
    store
}

fn writes(store: &TestStore) -> Vec<(Op, String)> {
    store.take_log().into_iter().filter(|(op, _)| op.changes()).collect()
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_change_is_held_shown_and_applied() {
    for nature in NATURES {
        let store =
            store(nature, &[("edit", "old"), ("gone", "x"), ("d/f", "moved"), ("run", "#!"), ("kind", "k")]);
        let mut rig = Rig::staged(&store).await;
        rig.append("edit", "er").await.unwrap();
        rig.rm("gone").await.unwrap();
        rig.mv("d", "e").await.unwrap();
        rig.chmod("run", 0o755).await.unwrap();
        rig.symlink("link", "edit").await.unwrap();
        rig.mkdir("empty").await.unwrap();
        rig.rm("kind").await.unwrap();
        rig.mkdir("kind").await.unwrap();
        rig.put("kind/new", "new").await.unwrap();
        rig.fsync("edit").await.unwrap();
        rig.flush().await.unwrap();
        rig.close(false).await.unwrap();
        assert_eq!(staged_changes(&rig.options().state_dir).unwrap(), 9);
        rig.reopen().await.unwrap();
        let shown =
            ["D d/f", "A e/f", "M edit", "A empty", "D gone", "M kind", "A kind/new", "A link", "M run"];
        assert_eq!(rig.diff().await, shown);
        assert_eq!(rig.changes(&paths(&["e"])).await.unwrap()[0].renamed_from, paths(&["d/f"]).pop());
        assert_eq!(writes(&store), []);

        assert_eq!(rig.apply(&[], false).await.unwrap().into_result().unwrap().len(), shown.len());
        assert_eq!(rig.diff().await, NOTHING);
        let fresh = Rig::on(&store, |_| ()).await;
        assert_eq!(fresh.ls("").await, ["e", "edit", "empty", "kind", "link", "run"]);
        assert_eq!(fresh.cat("edit").await.unwrap() + &fresh.cat("e/f").await.unwrap(), "oldermoved");
        assert_eq!(fresh.stat("run").await.unwrap().mode, 0o755);
        assert_eq!(fresh.read_link(fresh.stat("link").await.unwrap().ino).unwrap(), "edit");
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_on_one_path_stops_all_unless_forced() {
    for nature in NATURES {
        let store = store(nature, &[("both", "base"), ("deleted", "base"), ("moved", "base")]);
        let rig = Rig::staged(&store).await;
        for path in ["added", "both", "clean", "same"] {
            rig.put(path, "ours").await.unwrap();
        }
        rig.rm("deleted").await.unwrap();
        rig.mv("moved", "there").await.unwrap();
        ["added", "both", "deleted", "moved"].iter().for_each(|path| store.plant(path, "theirs"));
        store.plant("same", "ours");
        assert_eq!(
            rig.apply(&[], false).await.unwrap().conflicts,
            paths(&["added", "both", "deleted", "moved"])
        );
        assert_eq!(writes(&store), []);

        rig.apply(&["clean", "same"], false).await.unwrap().into_result().unwrap();
        rig.apply(&[], true).await.unwrap().into_result().unwrap();
        let texts = ["added", "both", "clean", "deleted", "moved", "there"]
            .map(|key| store.text(key).unwrap_or_default());
        assert_eq!(texts, ["ours", "ours", "ours", "", "", "theirs"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_during_an_apply_stops_it_and_says_what_was_written() {
    let store = store(Nature::OBJECTS, &[("old", "base"), ("spare", "base")]);
    let rig = Rig::staged(&store).await;
    rig.put("new", "ours").await.unwrap();
    rig.put("old", "ours").await.unwrap();
    rig.rm("spare").await.unwrap();
    store.watch(|store| _ = store.put("old", "theirs"));
    let error = rig.apply(&[], false).await.unwrap().into_result().unwrap_err();
    assert_eq!(error.message(), "someone else changed /data/old, so only these were applied: /data/new");
    assert_eq!((store.text("old").unwrap(), store.keys().len()), ("theirs".into(), 3));
    assert_eq!(rig.diff().await, ["M old", "D spare"]);
}

#[tokio::test(start_paused = true)]
async fn what_the_workload_read_is_what_its_rewrite_is_checked_against() {
    let store = store(Nature::OBJECTS, &[("f", "base")]);
    let rig = Rig::staged(&store).await;
    rig.shut(rig.open("f", false).await.unwrap()).await.unwrap();
    store.plant("f", "theirs");
    let_refresh_pass().await;
    rig.put("f", "base, edited").await.unwrap();
    assert_eq!(rig.apply(&[], false).await.unwrap().conflicts, paths(&["f"]));
}

#[tokio::test(start_paused = true)]
async fn the_same_bytes_or_a_new_time_is_no_change_and_hides_no_later_one() {
    for nature in NATURES {
        let store = store(nature, &[("a", "same"), ("b", "same"), ("c", "same")]);
        let rig = Rig::staged(&store).await;
        rig.put("a", "same").await.unwrap();
        rig.set("b", SetAttr { mtime: Some(SetTime::Now), ..SetAttr::default() }).await.unwrap();
        rig.put("c", "diff").await.unwrap();
        rig.put("temporary", "x").await.unwrap();
        rig.rm("temporary").await.unwrap();
        assert_eq!(rig.diff().await, ["M c"]);
        ["a", "b"].iter().for_each(|path| store.plant(path, "theirs"));
        let_refresh_pass().await;
        assert_eq!(rig.cat("a").await.unwrap() + &rig.cat("b").await.unwrap(), "theirstheirs");
    }
}

#[tokio::test(start_paused = true)]
async fn a_review_costs_in_proportion_to_the_change() {
    let store = TestStore::new(1000);
    (0..20_000).for_each(|index| store.plant(&format!("flat/{index}"), "x"));
    let mut rig = Rig::staged(&store).await;
    rig.put("flat/7", "longer").await.unwrap();
    rig.close(false).await.unwrap();
    rig.reopen().await.unwrap();
    store.take_log();
    assert_eq!(rig.diff().await, ["M flat/7"]);
    assert_eq!(store.take_log(), []);
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    // The root, the first page of `flat/`, three questions about the name, its headers, and the write.
    assert_eq!(store.take_log().len(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_folder_too_large_for_a_writable_mount_to_rename_is_renamed_without_a_copy() {
    let store = TestStore::new(1000);
    (0..50_001).for_each(|index| store.plant(&format!("big/{}/{index}", index % 50), "x"));
    let rig = Rig::staged(&store).await;
    rig.mv("big", "moved").await.unwrap();
    assert!(store.take_log().iter().all(|(op, _)| *op == Op::List));
    assert_eq!((rig.spool_files().len(), rig.activity().staged_changes), (0, 100_002));
    assert_eq!(rig.cat("moved/7/57").await.unwrap(), "x");
}

#[tokio::test(start_paused = true)]
async fn an_applied_edit_or_rename_keeps_the_content_type() {
    let store = TestStore::new(1000);
    let typed = Attributes { content_type: Some("text/special".into()), ..Attributes::default() };
    ["a", "b"].iter().for_each(|key| _ = store.put_with(key, *key, typed.clone()));
    let rig = Rig::staged(&store).await;
    rig.put("a", "edited").await.unwrap();
    rig.mv("b", "c").await.unwrap();
    rig.apply(&["b"], false).await.unwrap().into_result().unwrap();
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    assert_eq!(store.keys(), ["a", "c"]);
    assert!(["a", "c"].iter().all(|key| store.attributes(key).unwrap().content_type == typed.content_type));
}

#[tokio::test(start_paused = true)]
async fn ignored_paths_are_kept_inside_and_never_shown_or_applied() {
    let store = store(LOCAL, &[("target/old", "old"), ("kept", "kept")]);
    let staging = Staging { ignore: globs(&["target", "*.o"]), scratch: false };
    let mut rig = Rig::on(&store, |options| options.staging = Some(staging)).await;
    rig.mkdir("objects").await.unwrap();
    rig.put("objects/a.o", "a").await.unwrap();
    rig.rm("target/old").await.unwrap();
    rig.mv("kept", "target/kept").await.unwrap();
    assert_eq!(rig.diff().await, ["D kept"]);
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    rig.abandon().await;
    assert_eq!(staged_changes(&rig.options().state_dir).unwrap(), 0);
    rig.reopen().await.unwrap();
    assert_eq!(rig.cat("target/kept").await.unwrap() + &rig.cat("objects/a.o").await.unwrap(), "kepta");
    let fresh = Rig::on(&store, |_| ()).await;
    assert_eq!((fresh.ls("").await, fresh.ls("target").await), (vec!["target".into()], vec!["old".into()]));
}

#[tokio::test(start_paused = true)]
async fn an_ignored_file_that_keeps_its_directory_from_being_replaced_is_named() {
    let store = store(LOCAL, &[("d/a.c", "c"), ("d/sub/a.o", "o")]);
    let staging = Staging { ignore: globs(&["*.o"]), scratch: false };
    let rig = Rig::on(&store, |options| options.staging = Some(staging)).await;
    rig.mv("d", "e").await.unwrap();
    rig.symlink("d", "e").await.unwrap();
    let error = rig.apply(&[], true).await.unwrap_err();
    assert_eq!(
        error.message(),
        "/data/d cannot be replaced, since the removal of /data/d/sub/a.o is ignored"
    );
    std::fs::remove_file(store.on_disk("d/sub/a.o")).unwrap();
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    assert_eq!((store.text("d/a.c").unwrap(), rig.diff().await), ("c".into(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn with_no_metadata_modes_and_symlinks_are_no_changes() {
    let store = store(Nature::OBJECTS, &[("f", "f")]);
    let rig = Rig::on(&store, |options| {
        (options.staging, options.metadata) = (Some(Staging::default()), MetadataMode::None)
    })
    .await;
    rig.chmod("f", 0o755).await.unwrap();
    rig.symlink("link", "f").await.unwrap();
    rig.put("run", "#!").await.unwrap();
    rig.chmod("run", 0o755).await.unwrap();
    assert_eq!(rig.diff().await, ["A run"]);
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    assert_eq!(store.keys(), ["f", "run"]);
}

#[tokio::test(start_paused = true)]
async fn hard_links_share_their_bytes_until_they_are_applied() {
    let store = store(LOCAL, &[("old", "old")]);
    let mut rig = Rig::staged(&store).await;
    rig.mkdir("d").await.unwrap();
    rig.put("d/a", "one").await.unwrap();
    rig.ln("d/a", "b").await.unwrap();
    rig.ln("b", "c").await.unwrap();
    rig.ln("old", "twin").await.unwrap();
    rig.mv("d", "e").await.unwrap();
    rig.rm("c").await.unwrap();
    rig.abandon().await;
    rig.reopen().await.unwrap();
    rig.append("b", " two").await.unwrap();
    assert_eq!((rig.cat("e/a").await.unwrap(), rig.stat("e/a").await.unwrap().links), ("one two".into(), 2));
    assert_eq!(
        (rig.spool_files().len(), rig.diff().await),
        (1, vec!["A b".into(), "A e/a".into(), "A twin".into()])
    );

    assert!(rig.changes(&[]).await.unwrap().iter().all(|change| change.renamed_from.is_none()));

    rig.apply(&["b", "twin"], false).await.unwrap().into_result().unwrap();
    rig.append("b", " three").await.unwrap();
    rig.discard(&["b"]).await.unwrap();
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    assert_eq!(
        ["b", "e/a", "old", "twin"].map(|key| store.text(key).unwrap()),
        ["one two", "one two", "old", "old"]
    );
    assert_eq!(Rig::on(&store, |_| ()).await.ln("old", "again").await.err(), Some(Errno::PERM));
}

#[tokio::test(start_paused = true)]
async fn an_open_file_goes_on_after_an_apply_and_is_cut_off_by_a_discard() {
    let store = store(Nature::OBJECTS, &[]);
    let rig = Rig::staged(&store).await;
    let log = rig.open("log", true).await.unwrap();
    rig.write_at(&log, 0, "one").await.unwrap();
    let listed = rig.changes(&[]).await.unwrap().remove(0);
    rig.apply(&[], false).await.unwrap().into_result().unwrap();
    rig.write_at(&log, 3, " two").await.unwrap();
    assert_eq!((store.text("log").unwrap(), rig.diff().await), ("one".into(), vec!["M log".into()]));
    assert_eq!(rig.read_change(&listed, Side::New, 0, 9).await.unwrap_err().kind(), ErrorKind::Conflict);
    rig.discard(&[]).await.unwrap();
    rig.write_at(&log, 7, " three").await.unwrap();
    rig.shut(log).await.unwrap();
    assert_eq!((rig.cat("log").await.unwrap(), rig.diff().await), ("one".into(), vec![]));
}

#[tokio::test(start_paused = true)]
async fn keys_that_may_only_read_are_enough_until_an_apply_which_then_loses_nothing() {
    let store = store(Nature::OBJECTS, &[("f", "old")]);
    store.set_rule(|op, _| op.changes().then_some(Fault::Fail(sandmount_store::ErrorKind::Denied)));
    let rig = Rig::staged(&store).await;
    rig.put("f", "newer").await.unwrap();
    rig.fsync("f").await.unwrap();
    rig.flush().await.unwrap();
    assert_eq!(rig.apply(&[], false).await.unwrap().into_result().unwrap_err().kind(), ErrorKind::Permission);
    store.heal();
    let_refresh_pass().await;
    assert_eq!((writes(&store), rig.diff().await), (vec![], vec!["M f".into()]));
    store.remove("f");
    assert_eq!(rig.apply(&[], false).await.unwrap().conflicts, paths(&["f"]));
}

#[tokio::test(start_paused = true)]
async fn changes_can_be_listed_and_discarded_while_the_store_is_down() {
    let store = store(Nature::OBJECTS, &[("f", "old")]);
    let mut rig = Rig::staged(&store).await;
    rig.put("f", "newer").await.unwrap();
    rig.close(false).await.unwrap();
    store.set_rule(|_, _| Some(Fault::Fail(sandmount_store::ErrorKind::Unavailable)));
    rig.reopen().await.unwrap();
    assert_eq!(rig.check_source().await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(rig.diff().await, ["M f"]);
    rig.discard(&[]).await.unwrap();
    rig.close(false).await.unwrap();
    assert!(!rig.options().state_dir.exists());
}

#[tokio::test(start_paused = true)]
async fn a_copy_of_the_stage_goes_its_own_way() {
    let store = store(Nature::OBJECTS, &[("old", "old")]);
    let (rig, home) = (Rig::staged(&store).await, tempfile::tempdir().unwrap());
    rig.put("f", "shared").await.unwrap();
    rig.mv("old", "new").await.unwrap();
    rig.copy_staged(&home.path().join("first")).await.unwrap();
    copy_staged(&home.path().join("first"), &home.path().join("second")).unwrap();
    let fork = Rig::on(&store, |options| {
        (options.staging, options.state_dir) = (Some(Staging::default()), home.path().join("second"));
    })
    .await;
    assert_eq!(fork.changes(&[]).await.unwrap(), rig.changes(&[]).await.unwrap());
    rig.append("f", " one").await.unwrap();
    fork.append("f", " two").await.unwrap();
    assert_eq!(rig.cat("f").await.unwrap() + &fork.cat("f").await.unwrap(), "shared oneshared two");
}

#[tokio::test(start_paused = true)]
async fn damaged_data_is_set_aside_and_the_other_changes_stay() {
    let store = store(Nature::OBJECTS, &[("f", "old")]);
    let mut rig = Rig::staged(&store).await;
    rig.put("f", "damaged").await.unwrap();
    let damaged = rig.spool_files().remove(0);
    rig.put("g", "whole").await.unwrap();
    rig.abandon().await;
    std::fs::write(damaged, "DAMAGED").unwrap();
    rig.reopen().await.unwrap();
    assert_eq!((rig.cat("f").await.unwrap(), rig.diff().await), ("old".into(), vec!["A g".into()]));
    assert_eq!(rig.activity().set_aside.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn damage_is_found_in_a_file_that_also_has_an_ignored_name() {
    let staging = Staging { ignore: globs(&["*.o"]), scratch: false };
    let mut rig = Rig::on(&store(LOCAL, &[]), |options| options.staging = Some(staging)).await;
    rig.put("a.o", "damaged").await.unwrap();
    rig.ln("a.o", "program").await.unwrap();
    rig.flush().await.unwrap();
    assert_eq!(rig.diff().await, ["A program"]);
    let damaged = rig.spool_files().remove(0);
    rig.abandon().await;
    std::fs::write(damaged, "DAMAGED").unwrap();
    rig.reopen().await.unwrap();
    assert_eq!(rig.diff().await, NOTHING);
    assert_eq!(rig.activity().set_aside.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_apply_never_follows_a_symlink_or_removes_what_was_not_shown() {
    let (store, outside) = (store(LOCAL, &[("d/f", "old"), ("x/old", "old")]), tempfile::tempdir().unwrap());
    let rig = Rig::staged(&store).await;
    rig.put("d/new", "ours").await.unwrap();
    rig.rm("x/old").await.unwrap();
    rig.rm("x").await.unwrap();
    rig.put("x", "a file").await.unwrap();
    std::fs::remove_dir_all(store.on_disk("d")).unwrap();
    std::os::unix::fs::symlink(outside.path(), store.on_disk("d")).unwrap();
    store.plant("x/theirs", "theirs");
    for force in [false, true] {
        assert_eq!(rig.apply(&[], force).await.unwrap().conflicts, paths(&["d", "x"]));
    }
    assert_eq!((writes(&store), outside.path().read_dir().unwrap().count()), (vec![], 0));
}

#[tokio::test(start_paused = true)]
async fn hidden_paths_can_be_neither_reached_nor_made_in_any_mode() {
    for (nature, is_staged) in NATURES.into_iter().flat_map(|nature| [(nature, false), (nature, true)]) {
        let store = store(
            nature,
            &[(".env", "secret"), ("a/b/.env", "secret"), ("conf/key", "secret"), ("x/key", "x")],
        );
        let rig = Rig::on(&store, |options| {
            (options.hide, options.staging) =
                (globs(&[".env", "conf/key", "later/key"]), is_staged.then(Staging::default));
        })
        .await;
        assert_eq!((rig.ls("").await.len(), rig.ls("conf").await.len()), (3, 0));
        assert_eq!(rig.cat(".env").await, Err(Errno::NOENT));
        assert_eq!(rig.rm("a/b").await, Err(Errno::NOTEMPTY));
        let refused = [
            rig.put(".env", "ours").await,
            rig.symlink("x/.env", "key").await.map(drop),
            rig.mv("x/key", "conf/key").await,
            rig.mv("conf", "open").await,
            rig.mv("a", "z").await,
            rig.mv("x", "later").await,
            rig.symlink("later", "x").await.map(drop),
            rig.mkdir("CONF").await.map(drop),
        ];
        assert_eq!(refused, [Err(Errno::ACCESS); 8], "{:?}", store.nature());
        rig.mv("x", "y").await.unwrap();
        rig.flush().await.unwrap();
        assert!([".env", "a/b/.env", "conf/key"].iter().all(|key| store.text(key).unwrap() == "secret"));
    }
}
