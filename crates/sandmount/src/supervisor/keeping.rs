//! Keeps a sandbox's processes over a hibernation, where its machine can be saved whole.
//!
//! Whatever goes wrong here costs the processes and nothing else, and the record says why.

use std::time::Duration;

use sandmount_providers::Keeper;
use sandmount_spec::{Context, Error, ErrorKind, Result};
use tokio::time::timeout;

use super::{Start, Supervisor, daemon};
use crate::state::Record;

/// How long background commands get to hand over their output, or the workload to freeze.
const PATIENCE: Duration = Duration::from_secs(30);

impl Start {
    /// The start to try if this one fails. There is one only if this one restores a machine.
    pub(super) fn afresh(&self) -> Option<impl FnOnce(Error) -> Self + use<>> {
        let (home, record) = self.record.processes_kept.then(|| (self.home.clone(), self.record.clone()))?;
        Some(move |error: Error| {
            let lost = report(error.context("cannot restore its processes"));
            Self {
                home,
                record: Record { processes_kept: false, processes_lost: lost, ..record },
                is_first: false,
                courier: None,
            }
        })
    }
}

fn report(error: Error) -> Option<String> {
    daemon::log(&error);
    Some(format!("{error:#}"))
}

impl Supervisor {
    /// Whether the machine is a saved one that is yet to go on. Its agent does not answer until then.
    pub(super) fn is_asleep(&self) -> bool {
        self.machine.keeper().is_some_and(|keeper| keeper.saved_mounts().is_some())
    }

    /// Lets a saved machine go on, frozen, with those of its mounts that are still wanted.
    ///
    /// Returns whether there was one.
    pub(super) async fn restore(&self) -> Result<bool> {
        let Some(keeper) = self.machine.keeper() else { return Ok(false) };
        let Some(paths) = keeper.saved_mounts() else { return Ok(false) };
        self.attach_again(&paths).await?;
        keeper.restore().await.map(|()| true)
    }

    /// Saves the machine, which can then only be stopped, and notes in the record how that went.
    pub(super) async fn keep_processes(&self, keeper: &dyn Keeper, record: &mut Record) {
        let late = |_| Err(Error::new(ErrorKind::Timeout, "they do not respond"));
        let freeze = async {
            self.machine.set_frozen(true).await?;
            Ok(self.processes.leave_all().await)
        };
        let keep = async {
            let left = timeout(PATIENCE, freeze).await.unwrap_or_else(late)?;
            keeper.save().await?;
            self.processes.mark_kept(&left, &self.lease.folder)
        };
        let kept = keep.await.context("cannot keep its processes");
        (record.processes_kept, record.processes_lost) = (kept.is_ok(), kept.err().and_then(report));
    }

    /// Call it before the sandbox is to look at its mounts for someone, or when a command has been killed.
    pub(super) async fn catch_up(&self) {
        if let Some(keeper) = self.machine.keeper() {
            keeper.catch_up().await;
        }
    }

    /// Call it before a flush, which covers files that are still mapped.
    pub(super) async fn write_back(&self) -> Result<()> {
        let Some(keeper) = self.machine.keeper().filter(|_| !self.is_asleep()) else { return Ok(()) };
        keeper.write_back().await
    }
}
