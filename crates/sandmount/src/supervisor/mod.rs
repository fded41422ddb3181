//! The supervisor: one per running sandbox. It owns the machine, serves its mounts, and holds its lease.
//!
//! Transitions and changes to the mount table take turns. Calls wait for their turn only to be let in.

mod activity;
mod checkout;
pub(crate) mod daemon;
mod deadlines;
mod keeping;
mod lifecycle;
mod mount_table;
mod ports;
mod processes;
pub(crate) mod protocol;
mod requests;

use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use sandmount_agent::Channel;
use sandmount_providers::{Boot, Executable, Machine};
use sandmount_spec::{Result, SandboxInfo, Status};
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

pub(crate) use self::activity::{Activity, Busy};
pub(crate) use self::lifecycle::unsent_hint;
use self::mount_table::MountTable;
use self::processes::Processes;
use crate::state::{Home, Lease, Record};
use crate::stores::Stores;
use crate::{Client, lock};

#[derive(Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) home: Home,
    pub(crate) record: Record,
    /// A first start fails if a mount does, and its record is saved only once it has succeeded.
    pub(crate) is_first: bool,
    #[serde(skip)]
    pub(crate) courier: Option<Courier>,
}

/// Puts a repository that is on another machine in the sandbox, given a channel to the agent.
pub(crate) type Courier = Box<dyn FnOnce(Channel) -> BoxFuture<'static, Result<()>> + Send + Sync>;

struct Supervisor {
    /// For the sandboxes that this one mounts.
    client: Client,
    home: Home,
    record: Mutex<Record>,
    status: Mutex<Status>,
    turn: tokio::sync::Mutex<()>,
    activity: Activity,
    machine: Box<dyn Machine>,
    stores: Stores,
    mounts: MountTable,
    processes: Processes,
    /// Dropping it stops the task that waits for the next deadline.
    timer: Mutex<Option<DropGuard>>,
    /// Ends every task.
    ended: CancellationToken,
    lease: Arc<Lease>,
    /// Callers who wait for us to be gone. They are dropped last, after the lease.
    mourners: Mutex<Vec<Channel>>,
}

/// Runs a supervisor in this process, and returns once its sandbox is running.
///
/// The task ends with the supervisor. The sandbox is not idle while the other value is kept.
pub(crate) async fn host(
    executable: Executable,
    lease: Arc<Lease>,
    start: Start,
) -> Result<(JoinHandle<()>, Busy)> {
    let (supervisor, listener) = Supervisor::start(executable, lease, start).await?;
    let busy = supervisor.activity.begin();
    Ok((tokio::spawn(async move { supervisor.serve(listener).await }), busy))
}

impl Supervisor {
    /// If a saved machine cannot be restored, a fresh one starts on its files.
    async fn start(
        executable: Executable,
        lease: Arc<Lease>,
        start: Start,
    ) -> Result<(Arc<Self>, UnixListener)> {
        let afresh = start.afresh();
        match (Self::start_once(executable.clone(), lease.clone(), start).await, afresh) {
            (Err(error), Some(afresh)) => Box::pin(Self::start_once(executable, lease, afresh(error))).await,
            (started, _) => started,
        }
    }

    async fn start_once(
        executable: Executable,
        lease: Arc<Lease>,
        start: Start,
    ) -> Result<(Arc<Self>, UnixListener)> {
        let Start { home, mut record, is_first, courier } = start;
        sandmount_linux::descriptors::raise_limit();
        let (provider, dir) = (record.provider()?, lease.folder.path().to_owned());
        if !is_first {
            provider.release(&dir)?;
        }
        let processes = Processes::load(&lease.folder)?;
        let ports = ports::bind(&mut record).await?;
        let boot = Boot {
            name: &record.name,
            dir: &dir,
            spec: &record.spec,
            image: &record.image,
            user: record.user.as_ref(),
            disposable: record.disposable,
            executable: &executable,
            private: &home.private(),
            cache: home.cache(),
            restore: std::mem::take(&mut record.processes_kept),
        };
        let machine = provider.start(boot).await?;
        (record.user, record.failure) = (Some(machine.user().clone()), None);

        let client = Client::of_supervisor(home.clone(), executable);
        let supervisor = Arc::new(Self {
            stores: Stores::new(&client, &lease, &record, machine.id_range()).on(machine.remote()),
            client,
            home,
            record: Mutex::new(record),
            status: Mutex::new(Status::Running),
            turn: tokio::sync::Mutex::default(),
            activity: Activity::default(),
            machine,
            mounts: MountTable::default(),
            processes,
            timer: Mutex::default(),
            ended: CancellationToken::new(),
            lease,
            mourners: Mutex::default(),
        });
        match supervisor.finish_starting(is_first, courier).await {
            Ok(listener) => {
                supervisor.restart_services().await;
                supervisor.publish(ports);
                supervisor.watch_over(is_first);
                Ok((supervisor, listener))
            }
            Err(error) => {
                supervisor.ended.cancel();
                supervisor.stop_machine().await;
                // The start's own error is the one to tell.
                let _ = supervisor.stores.close(&supervisor.record().spec.mounts).await;
                let _ = provider.release(&dir);
                if !is_first {
                    let _ = supervisor.suspend().await;
                }
                Err(error)
            }
        }
    }

    async fn finish_starting(
        self: &Arc<Self>,
        is_first: bool,
        courier: Option<Courier>,
    ) -> Result<UnixListener> {
        self.provide_repository(courier).await?;
        if let Some(rented) = &self.stores.rented {
            rented.get_ready().await?;
        }
        let is_restored = self.restore().await?;
        self.attach_all(None, is_first).await?;
        self.rejoin_processes(is_restored).await?;
        if is_restored {
            self.machine.set_frozen(false).await?;
        }
        self.lease.save_if_changed(&self.record())?;
        self.lease.listen()
    }

    fn record(&self) -> Record {
        lock(&self.record).clone()
    }

    fn status(&self) -> Status {
        *lock(&self.status)
    }

    fn set_status(&self, status: Status) {
        *lock(&self.status) = status;
    }

    async fn info(&self) -> SandboxInfo {
        self.stores.look().await;
        let record = self.record();
        let mut info = record.describe(self.status());
        info.mounts = record.spec.mounts.iter().map(|mount| self.mount_info(mount)).collect();
        info.refused_hosts = self.machine.refused_hosts();
        info.usage = Some(self.machine.usage().await);
        info.supervisor_pid = Some(std::process::id());
        info
    }

    /// Runs a task until it finishes or the supervisor ends.
    fn spawn<T>(&self, task: impl Future<Output = T> + Send + 'static) {
        let ended = self.ended.clone();
        tokio::spawn(async move { drop(ended.run_until_cancelled(task).await) });
    }
}
