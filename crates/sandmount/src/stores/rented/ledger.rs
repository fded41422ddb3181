//! What the host knows of the work that a rented machine's mounts hold, for when it is not running.

use std::path::{Path, PathBuf};

use sandmount_providers::stored::{self, Stored};
use sandmount_spec::{Result, SandboxPath};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Work {
    #[default]
    None,
    Counted {
        pending: u64,
        staged: u64,
    },
    /// It is in use, or was when its supervisor was killed.
    Unknown,
    /// The mount was removed. Whatever the machine still has of it is to be dropped.
    Unwanted,
}

#[derive(Default, Serialize, Deserialize)]
struct Entries {
    /// Every mount that the machine may have.
    mounts: Vec<(SandboxPath, Work)>,
}

impl Stored for Entries {
    const VERSION: u32 = 1;
}

/// Only the holder of the sandbox's lease uses it, and no change to it waits.
pub(super) struct Ledger(PathBuf);

impl Ledger {
    pub(super) fn new(dir: &Path) -> Self {
        Self(dir.join("ledger.json"))
    }

    pub(super) fn all(&self) -> Result<Vec<(SandboxPath, Work)>> {
        Ok(stored::load::<Entries>(&self.0)?.unwrap_or_default().mounts)
    }

    pub(super) fn get(&self, path: &SandboxPath) -> Result<Option<Work>> {
        Ok(self.all()?.into_iter().find(|(known, _)| known == path).map(|(_, work)| work))
    }

    pub(super) fn set(&self, path: &SandboxPath, work: Option<Work>) -> Result<()> {
        if self.get(path)? == work {
            return Ok(());
        }
        let mut mounts = self.all()?;
        mounts.retain(|(known, _)| known != path);
        mounts.extend(work.map(|work| (path.clone(), work)));
        stored::save(&self.0, &Entries { mounts }, true)
    }
}
