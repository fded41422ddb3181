//! Pausing and ending, when asked and when the time has come. Callers here hold the turn, unless it says not.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandmount_agent::Call;
use sandmount_spec::{Context, Error, ErrorKind, Name, Result, Status};
use tokio::time::timeout;

use super::protocol::Ending;
use super::{Supervisor, daemon};
use crate::state::{Failure, Record};
use crate::{Closed, changes, lock, start};

/// How long the agent gets to do a thing that takes it a moment. It is not trusted to answer.
pub(super) const AGENT_PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn unsent_hint(failure: Error, name: &Name) -> Error {
    failure.with_hint(format!(
        "sandbox {name} is kept, with its writes: send them with `sandmount mounts flush {name}`, \
         or drop them with `sandmount rm --force {name}`"
    ))
}

impl Supervisor {
    pub(super) async fn pause(&self) -> Result<()> {
        self.set_frozen(Status::Running, Status::Paused).await.context("cannot pause the sandbox")
    }

    pub(super) async fn resume(&self) -> Result<()> {
        self.set_frozen(Status::Paused, Status::Running).await.context("cannot resume the sandbox")
    }

    async fn set_frozen(&self, from: Status, to: Status) -> Result<()> {
        if self.status() == from {
            let late = |_| Err(Error::new(ErrorKind::Timeout, "its processes do not respond"));
            timeout(AGENT_PATIENCE, self.machine.set_frozen(to == Status::Paused))
                .await
                .unwrap_or_else(late)?;
            self.set_status(to);
        }
        Ok(())
    }

    /// Starts the tasks that end the sandbox when it is idle, too old, or dead.
    pub(super) fn watch_over(self: &Arc<Self>, is_first: bool) {
        let idle_timeout = lock(&self.record).spec.idle_timeout;
        if let Some(time) = idle_timeout {
            self.spawn(self.clone().hibernate_when_idle(time));
        }
        // A deadline that passed during a slow first start must not wait for a `run` that may never end.
        self.keep_deadlines(!is_first);
        let supervisor = self.clone();
        self.spawn(async move {
            supervisor.machine.link().closed().await;
            let _turn = supervisor.take_turn().await;
            let error = supervisor.machine.failure().await;
            lock(&supervisor.record).failure =
                Some(Failure { at: SystemTime::now(), error, while_starting: false });
            supervisor.end(Ending::Shutdown).await.unwrap_or_else(|error| daemon::log(&error));
        });
    }

    async fn hibernate_when_idle(self: Arc<Self>, time: Duration) {
        // With a shorter one, a sandbox could go back to sleep before whoever woke it had got a word in.
        const SHORTEST: Duration = Duration::from_millis(100);
        loop {
            let is_still_idle = self.activity.idle_for(time.max(SHORTEST)).await;
            let _turn = self.take_turn().await;
            if is_still_idle() {
                self.end(Ending::Hibernate).await.unwrap_or_else(|error| daemon::log(&error));
            }
        }
    }

    /// It takes the turn itself.
    pub(super) async fn end_by_itself(&self, ending: Ending) {
        let _turn = self.take_turn().await;
        self.end(ending).await.unwrap_or_else(|error| daemon::log(&error));
    }

    pub(super) async fn end(&self, ending: Ending) -> Result<()> {
        let (has_ended, result) = self.try_to_end(ending, false).await;
        if has_ended {
            self.ended.cancel();
        }
        result.map(drop)
    }

    /// Returns whether the machine has stopped, whatever went wrong on the way.
    pub(super) async fn try_to_end(&self, ending: Ending, has_caller: bool) -> (bool, Result<Closed>) {
        let mut record = self.record();
        let (before, mut removes) = (self.status(), ending.removes(&record));
        self.set_status(if removes { Status::Removing } else { Status::Hibernating });
        let mounts = record.spec.mounts.clone();

        if ending.can_be_refused()
            && let Err(refusal) = self.check_nothing_is_lost(ending, &record).await
        {
            self.set_status(before);
            return (false, Err(refusal));
        }
        // A sandbox that was to go with its process, or that has died, has no processes worth keeping.
        let keeper =
            self.machine.keeper().filter(|_| !removes && !record.disposable && record.failure.is_none());
        if keeper.is_none() {
            self.processes.expect_the_end();
        }
        if record.git.is_some() {
            self.stores.look().await;
        }
        let may_be_kept = |mount| ending == Ending::Close && self.stores.activity(mount).staged_changes > 0;
        let minds_git =
            record.git.is_some() && (!removes || ending == Ending::Expire || mounts.iter().any(may_be_kept));
        if keeper.is_some() {
            if minds_git && before == Status::Paused {
                // If it stays frozen, the look at the repository fails, and assumes that there is work.
                let _ = self.machine.set_frozen(false).await;
            }
        } else if !removes || minds_git {
            // Services get the chance to put their files in order. Whoever does not take it is killed.
            let _ = timeout(AGENT_PATIENCE, self.terminate(before == Status::Paused)).await;
        }
        if minds_git {
            // Processes that are kept could commit right after a look.
            if keeper.is_none() || self.machine.usage().await.pids == Some(0) {
                self.look_at_repository().await;
            }
            record = self.record();
            removes &= !record.may_have_commits();
        }
        match keeper {
            Some(keeper) => self.keep_processes(keeper, &mut record).await,
            // A machine that has died, or hangs, has nothing more to give.
            None => _ = timeout(AGENT_PATIENCE, self.write_back()).await,
        }
        if removes && !mounts.iter().any(|mount| mount.is_served()) {
            self.machine.doom();
        }
        self.stop_machine().await;

        // Files that were open have been closed by now.
        let flushed = self.stores.flush_for(ending, &mounts).await;
        let flushed = flushed.map_err(|failure| unsent_hint(failure, &record.name));
        let told = if has_caller && flushed.is_ok() { self.stores.tell_conflicts(&mounts) } else { Ok(()) };
        record.untold = self.stores.untold();
        let staged = changes::staged_at(ending, &self.stores, &record).await;
        removes &= flushed.is_ok() && matches!(staged, Ok(0));
        let closed = self.stores.close(&mounts).await;
        let processes_kept = record.processes_kept;
        let settled = if removes {
            start::remove(&self.client, &self.lease, record, ending).await
        } else {
            let suspended = self.suspend().await;
            self.keep(record).and(suspended)
        };
        let outcome = staged.map(|staged_changes| Closed {
            removed: removes,
            staged_changes,
            processes_kept,
            synced: None,
        });
        (true, flushed.and(told).and(closed).and(settled).and(outcome))
    }

    async fn check_nothing_is_lost(&self, ending: Ending, record: &Record) -> Result<()> {
        // If the machine has just died, the flush is still right about all that it acknowledged.
        let _ = timeout(AGENT_PATIENCE, self.write_back()).await;
        changes::staged_at(ending, &self.stores, record).await?;
        self.stores.flush(&record.spec.mounts).await.map_err(|failure| unsent_hint(failure, &record.name))
    }

    async fn terminate(&self, is_paused: bool) -> Result<()> {
        if is_paused {
            self.machine.set_frozen(false).await?;
        }
        let mut channel = self.machine.link().open().await?;
        channel.writer.send(&Call::Terminate).await?;
        channel.reader.reply::<()>().await?;
        // That answer may have overtaken what they printed on their way out.
        self.processes.finish_all().await;
        Ok(())
    }

    pub(super) async fn stop_machine(&self) {
        // A dying process still writes back its mapped files, so its mounts are served for a while.
        const WRITE_BACK: Duration = Duration::from_secs(60);
        self.machine.kill();
        if timeout(WRITE_BACK, self.machine.exited()).await.is_err() {
            self.stores.server.disconnect(None).await;
            self.machine.exited().await;
        }
    }

    /// A rented machine runs on without its workload, until its stores have been seen to.
    pub(super) async fn suspend(&self) -> Result<()> {
        match self.machine.remote() {
            Some(_) => sandmount_providers::rented::suspend(self.lease.folder.path()).await,
            None => Ok(()),
        }
    }

    fn keep(&self, record: Record) -> Result<()> {
        let released = record.provider()?.release(self.lease.folder.path());
        // A disposable sandbox's own files were not being synced.
        let synced = if record.disposable { self.lease.sync() } else { Ok(()) };
        let saved = self.lease.save_if_changed(&Record { disposable: false, ..record });
        self.lease.stop_listening();
        released.and(synced).and(saved)
    }
}
