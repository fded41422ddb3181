//! The input is a journal's rows, one to a line, with a tab between id and value.
//!
//! The store has `a`, `d/f` and `other`, and `$a` and `$f` stand for the first two's versions.
//! The spool's files 1 and 2 hold `one` and `two`. With any staged row, the mount is staged.

use std::fs;
use std::path::Path;

use sandmount_fs::{Staging, pending_work, staged_changes};

use super::rig::{Rig, store_with};
use super::store::{Fault, NEVER, Op};
use super::view::{is_path, view};

pub(crate) fn check(input: &[u8]) -> bool {
    super::run(async {
        let store = store_with(&[("other", "a bystander")]);
        let (a, f) = (store.put("a", "first").0, store.put("d/f", "third").0);
        let text = String::from_utf8_lossy(input).replace("$a", &a).replace("$f", &f);
        let rows: Vec<_> = text.lines().filter_map(|line| line.split_once('\t')).collect();
        let is_staged = rows.iter().any(|(id, _)| id.starts_with("staged/"));

        // Whatever it holds, the mount opens, and shows the same after a crash. No work may end meanwhile,
        // and a look alone ends some: removing a directory that has no marker uncovers what others put there.
        store.set_rule(|op, _| (op.changes() || op == Op::Stat).then_some(Fault::Slow(NEVER, NEVER)));
        let mut rig = Rig::on(&store, |options| {
            options.staging = is_staged.then(Staging::default);
            plant(&options.state_dir, &options.target, &rows);
            assert!(pending_work(&options.state_dir).unwrap() <= rows.len() as u64);
            assert!(staged_changes(&options.state_dir).unwrap_or(0) <= rows.len() as u64);
        })
        .await;
        let seen = view(&rig).await;
        let set_aside = rig.activity().set_aside;
        rig.abandon().await;
        rig.reopen().await.unwrap();
        assert_eq!(view(&rig).await, seen);
        rig.abandon().await;

        // Sending it comes to an end, which may be a conflict, and the mount goes on working.
        store.heal();
        rig.reopen().await.unwrap();
        if is_staged {
            _ = (rig.changes(&[]).await, rig.apply(&[], false).await, rig.discard(&[]).await);
        }
        _ = rig.flush().await;
        _ = rig.put("a file of our own", "new").await;
        _ = rig.flush().await;
        rig.close(false).await.unwrap();
        assert_eq!(store.text("other").as_deref(), Some("a bystander"));
        assert!(store.keys().iter().all(|key| is_path(key)), "{:?}", store.keys());

        // A journal that is refused keeps all of its data.
        let refused = set_aside.iter().map(Path::new).find(|path| path.is_dir());
        assert!(refused.is_none_or(|kept| kept.join("spool").read_dir().unwrap().count() == 2));
        refused.is_none() && !rows.is_empty()
    })
}

fn plant(dir: &Path, target: &str, rows: &[(&str, &str)]) {
    fs::create_dir_all(dir.join("spool")).unwrap();
    for (id, text) in [(1, "one"), (2, "two")] {
        fs::write(dir.join(format!("spool/{id:016x}")), text).unwrap();
    }
    let journal = rusqlite::Connection::open(dir.join("journal")).unwrap();
    let layout = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;
        PRAGMA user_version = 1; CREATE TABLE target (name TEXT NOT NULL);
        CREATE TABLE rows (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID";
    journal.execute_batch(layout).unwrap();
    journal.execute("INSERT INTO target VALUES (?)", [target]).unwrap();
    for (id, value) in rows {
        journal.execute("REPLACE INTO rows VALUES (?, ?)", [id, value]).unwrap();
    }
}
