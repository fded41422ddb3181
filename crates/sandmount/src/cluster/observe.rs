//! Finds out how a sandbox in the cluster is, and puts on record what has happened to its pod.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use sandmount_providers::kubernetes::{GRACE_SECONDS, Object, Pod, Secret};
use sandmount_spec::{Error, ErrorKind, MountInfo, MountStatus, Result, SandboxInfo, SandboxSpec, Status};
use tokio::time::{Instant, timeout};

use super::Remote;
use super::connection::{Answer, Connection};
use super::entry::{Known, Purpose, State};
use super::protocol::{Ask, Legacy, Work};
use crate::state::Failure;
use crate::supervisor::protocol::Request;

/// How long a sidecar may be silent while Kubernetes says that it runs.
const PATIENCE: Duration = Duration::from_secs(20);

/// How long after a failed start a sandbox that is past its TTL is looked into again.
const RETRY: Duration = Duration::from_secs(5 * 60);

pub(super) enum Found {
    /// A link to its sidecar, which may be about to end.
    Online(Arc<Connection>),
    /// Someone else is starting or changing it.
    Leased(Box<Known>),
    /// Its pod is being deleted, and sends its last writes.
    Stopping(Box<Known>, Box<Pod>),
    /// It has no pod.
    Resting(Box<Known>, Work),
}

/// An entry and its pod, if they have just been listed.
type Listed = (Known, Option<Pod>);

impl Remote<'_> {
    pub(super) async fn look(&self) -> Result<Found> {
        self.look_at(None, false).await
    }

    /// With `sweep`, one that was to go with a killed process is due to go. So is one past its TTL.
    pub(super) fn look_at(&self, mut listed: Option<Listed>, sweep: bool) -> BoxFuture<'_, Result<Found>> {
        Box::pin(async move {
            let (api, connections, began) = (self.api().await?, &self.cluster.connections, Instant::now());
            loop {
                if let Some(connection) = connections.get(self.name()) {
                    return Ok(Found::Online(connection));
                }
                let (known, pod) = match listed.take() {
                    Some((known, pod)) => (known, Some(pod)),
                    None => (self.require().await?, None),
                };
                let lease = known.entry.lease().map(|(purpose, _)| purpose);
                match (&known.entry.state, lease) {
                    (State::InPod, None | Some(Purpose::Edit)) => {}
                    (_, Some(_)) => return Ok(Found::Leased(known.into())),
                    (State::Resting(work), None) if !is_due(&known, work, sweep)? => {
                        return Ok(Found::Resting(known.clone().into(), work.clone()));
                    }
                    (_, None) if api.remove(&known.secret).await? => {
                        return Err(self.sandbox.folder.not_found());
                    }
                    (_, None) => continue,
                }
                let pod = match pod {
                    Some(pod) => pod,
                    None => api.get::<Pod>(&known.secret.part_name()).await?,
                };
                match pod {
                    // The entry was read before this pod was asked for.
                    Some(pod) if pod.number() > known.entry.pods && began.elapsed() < PATIENCE => {}
                    Some(pod) if pod.sidecar_is_running() && pod.is_overdue(PATIENCE) => {
                        return Err(self.stuck(&pod));
                    }
                    Some(pod) if pod.sidecar_is_running() && pod.is_being_deleted() => {
                        return Ok(Found::Stopping(known.into(), pod.into()));
                    }
                    Some(pod) if pod.sidecar_is_running() => {
                        match connections.open(api, &known, pod.clone()).await {
                            Ok((connection, _)) => connections.share(self.name(), connection),
                            Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
                            Err(error) if began.elapsed() > PATIENCE => {
                                return Err(self.silent().with_cause(error));
                            }
                            // The kubelet takes a second to notice that a container has ended.
                            Err(_) => drop(timeout(Duration::from_secs(1), api.watch(&pod).next()).await),
                        }
                    }
                    _ if lease.is_some() => return Ok(Found::Leased(known.into())),
                    pod => {
                        let legacy = legacy_of(&known, pod.as_ref())?;
                        self.settle(Some(known.clone()), &known.entry.key(), legacy, pod.as_ref()).await?;
                    }
                }
            }
        })
    }

    /// Only a person can tell that its node is really down, and no longer writes to the claim.
    fn stuck(&self, pod: &Pod) -> Error {
        let message = format!("the pod of {} does not stop, so its node may be down", self.name());
        let command = format!("kubectl delete pod --force {}", pod.metadata().name);
        Error::new(ErrorKind::Timeout, message)
            .with_hint(format!("if it is, taint the node as out-of-service, or run `{command}`"))
    }

    fn silent(&self) -> Error {
        Error::new(ErrorKind::Timeout, format!("the pod of {} does not answer", self.name())).with_hint(
            "check its node, and any NetworkPolicy on the way; deleting the pod keeps the sandbox's files",
        )
    }

    /// Waits for the end of what keeps it from being used.
    pub(super) async fn wait_out(&self, found: &Found) -> Result<()> {
        let api = self.api().await?;
        match found {
            Found::Leased(known) => known.lease_ends(api).await,
            Found::Stopping(_, pod) => {
                let (mut changes, uid) = (api.watch(&**pod), &pod.metadata().uid);
                let ends = async {
                    let goes_on = |now: Pod| now.metadata().uid == *uid && now.sidecar_is_running();
                    while changes.next().await?.is_some_and(goes_on) {}
                    Ok(())
                };
                timeout(Duration::from_secs(GRACE_SECONDS) + PATIENCE, ends)
                    .await
                    .map_err(|_| self.silent())?
            }
            Found::Online(_) | Found::Resting(..) => Ok(()),
        }
    }

    /// Lets go of a pod that has no machine running, and keeps or removes the sandbox as the pod says.
    pub(super) async fn retire(&self, connection: &Arc<Connection>) -> Result<()> {
        self.cluster.connections.forget(self.name(), connection);
        let Some(legacy) = connection.leave().await? else { return Ok(()) };
        self.settle(None, &connection.key, legacy, Some(&connection.pod)).await
    }

    /// Notes the end of the pod that had this key, unless someone else has, and deletes it.
    async fn settle(
        &self,
        mut read: Option<Known>,
        key: &[u8],
        legacy: Legacy,
        pod: Option<&Pod>,
    ) -> Result<()> {
        let api = self.api().await?;
        loop {
            let known = if read.is_some() { read.take() } else { self.load().await? };
            let is_current =
                |known: &Known| known.entry.key() == key && !matches!(known.entry.state, State::Resting(_));
            let Some(mut known) = known.filter(is_current) else { break };
            if known.entry.lease().is_some() {
                known.lease_ends(api).await?;
                continue;
            }
            let (Legacy::Kept { work, may_have_commits, disposable, failure }, State::InPod) =
                (legacy.clone(), &known.entry.state)
            else {
                if api.remove(&known.secret).await? {
                    return Ok(());
                }
                continue;
            };
            known.entry.state = State::Resting(work);
            let record = known.record_mut()?;
            (record.disposable, record.failure) = (disposable, failure);
            record.git.iter_mut().for_each(|checkout| checkout.may_have_work = may_have_commits);
            if known.save(api).await?.is_some() {
                break;
            }
        }
        match pod {
            Some(pod) => api.delete_pod(pod).await,
            None => Ok(()),
        }
    }

    pub(crate) async fn info(&self) -> Result<SandboxInfo> {
        self.describe(None, false).await
    }

    pub(super) async fn survey(&self, secret: Secret, pod: Option<Pod>, sweep: bool) -> Result<SandboxInfo> {
        self.describe(Some((Known::new(secret)?, pod)), sweep).await
    }

    fn describe(&self, mut listed: Option<Listed>, sweep: bool) -> BoxFuture<'_, Result<SandboxInfo>> {
        Box::pin(async move {
            let mut has_visited = false;
            loop {
                let connection = match self.look_at(listed.take(), sweep).await? {
                    Found::Online(connection) => connection,
                    Found::Stopping(known, _) => return Ok(self.outline(&known, Status::Hibernating)),
                    Found::Leased(known) => return Ok(self.outline(&known, known.entry.status())),
                    Found::Resting(known, work) if !has_visited && needs_a_look(&known, &work)? => {
                        // If that fails, the reason is on record, and is what the sandbox shows.
                        let _ = self.visit(*known).await;
                        has_visited = true;
                        continue;
                    }
                    Found::Resting(known, _) => return Ok(self.outline(&known, Status::Hibernated)),
                };
                let ask = async {
                    Result::<_>::Ok(match connection.ask(&Ask::Request(&Request::Info)).await? {
                        Answer::Accepted(mut channel, _) => channel.reader.reply::<SandboxInfo>().await.ok(),
                        Answer::Declined | Answer::Lost => None,
                    })
                };
                match timeout(PATIENCE, ask).await.map_err(|_| self.silent())?? {
                    Some(mut info) => {
                        info.supervisor_pid = None;
                        return Ok(info);
                    }
                    None => self.retire(&connection).await?,
                }
            }
        })
    }

    /// What its entry alone can tell.
    pub(super) fn outline(&self, known: &Known, status: Status) -> SandboxInfo {
        let Some(record) = &known.entry.record else {
            return SandboxInfo::new(self.name().clone(), status, SystemTime::now(), &SandboxSpec::new());
        };
        let failure = record.failure.as_ref().filter(|_| status == Status::Hibernated);
        let mut info = record.describe(if failure.is_some() { Status::Failed } else { status });
        info.reason = failure.map(|failure| format!("{:#}", failure.error));
        let work = if let State::Resting(work) = &known.entry.state { work } else { &Work::default() };
        let status = if status == Status::Starting { MountStatus::Mounting } else { MountStatus::Pending };
        info.mounts =
            record.spec.mounts.iter().map(|mount| MountInfo::new(mount, status, work.of(mount))).collect();
        info
    }

    /// Looks at a sandbox whose entry is due, or whose pod has ended. Returns whether that removed it.
    pub(super) async fn sweep(&self, due: Option<Secret>, ended: Option<Pod>) -> bool {
        let sweep = async {
            let known = match due {
                Some(secret) => Known::new(secret)?,
                None => self.require().await?,
            };
            match (&known.entry.state, &ended) {
                // Its sidecar minds its TTL.
                (State::InPod, None) if self.is_connected() => Ok(()),
                (State::InPod, _) => self.info().await.map(drop),
                // Whoever noted its end was interrupted.
                (_, Some(pod)) if known.entry.lease().is_none() => self.api().await?.delete_pod(pod).await,
                _ => self.describe(Some((known, None)), false).await.map(drop),
            }
        };
        sweep.await.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }
}

/// Work that is nowhere else keeps any sandbox.
fn is_due(known: &Known, work: &Work, sweep: bool) -> Result<bool> {
    let record = known.record()?;
    Ok((record.has_expired() || (sweep && record.disposable))
        && !record.may_have_commits()
        && !record.spec.mounts.iter().any(|mount| work.may_be_in(mount)))
}

/// Whether only its journals can tell if it may expire. A pod that failed to start is not tried again at once.
fn needs_a_look(known: &Known, work: &Work) -> Result<bool> {
    let record = known.record()?;
    let has_failed_to_start = record
        .failure
        .as_ref()
        .is_some_and(|failure| failure.while_starting && !failure.at.elapsed().is_ok_and(|age| age > RETRY));
    Ok(record.has_expired() && !work.is_known() && !record.may_have_commits() && !has_failed_to_start)
}

/// How a pod whose sidecar is not running left the sandbox.
fn legacy_of(known: &Known, pod: Option<&Pod>) -> Result<Legacy> {
    if let Some(legacy) = pod.and_then(|pod| serde_json::from_str(pod.last_words()?).ok()) {
        return Ok(legacy);
    }
    let record = known.record()?;
    // Deleting a pod, as a drain does, is a way to stop its sandbox. Its last words go with it.
    let failure = pod.filter(|pod| !pod.is_being_deleted()).map(|pod| {
        let error = Error::new(ErrorKind::Unavailable, pod.fate());
        Failure { at: SystemTime::now(), error, while_starting: false }
    });
    Ok(Legacy::Kept {
        work: Work(None),
        may_have_commits: record.may_have_commits(),
        disposable: record.disposable,
        failure,
    })
}
