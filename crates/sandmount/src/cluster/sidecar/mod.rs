//! The sidecar of a sandbox's pod: the library and a supervisor, behind a port.
//!
//! Its sandbox's folder is in memory, since the record there has keys, and links to the claim for all that
//! must last. A pod runs its machine at most once, and only when its caller says so. Until then it answers
//! as the library does for a hibernated sandbox.

mod answer;
mod claim;

use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use sandmount_agent::Link;
use sandmount_providers::kubernetes::{START_TIMEOUT, inside, tunnel};
use sandmount_providers::stored;
use sandmount_spec::{Error, ErrorKind, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::RwLock;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::claim::Claim;
use super::entry::Entry;
use super::protocol::{Legacy, Work};
use crate::state::Reach;
use crate::supervisor::protocol::Ending;
use crate::supervisor::{Activity, daemon};
use crate::{Client, Sandbox};

/// How long a pod with no machine waits for another request, as for `apply` after `diff`.
const LINGER: Duration = Duration::from_secs(10);
/// How long a pod that is done stays for its last callers, and at most.
const FAREWELL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));

struct Sidecar {
    /// The sandbox, as the library sees it from here.
    sandbox: Sandbox,
    key: Vec<u8>,
    claim: Claim,
    /// Requests share it, and a change of phase waits for them.
    phase: RwLock<Phase>,
    activity: Activity,
    /// Someone has connected.
    found: CancellationToken,
    /// The pod is being deleted.
    stopping: CancellationToken,
    /// The phase is `Done`.
    done: CancellationToken,
}

enum Phase {
    Alone,
    Running,
    Done(Legacy),
}

pub(crate) fn main() -> Result<()> {
    let number = env::args().nth(2).and_then(|number| number.parse().ok());
    let number = number.ok_or_else(|| Error::invalid("a sidecar needs the number of its pod"))?;
    inside::check_is_static()?;
    if env::args().nth(3).is_some_and(|word| word == inside::INSTALL) {
        // The hook that does the same takes a while to start. It tells of any failure.
        std::thread::spawn(inside::install);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(number));
    runtime.shutdown_background();
    result
}

async fn run(number: u64) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = tunnel::listen().await?;
    let sidecar = tokio::select! {
        sidecar = Sidecar::new(number) => Arc::new(sidecar?),
        _ = terminate.recv() => return Ok(()),
    };
    tokio::spawn(sidecar.clone().serve(listener));
    tokio::select! {
        () = sidecar.done.cancelled() => {}
        () = sidecar.leave_if_unused() => {}
        _ = terminate.recv() => {
            sidecar.stopping.cancel();
            sidecar.shut_down().await;
        }
    }
    let quiet = if sidecar.stopping.is_cancelled() { Duration::from_millis(100) } else { FAREWELL.0 };
    tokio::select! {
        _ = timeout(FAREWELL.1, sidecar.activity.idle_for(quiet)) => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}

/// The kubelet's copy of the Secret may be from before this pod was asked for.
async fn own_entry(number: u64) -> Result<Entry> {
    loop {
        match stored::load::<Entry>(&inside::record_file())? {
            Some(entry) if entry.pods == number && entry.record.is_some() => return Ok(entry),
            Some(entry) if entry.pods > number => {
                return Err(Error::new(ErrorKind::Conflict, "the sandbox has been given another pod"));
            }
            _ => sleep(Duration::from_millis(100)).await,
        }
    }
}

impl Sidecar {
    async fn new(number: u64) -> Result<Self> {
        sandmount_linux::descriptors::raise_limit();
        let entry = own_entry(number).await?;
        let (key, record) = (entry.key(), entry.record.ok_or_else(sandmount_agent::gone)?);
        let client = Client::at(inside::HOME)?.with_own_executable()?;
        let sandbox = client.handle(record.name.clone()).without_waking();
        Ok(Self {
            claim: Claim::open(&sandbox.folder, record).await?,
            sandbox,
            key,
            phase: RwLock::new(Phase::Alone),
            activity: Activity::default(),
            found: CancellationToken::new(),
            stopping: CancellationToken::new(),
            done: CancellationToken::new(),
        })
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => drop(tokio::spawn(self.clone().converse(socket))),
                // Out of descriptors or memory, for now.
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream) {
        let Ok(stream) = tunnel::admit(socket, &self.key).await else { return };
        self.found.cancel();
        let (link, mut channels) = Link::to_host(stream);
        while let Some(channel) = channels.recv().await {
            // A request fails only when its caller has gone, so there is nobody to tell.
            tokio::spawn(self.clone().answer(link.clone(), channel));
        }
    }

    /// Never returns if the machine has been started.
    async fn leave_if_unused(&self) {
        // The caller comes when the workload's image has been pulled, unless it has died.
        let _ = timeout(START_TIMEOUT, self.found.cancelled()).await;
        drop(self.activity.idle_for(LINGER).await);
        if self.leave().await.is_none() {
            std::future::pending::<()>().await;
        }
    }

    /// Stops the machine, sends what can be sent, and leaves.
    async fn shut_down(&self) {
        let phase = self.phase.read().await;
        if matches!(*phase, Phase::Running) {
            self.sandbox.end(Ending::Shutdown).await.map(drop).unwrap_or_else(|error| daemon::log(&error));
        }
        drop(phase);
        self.leave().await;
    }

    /// Ends this pod's work on the claim. `None` while the machine runs.
    async fn leave(&self) -> Option<Legacy> {
        let mut phase = self.phase.write().await;
        if let Phase::Done(legacy) = &*phase {
            return Some(legacy.clone());
        }
        let legacy = match self.sandbox.folder.reach(false).await {
            Ok(Reach::Online(_)) => return None,
            Ok(Reach::Offline(lease)) => self.claim.close(&self.sandbox, &lease),
            Err(error) if error.kind() == ErrorKind::NotFound => Legacy::Removed,
            Err(error) => self.claim.failed(error),
        };
        *phase = Phase::Done(legacy.clone());
        leave_last_words(legacy.clone());
        self.done.cancel();
        Some(legacy)
    }
}

fn leave_last_words(mut legacy: Legacy) {
    let mut words = serde_json::to_vec(&legacy).unwrap_or_default();
    if let Legacy::Kept { work, failure, .. } = &mut legacy
        && words.len() > inside::MAX_LAST_WORDS_LEN
    {
        (*work, *failure) = (Work(None), None);
        words = serde_json::to_vec(&legacy).unwrap_or_default();
    }
    fs::write(inside::LAST_WORDS, words).unwrap_or_else(|error| daemon::log(&error.into()));
}
