//! A staged or scratch mount's changes: for each path, what the source had and what the workload left.
//!
//! They take the outbox's place, so nothing can send them. A listing has no say about a path that has an
//! entry here, and every other node in the tree is just as the source has it.

mod apply;
mod changes;
mod check;
mod discard;
mod item;
mod record;
mod review;
mod rows;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use sandmount_spec::Globs;

pub use self::check::Plan;
pub use self::discard::Stale;
pub(crate) use self::item::{Item, Shape};
pub use self::review::Review;
pub use self::rows::{copy_staged, staged_changes};
pub(crate) use self::rows::{count_changes, is_row};
use crate::key::Key;
use crate::spool::Snapshot;

/// With this many entries, whatever would add one gets ENOSPC.
pub(crate) const MAX_STAGED: usize = 2_000_000;

/// The settings of a mount whose writes are held.
#[derive(Clone, Debug, Default)]
pub struct Staging {
    /// Paths whose changes are never shown or applied.
    pub ignore: Globs,
    /// That goes for every path, and nothing need survive a power loss.
    pub scratch: bool,
}

impl Staging {
    fn ignores(&self, path: &str) -> bool {
        self.scratch || self.ignore.covers(path)
    }
}

#[derive(Default)]
pub(crate) struct Stage {
    settings: Staging,
    /// The source is to get no modes or symlinks.
    plain: bool,
    /// By path, which has no last `/` even for a directory.
    entries: BTreeMap<Key, Staged>,
    unsaved: BTreeSet<Key>,
    has_saved: bool,
    /// Snapshots that are no longer wanted, but that the journal still names.
    retired: Vec<Arc<Snapshot>>,
}

#[derive(Clone, Default)]
pub(crate) struct Staged {
    /// What the source had when the workload first changed the path.
    before: Option<Item>,
    after: Option<Item>,
    /// Whether two files of one size have the same bytes, once they have been compared.
    same_bytes: Option<bool>,
    ignored: bool,
    plain: bool,
    /// It was made only so that another mount could be attached at it or below it.
    mount_point: bool,
    /// The digest of an apply that began with this very entry, and so may have written some of it.
    approved: Option<Arc<str>>,
}

impl Stage {
    pub(crate) fn new(settings: Staging, plain: bool) -> Self {
        Self { settings, plain, ..Self::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn get(&self, path: &str) -> Option<&Staged> {
        self.entries.get(path)
    }

    /// Whether the workload has left something at `path` that differs from the source in more than its times.
    pub(crate) fn holds(&self, path: &str) -> bool {
        self.get(path).is_some_and(|staged| !staged.is_quiet())
    }

    /// Parents first. The root's path is empty.
    pub(crate) fn below(&self, dir: &str) -> impl DoubleEndedIterator<Item = (&Key, &Staged)> + use<'_> {
        // `0` is the character after `/`.
        let (first, end) = (format!("{dir}/"), format!("{dir}0"));
        let bounds = match dir {
            "" => (Bound::Unbounded, Bound::Unbounded),
            _ => (Bound::Included(&*first), Bound::Excluded(&*end)),
        };
        self.entries.range::<str, _>(bounds)
    }

    /// The entry at `path`, and those below it.
    fn within(&self, path: &str) -> impl Iterator<Item = (&Key, &Staged)> + use<'_> {
        self.entries.get_key_value(path).into_iter().chain(self.below(path))
    }

    pub(crate) fn snapshots(&self) -> impl Iterator<Item = &Arc<Snapshot>> {
        self.entries.values().filter_map(Staged::snapshot)
    }

    /// Makes the entry for a path that is about to change for the first time.
    fn begin(&mut self, path: &Key, before: Option<Item>) -> &mut Staged {
        let Self { settings, plain, entries, .. } = self;
        entries.entry(path.clone()).or_insert_with(|| Staged {
            after: before.clone(),
            before,
            ignored: settings.ignores(path),
            plain: *plain,
            ..Staged::default()
        })
    }

    /// Says what is at a path now. If it has no entry, the source had nothing there.
    fn set(&mut self, path: &Key, after: Option<Item>) {
        if after.is_none() && self.get(path).is_none_or(|staged| staged.before.is_none()) {
            return self.forget(path);
        }
        self.begin(path, None);
        self.amend(path, |staged| {
            if staged.after.as_ref().and_then(Item::identity) != after.as_ref().and_then(Item::identity) {
                staged.same_bytes = None;
            }
            staged.mount_point &= after.as_ref().is_some_and(|item| item.size() == 0);
            (staged.after, staged.approved) = (after, None);
        });
    }

    fn amend(&mut self, path: &Key, amend: impl FnOnce(&mut Staged)) {
        if let Some(staged) = self.entries.get_mut(path) {
            self.retired.extend(staged.snapshot().cloned());
            amend(staged);
            self.unsaved.insert(path.clone());
        }
    }

    pub(crate) fn forget(&mut self, path: &str) {
        if let Some((path, staged)) = self.entries.remove_entry(path) {
            self.retired.extend(staged.snapshot().cloned());
            self.unsaved.insert(path);
        }
    }
}

impl Staged {
    pub(crate) fn before(&self) -> Option<&Item> {
        self.before.as_ref()
    }

    fn snapshot(&self) -> Option<&Arc<Snapshot>> {
        self.after.as_ref()?.content()?.snapshot()
    }

    /// Whether `item` is what the source had, but for its times and its owner.
    fn is_as_before(&self, item: Option<&Item>) -> bool {
        match (&self.before, item) {
            (Some(before), Some(item)) => {
                before.meta.mode == item.meta.mode
                    && before.has_bytes_of(item).or(self.same_bytes) == Some(true)
            }
            (before, item) => before.is_none() && item.is_none(),
        }
    }

    /// Whether the entry is only there to keep a time. It goes once the source moves on.
    pub(crate) fn is_quiet(&self) -> bool {
        self.is_as_before(self.after.as_ref()) && self.after.as_ref().is_none_or(|item| item.link.is_none())
    }

    /// What applying it would leave in the source.
    fn wanted(&self) -> Option<Item> {
        let mut wanted = self.after.clone()?;
        if self.plain {
            let before = self.before.as_ref().filter(|before| before.kind() == wanted.kind());
            if matches!(wanted.shape, Shape::Symlink(_)) {
                return before.filter(|before| before.has_bytes_of(&wanted) == Some(true)).cloned();
            }
            wanted.meta.mode = before.map_or(wanted.body().default_mode(), |before| before.meta.mode);
        }
        Some(wanted)
    }

    fn is_change(&self) -> bool {
        !self.ignored && !self.mount_point && !self.is_as_before(self.wanted().as_ref())
    }

    fn was_dir(&self) -> bool {
        self.before.as_ref().is_some_and(Item::is_dir)
    }
}

/// The paths of the directories above `path`, outermost first and without the root.
fn ancestors(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..slash])
}
