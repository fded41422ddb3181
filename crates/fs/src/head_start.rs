//! Sending a large file while it is still being written, so that little is left to send after its close.
//!
//! The parts show nowhere in the store until the file's own turn in the outbox completes them, under that
//! turn's condition. So a head start promises nothing, and can be dropped at any time: that aborts it, and
//! the file is sent whole from the spool as any other is.
//!
//! S3 lets a request that comes between an upload's beginning and its end take precedence over it. So none
//! begins while a change at its key may be sent, and none outlives a rename or the sending of a snapshot.

use std::fs::File;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use sandmount_store::{Attributes, Growing, Growth, Version, Write};
use tokio::sync::{oneshot, watch};

use crate::content::Headers;
use crate::engine::State;
use crate::key::Key;
use crate::remote::random_id;
use crate::transfer::resolve;
use crate::{Fs, Ino};

/// A smaller file has too few parts to gain by it.
const MIN_SIZE: u64 = 32 << 20;
/// The store is told of growth in steps of this size.
const STEP: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct HeadStart {
    key: Key,
    /// What the file's change must have for its own, so that it knows the object after a crash.
    lineage: Arc<str>,
    /// Set once they are known, which is before the upload begins.
    attributes: Arc<OnceLock<Attributes>>,
    growth: watch::Sender<Growth>,
    stored: oneshot::Receiver<Option<Version>>,
}

/// A spool file's one chance of a head start.
#[derive(Debug, Default)]
pub(crate) enum Chance {
    #[default]
    Open,
    Taken(Box<HeadStart>),
    Gone,
}

impl Chance {
    pub(crate) fn lineage(&self, key: &Key) -> Option<Arc<str>> {
        match self {
            Self::Taken(start) if start.key == *key => Some(start.lineage.clone()),
            _ => None,
        }
    }

    /// Sends the rest of a snapshot of `size` bytes, if its beginning was sent for this very write.
    ///
    /// It is `None` if the write must be made from the start, which also finds the cause of any failure.
    pub(crate) async fn finish(self, key: &Key, size: u64, write: &Write) -> Option<Version> {
        let Self::Taken(start) = self else { return None };
        let (ours, wanted) = (start.attributes.get()?, &write.attributes);
        let fits = start.key == *key
            && matches!(*start.growth.borrow(), Growth::To(reached) if reached <= size)
            && wanted.upload_id.as_ref()?.starts_with(&*start.lineage)
            && *wanted == Attributes { upload_id: wanted.upload_id.clone(), ..ours.clone() };
        if !fits {
            return None;
        }
        let HeadStart { growth, stored, .. } = *start;
        growth.send_replace(Growth::Done { size, condition: write.condition.clone() });
        stored.await.ok()?
    }

    /// Takes the head start, if there is one.
    pub(crate) fn claim(&mut self) -> Self {
        if let Self::Open = self { Self::Open } else { std::mem::replace(self, Self::Gone) }
    }
}

impl Fs {
    /// Follows an edit of a file's draft.
    pub(crate) fn keep_ahead(self: &Arc<Self>, state: &State, ino: Ino, size_before: u64) -> Option<()> {
        let file = state.tree.file(ino).ok().filter(|_| !state.is_staging)?;
        let draft = file.draft()?;
        let reached = draft.size() / STEP * STEP;
        if reached < MIN_SIZE || reached <= size_before {
            return None;
        }
        let (key, mut chance) = (state.tree.key(ino), draft.chance());
        match (&*chance, key) {
            (Chance::Open, Ok(key)) => {
                let lineage = match state.outbox.get(&key) {
                    Some(change) => change.is_held().then(|| change.lineage.clone())?,
                    None => random_id().into(),
                };
                let headers = file.content.as_ref().map_or(Headers::Fitting, |old| old.headers.clone());
                *chance =
                    Chance::Taken(Box::new(self.start_ahead(key, lineage, headers, draft.fd(), reached)));
            }
            (Chance::Taken(start), Ok(_)) => _ = start.growth.send_replace(Growth::To(reached)),
            _ => *chance = Chance::Gone,
        }
        Some(())
    }

    /// Waits for the head starts that were given up to be aborted, unless other work is pending.
    pub(crate) async fn let_head_starts_end(&self) {
        loop {
            let progress = pin!(self.progress.notified());
            {
                let state = self.state.lock();
                if state.outbox.parts().is_empty() || state.pending() > 0 {
                    return;
                }
            }
            progress.await;
        }
    }

    fn start_ahead(
        self: &Arc<Self>,
        key: Key,
        lineage: Arc<str>,
        headers: Headers,
        file: Arc<File>,
        reached: u64,
    ) -> HeadStart {
        let (growth, watched) = watch::channel(Growth::To(reached));
        let (report, stored) = oneshot::channel();
        let start = HeadStart { key: key.clone(), lineage, attributes: Arc::default(), growth, stored };
        let (fs, known) = (self.clone(), start.attributes.clone());
        let upload_id = format!("{}-{}", start.lineage, random_id());
        self.tasks.spawn(async move {
            let (store, tokens) = (fs.remote.store(), Arc::default());
            let upload = async {
                let attributes = resolve(&*store, &headers).await?.to_attributes(&key, upload_id);
                let attributes = known.get_or_init(|| attributes).clone();
                let parts_started = fs.parts_recorder(&key, &tokens);
                store.write_growing(&key, Growing { file, growth: watched, attributes, parts_started }).await
            };
            // It is not cut short when it is given up: a part that lands after the abort would stay.
            let outcome = upload.await;
            fs.end_parts(&key, &tokens, outcome.is_ok()).await;
            let _ = report.send(outcome.ok());
            fs.progress.notify_waiters();
        });
        start
    }
}
