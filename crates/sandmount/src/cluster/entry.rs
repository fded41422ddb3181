//! A sandbox's record in the cluster, and the lease on it.
//!
//! Every change compares and swaps. The lease lets one caller see a longer change through while the others
//! wait. It runs out when its holder dies. A holder that was only slow fails at its next write, so the
//! callers' clocks need to agree only roughly.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandmount_providers::kubernetes::{Api, Object, Placement, Secret, sandbox_of, tunnel};
use sandmount_providers::stored::{self, Stored};
use sandmount_spec::{Error, ErrorKind, Name, Result, Status};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::protocol::Work;
use crate::state::Record;

const TERM: Duration = Duration::from_secs(12);
const RENEWAL: Duration = Duration::from_secs(4);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    /// A key's sandbox has none until its options are known.
    pub(super) record: Option<Record>,
    pub(super) state: State,
    /// How many pods it has had.
    pub(super) pods: u64,
    /// Its callers' latest defaults for provider options. One who sets none must not wake it in a weaker runtime.
    pub(super) defaults: BTreeMap<String, String>,
    secret: [u8; 32],
    lease: Option<Term>,
}

impl Stored for Entry {
    const VERSION: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum State {
    /// It has never started. Without a lease, it is only debris.
    New,
    /// It was given a pod, and nobody has noted that pod's end.
    InPod,
    Resting(Work),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Term {
    holder: u64,
    purpose: Purpose,
    until: SystemTime,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Purpose {
    Start,
    /// To start a sidecar alone.
    Visit,
    /// To change the options of a running sandbox, which others go on using.
    Edit,
}

impl Entry {
    /// What the callers of its present pod prove that they have.
    pub(super) fn key(&self) -> Vec<u8> {
        [&self.secret[..], &self.pods.to_be_bytes()].concat()
    }

    /// Why someone holds the lease, and for how much longer.
    pub(super) fn lease(&self) -> Option<(Purpose, Duration)> {
        let term = self.lease?;
        Some((term.purpose, term.until.duration_since(SystemTime::now()).ok()?))
    }

    /// As on one machine, a sandbox has a record to show once its first start has succeeded.
    pub(super) fn into_record(self) -> Option<Record> {
        self.record.filter(|_| !matches!(self.state, State::New))
    }

    /// As far as the entry alone can tell.
    pub(super) fn status(&self) -> Status {
        match (self.lease().map(|(purpose, _)| purpose), &self.state) {
            (Some(Purpose::Start), _) | (_, State::New) => Status::Starting,
            (Some(Purpose::Visit), _) | (_, State::Resting(_)) => Status::Hibernated,
            (_, State::InPod) => Status::Running,
        }
    }

    fn due(&self) -> Option<SystemTime> {
        match self.state {
            State::New => Some(self.lease.map_or(SystemTime::UNIX_EPOCH, |term| term.until)),
            _ => self.record.as_ref()?.expires_at(),
        }
    }
}

/// An entry, as it was read.
#[derive(Clone)]
pub(super) struct Known {
    pub(super) secret: Secret,
    pub(super) entry: Entry,
}

impl Known {
    pub(super) fn new(secret: Secret) -> Result<Self> {
        let entry = stored::decode(&secret.record(), &format!("the Secret {}", secret.metadata().name))?;
        Ok(Self { secret, entry })
    }

    pub(super) async fn load(api: &Api, name: &Name) -> Result<Option<Self>> {
        api.secret(name).await?.map(Self::new).transpose()
    }

    pub(super) fn record(&self) -> Result<&Record> {
        self.entry.record.as_ref().ok_or_else(unborn)
    }

    pub(super) fn record_mut(&mut self) -> Result<&mut Record> {
        self.entry.record.as_mut().ok_or_else(unborn)
    }

    /// `None` if someone else has changed it since it was read.
    pub(super) async fn save(mut self, api: &Api) -> Result<Option<Self>> {
        self.secret.set_record(&stored::encode(&self.entry)?, self.entry.due());
        Ok(api.replace(&self.secret).await?.map(|secret| Self { secret, ..self }))
    }

    /// Waits until its lease has been given up, or has run out.
    pub(super) async fn lease_ends(&self, api: &Api) -> Result<()> {
        let (mut changes, mut lease) = (api.watch(&self.secret), self.entry.lease());
        while let Some((_, left)) = lease
            && let Ok(changed) = timeout(left, changes.next()).await
        {
            lease = changed?.map(Self::new).transpose()?.and_then(|known| known.entry.lease());
        }
        Ok(())
    }
}

fn unborn() -> Error {
    Error::new(ErrorKind::NotReady, "the sandbox is still being created")
}

/// The sole right to change a sandbox. Dropping it gives that up, and removes a sandbox that never started.
pub(super) struct Held {
    holder: Arc<Holder>,
    _renewing: DropGuard,
}

struct Holder {
    api: Api,
    id: u64,
    known: Mutex<Known>,
}

impl Held {
    /// Takes the name for a new sandbox. `None` if it is taken.
    pub(super) async fn create(api: &Api, name: &Name, record: Option<Record>) -> Result<Option<Self>> {
        let term = Term::new(Purpose::Start);
        let entry = Entry {
            record,
            state: State::New,
            pods: 1,
            defaults: Placement::defaults(),
            secret: tunnel::nonce()?,
            lease: Some(term),
        };
        let mut secret = api.new_secret(name);
        secret.set_record(&stored::encode(&entry)?, entry.due());
        Ok(api.create(&secret).await?.map(|secret| Self::new(api, Known { secret, entry }, term)))
    }

    /// Saves `known`, on which nobody had a lease, and takes one. `None` if someone else was quicker.
    pub(super) async fn take(api: &Api, mut known: Known, purpose: Purpose) -> Result<Option<Self>> {
        let term = *known.entry.lease.insert(Term::new(purpose));
        Ok(known.save(api).await?.map(|known| Self::new(api, known, term)))
    }

    fn new(api: &Api, known: Known, term: Term) -> Self {
        let holder = Arc::new(Holder { api: api.clone(), id: term.holder, known: Mutex::new(known) });
        let dropped = CancellationToken::new();
        tokio::spawn(holder.clone().keep_until(dropped.clone()));
        Self { holder, _renewing: dropped.drop_guard() }
    }

    pub(super) async fn known(&self) -> Known {
        self.holder.known.lock().await.clone()
    }

    pub(super) async fn save(&self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        self.holder.save(change).await
    }

    /// Makes a last change, and gives up the lease.
    pub(super) async fn release(self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        let last = |entry: &mut Entry| {
            change(entry);
            entry.lease = None;
        };
        self.holder.save(last).await
    }

    /// Removes the sandbox, with all that it owns.
    pub(super) async fn destroy(self) -> Result<()> {
        self.holder.destroy().await
    }
}

impl Term {
    fn new(purpose: Purpose) -> Self {
        Self { holder: fastrand::u64(..), purpose, until: SystemTime::now() + TERM }
    }
}

impl Holder {
    async fn keep_until(self: Arc<Self>, dropped: CancellationToken) {
        // A failure here is met again by the holder's own next write. At worst, the lease runs out.
        while dropped.run_until_cancelled(sleep(RENEWAL)).await.is_some() {
            let _ = self.save(|_| {}).await;
        }
        let is_new = matches!(self.known.lock().await.entry.state, State::New);
        let _ = if is_new { self.destroy().await } else { self.save(|entry| entry.lease = None).await };
    }

    fn holds(&self, known: &Known) -> bool {
        known.entry.lease.is_some_and(|term| term.holder == self.id)
    }

    async fn save(&self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        let mut known = self.known.lock().await;
        let mut entry = known.entry.clone();
        entry.lease.iter_mut().for_each(|term| term.until = SystemTime::now() + TERM);
        change(&mut entry);
        while self.holds(&known) {
            match (Known { secret: known.secret.clone(), entry: entry.clone() }).save(&self.api).await? {
                Some(saved) => {
                    *known = saved;
                    return Ok(());
                }
                None => self.read_again(&mut known).await?,
            }
        }
        Err(Error::new(ErrorKind::Conflict, "someone else has removed the sandbox, or taken it over"))
    }

    async fn destroy(&self) -> Result<()> {
        let mut known = self.known.lock().await;
        while self.holds(&known) && !self.api.remove(&known.secret).await? {
            self.read_again(&mut known).await?;
        }
        known.entry.lease = None;
        Ok(())
    }

    /// A write that met another may still be ours: a controller added a label, or an answer was lost.
    async fn read_again(&self, known: &mut Known) -> Result<()> {
        let name = sandbox_of(&known.secret).ok_or_else(unborn)?;
        match Known::load(&self.api, &name).await? {
            Some(now) => *known = now,
            None => known.entry.lease = None,
        }
        Ok(())
    }
}
