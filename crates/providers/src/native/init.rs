//! Pid 1, from its start in empty namespaces until it has become the agent.
//!
//! It needs no second exec, so the agent runs in any image, even one with no libc.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::mpsc;
use std::{io, panic, thread};

use rustix::fs::{Mode, OFlags, openat};
use sandmount_agent::inside::{Agent, Identities, users};
use sandmount_agent::protocol::{Settings, User};
use sandmount_linux::mount::{Attributes, Tree};
use sandmount_linux::namespace::{self, IdMaps};
use sandmount_linux::{descriptors, identity, process, seccomp};
use sandmount_spec::os_text::{self, OsText};
use sandmount_spec::{Context, Name, Result};
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::kernel_files::KernelFiles;
use super::{network, privileged, root};
use crate::IdRange;

/// All that pid 1 is told. It stays in the sandbox's memory, so it holds no keys.
///
/// With an `id_range`, the workload's user namespace comes with it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(super) hostname: Name,
    #[serde(with = "os_text")]
    pub(super) dir: PathBuf,
    /// Topmost first.
    pub(super) layers: Vec<OsText>,
    /// With the `host` image, the account to make in it.
    pub(super) host_account: Option<User>,
    /// Files for `/etc`, by name, which win over the image's.
    pub(super) etc: Vec<(String, String)>,
    pub(crate) private: Vec<OsText>,
    pub(super) volatile: bool,
    pub(crate) open_network: bool,
    pub(super) privileged: bool,
    /// How many cgroup files follow this message, for commands to join by.
    pub(super) cgroups: usize,
    pub(super) id_range: Option<IdRange>,
    pub(crate) user: Who,
    pub(crate) settings: Settings,
}

/// Makes the files that this thread creates belong to the sandbox's root.
pub(super) fn act_as_its_root(id_range: Option<IdRange>) -> Result<()> {
    let changed = id_range.map_or(Ok(()), |ids| identity::set_file_ids(ids.base, ids.base, true));
    changed.context("cannot become the sandbox's root")
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Who {
    /// To be looked up in the image.
    Named(String),
    Known(User),
}

impl Who {
    /// Call it in the sandbox's root.
    pub(crate) fn resolve(self) -> Result<User> {
        match self {
            Self::Named(name) => users::resolve(&name),
            Self::Known(user) => Ok(user),
        }
    }
}

pub(super) fn main() -> Result<()> {
    let control = Control::from_stdin()?;
    let prepared = prepare(&control);
    control.send(&prepared.as_ref().map(|(_, user, _)| user), None)?;
    let (agent, _, way_out) = prepared?;
    control.send_descriptors(&way_out)?;
    drop(way_out);
    agent.serve(control.into_socket())
}

/// Returns the agent, its default user, and descriptors: an open network's, and a privileged sandbox's mounts.
fn prepare(control: &Control) -> Result<(Agent, User, Vec<OwnedFd>)> {
    let (id_range, _) = control.receive()?;
    descriptors::raise_limit();
    root::make_private().context("cannot make the mounts private")?;
    rustix::process::umask(Mode::empty());

    // The two halves are most of a start, and the first can begin before the plan has arrived.
    let (tell_if_open, is_open) = mpsc::sync_channel(1);
    let kernel =
        thread::Builder::new().spawn(move || kernel_half(id_range, || is_open.recv() == Ok(true)))?;
    let (plan, workload): (Plan, _) = control.receive()?;
    let cgroups = (0..plan.cgroups).map(|_| control.receive_descriptor()).collect::<Result<_>>()?;
    // If the thread has failed, joining it says why.
    let _ = tell_if_open.send(plan.open_network);
    rustix::system::sethostname(plan.hostname.as_str().as_bytes()).map_err(io::Error::from)?;
    let root = root::build(&plan, workload.as_ref().map(AsFd::as_fd))?;
    let (namespaces, mut way_out, mut kernel_files) =
        kernel.join().unwrap_or_else(|panic| panic::resume_unwind(panic))?;
    namespaces.into_iter().try_for_each(namespace::enter).context("cannot enter the namespaces")?;
    if plan.privileged {
        kernel_files.open_up()?;
    }
    kernel_files.attach(root.as_fd())?;
    root::enter(root).context("cannot enter the root")?;

    let user = plan.user.resolve()?;
    let identities = match workload {
        Some(workload) if plan.privileged => {
            way_out.push(privileged::enter(&workload).context("cannot give the workload its mounts")?);
            Identities::Many
        }
        workload => confine(workload, &user).context("cannot drop privileges")?,
    };
    Ok((Agent::new(plan.settings, user.clone(), identities)?.with_cgroups(cgroups), user, way_out))
}

/// Makes the network and ipc namespaces, a way out if there is to be one, and the kernel's filesystems.
pub(crate) fn kernel_half(
    id_range: Option<IdRange>,
    is_open: impl FnOnce() -> bool,
) -> Result<([OwnedFd; 2], Vec<OwnedFd>, KernelFiles)> {
    let proc = Tree::create("proc", &[], Attributes::WRITABLE.no_exec()).context("cannot mount /proc")?;
    let namespaces = set_up_network(id_range, &proc).context("cannot set up the network namespace")?;
    let way_out = if is_open() { network::open()? } else { Vec::new() };
    act_as_its_root(id_range)?;
    Ok((namespaces, way_out, KernelFiles::new(proc)?))
}

fn set_up_network(id_range: Option<IdRange>, proc: &Tree) -> io::Result<[OwnedFd; 2]> {
    let namespaces = namespace::create_network_and_ipc(proc.as_fd())?;
    tune_network(id_range, proc).map(|()| namespaces)
}

/// Changes the settings of this thread's network namespace.
pub(super) fn tune_network(id_range: Option<IdRange>, proc: impl AsFd) -> io::Result<()> {
    // The workload has no capability over this namespace, yet servers want port 80 and people want ping.
    let groups =
        id_range.map_or("0 0".to_owned(), |ids| format!("{} {}", ids.base, ids.base + ids.count - 1));
    for (setting, value) in [("ip_unprivileged_port_start", "0"), ("ping_group_range", &groups)] {
        let file = openat(
            &proc,
            format!("sys/net/ipv4/{setting}"),
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        rustix::io::write(file, value.as_bytes())?;
    }
    Ok(())
}

/// Moves into the workload's user namespace, and gives up everything else.
pub(crate) fn confine(workload: Option<OwnedFd>, user: &User) -> io::Result<Identities> {
    namespace::wait_until_alone();
    match &workload {
        Some(workload) => namespace::enter_as_root(workload)?,
        None => namespace::nest_user(&IdMaps::single((user.uid, user.gid), (0, 0)))?,
    }
    identity::drop_to_agent()?;
    process::seal()?;
    let password = seccomp::install()?;
    Ok(if workload.is_some() { Identities::Many } else { Identities::One(password) })
}
