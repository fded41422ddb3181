//! Open files and their drafts. Writes go to the draft, and a *commit* puts a snapshot of it in the outbox.

use std::sync::Arc;

use tokio::sync::OwnedMutexGuard;

use crate::cache::BLOCK;
use crate::content::{Content, Data, Headers, Stored};
use crate::engine::State;
use crate::outbox::Origin;
use crate::spool::{Draft, Snapshot};
use crate::tree::{Edit, Place, Read};
use crate::types::local_errno;
use crate::{Access, Errno, Fs, Ino, Result, sidecar};

/// A file up to this size is fetched when it is opened for writing rather than at the first write, so that
/// the writer has the version that it opened even if someone else replaces it in between.
const FETCH_AT_OPEN: u64 = 8 << 20;

/// A handle that is released if the call that opened it fails or is dropped.
struct Opening<'a> {
    fs: &'a Arc<Fs>,
    ino: Ino,
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.fs.drop_handle(self.ino, Access::Write);
    }
}

/// Leave to change a file's draft, or to take a snapshot of it.
type Gate = OwnedMutexGuard<()>;

impl Fs {
    /// Every open that succeeds must be followed by [`Fs::release`].
    pub async fn open_file(self: &Arc<Self>, ino: Ino, access: Access, truncate: bool) -> Result<()> {
        self.check_current(ino).await?;
        if !truncate {
            self.state.lock().tree.file_mut(ino)?.read = Read::This;
        }
        if access == Access::Read {
            return self.state.lock().add_handle(ino, access);
        }
        let opening = self.open_for_writing(ino).await?;
        if truncate {
            self.edit(ino, 0, 0, Edit::Emptied, |draft| draft.set_len(0)).await?;
        } else if self
            .state
            .lock()
            .tree
            .file(ino)?
            .content
            .as_ref()
            .and_then(Content::stored)
            .is_some_and(|stored| stored.size <= FETCH_AT_OPEN && !stored.cold)
        {
            // Without room for it the file can still be read, and a write will say ENOSPC.
            match self.make_draft(&self.gate(ino).await?, ino, u64::MAX, u64::MAX).await {
                Ok(()) | Err(Errno::NOSPC) => {}
                Err(errno) => return Err(errno),
            }
        }
        std::mem::forget(opening);
        Ok(())
    }

    /// A store on this machine is asked at every open, so that an edit on the host is seen at once.
    /// ESTALE makes the kernel look the path up again and retry.
    async fn check_current(&self, ino: Ino) -> Result<()> {
        let stored = {
            let state = self.state.lock();
            let file = state.tree.file(ino).ok().filter(|_| state.nature.local);
            let stored = file.and_then(|file| file.content.as_ref()?.stored());
            let is_attached = || state.tree.node(ino).is_ok_and(|node| node.is_attached());
            let Some(stored) = stored.filter(|_| is_attached() && !state.is_ours(ino)) else { return Ok(()) };
            stored.clone()
        };
        let now = self.remote.report(sidecar::stat(&*self.remote.store(), &stored.key).await)?;
        let is_current = now.is_some_and(|object| object.version == stored.version);
        if is_current || self.has_moved_on(ino, &stored).await { Ok(()) } else { Err(Errno::STALE) }
    }

    async fn open_for_writing<'a>(self: &'a Arc<Self>, ino: Ino) -> Result<Opening<'a>> {
        self.begin_change(|state| state.add_handle(ino, Access::Write)).await?;
        Ok(Opening { fs: self, ino })
    }

    /// Writes if that takes no waiting, which spares the caller a copy of `bytes`.
    pub fn try_write(self: &Arc<Self>, ino: Ino, offset: u64, bytes: &[u8]) -> Option<Result<()>> {
        self.check_size(offset.saturating_add(bytes.len() as u64)).ok()?;
        let mut state = self.state.lock();
        let open = state.tree.open_mut(ino).ok().filter(|open| open.gate.try_lock().is_ok())?;
        open.draft.as_ref().filter(|draft| draft.may_change(offset))?;
        let result = self.edit_draft(&mut state, ino, Edit::Written, |draft| draft.write(offset, bytes));
        Some(result).filter(|result| *result != Err(Errno::NOSPC))
    }

    pub async fn write(self: &Arc<Self>, ino: Ino, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check_size(offset.saturating_add(bytes.len() as u64))?;
        self.edit(ino, offset, u64::MAX, Edit::Written, |draft| draft.write(offset, bytes)).await
    }

    /// The file need not be open.
    pub(super) async fn truncate(self: &Arc<Self>, ino: Ino, size: u64) -> Result<()> {
        self.check_size(size)?;
        let _opening = self.open_for_writing(ino).await?;
        if self.attr(ino)?.size != size {
            self.edit(ino, size, size, Edit::Written, |draft| draft.set_len(size)).await?;
        }
        if self.state.lock().tree.open_mut(ino)?.writers == 1 {
            self.commit(ino, Origin::Finished).await?;
        }
        Ok(())
    }

    /// One of a writer's descriptors is closed. Once this returns, its writes are safe from a crash.
    pub async fn close_file(self: &Arc<Self>, ino: Ino) -> Result<()> {
        // A shell closes a copy of the descriptor before it runs `program > file`. A crash while that
        // program runs must not leave the file empty, so emptying alone waits for the release.
        if self.state.lock().tree.open_mut(ino)?.edit == Edit::Emptied {
            return Ok(());
        }
        self.commit(ino, Origin::StillOpen).await
    }

    /// A handle's last descriptor and last mapping are gone. If it was the last writer, the file is sent.
    pub async fn release(self: &Arc<Self>, ino: Ino, access: Access) {
        if access == Access::Read {
            return self.drop_handle(ino, access);
        }
        let _opening = Opening { fs: self, ino };
        let is_last = self.state.lock().tree.open_mut(ino).is_ok_and(|open| open.writers == 1);
        // There is no one to tell of a failure. The draft stays, and the next flush tries again.
        let _ = self.commit(ino, if is_last { Origin::Finished } else { Origin::StillOpen }).await;
    }

    /// The kernel that had the filesystem mounted is gone, and its handles and references with it.
    pub fn forget_all(self: &Arc<Self>) {
        let nodes = self.state.lock().tree.inodes();
        for ino in nodes {
            let open = self.state.lock().tree.open_mut(ino).map(|open| (open.handles, open.writers));
            let (handles, writers) = open.unwrap_or_default();
            (0..handles).for_each(|handle| {
                self.drop_handle(ino, if handle < writers { Access::Write } else { Access::Read })
            });
            self.forget(ino, u64::MAX);
        }
    }

    fn drop_handle(self: &Arc<Self>, ino: Ino, access: Access) {
        let mut state = self.state.lock();
        let Ok(open) = state.tree.open_mut(ino) else { return };
        open.handles = open.handles.saturating_sub(1);
        open.writers = open.writers.saturating_sub(u32::from(access == Access::Write));
        let was_last_writer = access == Access::Write && open.writers == 0;
        if let Some(key) = was_last_writer.then(|| state.tree.key(ino).ok()).flatten()
            && state.outbox.release(&key)
        {
            let _ = self.advance(&mut state);
        }
        state.tidy_file(ino);
    }

    fn check_size(&self, size: u64) -> Result<()> {
        if size > self.max_file_size { Err(Errno::FBIG) } else { Ok(()) }
    }

    async fn gate(&self, ino: Ino) -> Result<Gate> {
        let gate = self.state.lock().tree.open_mut(ino)?.gate.clone();
        Ok(gate.lock_owned().await)
    }

    /// Runs an `edit` that changes nothing before the offset `from`, and needs only the first `keep` bytes.
    async fn edit(
        self: &Arc<Self>,
        ino: Ino,
        from: u64,
        keep: u64,
        kind: Edit,
        edit: impl Fn(&mut Draft) -> std::io::Result<()>,
    ) -> Result<()> {
        loop {
            let gate = self.gate(ino).await?;
            let result = self.make_draft(&gate, ino, from, keep).await;
            let result = result.and_then(|()| self.edit_draft(&mut self.state.lock(), ino, kind, &edit));
            drop(gate);
            match result {
                Err(Errno::NOSPC) => self.make_room().await?,
                result => return result,
            }
        }
    }

    fn edit_draft(
        self: &Arc<Self>,
        state: &mut State,
        ino: Ino,
        kind: Edit,
        edit: impl FnOnce(&mut Draft) -> std::io::Result<()>,
    ) -> Result<()> {
        let open = state.tree.open_mut(ino)?;
        let draft = open.draft.as_mut().ok_or(Errno::BADF)?;
        let size_before = draft.size();
        edit(draft).map_err(local_errno)?;
        if open.edit != Edit::Written {
            open.edit = kind;
        }
        state.touch(ino);
        self.keep_ahead(state, ino, size_before);
        Ok(())
    }

    async fn make_draft(&self, _: &Gate, ino: Ino, from: u64, keep: u64) -> Result<()> {
        enum Plan<F> {
            Copy(u64, F),
            Download(Arc<Stored>),
        }
        loop {
            let plan = {
                let mut state = self.state.lock();
                let file = state.tree.file_mut(ino)?;
                if let (None, Some(snapshot)) = (file.draft(), file.snapshot()) {
                    let draft = Draft::resume(snapshot).map_err(local_errno)?;
                    file.open.as_mut().ok_or(Errno::BADF)?.draft = Some(draft);
                }
                // The draft is the local copy now, and need not be copied for this one's sake.
                file.kept = None;
                match (file.draft(), file.content.as_ref().and_then(Content::stored)) {
                    (Some(draft), _) if draft.may_change(from) => return Ok(()),
                    (Some(draft), _) => Plan::Copy(draft.size().min(keep), draft.copier(keep)),
                    (None, Some(stored)) => Plan::Download(stored.clone()),
                    (None, None) => return Err(Errno::STALE),
                }
            };
            let draft = match plan {
                Plan::Copy(size, copy) => self.tasks.on_disk(size, copy).await.map_err(local_errno)?,
                Plan::Download(stored) => match self.fetch_draft(&stored, keep).await {
                    Err(Errno::STALE) if self.has_moved_on(ino, &stored).await => continue,
                    draft => draft?,
                },
            };
            self.state.lock().tree.open_mut(ino)?.draft = Some(draft);
            return Ok(());
        }
    }

    async fn fetch_draft(&self, stored: &Arc<Stored>, keep: u64) -> Result<Draft> {
        let size = stored.size.min(keep);
        let mut draft = Draft::new(&self.spool).map_err(local_errno)?;
        draft.reserve(size).map_err(local_errno)?;
        for offset in (0..size).step_by(BLOCK as usize) {
            for piece in self.blocks.read(stored, offset, BLOCK.min(size - offset)).await? {
                draft.write(draft.size(), &piece).map_err(local_errno)?;
            }
            if size > BLOCK {
                // A store on this machine never makes us wait, and other requests must have their turn.
                tokio::task::yield_now().await;
            }
        }
        Ok(draft)
    }

    /// Copies an object into the spool.
    pub(crate) async fn download(&self, stored: &Arc<Stored>) -> Result<Arc<Snapshot>> {
        self.state.lock().outbox.journal().create().map_err(local_errno)?;
        let snapshot = self.fetch_draft(stored, u64::MAX).await?.snapshotter()();
        snapshot.map(Arc::new).map_err(local_errno)
    }

    /// Puts what has been written to a file in the outbox and the journal. If only the journal fails,
    /// the file is still sent.
    pub(super) async fn commit(self: &Arc<Self>, ino: Ino, origin: Origin) -> Result<()> {
        let _gate = self.gate(ino).await?;
        let (work, synced) = {
            let mut state = self.state.lock();
            let (is_attached, synced) = (state.tree.node(ino)?.is_attached(), state.synced_snapshot(ino));
            let open = Some(state.tree.open_mut(ino)?).filter(|open| is_attached && open.edit != Edit::None);
            let draft = open.and_then(|open| open.draft.as_mut());
            (draft.map(|draft| (draft.unsummed(), draft.snapshotter())), synced)
        };
        let durably = work.is_some() && synced.is_some();
        if durably {
            self.make_snapshots_durable().await?;
        }
        let snapshot = match work {
            Some((bytes, work)) => {
                let work = move || {
                    work().and_then(|snapshot| {
                        if durably { snapshot.make_durable().map(|()| snapshot) } else { Ok(snapshot) }
                    })
                };
                Some(
                    self.tasks
                        .on_disk(if durably { u64::MAX } else { bytes }, work)
                        .await
                        .map_err(local_errno)?,
                )
            }
            None => None,
        };
        {
            let _open = self.gate.read().await;
            let mut state = self.state.lock();
            state.commit(ino, snapshot, origin)?;
            self.advance(&mut state).map_err(local_errno)?;
        }
        if durably {
            self.sync_journal().await?;
        }
        drop(synced);
        Ok(())
    }
}

impl State {
    fn add_handle(&mut self, ino: Ino, access: Access) -> Result<()> {
        if matches!(self.tree.node(ino)?.place, Place::Outdated) {
            return Err(Errno::STALE);
        }
        let open = self.tree.file_mut(ino)?.open.get_or_insert_default();
        open.handles += 1;
        if access == Access::Write {
            open.writers += 1;
            self.writing.insert(ino);
        }
        Ok(())
    }

    fn commit(&mut self, ino: Ino, snapshot: Option<Snapshot>, origin: Origin) -> Result<()> {
        let Ok(key) = self.tree.key(ino) else { return Ok(()) };
        if let Some(snapshot) = snapshot {
            if self.is_staging {
                self.remember_as_read(ino);
            }
            self.tree.open_mut(ino)?.edit = Edit::None;
            let file = self.tree.file_mut(ino)?;
            let seen = file.seen_at(&key);
            file.read.forget_earlier();
            file.kept = None;
            let headers = file.content.take().map_or(Headers::Fitting, |old| old.headers);
            let content = file.content.insert(Content { data: Data::Spooled(Arc::new(snapshot)), headers });
            let content = content.clone();
            if self.is_staging {
                self.restage(ino);
            } else {
                let entry = self.entry_for(ino);
                self.outbox.write(key.clone(), seen, content, entry, origin);
                self.gained(ino)?;
            }
        }
        if origin == Origin::Finished {
            self.outbox.release(&key);
        }
        self.tidy_file(ino);
        Ok(())
    }

    /// Lets go of whatever a file no longer needs, now that a handle is gone or its draft is committed.
    fn tidy_file(&mut self, ino: Ino) {
        let is_attached = self.tree.node(ino).is_ok_and(|node| node.is_attached());
        let Ok(file) = self.tree.file_mut(ino) else { return };
        let Some(open) = file.open.as_mut().filter(|open| open.writers == 0) else { return };
        if open.edit != Edit::None && (is_attached || open.handles > 0) {
            return;
        }
        self.writing.remove(&ino);
        // An unlinked file's draft may be all that its readers have left.
        if is_attached {
            open.draft = None;
        }
        if open.handles == 0 {
            file.open = None;
            self.orphans.remove(&ino);
            self.tree.collect(ino);
        }
    }
}
