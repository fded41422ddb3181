//! The stage as the journal holds it, one row to an entry.

use std::collections::HashMap;
use std::ops::Not;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use std::{fs, io};

use sandmount_spec::os_text::OsText;
use sandmount_spec::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Item, Shape, Stage, Staged};
use crate::Owner;
use crate::content::{Content, DataRow, Headers};
use crate::journal::{Contents, Edit, Journal, SPOOL_DIR, require_sound};
use crate::key::{self, Key};
use crate::outbox::Withheld;
use crate::sidecar::{Timestamp, is_target};
use crate::spool::{Snapshot, Spool};
use crate::tree::Meta;

/// A row's id is this and the path.
const PREFIX: &str = "staged/";

/// What is usual is left out: the smaller the rows, the fewer pages each save writes.
#[derive(Serialize, Deserialize)]
struct StagedRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    before: Option<ItemRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<ItemRow>,
    #[serde(skip_serializing_if = "Option::is_none")]
    same_bytes: Option<bool>,
    #[serde(default, skip_serializing_if = "Not::not")]
    ignored: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    plain: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    mount_point: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    approved: Option<Arc<str>>,
}

#[derive(Serialize, Deserialize)]
struct ItemRow {
    shape: ShapeRow,
    mode: u16,
    owner: (u32, u32),
    mtime: Timestamp,
    #[serde(default, skip_serializing_if = "Not::not")]
    keep_mtime: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    link: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ShapeRow {
    File(DataRow, Headers),
    Dir,
    Symlink(OsText),
}

pub(crate) fn is_row(id: &str) -> bool {
    id.starts_with(PREFIX)
}

/// How many changes a review of these rows would show. It does not look at their spool files.
pub(crate) fn count_changes(rows: &[(String, String)]) -> io::Result<usize> {
    Ok(unchecked(rows)?.count())
}

fn unchecked(rows: &[(String, String)]) -> io::Result<Stage> {
    let (mut stage, spool) = (Stage::default(), Spool::new(Default::default(), 0));
    spool.keep_files(true);
    stage.load(rows, |file, size, crc32| Ok(Some(Arc::new(spool.assume(file, size, crc32)))))?;
    Ok(stage)
}

/// How many staged changes are in `state_dir`, which no filesystem has open.
pub fn staged_changes(state_dir: &Path) -> Result<u64> {
    let count = || match Journal::new(state_dir.to_owned(), String::new()).resume()? {
        Some(contents) => count_changes(&contents.rows),
        None => Ok(0),
    };
    Ok(count().with_context(|| format!("cannot read the journal in {}", state_dir.display()))? as u64)
}

/// Gives the new folder `to` a copy of the stage in `state_dir`, which no filesystem has open.
pub fn copy_staged(state_dir: &Path, to: &Path) -> Result<()> {
    let copy = || match Journal::new(state_dir.to_owned(), String::new()).resume()? {
        Some(Contents { target, rows }) => unchecked(&rows)?.copier(target, state_dir, to)?(),
        None => Ok(()),
    };
    copy().with_context(|| format!("cannot copy the journal in {}", state_dir.display()))
}

impl Stage {
    pub(crate) fn save(&mut self, journal: &mut Journal) -> io::Result<()> {
        if !self.unsaved.is_empty() {
            journal.save(&self.unsaved.iter().map(|path| self.row(path)).collect::<io::Result<Vec<_>>>()?)?;
            self.unsaved.clear();
            self.has_saved = true;
        }
        self.retired.clear();
        Ok(())
    }

    /// Frees bytes that the journal still names, which is the only way to make room on a full disk.
    pub(crate) fn free_retired(&mut self) {
        self.retired.clear();
    }

    /// Work that makes what was saved since the mount was opened survive a power loss, if it is worth that.
    pub(crate) fn syncer(&self, spool: &Arc<Spool>) -> Option<impl FnOnce() -> io::Result<()> + use<>> {
        let reviewed = self.entries.values().filter(|staged| !staged.ignored).filter_map(Staged::snapshot);
        let files = reviewed.filter(|snapshot| !snapshot.is_durable()).map(|snapshot| snapshot.file_id());
        let (spool, files) = (spool.clone(), files.collect());
        (self.has_saved && self.count() > 0).then_some(move || spool.make_durable(files))
    }

    fn row(&self, path: &str) -> io::Result<Edit> {
        let value = self.get(path).map(|staged| serde_json::to_string(&StagedRow::from(staged)));
        Ok(([PREFIX, path].concat(), value.transpose()?))
    }

    /// Work that copies the stage as it is now from the folder `from` to the new one `to`.
    pub(super) fn copier(
        &self,
        target: String,
        from: &Path,
        to: &Path,
    ) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let rows = self.entries.keys().map(|path| self.row(path)).collect::<io::Result<Vec<_>>>()?;
        let snapshots: HashMap<_, _> = self.snapshots().map(|held| (held.file_id(), held.clone())).collect();
        let (from, to) = (from.to_owned(), to.to_owned());
        Ok(move || {
            if rows.is_empty() {
                return Ok(());
            }
            let mut journal = Journal::new(to.clone(), target);
            journal.create()?;
            let (from, to) = (Spool::new(from.join(SPOOL_DIR), 0), Spool::new(to.join(SPOOL_DIR), 0));
            // Not links: either side may append to its file.
            snapshots.keys().try_for_each(|&file| fs::copy(from.path(file), to.path(file)).map(drop))?;
            journal.save(&rows)?;
            to.make_durable(snapshots.into_keys().collect())?;
            journal.syncer()()
        })
    }

    /// Fills an empty stage from the journal's rows, checking the snapshots. A path whose bytes are
    /// damaged goes back to what the source has.
    pub(crate) fn restore(&mut self, rows: &[(String, String)], spool: &Arc<Spool>) -> io::Result<Withheld> {
        let (ignored, reviewed): (Vec<_>, Vec<_>) = rows
            .iter()
            .partition(|(id, _)| id.strip_prefix(PREFIX).is_some_and(|path| self.settings.ignores(path)));
        let (mut adopted, mut withheld) = (HashMap::new(), Vec::new());
        // A file may have links among both, so those that can be applied go first.
        for (rows, are_ignored) in [(reviewed, false), (ignored, true)] {
            withheld.extend(self.load(rows, |file, size, crc32| {
                if let Some(snapshot) = adopted.get(&file) {
                    return Ok(Option::clone(snapshot));
                }
                // Build output can be large, and every review and wake would read it all.
                let snapshot = match are_ignored && spool.is_from_this_boot(file, size) {
                    true => Some(spool.assume(file, size, crc32)),
                    false => spool.adopt(file, size, crc32)?,
                };
                Ok(adopted.entry(file).or_insert(snapshot.map(Arc::new)).clone())
            })?);
        }
        for (path, staged) in &mut self.entries {
            let now = (self.settings.ignores(path), self.plain);
            if (staged.ignored, staged.plain) != now {
                (staged.ignored, staged.plain) = now;
                self.unsaved.insert(path.clone());
            }
        }
        Ok(withheld)
    }

    fn load<'a>(
        &mut self,
        rows: impl IntoIterator<Item = &'a (String, String)>,
        mut adopt: impl FnMut(u64, u64, u32) -> io::Result<Option<Arc<Snapshot>>>,
    ) -> io::Result<Withheld> {
        let mut withheld = Vec::new();
        for (path, value) in
            rows.into_iter().filter_map(|(id, value)| Some((id.strip_prefix(PREFIX)?, value)))
        {
            let StagedRow { before, after, same_bytes, ignored, plain, mount_point, approved } =
                serde_json::from_str(value)?;
            let is_path = key::is_path(path) && !key::is_dir(path);
            require_sound(path, is_path && before.iter().chain(&after).all(ItemRow::is_sound))?;
            let (path, file) = (Key::from(path), after.as_ref().and_then(ItemRow::spool_file));
            let mut item = |row: Option<ItemRow>| row.map_or(Ok(None), |row| row.into_item(&mut adopt));
            let (before, after) = (item(before)?, item(after)?);
            if after.is_none() && file.is_some() {
                withheld.extend((!ignored).then(|| (path.clone(), file)));
                self.unsaved.insert(path);
            } else {
                self.entries.insert(
                    path,
                    Staged { before, after, same_bytes, ignored, plain, mount_point, approved },
                );
            }
        }
        Ok(withheld)
    }
}

impl From<&Staged> for StagedRow {
    fn from(staged: &Staged) -> Self {
        let Staged { same_bytes, ignored, plain, mount_point, .. } = *staged;
        let (before, after) = (staged.before.as_ref().map(Into::into), staged.after.as_ref().map(Into::into));
        Self { before, after, same_bytes, ignored, plain, mount_point, approved: staged.approved.clone() }
    }
}

impl From<&Item> for ItemRow {
    fn from(item: &Item) -> Self {
        let shape = match &item.shape {
            Shape::File(content) => ShapeRow::File((&content.data).into(), content.headers.clone()),
            Shape::Dir => ShapeRow::Dir,
            Shape::Symlink(target) => ShapeRow::Symlink(OsText::from(&**target)),
        };
        let Meta { mode, owner, mtime, keep_mtime, .. } = item.meta;
        Self { shape, mode, owner: (owner.uid, owner.gid), mtime: mtime.into(), keep_mtime, link: item.link }
    }
}

impl ItemRow {
    fn is_sound(&self) -> bool {
        let has_shape = match &self.shape {
            ShapeRow::File(data, _) => data.is_sound(),
            ShapeRow::Dir => self.link.is_none(),
            ShapeRow::Symlink(target) => is_target(target),
        };
        has_shape && self.mode <= 0o7777
    }

    fn spool_file(&self) -> Option<u64> {
        if let ShapeRow::File(data, _) = &self.shape { data.spool_file() } else { None }
    }

    fn into_item(
        self,
        adopt: impl FnOnce(u64, u64, u32) -> io::Result<Option<Arc<Snapshot>>>,
    ) -> io::Result<Option<Item>> {
        let shape = match self.shape {
            ShapeRow::File(data, headers) => match data.into_data(adopt)? {
                Some(data) => Shape::File(Content { data, headers }),
                None => return Ok(None),
            },
            ShapeRow::Dir => Shape::Dir,
            ShapeRow::Symlink(target) => Shape::Symlink(target.0.into()),
        };
        let (owner, mtime) = (Owner { uid: self.owner.0, gid: self.owner.1 }, self.mtime.to_time());
        let meta =
            Meta { keep_mtime: self.keep_mtime, ..Meta::new(self.mode, owner, mtime.unwrap_or(UNIX_EPOCH)) };
        Ok(Some(Item { shape, meta, link: self.link }))
    }
}
