//! The requests that change a sandbox's entry as well as its pod: new options, and its end.

use std::time::Duration;

use sandmount_providers::kubernetes::Object;
use sandmount_spec::{Context, ErrorKind, MountInfo, MountSpec, MountStatus, Result, SandboxPath};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::Remote;
use super::connection::Answer;
use super::entry::{Held, Known, Purpose, State};
use super::protocol::{Ask, Work};
use super::requests::Reached;
use crate::state::Record;
use crate::supervisor::protocol::{Ending, Request};
use crate::{Closed, prepare};

/// How long a forced removal waits for the pod's last writes.
const FORCE_PATIENCE: Duration = Duration::from_secs(30);

impl Remote<'_> {
    /// Changes the record. If the sandbox is running, it follows by `request`, whose reply is then the result.
    ///
    /// The record comes first: a write must never reach a journal that the record does not lead to.
    pub(crate) async fn edit<T: DeserializeOwned>(
        &self,
        change: impl Fn(&mut Record) -> Result<T>,
        request: &Request,
    ) -> Result<T> {
        let api = self.api().await?;
        loop {
            let (connection, mut known) = match self.reach(&Ask::IsRunning).await? {
                Reached::Pod(connection, ..) => (connection, self.unleased().await?),
                Reached::Resting(mut known, _) => {
                    let result = change(known.record_mut()?)?;
                    match known.save(api).await? {
                        Some(_) => return Ok(result),
                        None => continue,
                    }
                }
            };
            if known.entry.key() != connection.key || !matches!(known.entry.state, State::InPod) {
                self.cluster.connections.forget(self.name(), &connection);
                continue;
            }
            let before = known.entry.record.clone();
            change(known.record_mut()?)?;
            let Some(held) = Held::take(api, known, Purpose::Edit).await? else { continue };
            let refusal = match connection.ask(&Ask::Request(request)).await {
                Ok(Answer::Accepted(mut channel, _)) => match channel.reader.message::<Result<T>>().await? {
                    Ok(reply) => return held.release(|_| {}).await.map(|()| reply),
                    Err(refusal) => Err(refusal),
                },
                Ok(Answer::Declined) => Ok(()),
                // The pod may have made the change, so the record keeps it. Asking again is harmless.
                Ok(Answer::Lost) => {
                    held.release(|_| {}).await?;
                    continue;
                }
                Err(refusal) => Err(refusal),
            };
            refusal.and(held.release(|entry| entry.record = before).await)?;
        }
    }

    async fn unleased(&self) -> Result<Known> {
        loop {
            let known = self.require().await?;
            if known.entry.lease().is_none() {
                return Ok(known);
            }
            known.lease_ends(self.api().await?).await?;
        }
    }

    pub(crate) async fn add_mount(&self, mount: MountSpec) -> Result<MountInfo> {
        let add = |record: &mut Record| {
            record.add_mount(mount.clone()).with_context(|| prepare::cannot_mount(&mount))?;
            Ok(MountInfo::new(&mount, MountStatus::Pending, Default::default()))
        };
        self.edit(add, &Request::AddMount(Box::new(mount.clone()))).await
    }

    /// The record comes last, for it must lead to the journal for as long as there is one.
    pub(crate) async fn remove_mount(&self, path: &SandboxPath, force: bool) -> Result<()> {
        let request = Request::RemoveMount { path: path.clone(), force };
        let removed = self.route(&request).await?.0.reader.reply::<()>().await;
        // It may be gone although the call failed: with a conflict to tell, or since an earlier attempt.
        if removed.is_err() && self.info().await?.mounts.iter().any(|mount| mount.path == *path) {
            return removed;
        }
        loop {
            let mut known = self.unleased().await?;
            if known.record_mut()?.remove_mount(path).is_err()
                || known.save(self.api().await?).await?.is_some()
            {
                return removed;
            }
        }
    }

    pub(crate) async fn end(&self, ending: Ending) -> Result<Closed> {
        let request = Request::End(ending);
        let (connection, mut channel) = loop {
            match self.reach(&Ask::Request(&request)).await? {
                Reached::Pod(connection, channel, _) => break (connection, channel),
                Reached::Resting(known, work) if needs_the_claim(known.record()?, &work, ending) => {
                    let (connection, channel, _) = self.open(&Ask::Request(&request)).await?;
                    break (connection, channel);
                }
                Reached::Resting(known, _) => {
                    if let Some(closed) = self.end_at_rest(*known, ending).await? {
                        return Ok(closed);
                    }
                }
            }
        };
        let (has_ended, result): (bool, Result<Closed>) = channel.reader.reply().await?;
        if !has_ended {
            return result;
        }
        // The supervisor keeps this open to the last.
        channel.reader.closed().await;
        let retired = self.retire(&connection).await;
        result.and_then(|closed| retired.map(|()| closed))
    }

    /// `None` if someone else has changed it meanwhile.
    async fn end_at_rest(&self, mut known: Known, ending: Ending) -> Result<Option<Closed>> {
        let (api, record) = (self.api().await?, known.record_mut()?);
        let removed = ending.removes(record);
        let is_done = if removed {
            api.remove(&known.secret).await?
        } else if record.failure.take().is_some() | std::mem::take(&mut record.disposable) {
            known.save(api).await?.is_some()
        } else {
            true
        };
        Ok(is_done.then(|| Closed { removed, ..Closed::default() }))
    }

    /// Neither a pod that is stuck nor a damaged record keeps it.
    pub(crate) async fn force_remove(&self) -> Result<()> {
        let api = self.api().await?;
        let mut secret = api.secret(self.name()).await?.ok_or_else(|| self.sandbox.folder.not_found())?;
        match Known::new(secret.clone()) {
            // A newer version wrote it.
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error),
            Err(_) => {}
            Ok(_) => drop(timeout(FORCE_PATIENCE, self.end(Ending::Remove { force: true })).await),
        }
        let uid = secret.metadata().uid.clone();
        while !api.remove(&secret).await? {
            match api.secret(self.name()).await? {
                Some(changed) if changed.metadata().uid == uid => secret = changed,
                _ => break,
            }
        }
        Ok(())
    }
}

/// Whether the journals have a say in this end.
fn needs_the_claim(record: &Record, work: &Work, ending: Ending) -> bool {
    let counts_changes = !matches!(ending, Ending::Hibernate | Ending::Shutdown);
    let has_a_say = |mount| work.needs_flush(mount) || (counts_changes && work.may_be_in(mount));
    ending != (Ending::Remove { force: true }) && record.spec.mounts.iter().any(has_a_say)
}
