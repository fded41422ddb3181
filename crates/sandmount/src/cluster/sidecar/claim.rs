//! A sandbox's claim, from its sidecar: journals, logs, and what callers have yet to hear. It holds no keys.

use std::fs::{File, TryLockError};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use sandmount_agent::gone;
use sandmount_providers::kubernetes::inside::CLAIM;
use sandmount_providers::stored::{self, Stored};
use sandmount_spec::{Context, Error, MountActivity, MountSpec, Result};
use serde::{Deserialize, Serialize};

use crate::Sandbox;
use crate::cluster::protocol::{Legacy, Work};
use crate::state::{Failure, Folder, Lease, Reach, Record, Untold, make_private};
use crate::stores::Stores;
use crate::supervisor::daemon;

#[derive(Default, Serialize, Deserialize)]
struct Notes {
    untold: Vec<Untold>,
}

impl Stored for Notes {
    const VERSION: u32 = 1;
}

fn notes_file() -> PathBuf {
    Path::new(CLAIM).join("notes.json")
}

pub(super) struct Claim {
    /// A pod that was deleted by force may still be running on this node.
    lock: File,
    /// As this pod got it.
    record: Record,
    had_notes: bool,
    was_abandoned: AtomicBool,
}

impl Claim {
    /// Waits for the claim, and makes the sandbox's folder.
    pub(super) async fn open(folder: &Folder, mut record: Record) -> Result<Self> {
        let lock = File::open(CLAIM).context("cannot open the claim")?;
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let Reach::Offline(lease) = folder.reach(true).await? else { return Err(gone()) };
        for link in [folder.mounts(), folder.processes()] {
            let kept = Path::new(CLAIM).join(link.file_name().unwrap_or_default());
            make_private(&kept).and_then(|()| symlink(&kept, &link)).context("cannot write to the claim")?;
        }
        record.untold = stored::load::<Notes>(&notes_file())?.unwrap_or_default().untold;
        lease.save(&record)?;
        Ok(Self { lock, had_notes: !record.untold.is_empty(), record, was_abandoned: false.into() })
    }

    /// The process that the sandbox belonged to has gone without closing it.
    pub(super) fn note_abandoned(&self) {
        self.was_abandoned.store(true, Ordering::Relaxed);
    }

    /// Says what is left on the claim, and lets the next pod have it.
    pub(super) fn close(&self, sandbox: &Sandbox, lease: &Lease) -> Legacy {
        let close = || {
            let record = lease.folder.record()?.ok_or_else(gone)?;
            if self.had_notes || !record.untold.is_empty() {
                stored::save(&notes_file(), &Notes { untold: record.untold.clone() }, true)?;
            }
            let stores = Stores::new(&sandbox.client, lease, &record, None);
            let left = |mount: &MountSpec| (mount.path.clone(), stores.activity(mount));
            let work =
                record.spec.mounts.iter().map(left).filter(|(_, left)| *left != MountActivity::default());
            Ok(Legacy::Kept {
                work: Work(Some(work.collect())),
                may_have_commits: record.may_have_commits(),
                disposable: record.disposable || self.was_abandoned.load(Ordering::Relaxed),
                failure: record.failure.clone(),
            })
        };
        let legacy = close().unwrap_or_else(|error| self.failed(error));
        // The kernel does it when this process ends.
        let _ = self.lock.unlock();
        legacy
    }

    /// What to say when the claim's state cannot be found out.
    pub(super) fn failed(&self, error: Error) -> Legacy {
        daemon::log(&error);
        Legacy::Kept {
            work: Work(None),
            may_have_commits: self.record.git.is_some(),
            disposable: false,
            failure: Some(Failure { at: SystemTime::now(), error, while_starting: false }),
        }
    }
}
