//! Waiting for the store: `fsync`, flush, and a writer that needs room.
//!
//! A wait covers the changes that were made before it began. It ends with an error as soon as all of
//! those that can be tried have been, if any failed. They stay in the outbox, and are tried again.

use std::pin::pin;
use std::sync::Arc;

use sandmount_spec::text::printable;
use sandmount_spec::{Context, Error, ErrorKind, SyncMode};

use crate::engine::State;
use crate::key::{self, Key};
use crate::outbox::{Conflict, Origin, Waiter};
use crate::remote::errno;
use crate::spool::Snapshot;
use crate::types::local_errno;
use crate::{Errno, Fs, Ino, Result};

/// How many conflicts one error names.
const MAX_CONFLICTS_NAMED: usize = 10;

struct Waiting<'a> {
    fs: &'a Fs,
    waiter: Waiter,
}

impl<'a> Waiting<'a> {
    fn begin(fs: &'a Fs, waiter: Waiter) -> Self {
        fs.state.lock().waiters.insert(waiter);
        Self { fs, waiter }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.fs.state.lock().waiters.remove(&self.waiter);
        self.fs.progress.notify_waiters();
    }
}

impl Fs {
    /// Returns once a file, or all that is below a directory, is in the store. With `sync=local`, once
    /// all pending work is durable on this machine, and in a staged mount, once the file is.
    ///
    /// After a conflict it fails once, with ESTALE.
    pub async fn sync(self: &Arc<Self>, ino: Ino) -> Result<()> {
        if self.options.read_only {
            return Ok(());
        }
        let is_being_written = self.state.lock().writing.contains(&ino);
        if is_being_written {
            self.commit_for_store(ino).await?;
        }
        match (&self.options.staging, self.options.sync) {
            (Some(staging), _) if staging.scratch => {}
            (Some(_), _) => {
                let snapshot =
                    self.state.lock().tree.file(ino).ok().and_then(|file| file.snapshot().cloned());
                let work = move || snapshot.map_or(Ok(()), |snapshot| snapshot.make_durable());
                self.tasks.on_disk(u64::MAX, work).await.map_err(local_errno)?;
                self.sync_journal().await?;
            }
            (None, SyncMode::Local) => {
                self.make_snapshots_durable().await?;
                self.sync_journal().await?;
            }
            (None, _) => self
                .wait(|state, waiter| state.is_stored(ino, waiter))
                .await
                .map_err(|(_, error)| errno(&error))?,
        }
        let mut state = self.state.lock();
        let is_outdated = state.tree.key(ino) == Err(Errno::STALE);
        let conflicted = state.tree.file_mut(ino).is_ok_and(|file| std::mem::take(&mut file.conflicted));
        if conflicted || (is_outdated && is_being_written) { Err(Errno::STALE) } else { Ok(()) }
    }

    /// Returns once everything that has been written is in the store, files that are still open included.
    ///
    /// A staged mount's writes go no further than the journal.
    ///
    /// Each conflict, and any data that recovery set aside, makes one flush fail.
    pub async fn flush(self: &Arc<Self>) -> sandmount_spec::Result<()> {
        let committed = self.commit_all().await;
        if let Err((key, error)) = self.wait(State::is_flushed).await {
            let pending = self.state.lock().pending();
            let error =
                Error::from(error).context(format!("cannot store {}", printable(&self.path_of(&key))));
            let changes = if pending == 1 { "change is" } else { "changes are" };
            return Err(error.context(format!("{pending} {changes} not in the store yet")));
        }
        committed?;
        let mut state = self.state.lock();
        if let Some(report) = state.set_aside.report.take() {
            return Err(report);
        }
        if state.is_staging {
            state.save().context("cannot write the journal")?;
        }
        let conflicts = state.outbox.take_conflicts();
        // At worst they are reported again after a crash.
        let _ = state.outbox.save();
        if conflicts.is_empty() { Ok(()) } else { Err(self.conflict_error(&conflicts)) }
    }

    /// The files that are open for writing. If any is mapped, the kernel may hold writes to it.
    pub fn files_being_written(&self) -> Vec<Ino> {
        self.state.lock().writing.iter().copied().collect()
    }

    pub(crate) async fn commit_all(self: &Arc<Self>) -> sandmount_spec::Result<()> {
        let mut result = Ok(());
        for ino in self.files_being_written() {
            if let Err(errno) = self.commit_for_store(ino).await
                && let Ok(key) = self.state.lock().tree.key(ino)
            {
                let error = Error::from(std::io::Error::from(errno));
                result = Err(error.context(format!("cannot read back {}", printable(&self.path_of(&key)))));
            }
        }
        result
    }

    /// Commits a file that is about to be sent, so that a journal on a full disk is no reason to fail.
    async fn commit_for_store(self: &Arc<Self>, ino: Ino) -> Result<()> {
        let result = self.commit(ino, Origin::Finished).await;
        if self.state.lock().tree.file(ino).is_ok_and(|file| file.is_dirty()) { result } else { Ok(()) }
    }

    pub(super) async fn make_snapshots_durable(&self) -> Result<()> {
        let snapshots: Vec<_> = {
            let state = self.state.lock();
            let snapshots = state.outbox.below("").filter_map(|(_, change)| change.content()?.snapshot());
            snapshots.filter(|snapshot| !snapshot.is_durable()).cloned().collect()
        };
        let work = move || snapshots.iter().try_for_each(|snapshot| snapshot.make_durable());
        self.tasks.on_disk(u64::MAX, work).await.map_err(local_errno)
    }

    pub(crate) async fn sync_journal(&self) -> Result<()> {
        let work = {
            let mut state = self.state.lock();
            state.save().map_err(local_errno)?;
            state.outbox.journal().syncer()
        };
        self.tasks.on_disk(u64::MAX, work).await.map_err(local_errno)
    }

    /// Waits until some pending work has been stored. If none can be, there is no room to be had.
    pub(super) async fn make_room(self: &Arc<Self>) -> Result<()> {
        let (free, pending) = {
            let mut state = self.state.lock();
            if state.drop_kept() {
                return Ok(());
            }
            state.outbox.oldest().ok_or(Errno::NOSPC)?;
            (self.spool.free(), state.outbox.len())
        };
        let has_drained = |state: &State, waiter| {
            self.spool.free() > free || state.outbox.len() < pending || state.is_flushed(waiter)
        };
        self.wait(has_drained).await.map_err(|_| Errno::NOSPC)
    }

    /// Holds a new change back while an earlier wait is getting nowhere. A file that is overwritten again
    /// must wait for the new files before it again, so a busy workload could keep a flush waiting for good.
    pub(super) async fn give_way(&self) {
        loop {
            let progress = pin!(self.progress.notified());
            {
                let state = self.state.lock();
                if !state.waiters.first().is_some_and(|&oldest| state.outbox.is_starving(oldest)) {
                    return;
                }
            }
            progress.await;
        }
    }

    pub(crate) fn hurry(self: &Arc<Self>) -> Waiter {
        let mut state = self.state.lock();
        let waiter = state.outbox.hurry();
        // The store does not need the journal.
        let _ = self.advance(&mut state);
        waiter
    }

    pub(super) async fn wait(
        self: &Arc<Self>,
        is_done: impl Fn(&State, Waiter) -> bool,
    ) -> Result<(), (Key, sandmount_store::Error)> {
        if is_done(&self.state.lock(), Waiter::FOR_ALL) {
            return Ok(());
        }
        let waiter = self.hurry();
        let _waiting = Waiting::begin(self, waiter);
        loop {
            let progress = pin!(self.progress.notified());
            {
                let state = self.state.lock();
                if is_done(&state, waiter) {
                    return Ok(());
                }
                if let Some(failure) = state.outbox.dead_end(waiter) {
                    return Err(failure.clone());
                }
                if self.tasks.is_stopped() {
                    let kind = sandmount_store::ErrorKind::Unavailable;
                    return Err((Key::default(), sandmount_store::Error::new(kind, "the mount was closed")));
                }
            }
            progress.await;
        }
    }

    fn conflict_error(&self, conflicts: &[Conflict]) -> Error {
        let describe = |Conflict { key, saved_as }: &Conflict| match saved_as {
            Some(ours) => format!(
                "someone else changed {}, so our version is in {}",
                self.path_of(key),
                self.path_of(ours)
            ),
            None => format!("someone else changed {}, so it was not moved or deleted", self.path_of(key)),
        };
        let mut named: Vec<_> = conflicts.iter().take(MAX_CONFLICTS_NAMED).map(describe).collect();
        if conflicts.len() > named.len() {
            named.push(format!("and {} more", conflicts.len() - named.len()));
        }
        Error::new(ErrorKind::Conflict, printable(&named.join("; ")))
    }
}

impl State {
    /// A file's pending bytes, if `fsync` has made them durable here.
    ///
    /// They must be kept until the change that replaces or moves them is durable too. So must every
    /// write before that change be, or recovery could withhold it.
    pub(super) fn synced_snapshot(&self, ino: Ino) -> Option<Arc<Snapshot>> {
        self.tree
            .file(ino)
            .ok()?
            .content
            .as_ref()?
            .snapshot()
            .filter(|snapshot| snapshot.is_durable())
            .cloned()
    }

    pub(super) fn is_flushed(&self, waiter: Waiter) -> bool {
        self.outbox.oldest().is_none_or(|oldest| oldest > waiter.horizon)
    }

    /// Whether an edit to the entry for `key` is pending.
    pub(super) fn has_note(&self, key: &str) -> bool {
        let (dir, name) = key::split(key);
        self.outbox.notes(dir).is_some_and(|notes| notes.contains_key(name))
    }

    fn is_stored(&self, ino: Ino, waiter: Waiter) -> bool {
        let Ok(key) = self.tree.key(ino) else { return true };
        let is_awaited = |key: &str| self.outbox.get(key).is_some_and(|change| waiter.awaits(change));
        let (dir, has_note) = (key::split(&key).0, self.has_note(&key));
        let is_pending = if key::is_dir(&key) {
            self.outbox.below(&key).any(|(_, change)| waiter.awaits(change))
        } else {
            is_awaited(&key)
        };
        !(is_pending || (has_note && is_awaited(&key::sidecar_of(dir))))
    }
}
