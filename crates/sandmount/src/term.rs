//! A sandbox's term: a deadline that its caller can move, at which it is removed or paused.
//!
//! It is in the record, and the supervisor keeps to it, so it needs nothing of the server that set it.

use std::time::{Duration, SystemTime};

use sandmount_providers::Feature;
use sandmount_spec::{Error, ErrorKind, Name, Result, SandboxInfo, SandboxSpec, Status};
use serde::{Deserialize, Serialize};

use crate::sandbox::Route;
use crate::start::Host;
use crate::state::{Home, Record};
use crate::supervisor::protocol::{Ending, Request};
use crate::{Client, Sandbox, blocking};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Term {
    /// When it was created or last resumed.
    pub began_at: SystemTime,
    /// For one that is paused, when that happened.
    pub ends_at: SystemTime,
    pub on_timeout: Outcome,
    /// What a caller did to it ahead of its timeout.
    cut_short: Option<Outcome>,
    /// How long it is kept while paused. The default is for ever.
    pub retention: Option<Duration>,
    /// Whatever else its creator needs to remember.
    pub notes: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Remove,
    Pause { keeps_processes: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TermChange {
    /// Makes it end this long from now. It must not be paused.
    EndIn(Duration),
    /// Resumes it if it is paused, and makes it last at least this long from now.
    Resume(Duration),
    /// Ends it now. Only one that is not paused can be paused.
    End(Outcome),
    Retain(Option<Duration>),
}

impl Term {
    pub fn new(
        length: Duration,
        on_timeout: Outcome,
        retention: Option<Duration>,
        notes: serde_json::Value,
    ) -> Self {
        let began_at = SystemTime::now();
        Self { began_at, ends_at: began_at + length, on_timeout, cut_short: None, retention, notes }
    }

    /// What becomes of the sandbox at `ends_at`.
    pub fn outcome(&self) -> Outcome {
        self.cut_short.unwrap_or(self.on_timeout)
    }

    pub fn is_paused(&self) -> bool {
        self.outcome() != Outcome::Remove && (self.cut_short.is_some() || self.ends_at <= SystemTime::now())
    }

    /// When the sandbox is removed, unless something changes.
    pub fn expires_at(&self) -> Option<SystemTime> {
        match self.outcome() {
            Outcome::Remove => Some(self.ends_at),
            Outcome::Pause { .. } => self.ends_at.checked_add(self.retention?),
        }
    }
}

impl Outcome {
    /// Where hibernation keeps processes, it is the better pause, since it frees their memory.
    pub(crate) fn hibernates(self, record: &Record) -> Result<bool> {
        let (Self::Pause { keeps_processes }, provider) = (self, record.provider()?) else {
            return Ok(false);
        };
        if !keeps_processes || provider.has(Feature::KeepsProcesses) {
            return Ok(true);
        }
        provider.require(Feature::Pause).map(|()| false)
    }
}

impl Record {
    /// Makes it this much younger, so that its TTL and its term run from later.
    pub(crate) fn postpone(&mut self, delay: Duration) {
        self.created_at += delay;
        if let Some(term) = &mut self.term {
            (term.began_at, term.ends_at) = (term.began_at + delay, term.ends_at + delay);
        }
    }

    /// Its term, unless that is over or it has none.
    fn live_term(&self) -> Result<&Term> {
        let gone = || Error::new(ErrorKind::NotFound, format!("there is no sandbox named {}", self.name));
        self.term.as_deref().filter(|_| !self.has_expired()).ok_or_else(gone)
    }

    /// Refuses while its term has it paused, and once that is over.
    pub(crate) fn check_in_term(&self) -> Result<()> {
        if self.live_term()?.is_paused() {
            return Err(Error::new(ErrorKind::NotReady, format!("{} is paused", self.name)));
        }
        Ok(())
    }

    /// Returns whether it was paused.
    pub(crate) fn change_term(&mut self, change: TermChange) -> Result<bool> {
        let (mut term, now) = (self.live_term()?.clone(), SystemTime::now());
        let was_paused = term.is_paused();
        match change {
            TermChange::EndIn(length) => {
                self.check_in_term()?;
                term.ends_at = now + length;
            }
            TermChange::Resume(length) if was_paused => {
                (term.began_at, term.ends_at, term.cut_short) = (now, now + length, None);
            }
            TermChange::Resume(length) => term.ends_at = term.ends_at.max(now + length),
            TermChange::End(outcome) => {
                if outcome != Outcome::Remove {
                    self.check_in_term()?;
                    outcome.hibernates(self)?;
                }
                (term.ends_at, term.cut_short) = (now, Some(outcome));
            }
            TermChange::Retain(retention) => term.retention = retention,
        }
        self.term = Some(Box::new(term));
        Ok(was_paused)
    }
}

impl Client {
    /// As [`Client::create`]. The term takes the place of an idle timeout, and a TTL still holds.
    #[doc(hidden)]
    pub async fn create_with_term(&self, mut spec: SandboxSpec, mut term: Term) -> Result<Sandbox> {
        spec.idle_timeout = None;
        let (mut record, _layers) = self.prepare(spec).await?;
        term.on_timeout.hibernates(&record)?;
        // The time that it took to pull the image is not the caller's.
        let late = record.created_at.duration_since(term.began_at).unwrap_or_default();
        (term.began_at, term.ends_at) = (term.began_at + late, term.ends_at + late);
        record.term = Some(Box::new(term));
        self.create_from(record, Host::Daemon).await
    }

    /// The name of every sandbox. It asks none of them.
    #[doc(hidden)]
    pub async fn names(&self) -> Result<Vec<Name>> {
        Ok([Home::names_in(&self.home.sandboxes())?, self.names_in_cluster().await?].concat())
    }

    /// Every sandbox whose term is not over. It asks none of them.
    #[doc(hidden)]
    pub async fn terms(&self) -> Result<Vec<(SandboxInfo, Term)>> {
        let (client, names) = (self.clone(), Home::names_in(&self.home.sandboxes())?);
        let in_cluster = self.records_in_cluster().await?;
        blocking(move || {
            // One whose record cannot be read must not hide the others.
            let records = names.into_iter().filter_map(|name| client.handle(name).folder.record().ok()?);
            Ok(records.chain(in_cluster).filter_map(|record| describe(&record).ok()).collect())
        })
        .await
    }
}

fn describe(record: &Record) -> Result<(SandboxInfo, Term)> {
    let term = record.live_term()?.clone();
    Ok((record.describe(if term.is_paused() { Status::Paused } else { Status::Running }), term))
}

impl Sandbox {
    /// Its options, with the status that its term gives it. It is `NotFound` if it has none, or that is over.
    #[doc(hidden)]
    pub async fn term(&self) -> Result<(SandboxInfo, Term)> {
        describe(&self.record().await?.ok_or_else(|| self.folder.not_found())?)
    }

    /// Changes its term, and makes the sandbox follow. Returns whether it was paused.
    ///
    /// At its end it goes as at a TTL: work that is nowhere else keeps it, hibernated.
    #[doc(hidden)]
    pub async fn change_term(&self, change: TermChange) -> Result<bool> {
        let (was_paused, hibernates) = self.record_term(change).await?;
        match change {
            TermChange::Resume(_) => self.wake().await?,
            TermChange::End(Outcome::Remove) => match self.end(Ending::Expire).await {
                // It went as soon as it was looked at.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                ended => drop(ended?),
            },
            TermChange::End(_) if hibernates => _ = self.hibernate().await?,
            TermChange::End(_) => self.mounts().flush(None).await?,
            TermChange::EndIn(_) | TermChange::Retain(_) => {}
        }
        Ok(was_paused)
    }

    /// Returns whether it was paused, and whether it is still to be hibernated.
    async fn record_term(&self, change: TermChange) -> Result<(bool, bool)> {
        let request = Request::ChangeTerm(change);
        let at_rest = |record: &mut Record| record.change_term(change).map(|was_paused| (was_paused, false));
        if let Some(remote) = self.remote() {
            return Box::pin(remote.edit(at_rest, &request)).await;
        }
        match self.route(&request, None).await? {
            Route::Supervisor(mut channel, _) => channel.reader.reply().await,
            Route::Stopped(lease, mut record) => {
                let reply = at_rest(&mut record)?;
                lease.save(&record).map(|()| reply)
            }
        }
    }
}
