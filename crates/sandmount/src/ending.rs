//! Hibernating, closing and removing a sandbox. Only force ever drops work that is nowhere else.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rustix::process::{Pid, Signal, getpid, kill_process};
use sandmount_spec::{Context, Error, ErrorKind, Result, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::git::Homeward;
use crate::sandbox::Route;
use crate::state::{Reach, Record};
use crate::stopped::Stopped;
use crate::supervisor::protocol::{Ending, Request};
use crate::supervisor::unsent_hint;
use crate::{Sandbox, Synced, changes, start};

/// What became of a sandbox that was closed or removed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Closed {
    /// Otherwise it is hibernated.
    pub removed: bool,
    /// The changes that wait to be applied or discarded. They keep a sandbox.
    pub staged_changes: u64,
    /// It is hibernated with its processes, which go on when it wakes.
    #[serde(default)]
    pub processes_kept: bool,
    /// What came home from its repository, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub synced: Option<Synced>,
}

/// What became of a sandbox that was hibernated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hibernated {
    /// Its processes go on when it wakes. Otherwise they have ended.
    pub processes_kept: bool,
}

impl Sandbox {
    /// Sends its writes to their stores, and stops it. Its files and mounts are kept, and its processes too
    /// where the provider can.
    ///
    /// If the writes cannot be sent, it goes on running.
    pub async fn hibernate(&self) -> Result<Hibernated> {
        let closed = self.end(Ending::Hibernate).await?;
        Ok(Hibernated { processes_kept: closed.processes_kept })
    }

    /// Ends it as `sandmount run` does: brings its commits home, sends its writes and removes it.
    ///
    /// It is hibernated instead if it has staged changes, a name or a key. So it is if writes could not be
    /// sent or commits did not land, which is an error.
    pub async fn close(&self) -> Result<Closed> {
        let Some(record) = self.record_with_git().await? else { return self.end(Ending::Close).await };
        let homeward = Homeward::new(self, &record)?;
        let bring = async {
            let mut synced = homeward.bring_commits().await?;
            if Ending::Close.removes(&record) {
                homeward.save_leftovers(&mut synced).await?;
            }
            Result::<_>::Ok(synced)
        };
        match bring.await {
            Ok(synced) => self.end_after(Ending::Close, synced).await,
            Err(error) => {
                self.end(Ending::Shutdown).await?;
                Err(self.kept_for(error).context(format!("sandbox {} is kept", self.name())))
            }
        }
    }

    /// Sends its writes to their stores and removes it. Uncommitted work is saved on a branch.
    ///
    /// It stays as it is if writes cannot be sent, or if it has staged changes or commits that were not synced.
    pub async fn remove(&self) -> Result<Closed> {
        let ending = Ending::Remove { force: false };
        let Some(record) = self.record_with_git().await? else { return self.end(ending).await };
        let (name, homeward, info) = (self.name(), Homeward::new(self, &record)?, self.info().await?);
        if info.mounts.iter().any(|mount| mount.activity.staged_changes > 0) {
            changes::check_none_staged(self.changes().list(None).await?.changes.len() as u64, name)?;
        }
        let save = async {
            if homeward.has_new_commits().await? {
                let message = format!("{name} has commits that the host lacks");
                return Err(Error::new(ErrorKind::Conflict, message).with_hint(format!(
                    "bring them home with `sandmount sync {name}`, or drop them with `sandmount rm --force {name}`"
                )));
            }
            let mut synced = homeward.nothing();
            homeward.save_leftovers(&mut synced).await.map(|()| synced)
        };
        match save.await {
            Ok(synced) => self.end_after(ending, synced).await,
            Err(error) => {
                // Looking woke it. The refusal is the error to tell.
                let _ = match info.status {
                    Status::Running => Ok(()),
                    Status::Paused => self.pause().await,
                    _ => self.hibernate().await.map(drop),
                };
                Err(self.kept_for(error))
            }
        }
    }

    /// Removes it, whatever goes with it.
    pub async fn force_remove(&self) -> Result<()> {
        if let Some(remote) = self.remote() {
            return Box::pin(remote.force_remove()).await;
        }
        if self.info().await.is_err_and(|error| error.kind() == ErrorKind::Timeout) {
            self.kill_supervisor().await?;
        }
        match self.end(Ending::Remove { force: true }).await {
            // Force gets rid of a damaged record, but never of one that a newer version wrote.
            Err(error) if self.folder.record().is_err_and(|error| error.kind() == ErrorKind::Internal) => {
                match self.folder.reach(false).await? {
                    Reach::Offline(lease) => start::destroy(&Arc::new(lease), None).await,
                    Reach::Online(_) => Err(error),
                }
            }
            result => result.map(drop),
        }
    }

    async fn kill_supervisor(&self) -> Result<()> {
        if let Some(Reach::Online(connection)) = self.folder.try_reach(false).await?
            && let Some(pid) =
                connection.peer_cred()?.pid().and_then(Pid::from_raw).filter(|&pid| pid != getpid())
        {
            kill_process(pid, Signal::KILL)
                .map_err(std::io::Error::from)
                .context("cannot kill the supervisor")?;
        }
        Ok(())
    }

    /// Its record, if its repository may hold something that the host lacks.
    async fn record_with_git(&self) -> Result<Option<Record>> {
        // A file that cannot be read is met again at the next step. A cluster may answer the next time.
        let record =
            self.record().await.or_else(|error| if self.is_remote { Err(error) } else { Ok(None) })?;
        Ok(record.filter(Record::may_have_commits))
    }

    fn kept_for(&self, error: Error) -> Error {
        let name = self.name();
        match error.hint() {
            Some(hint) if hint.contains("`sandmount sync") => error,
            hint => {
                let first = hint.map(|hint| format!("{hint}; ")).unwrap_or_default();
                error.with_hint(format!("{first}`sandmount rm --force {name}` drops what is in the sandbox"))
            }
        }
    }

    /// Where work was saved is told even if the rest fails.
    async fn end_after(&self, ending: Ending, synced: Synced) -> Result<Closed> {
        match self.end(ending).await {
            Ok(closed) => Ok(Closed { synced: Some(synced), ..closed }),
            Err(error) => Err(synced.saved.iter().fold(error, |error, saved| {
                error
                    .context(format!("{} is on the branch {}, but the rest failed", saved.what, saved.branch))
            })),
        }
    }

    pub(crate) fn end(&self, ending: Ending) -> BoxFuture<'_, Result<Closed>> {
        Box::pin(async move {
            if let Some(remote) = self.remote() {
                return Box::pin(remote.end(ending)).await;
            }
            let (lease, record) = match self.route(&Request::End(ending), None).await? {
                Route::Supervisor(mut channel, _) => {
                    let (has_ended, result): (bool, Result<Closed>) = channel.reader.reply().await?;
                    if has_ended {
                        // The supervisor keeps this open to the last.
                        channel.reader.closed().await;
                        if !result.as_ref().is_ok_and(|closed| closed.removed) {
                            self.folder.settle().await;
                        }
                    }
                    return result;
                }
                Route::Stopped(lease, record) => (lease, *record),
            };
            let mounts = &record.spec.mounts;
            let stopped = Stopped::new(self, &lease, &record);
            stopped.flush(ending, mounts).await.map_err(|failure| unsent_hint(failure, self.name()))?;
            let staged_changes = changes::staged_at(ending, &stopped.stores, &record).await?;
            let removed = ending.removes(&record) && staged_changes == 0;
            let processes_kept = record.processes_kept && !removed;
            let closed = Closed { removed, staged_changes, processes_kept, synced: None };
            let told = stopped.stores.tell_conflicts(mounts);
            if closed.removed {
                start::remove(&self.client, &lease, record.clone(), ending).await?;
            } else {
                record.provider()?.release(self.folder.path())?;
                sandmount_providers::rented::suspend(self.folder.path()).await?;
                stopped.save(Record { failure: None, disposable: false, ..record.clone() })?;
                lease.stop_listening();
            }
            told.map(|()| closed)
        })
    }
}
