//! Gets a sandbox running, by whoever holds its lease: for the first time, or again.

use std::fs;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use sandmount_spec::{Context, Error, ErrorKind, MountSpec, Name, Result, SandboxSpec};

use crate::state::{Failure, Lease, Reach, Record};
use crate::stores::Stores;
use crate::supervisor::protocol::Ending;
use crate::supervisor::{self, Start, daemon};
use crate::{Client, Sandbox, blocking, prepare, sandbox_source};

/// Where the supervisor runs.
#[derive(Clone, Copy)]
pub(crate) enum Host {
    Daemon,
    Here,
}

/// The sandbox's record, unless it is gone or due to go. In that case its folder is removed.
///
/// With `sweep`, one that was to go with a killed process is due too. Work that is nowhere else keeps
/// any sandbox.
pub(crate) fn survivor<'a>(
    client: &'a Client,
    lease: &'a Arc<Lease>,
    sweep: bool,
) -> BoxFuture<'a, Result<Option<Record>>> {
    Box::pin(async move {
        let record = lease.folder.record()?;
        if let Some(record) = &record {
            let stores = Stores::new(client, lease, record, None);
            let is_due = record.has_expired() || (sweep && record.disposable);
            if !is_due
                || record.may_have_commits()
                || record.spec.mounts.iter().any(|mount| stores.has_work(mount))
            {
                if sweep && lease.was_abandoned() {
                    // What stays, such as a frozen container, goes at its next start.
                    let _ = record.provider().and_then(|provider| provider.release(lease.folder.path()));
                }
                return Ok(Some(record.clone()));
            }
            // Nobody is asking. One that cannot go stays, and is listed as before.
            let _ = sandbox_source::remove_owned(client, record, false).await;
        }
        destroy(lease, record).await?;
        Ok(None)
    })
}

/// Removes a sandbox that has stopped, after those that it owns.
pub(crate) async fn remove(
    client: &Client,
    lease: &Arc<Lease>,
    record: Record,
    ending: Ending,
) -> Result<()> {
    let owned = sandbox_source::remove_owned(client, &record, ending == Ending::Remove { force: true }).await;
    destroy(lease, Some(record)).await.and(owned)
}

pub(crate) async fn destroy(lease: &Arc<Lease>, record: Option<Record>) -> Result<()> {
    // Most runs write nothing of their own, and removing that is quicker than starting a thread.
    let own_files =
        record.as_ref().and_then(|record| Some(record.provider().ok()?.own_files(lease.folder.path())));
    if own_files.is_some_and(|files| fs::read_dir(files).is_ok_and(|mut entries| entries.next().is_none())) {
        return lease.destroy(record.as_ref());
    }
    let lease = lease.clone();
    blocking(move || lease.destroy(record.as_ref())).await
}

pub(crate) enum Claim {
    /// An empty folder.
    Free(Arc<Lease>),
    Taken,
}

pub(crate) async fn try_claim(sandbox: &Sandbox) -> Result<Claim> {
    loop {
        let Reach::Offline(lease) = sandbox.folder.reach(true).await? else { return Ok(Claim::Taken) };
        let lease = Arc::new(lease);
        if lease.is_empty() {
            return Ok(Claim::Free(lease));
        }
        if survivor(&sandbox.client, &lease, true).await?.is_some() {
            return Ok(Claim::Taken);
        }
    }
}

/// Takes the name for a new sandbox.
pub(crate) async fn claim(sandbox: &Sandbox) -> Result<Arc<Lease>> {
    match try_claim(sandbox).await? {
        Claim::Free(lease) => Ok(lease),
        Claim::Taken => Err(taken(sandbox.name())),
    }
}

pub(crate) fn taken(name: &Name) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("a sandbox named {name} already exists"))
        .with_hint(format!("choose another name, or remove it with `sandmount rm {name}`"))
}

/// Starts a new sandbox. If that fails, nothing of it is left.
pub(crate) async fn first(client: &Client, lease: Arc<Lease>, record: Record, host: Host) -> Result<()> {
    // A daemon undoes its own start when its caller gives up.
    let mut unfinished = Unfinished(matches!(host, Host::Here).then_some(&*lease));
    let started = launch(client, &lease, record.clone(), true, host).await;
    unfinished.0 = None;
    if started.is_err() {
        // The start's own error is the one to tell, and `prune` finishes what this cannot.
        let _ = destroy(&lease, Some(record)).await;
    }
    started
}

/// Removes the folder of a sandbox whose first start was cancelled.
struct Unfinished<'a>(Option<&'a Lease>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        // Nobody is left to tell, and `prune` finishes what this cannot.
        let _ = self.0.map(|lease| lease.destroy(None));
    }
}

/// Starts a sandbox that has stopped. `since` is when the caller began to wait for that.
pub(crate) async fn again(
    sandbox: &Sandbox,
    lease: &Arc<Lease>,
    record: Record,
    since: SystemTime,
) -> Result<()> {
    check_no_shared_failure(&record, since)?;
    let attempt = async {
        let mut record = Record { disposable: false, ..record.clone() };
        if let Some(renew) = &sandbox.renew {
            let options = renew(Some(sandbox.describe_stopped(lease, &record))).await?;
            let stores = Stores::new(&sandbox.client, lease, &record, None);
            adopt(&sandbox.client, &mut record, options, |mount| stores.has_work(mount))?;
        }
        launch(&sandbox.client, lease, record, false, Host::Daemon).await
    };
    let started = attempt.await.with_context(|| format!("cannot wake {}", record.name));
    if let Err(error) = &started {
        let failure = Failure { at: SystemTime::now(), error: error.clone(), while_starting: true };
        // If this cannot be noted, each of the other callers makes an attempt of its own.
        let _ = lease.save(&Record { failure: Some(failure), ..record });
    }
    started
}

/// Callers who were waiting for a start share its failure.
pub(crate) fn check_no_shared_failure(record: &Record, since: SystemTime) -> Result<()> {
    let is_shared =
        |failure: &&Failure| failure.while_starting && (since..=SystemTime::now()).contains(&failure.at);
    record.failure.as_ref().filter(is_shared).map_or(Ok(()), |failure| Err(failure.error.clone()))
}

/// Takes on a key's fresh options. The image, the user, the repository and the mounts added by hand stay.
pub(crate) fn adopt(
    client: &Client,
    record: &mut Record,
    mut options: SandboxSpec,
    has_work: impl Fn(&MountSpec) -> bool,
) -> Result<()> {
    options.provider.clone_from(&record.spec.provider);
    let mut spec = prepare::resolve(&client.home, options)?;
    let old = &record.spec;
    record.added.retain(|path| spec.mounts.iter().all(|mount| mount.path != *path));
    spec.mounts.extend(old.mounts.iter().filter(|mount| record.added.contains(&mount.path)).cloned());

    for mount in old.mounts.iter().filter(|mount| has_work(mount)) {
        if !spec.mounts.iter().any(|new| new.same_place(mount) && new.mode == mount.mode) {
            let message = format!(
                "the new options drop or change the mount at {}, which has unsent writes",
                mount.path
            );
            return Err(Error::new(ErrorKind::Conflict, message)
                .with_hint(format!("send them with `sandmount mounts flush {}`", record.name)));
        }
    }
    for port in spec.ports.iter_mut().filter(|port| port.host_port.is_none()) {
        let assigned = old.ports.iter().filter(|old| old.port == port.port).filter_map(|old| old.host_port);
        port.host_port = assigned.into_iter().find(|number| record.assigned_ports.contains(number));
    }
    (spec.name, spec.image, spec.user) = (None, old.image.clone(), old.user.clone());
    spec.git.clone_from(&old.git);
    record.spec = spec;
    Ok(())
}

fn launch<'a>(
    client: &'a Client,
    lease: &'a Arc<Lease>,
    record: Record,
    is_first: bool,
    host: Host,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let host = if record.provider()?.runs_in_this_process() { Host::Here } else { host };
        let start = Start { home: (*client.home).clone(), record, is_first, courier: None };
        match host {
            Host::Daemon => daemon::spawn(client.executable()?, lease.clone(), start).await,
            Host::Here => supervisor::host(client.executable()?, lease.clone(), start).await.map(drop),
        }
    })
}
