//! The container's pid 1, from its start by the runtime until it has become the agent.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{PidfdFlags, geteuid, getpid, pidfd_open, set_parent_process_death_signal};
use sandmount_agent::inside::Agent;
use sandmount_agent::protocol::{Settings, User};
use sandmount_linux::descriptors;
use sandmount_linux::namespace::{self, IdMaps};
use sandmount_spec::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::IdRange;
use crate::native::control::Control;
use crate::native::init::{self, Who};

/// In place of the socket's path, it says that standard input is the connection.
const CONNECTED: &str = "-";
/// A pod's containers start in any order.
const DOOR_PATIENCE: Duration = Duration::from_secs(60);

/// What the runtime started pid 1 with. Its folder in `/proc` and a pidfd follow.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) env: Vec<(String, String)>,
    pub(super) workdir: Option<String>,
}

/// What pid 1 is told once it has its root.
#[derive(Serialize, Deserialize)]
pub(super) struct Orders {
    pub(super) id_range: Option<IdRange>,
    pub(super) user: Who,
    pub(super) settings: Settings,
    pub(super) has_memory_limit: bool,
}

pub(super) fn main() -> Result<()> {
    if !getpid().is_init() {
        return Err(Error::invalid("this is a container's first program, and must be its pid 1"));
    }
    let socket = env::args_os().next_back().unwrap_or_default();
    let is_connected = socket == CONNECTED;
    let control = if is_connected { Control::from_stdin()? } else { dial(&socket)?.into() };
    let arrived = if is_connected { Ok(()) } else { arrive(&control) };
    let prepared = arrived.and_then(|()| prepare(&control));
    control.send(&prepared.as_ref().map(|(_, user)| user), None)?;
    prepared?.0.serve(control.into_socket())
}

fn dial(socket: &OsStr) -> Result<UnixStream> {
    let began = Instant::now();
    loop {
        match UnixStream::connect(socket) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && began.elapsed() < DOOR_PATIENCE => {
                thread::sleep(Duration::from_millis(5));
            }
            dialled => return dialled.with_context(|| format!("cannot connect to {}", socket.display())),
        }
    }
}

/// Moves into namespaces of its own, in which the outside can work without being the host's root.
fn arrive(control: &Control) -> Result<()> {
    let text = |text: OsString| text.into_string().ok();
    let hello = Hello {
        env: env::vars_os().filter_map(|(key, value)| text(key).zip(text(value))).collect(),
        workdir: env::current_dir().ok().and_then(|dir| text(dir.into())).filter(|dir| dir != "/"),
    };
    let handles = [
        File::open("/proc/self")?.into(),
        pidfd_open(getpid(), PidfdFlags::empty()).map_err(io::Error::from)?,
    ];
    namespace::unshare_user().map_err(|error| {
        Error::from(error)
            .context("the container may not create a user namespace")
            .with_hint("the kernel, and the container's seccomp and AppArmor profiles, must allow that")
    })?;
    control.send(&Result::<_>::Ok(hello), None)?;
    control.send_descriptors(&handles)?;
    // The outside has mapped our ids.
    control.receive::<()>()?;
    namespace::copy_mounts().context("cannot create a mount namespace")?;
    namespace::create_network_and_ipc(File::open("/proc")?.as_fd())
        .context("cannot create a network namespace")?;
    if geteuid().is_root() { Err(start_again(control)?.into()) } else { Ok(()) }
}

/// A process that is closed to debuggers is open only to the root of the user namespace in which it last
/// called exec. That must be ours, or an ordinary user could not reach its mounts. It returns only to fail.
fn start_again(control: &Control) -> io::Result<io::Error> {
    // Unlike our own arguments, these begin with the loader's.
    let line = fs::read("/proc/self/cmdline")?;
    let words: Vec<_> = line.split(|&byte| byte == 0).map(OsStr::from_bytes).collect();
    let [program, arguments @ .., _socket, _end] = &words[..] else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let connection: OwnedFd = control.as_fd().try_clone_to_owned()?;
    Ok(Command::new(program).args(arguments).arg(CONNECTED).env_clear().stdin(connection).exec())
}

fn prepare(control: &Control) -> Result<(Agent, User)> {
    descriptors::raise_limit();
    // It would go by the loader's name.
    rustix::thread::set_name(c"sandmount").map_err(io::Error::from)?;
    control.send(&Result::<_>::Ok(()), None)?;
    let (Orders { id_range, user, settings, has_memory_limit }, _) = control.receive()?;
    rustix::process::chdir("/").map_err(io::Error::from)?;

    let user = user.resolve()?;
    let oom_score = has_memory_limit.then(sandmount_agent::inside::OomScore::open).transpose()?;
    let workload = id_range.map(|ids| namespace::create_user(&IdMaps::range(ids.base, ids.count)));
    let workload = workload.transpose().context("cannot create the workload's user namespace")?;
    let identities = init::confine(workload, &user).context("cannot drop privileges")?;
    // Our parent is a thread of the runtime, which may end at any time. The link's end is what ends us.
    set_parent_process_death_signal(None).map_err(io::Error::from)?;
    Ok((Agent::new(settings, user.clone(), identities)?.with_oom_score(oom_score), user))
}
