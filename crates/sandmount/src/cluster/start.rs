//! Gives a sandbox in the cluster a pod: for the first time, again, or only to work on its claim.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use sandmount_agent::{Call, Channel, Incoming, gone};
use sandmount_providers::kubernetes::{Placement, Plan};
use sandmount_spec::{Command, Context, ErrorKind, Result, Status};

use super::Remote;
use super::connection::{Answer, Connection};
use super::entry::{Entry, Held, Known, Purpose, State};
use super::observe::Found;
use super::protocol::{Ask, Legacy, Started, Work};
use crate::state::{Failure, Record};
use crate::{Child, start};

/// The name of a sandbox that is yet to be started.
pub(crate) struct Claimed(Held);

impl Claimed {
    pub(crate) async fn give_up(self) -> Result<()> {
        self.0.destroy().await
    }
}

/// Keeps a sandbox that has just started from being idle.
pub(super) struct Awake {
    _channel: Channel,
}

impl Remote<'_> {
    /// Takes the name. `None` if a sandbox has it.
    pub(crate) async fn claim(&self, record: Option<&Record>) -> Result<Option<Claimed>> {
        loop {
            if let Some(held) = Held::create(self.api().await?, self.name(), record.cloned()).await? {
                return Ok(Some(Claimed(held)));
            }
            match self.look_at(None, true).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Ok(Found::Leased(known)) if matches!(known.entry.state, State::New) => {
                    known.lease_ends(self.api().await?).await?;
                }
                Ok(Found::Online(connection)) => match connection.ask(&Ask::IsRunning).await? {
                    Answer::Accepted(..) => return Ok(None),
                    Answer::Declined | Answer::Lost => self.retire(&connection).await?,
                },
                found => return found.map(|_| None),
            }
        }
    }

    pub(crate) async fn create(&self, record: Record) -> Result<()> {
        // A sandbox on this machine would hide it.
        if self.sandbox.folder.record()?.is_some() {
            return Err(start::taken(self.name()));
        }
        let claimed = self.claim(Some(&record)).await?.ok_or_else(|| start::taken(self.name()))?;
        self.first(claimed, None).await
    }

    /// Starts a new sandbox, with the record that the claim lacked. If that fails, nothing of it is left.
    pub(crate) async fn first(&self, Claimed(held): Claimed, record: Option<Record>) -> Result<()> {
        let attempt = async {
            if record.is_some() {
                held.save(|entry| entry.record = record).await?;
            }
            let known = held.known().await;
            self.api().await?.create_claim(&plan(&known, true)?).await?;
            let (connection, incoming) = self.boot(&known, true).await?;
            let delay = known.record()?.created_at.elapsed().unwrap_or_default();
            let (started, awake) = start_machine(&connection, incoming, known.record()?, Some(delay)).await?;
            Result::<_>::Ok((connection, (started, delay), awake))
        };
        match attempt.await.with_context(|| format!("cannot start {}", self.name())) {
            Ok((connection, started, _awake)) => self.announce(held, connection, Some(started)).await,
            Err(error) => {
                // The start's own error is the one to tell, and whoever next looks finishes what this cannot.
                let _ = held.destroy().await;
                Err(error)
            }
        }
    }

    /// Starts a sandbox that has no pod. `since` is when the caller began to wait for that.
    ///
    /// `None` if someone else has taken it in hand.
    pub(super) async fn wake(&self, known: Known, work: Work, since: SystemTime) -> Result<Option<Awake>> {
        start::check_no_shared_failure(known.record()?, since)?;
        let (existing, before) = (self.outline(&known, Status::Hibernated), known.entry.clone());
        let mut record = Record { disposable: false, failure: None, ..known.record()?.clone() };
        let Some(held) = Held::take(self.api().await?, known, Purpose::Start).await? else { return Ok(None) };
        let boot = async {
            if let Some(renew) = &self.sandbox.renew {
                let options = renew(Some(existing)).await?;
                start::adopt(&self.sandbox.client, &mut record, options, |mount| work.may_be_in(mount))?;
            }
            record.git.iter_mut().for_each(|checkout| checkout.may_have_work = true);
            held.save(|entry| give_a_pod(entry, Some(record.clone()))).await?;
            self.boot(&held.known().await, true).await
        };
        let cannot_wake = format!("cannot wake {}", self.name());
        let (connection, incoming) = match boot.await.context(&cannot_wake) {
            Ok(booted) => booted,
            Err(error) => return fail(held, before.record, work, error).await,
        };
        match start_machine(&connection, incoming, &record, None).await.context(cannot_wake) {
            Ok((started, awake)) => {
                self.announce(held, connection, Some((started, Duration::ZERO))).await.map(|()| Some(awake))
            }
            Err(error) => {
                let work = match connection.leave().await {
                    Ok(Some(Legacy::Kept { work, .. })) => work,
                    _ => Work(None),
                };
                // The next start deletes it too.
                let _ = self.api().await?.delete_pod(&connection.pod).await;
                fail(held, Some(record), work, error).await
            }
        }
    }

    /// Starts a sidecar alone for a sandbox that has no pod, unless someone else has taken it in hand.
    pub(super) async fn visit(&self, mut known: Known) -> Result<()> {
        let work = if let State::Resting(work) = &known.entry.state { work.clone() } else { Work(None) };
        let record = known.entry.record.clone();
        give_a_pod(&mut known.entry, record.clone());
        let Some(held) = Held::take(self.api().await?, known, Purpose::Visit).await? else { return Ok(()) };
        match self.boot(&held.known().await, false).await {
            Ok((connection, _)) => self.announce(held, connection, None).await,
            Err(error) => {
                fail(held, record, work, error.context(format!("cannot open the claim of {}", self.name())))
                    .await
            }
        }
    }

    async fn boot(&self, known: &Known, has_workload: bool) -> Result<(Arc<Connection>, Incoming)> {
        const ATTEMPTS: u32 = 8;
        let api = self.api().await?;
        let pod = api.start_pod(&plan(known, has_workload)?).await?;
        let mut attempt = 1;
        loop {
            match self.cluster.connections.open(api, known, pod.clone()).await {
                // Its container runs, but may not be listening yet.
                Err(error) if error.kind() == ErrorKind::Unavailable && attempt < ATTEMPTS => {
                    tokio::time::sleep(Duration::from_millis(25 << attempt)).await;
                    attempt += 1;
                }
                Err(error) => {
                    // The next start deletes it too.
                    let _ = api.delete_pod(&pod).await;
                    return Err(error);
                }
                opened => return opened,
            }
        }
    }

    /// Lets other callers in, with what the machine's start has told and the time that it was postponed by.
    async fn announce(
        &self,
        held: Held,
        connection: Arc<Connection>,
        started: Option<(Started, Duration)>,
    ) -> Result<()> {
        let note = |entry: &mut Entry| {
            entry.state = State::InPod;
            if let Some((record, (Started { user, workdir }, delay))) = entry.record.as_mut().zip(started) {
                record.postpone(delay);
                (record.user, record.image.workdir) = (user, workdir);
                record.git.iter_mut().for_each(|checkout| checkout.is_set_up = true);
            }
        };
        held.release(note).await?;
        self.cluster.connections.share(self.name(), connection);
        Ok(())
    }
}

fn plan(known: &Known, has_workload: bool) -> Result<Plan<'_>> {
    let record = known.record()?;
    Ok(Plan {
        secret: &known.secret,
        placement: Placement::new(&record.spec.provider_options, &known.entry.defaults)?,
        number: known.entry.pods,
        workload: has_workload.then_some((record.image.name.as_str(), record.spec.limits)),
    })
}

fn give_a_pod(entry: &mut Entry, record: Option<Record>) {
    (entry.record, entry.state, entry.pods) = (record, State::InPod, entry.pods + 1);
    entry.defaults.extend(Placement::defaults());
}

/// Leaves the sandbox with no pod, and the error for those who waited.
async fn fail<T>(held: Held, record: Option<Record>, work: Work, error: crate::Error) -> Result<T> {
    let failure = Some(Failure { at: SystemTime::now(), error: error.clone(), while_starting: true });
    let record = record.map(|record| Record { failure, ..record });
    // If this cannot be noted, each of the other callers makes an attempt of its own.
    let _ = held.release(|entry| (entry.record, entry.state) = (record, State::Resting(work))).await;
    Err(error)
}

async fn start_machine(
    connection: &Connection,
    mut incoming: Incoming,
    record: &Record,
    first_after: Option<Duration>,
) -> Result<(Started, Awake)> {
    let is_owned = record.disposable;
    connection.is_owner.store(is_owned, Ordering::Relaxed);
    let Answer::Accepted(mut channel, _) = connection.ask(&Ask::Start { first_after, is_owned }).await?
    else {
        return Err(gone());
    };
    // Only the caller has the repository.
    let deliver = async {
        if let Some((checkout, mut agent)) = record.git.as_ref().zip(incoming.recv().await) {
            let spawn = async move |command: Command| {
                agent.reader.message::<()>().await?;
                command.validate()?;
                agent.writer.send(&Call::Exec(command)).await?;
                Child::started(agent).await
            };
            channel.writer.send(&checkout.set_up(&record.spec.mounts, spawn).await).await?;
        }
        std::future::pending().await
    };
    let started = tokio::select! {
        started = channel.reader.reply() => started,
        failure = deliver => failure,
    };
    Ok((started?, Awake { _channel: channel }))
}
