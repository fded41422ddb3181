//! The filesystem's state and its life: opening, reporting and stopping.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sandmount_spec::{Context, Globs, MetadataMode, MountActivity, SyncMode};
use sandmount_store::{Nature, Store};
use tokio::runtime::Handle;
use tokio::sync::{Notify, RwLock};
use tokio::time::Instant;

use crate::cache::Blocks;
use crate::kept::Kept;
use crate::outbox::{Conflict, Outbox, Waiter};
use crate::recovery::{self, SetAside};
use crate::remote::Remote;
use crate::spool::Spool;
use crate::stage::{Stage, Staging};
use crate::tasks::Tasks;
use crate::tree::Tree;
use crate::view::Walk;
use crate::{Cache, Ino, Owner, Space};

#[derive(Clone)]
pub struct Options {
    /// Where the sandbox sees the filesystem. Reports and reviews name paths below it.
    pub path: PathBuf,
    /// Says what the journal's changes are changes to. Pending work for another target is refused.
    pub target: String,
    /// A folder of its own, for the journal and the spool. It is made when first needed.
    pub state_dir: PathBuf,
    /// In bytes.
    pub spool_limit: u64,
    pub cache: Arc<Cache>,
    pub read_only: bool,
    /// Holds every write back from the store.
    pub staging: Option<Staging>,
    /// Paths that the workload can neither see nor make.
    pub hide: Globs,
    pub refresh: Duration,
    pub sync: SyncMode,
    pub metadata: MetadataMode,
    /// Of files that have no other on record.
    pub owner: Owner,
}

/// A store as a filesystem. Its calls follow FUSE's: the kernel has checked permissions and looked
/// names up, and each node that a call returns is referenced until [`Fs::forget`].
///
/// Any call may be dropped before it is done. It then has either happened or not.
pub struct Fs {
    pub(crate) options: Options,
    pub(crate) state: Mutex<State>,
    /// Every change passes it. Whoever shuts it can wait for the store while the tree stands still.
    pub(crate) gate: Arc<RwLock<()>>,
    pub(crate) remote: Arc<Remote>,
    pub(crate) blocks: Arc<Blocks>,
    pub(crate) spool: Arc<Spool>,
    pub(crate) tasks: Tasks,
    pub(crate) max_key_len: usize,
    pub(crate) max_file_size: u64,
    /// Rung when [`State::alarm`] is set.
    pub(crate) alarm_set: Notify,
    /// Rung whenever the outbox may have changed.
    pub(crate) progress: Notify,
}

pub(crate) struct State {
    pub(crate) tree: Tree,
    pub(crate) outbox: Outbox,
    /// Empty unless `is_staging`, and then the outbox has no changes.
    pub(crate) stage: Stage,
    pub(crate) is_staging: bool,
    pub(crate) nature: Nature,
    pub(crate) hide: Globs,
    pub(crate) owner: Owner,
    pub(crate) metadata: MetadataMode,
    /// Files that have a writer, or writes that are not yet in the outbox.
    pub(crate) writing: HashSet<Ino>,
    /// Files that were unlinked while open.
    pub(crate) orphans: HashSet<Ino>,
    /// When the outbox next needs a look, if nothing happens before.
    pub(crate) alarm: Option<Instant>,
    /// Who is waiting for the store. No two are equal, as each starts a round of retries.
    pub(crate) waiters: BTreeSet<Waiter>,
    pub(crate) kept: Kept,
    pub(crate) walk: Walk,
    /// The tree is trimmed when it has this many nodes.
    pub(crate) trim_at: usize,
    pub(crate) hidden: BTreeSet<String>,
    /// The latest of those since the filesystem was opened.
    pub(crate) conflicts: Vec<Conflict>,
    pub(crate) set_aside: SetAside,
}

impl Fs {
    /// Takes up whatever work an earlier mount left, and checks the source unless the mount is staged:
    /// its changes can be listed and discarded while the store is out of reach.
    ///
    /// Filesystems share cached data only if their `scope` is equal, so it must be a digest of the source,
    /// the endpoint and the credentials. Background work runs on the current runtime.
    pub async fn open(
        store: Arc<dyn Store>,
        scope: [u8; 32],
        options: Options,
    ) -> sandmount_spec::Result<Arc<Self>> {
        let tasks = Tasks::new(Handle::current());
        let spool = Spool::new(options.state_dir.join(crate::journal::SPOOL_DIR), options.spool_limit);
        let (for_recovery, spool_for_recovery) = (options.clone(), spool.clone());
        let recover = move || Ok(recovery::recover(&for_recovery, &spool_for_recovery));
        let (outbox, stage, set_aside) = tasks.on_disk(u64::MAX, recover).await??;
        let mut state = State {
            tree: Tree::new(options.owner),
            conflicts: outbox.conflicts().to_vec(),
            outbox,
            stage,
            is_staging: options.staging.is_some(),
            nature: store.nature(),
            hide: options.hide.clone(),
            owner: options.owner,
            metadata: options.metadata,
            writing: HashSet::new(),
            orphans: HashSet::new(),
            alarm: None,
            waiters: BTreeSet::new(),
            kept: Kept::new(options.spool_limit),
            walk: Walk::default(),
            trim_at: 0,
            hidden: BTreeSet::new(),
            set_aside,
        };
        state.show_pending_work();
        state.show_staged();
        let capabilities = store.capabilities();
        let remote = Arc::new(Remote::new(store, scope));
        let fs = Arc::new(Self {
            state: Mutex::new(state),
            gate: Arc::default(),
            blocks: Arc::new(Blocks::new(remote.clone(), options.cache.clone(), tasks.clone())),
            max_key_len: capabilities.max_key_len,
            max_file_size: capabilities.max_object_size,
            alarm_set: Notify::new(),
            progress: Notify::new(),
            options,
            remote,
            spool,
            tasks,
        });
        if fs.options.staging.is_none() {
            fs.check_source().await?;
        }
        if !fs.options.read_only {
            fs.start_uploads();
        }
        Ok(fs)
    }

    /// Fails with the cause if the store cannot be listed. It must come before the workload's first call.
    pub async fn check_source(&self) -> sandmount_spec::Result<()> {
        Ok(self.list_root().await?)
    }

    /// Goes on with another way into the same store, such as fresh keys, once it has proved to work.
    pub async fn rotate(
        self: &Arc<Self>,
        store: Arc<dyn Store>,
        scope: [u8; 32],
    ) -> sandmount_spec::Result<()> {
        store.list(&sandmount_store::List { limit: Some(1), ..Default::default() }).await?;
        self.remote.replace(store, scope);
        self.hurry();
        Ok(())
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Whether it must hear of every open, even if it is read-only.
    pub fn needs_opens(&self) -> bool {
        !self.options.read_only || self.checks_opens()
    }

    /// Whether opening a file that has been replaced fails with ESTALE, however fresh its name is.
    pub fn checks_opens(&self) -> bool {
        self.remote.nature().local
    }

    pub fn activity(&self) -> MountActivity {
        let traffic = self.remote.traffic();
        let state = self.state.lock();
        let mut activity = MountActivity::default();
        let set_aside = state.set_aside.files.iter().filter(|path| path.exists());
        activity.set_aside = set_aside.map(|path| path.display().to_string()).collect();
        activity.pending_uploads = state.pending() + activity.set_aside.len() as u64;
        activity.staged_changes = state.stage.count() as u64;
        activity.conflicts = state.conflicts.iter().map(|conflict| self.describe(conflict)).collect();
        activity.hidden_keys = state.hidden.iter().cloned().collect();

        activity.requests = traffic.requests;
        activity.bytes_read = traffic.bytes_read;
        activity.bytes_written = traffic.bytes_written;
        activity.error = match state.outbox.failure() {
            Some((key, error)) => Some(format!("cannot store {}: {error}", self.path_of(key))),
            None => self.remote.trouble().map(|error| error.message),
        };
        activity
    }

    pub fn space(&self) -> Space {
        let disk = self.options.state_dir.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
        let disk = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        Space { total: self.options.spool_limit, free: self.spool.free().min(disk) }
    }

    /// Stops for good. Work that is pending stays on disk for a later [`Fs::open`], unless it is to be discarded.
    pub async fn close(self: &Arc<Self>, discard: bool) -> sandmount_spec::Result<()> {
        const ABORT_TIME: Duration = Duration::from_secs(5);

        let committed = if discard { Ok(()) } else { self.commit_all().await };
        if !discard {
            // So that the journal alone can tell how many changes there are. Otherwise it errs on the high side.
            let _ = tokio::time::timeout(ABORT_TIME, self.compare_rewrites()).await;
        }
        let _ = tokio::time::timeout(ABORT_TIME, self.let_head_starts_end()).await;
        self.tasks.stop().await;
        // If they are left, the store's own rules for abandoned uploads still apply.
        let _ = tokio::time::timeout(ABORT_TIME, self.abort_parts(self.unfinished_parts())).await;
        self.options.cache.write_queued();
        let mut state = self.state.lock();
        state.drop_kept();
        self.spool.keep_files(true);
        let result = if discard || (state.pending() == 0 && state.stage.len() == 0) {
            state.outbox.journal().remove()
        } else {
            state.save().and_then(|()| match state.stage.syncer(&self.spool) {
                Some(sync) => sync().and_then(|()| state.outbox.journal().syncer()()),
                None => Ok(()),
            })
        };
        state.outbox.journal().close();
        drop(state);
        self.progress.notify_waiters();
        result
            .with_context(|| format!("cannot close the journal in {}", self.options.state_dir.display()))?;
        committed
    }

    /// Stops at once and leaves the disk as it is, just as the end of the process would.
    pub async fn abandon(&self) {
        self.spool.keep_files(true);
        self.state.lock().outbox.journal().close();
        self.tasks.stop().await;
        self.progress.notify_waiters();
    }

    /// A key as the sandbox sees it.
    pub(crate) fn path_of(&self, key: &str) -> String {
        self.options.path.join(key).display().to_string()
    }

    fn describe(&self, conflict: &Conflict) -> sandmount_spec::Conflict {
        let mut described = sandmount_spec::Conflict::default();
        described.path = self.path_of(&conflict.key);
        described.saved_as = conflict.saved_as.as_deref().map(|key| self.path_of(key));
        described
    }
}

impl Drop for Fs {
    fn drop(&mut self) {
        self.spool.keep_files(true);
    }
}

impl State {
    /// Brings the journal up to date.
    pub(crate) fn save(&mut self) -> std::io::Result<()> {
        self.outbox.save()?;
        self.stage.save(self.outbox.journal())
    }

    /// Says whether that made any room.
    pub(crate) fn drop_kept(&mut self) -> bool {
        self.kept.shrink_to(&mut self.tree, 0)
    }

    /// How many changes the store does not have, and is to get.
    pub(crate) fn pending(&self) -> u64 {
        if self.is_staging {
            return 0;
        }
        let is_only_in_draft = |ino: &&Ino| {
            self.tree.file(**ino).is_ok_and(|file| file.is_dirty())
                && self.tree.key(**ino).is_ok_and(|key| self.outbox.get(&key).is_none())
        };
        (self.outbox.len() + self.writing.iter().filter(is_only_in_draft).count()) as u64
    }
}
