//! The spool, the cache and the disk when they are full.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use sandmount_fs::{Cache, Errno, New, SetAttr, Staging};
use sandmount_store::{ErrorKind, Store};
use sandmount_testkit::{noise, skip};

use crate::rig::{REFRESH, Rig, let_refresh_pass, store_with};
use crate::store::{Fault, Op};

const KIB: usize = 1 << 10;

#[tokio::test(start_paused = true)]
async fn a_full_spool_slows_the_writer() {
    let rig = Rig::on(&store_with(&[]), |options| options.spool_limit = 100).await;
    rig.store.set_rule(|_, _| Some(Fault::Slow(Duration::from_secs(1), Duration::ZERO)));
    for n in 0..20 {
        rig.put(&n.to_string(), [n; 40]).await.unwrap();
        assert!(rig.spool_files().iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= 100);
    }
    assert_eq!(rig.fresh().await.ls("").await.len(), 20);
}

#[tokio::test(start_paused = true)]
async fn a_spool_that_cannot_drain_gives_enospc_and_removal_makes_room() {
    let rig = Rig::on(&store_with(&[]), |options| options.spool_limit = 100).await;
    assert_eq!(rig.put("a", [0; 101]).await, Err(Errno::NOSPC));
    rig.store.set_rule(|op, _| op.changes().then_some(Fault::Fail(ErrorKind::Unavailable)));
    rig.put("a", [0; 60]).await.unwrap();
    assert_eq!(rig.put("b", [0; 60]).await, Err(Errno::NOSPC));
    rig.rm("a").await.unwrap();
    rig.put("b", [0; 60]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_file_cannot_outgrow_the_stores_largest_object() {
    let rig = Rig::with(&[("f", "")]).await;
    assert_eq!(rig.set("f", SetAttr { size: Some(6 << 40), ..SetAttr::default() }).await, Err(Errno::FBIG));
}

#[tokio::test(start_paused = true)]
async fn appending_to_a_file_that_is_waiting_to_be_sent_does_not_copy_it() {
    let rig = Rig::with(&[]).await;
    rig.put("log", "a").await.unwrap();
    let before = rig.spool_files();
    rig.append("log", "b").await.unwrap();
    assert_eq!(rig.spool_files(), before);
    assert_eq!(rig.fresh().await.cat("log").await.unwrap(), "ab");
}

#[tokio::test(start_paused = true)]
async fn a_large_file_that_was_just_stored_needs_no_download_until_its_room_is_needed() {
    const LIMIT: usize = 32 << 20;
    let rig = Rig::on(&store_with(&[]), |options| options.spool_limit = LIMIT as u64).await;
    let mut bytes = noise(1, 1500 * KIB);
    rig.put("f", &bytes).await.unwrap();
    rig.flush().await.unwrap();
    let file = rig.open("f", false).await.unwrap();
    rig.write_at(&file, 0, "new").await.unwrap();
    bytes[..3].copy_from_slice(b"new");
    rig.shut(file).await.unwrap();
    rig.flush().await.unwrap();
    let file = rig.stat("f").await.unwrap();
    assert!(rig.read_all(&file).await.unwrap() == bytes);
    assert_eq!(rig.store.traffic().bytes_read, 0);

    let filler = rig.open("filler", true).await.unwrap();
    rig.write_at(&filler, LIMIT as u64 - 1, "!").await.unwrap();
    assert_eq!(rig.spool_files().len(), 1);
    assert!(rig.read_all(&file).await.unwrap() == bytes);
}

#[tokio::test(start_paused = true)]
async fn nodes_that_are_only_in_memory_are_limited() {
    let rig = Rig::with(&[]).await;
    for n in 0..50_000 {
        rig.make(&n.to_string(), New::Fifo).await.unwrap();
    }
    assert_eq!(rig.make("more", New::Fifo).await.map(drop), Err(Errno::NOSPC));
    rig.rm("0").await.unwrap();
    rig.make("more", New::Fifo).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_large_tree_drops_unused_entries_and_lists_them_again() {
    let store = store_with(&[("early/stored", "text")]);
    (0..200_000).for_each(|n| _ = store.put(&format!("large/{n}"), ""));
    let rig = Rig::on(&store, |options| options.refresh = 100 * REFRESH).await;
    let _unclosed = rig.open("early/unclosed", true).await.unwrap();
    let_refresh_pass().await;
    rig.read_dir(rig.stat("large").await.unwrap().ino).await.unwrap();
    store.take_log();
    assert_eq!(rig.ls("early").await, ["stored", "unclosed"]);
    assert_eq!(store.take_log(), [(Op::List, "early/".into())]);
}

#[tokio::test(start_paused = true)]
async fn mounts_that_share_a_cache_keep_to_one_limit() {
    const LIMIT: u64 = 1 << 20;
    let (store, dir) = (store_with(&[]), tempfile::tempdir().unwrap());
    for n in 0..4 {
        store.put(&n.to_string(), noise(n, 400 * KIB));
        let rig = Rig::on(&store, |options| options.cache = Cache::new(dir.path().into(), LIMIT)).await;
        rig.read_all(&rig.stat(&n.to_string()).await.unwrap()).await.unwrap();
        rig.close(false).await.unwrap();
        let files = dir.path().join("blocks-1").read_dir().unwrap();
        let used: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!((400 * KIB as u64..=LIMIT).contains(&used), "{used}");
    }
}

/// A folder on a disk of 4 MiB. That takes a mount namespace, so the test is run again in one, and here it
/// gets `None`.
fn small_disk() -> Option<PathBuf> {
    const VARIABLE: &str = "SANDMOUNT_SMALL_DISK";
    if let Some(disk) = std::env::var_os(VARIABLE) {
        return Some(disk.into());
    }
    let dir = tempfile::tempdir().unwrap();
    let on_small_disk = || {
        let mut command = Command::new("unshare");
        let script = format!(r#"mount -t tmpfs -o size=4m small "${VARIABLE}" && exec "$@""#);
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]).env(VARIABLE, dir.path());
        command
    };
    if !on_small_disk().arg("true").output().is_ok_and(|output| output.status.success()) {
        skip("a full disk", "cannot mount a tmpfs in a user namespace");
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let output =
        on_small_disk().arg(std::env::current_exe().unwrap()).args(["--exact", &test]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("ok. 1 passed"), "{said}");
    None
}

#[tokio::test(start_paused = true)]
async fn on_a_full_disk_writes_get_enospc_and_recovery_removal_and_flush_still_work() {
    let Some(disk) = small_disk() else { return };
    let fill =
        || assert!(std::fs::write(disk.join(fastrand::u32(..).to_string()), vec![0; 4096 * KIB]).is_err());
    let mut rig =
        Rig::on(&store_with(&[("old", "")]), |options| options.state_dir = disk.join("state")).await;
    rig.store.set_rule(|op, _| op.changes().then_some(Fault::Fail(ErrorKind::Unavailable)));
    for n in 0..100 {
        rig.put(&n.to_string(), "text").await.unwrap();
    }
    fill();
    assert_eq!(rig.put("large", vec![0; 2048 * KIB]).await, Err(Errno::NOSPC));
    rig.rm("large").await.unwrap();
    fill();
    rig.abandon().await;
    rig.store.heal();
    rig.reopen().await.unwrap();
    rig.rm("old").await.unwrap();
    rig.flush().await.unwrap();
    assert_eq!((rig.store.keys().len(), rig.store.get("old")), (100, None));
    rig.close(false).await.unwrap();
    assert!(!disk.join("state").exists());
}

#[tokio::test(start_paused = true)]
async fn a_removal_that_the_journal_cannot_take_is_stored_at_once_or_fails() {
    let Some(disk) = small_disk() else { return };
    let store = store_with(&[("one", ""), ("two", "")]);
    let direct = Rig::on(&store, |options| options.state_dir = disk.join("direct")).await;
    let staged = Rig::on(&store, |options| {
        (options.staging, options.state_dir) = (Some(Staging::default()), disk.join("staged"));
    })
    .await;
    assert!(std::fs::write(disk.join("filler"), vec![0; 8192 * KIB]).is_err());

    assert_eq!(staged.rm("one").await, Err(Errno::NOSPC));
    assert_eq!(staged.ls("").await, ["one", "two"]);
    direct.rm("one").await.unwrap();
    assert_eq!(store.keys(), ["two"]);
    store.set_rule(|op, _| op.changes().then_some(Fault::Fail(ErrorKind::Unavailable)));
    assert_eq!(direct.rm("two").await, Err(Errno::NOSPC));
}

#[tokio::test(start_paused = true)]
async fn fsync_works_if_room_came_back_while_the_journal_was_being_made() {
    let Some(disk) = small_disk() else { return };
    for round in 0..200 {
        let rig = Rig::on(&store_with(&[]), |options| {
            (options.staging, options.state_dir) = (Some(Staging::default()), disk.join("state"));
        })
        .await;
        // One free block lets SQLite begin to change its mode, and not finish.
        let filler = disk.join("filler");
        std::fs::write(&filler, vec![0; 4092 * KIB]).unwrap();
        // Each round frees the rest at another moment.
        let freeing = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(10 * round));
            std::fs::remove_file(filler).unwrap();
        });
        assert!(matches!(rig.put("early", "text").await, Ok(()) | Err(Errno::NOSPC)));
        freeing.join().unwrap();
        rig.put("late", "text").await.unwrap();
        rig.fsync("late").await.unwrap();
        rig.close(true).await.unwrap();
    }
}
