//! The filesystem's calls. Each changes the tree and the outbox together, under one lock, and has its
//! change in the journal, or else in the store, by the time it succeeds.

mod attributes;
mod direct;
mod namespace;
mod read;
mod rename;
mod sync;
mod write;

use std::sync::Arc;

pub use self::namespace::New;
pub use self::read::Directory;
pub use self::rename::Replace;
use crate::engine::State;
use crate::stage::MAX_STAGED;
use crate::types::local_errno;
use crate::{Errno, Fs, Result};

/// With this many changes pending, writers are slowed as they are by a full spool.
const MAX_PENDING: usize = 100_000;

impl Fs {
    /// Makes a change that adds to the pending work, waiting for room if need be.
    async fn change<T>(self: &Arc<Self>, change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        let done = self.begin_change(change).await?;
        self.secure().await.map(|()| done)
    }

    /// As [`Self::change`], for one that opens a file. It is the close that makes that one safe.
    async fn begin_change<T>(self: &Arc<Self>, mut change: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        loop {
            self.give_way().await;
            let admitted = |state: &mut State| {
                if state.outbox.len() >= MAX_PENDING || state.stage.len() >= MAX_STAGED {
                    return Err(Errno::NOSPC);
                }
                state.outbox.journal().prepare().and_then(|()| state.save()).map_err(local_errno)?;
                change(state)
            };
            let result = {
                let _open = self.gate.read().await;
                self.change_now(admitted)
            };
            match result {
                Err(Errno::NOSPC) => self.make_room().await?,
                result => return result,
            }
        }
    }

    /// Makes a removal, which is slowed like any other change but must also work when there is no room.
    async fn removal(self: &Arc<Self>, removal: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        if self.state.lock().outbox.len() >= MAX_PENDING {
            self.make_room()
                .await
                .or_else(|errno| if errno == Errno::NOSPC { Ok(()) } else { Err(errno) })?;
        }
        let admitted = |state: &mut State| {
            // With no journal, nothing is staged whose removal would make room for one.
            if state.is_staging {
                state.outbox.journal().create().map_err(local_errno)?;
            }
            removal(state)
        };
        {
            let _open = self.gate.read().await;
            self.change_now(admitted)?;
        }
        self.secure().await
    }

    /// Succeeds once the changes so far would survive a crash. On a full disk that takes the store.
    async fn secure(self: &Arc<Self>) -> Result<()> {
        let Err(error) = self.state.lock().save() else { return Ok(()) };
        let is_stored = self.options.staging.is_none() && self.wait(State::is_flushed).await.is_ok();
        if is_stored { Ok(()) } else { Err(local_errno(error)) }
    }

    fn change_now<T>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.check_writable()?;
        let mut state = self.state.lock();
        let done = change(&mut state)?;
        // It has happened, and will be sent. If the journal cannot take it, the next change is refused.
        if self.advance(&mut state).is_err() {
            state.stage.free_retired();
        }
        Ok(done)
    }

    fn check_writable(&self) -> Result<()> {
        match (self.options.read_only, self.tasks.is_stopped()) {
            (true, _) => Err(Errno::ROFS),
            (_, true) => Err(Errno::NOTCONN),
            _ => Ok(()),
        }
    }
}
