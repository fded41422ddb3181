//! One run of QEMU in its jail, as the supervisor sees it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::rand::{GetRandomFlags, getrandom};
use sandmount_agent::{Channel, gone};
use sandmount_linux::namespace::{self, IdMaps};
use sandmount_spec::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use super::JAIL;
use super::console::Console;
use super::jail::Layout;
use super::orders::{self, Order};
use super::programs::{DEVICES_PATH, Programs};
use super::qmp::Qmp;
use super::shape::Shape;
use super::snapshot::Snapshot;
use super::tools::Tools;
use crate::native::control::Control;
use crate::native::init::Plan;
use crate::native::pid1::Pid1;
use crate::native::requirements;
use crate::{Executable, IdRange, blocking};

/// A kernel to boot, where there is no machine to restore.
pub(super) struct Bootable {
    pub(super) kernel: File,
    pub(super) initramfs: File,
    pub(super) command_line: String,
}

/// Dropping it kills QEMU.
pub(super) struct Vm {
    pub(super) jail: Pid1,
    /// The jail's folder for mounts.
    pub(super) slots: OwnedFd,
    pub(super) console: Console,
    snapshot: Arc<Snapshot>,
    qmp: Mutex<Qmp>,
    orders: Arc<Mutex<Orders>>,
    patience: Duration,
}

struct Orders {
    channel: Channel,
    /// The guest has been told to sleep. The answer to a later order would be saved with it, and be taken for
    /// that to the first order after its restore.
    are_over: bool,
}

/// Our end, and a blocking one for the jail.
pub(super) fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

impl Vm {
    /// Also returns the socket to the agent, and the one on which an open network's descriptors wait.
    pub(super) async fn start(
        executable: &Executable,
        tools: &Tools,
        shape: Shape,
        root: Option<Plan>,
        bootable: Option<Bootable>,
    ) -> Result<(Self, UnixStream, Control)> {
        let (jail, control, id_range) = Pid1::start_as(JAIL, executable)?;
        let snapshot = Snapshot::blank(shape.memory).context("cannot make the machine's memory")?;
        let ((console, to_console), (qmp, to_qmp)) = (Console::open()?, socket_pair()?);
        let ((orders, to_orders), (agent, to_agent)) = (socket_pair()?, socket_pair()?);
        let (devices, memory) = (snapshot.devices.try_clone()?.into(), snapshot.memory.try_clone()?.into());
        let mut descriptors = vec![to_console, devices, memory, to_qmp, to_orders, to_agent];
        let boot = bootable.map(|Bootable { kernel, initramfs, command_line }| {
            descriptors.extend([kernel, initramfs].map(OwnedFd::from));
            command_line
        });
        let open_network = root.as_ref().is_some_and(|plan| plan.open_network);
        let (qemu, virtiofsd) = ((&tools.qemu).into(), (&tools.virtiofsd).into());
        let programs = Programs { qemu, virtiofsd, shape, boot, open_network };
        let layout = Layout { root, executable: std::fs::canonicalize(&executable.path)?.into(), programs };

        if let Err(error) = instruct(&control, &layout, descriptors, id_range).await {
            jail.kill();
            jail.exited().await;
            return Err(requirements::explain(error));
        }
        let vm = Self {
            jail,
            slots: control.receive_descriptor()?,
            console,
            snapshot: Arc::new(snapshot),
            qmp: Mutex::new(Qmp::new(qmp)),
            orders: Arc::new(Mutex::new(Orders { channel: Channel::new(orders), are_over: false })),
            patience: tools.patience,
        };
        Ok((vm, agent, control))
    }

    /// Waits until the guest has booted, and is fit to be saved as a template.
    pub(super) async fn boot(&self) -> Result<()> {
        self.watch("the guest did not boot", async {
            self.qmp.lock().await.greet().await?;
            self.order(Order::Rehearse).await
        })
        .await
    }

    /// Fills the memory from a snapshot, while QEMU is still starting.
    pub(super) async fn load(&self, file: File) -> Result<()> {
        let snapshot = self.snapshot.clone();
        blocking(move || Ok(snapshot.load(file)?)).await
    }

    /// Lets the machine that was loaded go on. virtiofsd opens its files again, so they must be there.
    pub(super) async fn resume(&self) -> Result<()> {
        self.watch("the guest did not come up", async {
            let mut qmp = self.qmp.lock().await;
            qmp.greet().await?;
            qmp.migrate("migrate-incoming", DEVICES_PATH).await?;
            qmp.run("cont", json!({})).await?;
            let mut seed = [0; 32];
            getrandom(&mut seed, GetRandomFlags::empty()).map_err(io::Error::from)?;
            // virtiofsd has a descriptor for every file that the guest remembers, and our limit.
            let max_inodes = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2;
            self.order(Order::Wake { now: orders::now(), seed, max_inodes }).await
        })
        .await
    }

    /// Stops the machine for good, and writes it to a file with this mode.
    pub(super) async fn save(&self, path: &Path, mode: u32) -> Result<()> {
        self.watch("QEMU did not save the machine", async {
            let mut qmp = self.qmp.lock().await;
            qmp.run("stop", json!({})).await?;
            qmp.migrate("migrate", DEVICES_PATH).await
        })
        .await?;
        let (snapshot, path) = (self.snapshot.clone(), path.to_owned());
        blocking(move || {
            snapshot.save(&path, mode).with_context(|| format!("cannot write {}", path.display()))
        })
        .await
    }

    /// A caller that gives up leaves the order to finish, so that the next gets its own answer.
    pub(super) async fn order<T: DeserializeOwned + Send + 'static>(&self, order: Order) -> Result<T> {
        let exchange = async {
            let mut orders = self.orders.clone().lock_owned().await;
            if orders.are_over {
                return Err(gone());
            }
            orders.are_over = matches!(order, Order::Sleep);
            let exchange = tokio::spawn(async move {
                orders.channel.writer.send(&order).await?;
                orders.channel.reader.reply().await
            });
            exchange.await.map_err(|_| gone())?
        };
        let late = |_| Err(Error::new(ErrorKind::Timeout, "the guest does not answer"));
        // Even with a short time to boot, this is long enough for a store to give up first.
        tokio::time::timeout(self.patience.max(Duration::from_secs(90)), exchange).await.unwrap_or_else(late)
    }

    /// Gives a step its deadline, and says why if the machine ends meanwhile.
    async fn watch(&self, failure: &str, step: impl Future<Output = Result<()>>) -> Result<()> {
        let error = match tokio::time::timeout(self.patience, step).await {
            Ok(Err(error)) if error.message() == gone().message() => {
                self.console.settle().await;
                Error::new(ErrorKind::Unavailable, failure)
            }
            Ok(result) => return result,
            Err(_) => {
                let within = humantime::format_duration(self.patience);
                Error::new(ErrorKind::Timeout, format!("{failure} within {within}"))
            }
        };
        Err(self.console.explain(error))
    }

    pub(super) async fn stop(&self) {
        self.jail.kill();
        self.jail.exited().await;
    }
}

async fn instruct(
    control: &Control,
    layout: &Layout,
    descriptors: Vec<OwnedFd>,
    id_range: Option<IdRange>,
) -> Result<()> {
    let users = id_range.map(|ids| namespace::create_user(&IdMaps::range(ids.base, ids.count)));
    let users = users.transpose().context("cannot create the jail's user namespace")?;
    control.send(layout, users.as_ref().map(AsFd::as_fd))?;
    control.send_descriptors(&descriptors)?;
    control.reply::<()>().await.map(drop)
}
