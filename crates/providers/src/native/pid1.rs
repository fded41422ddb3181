//! The supervisor's handle on a sandbox's pid 1. When that ends, the kernel ends all else in the sandbox first.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use sandmount_linux::namespace;
use sandmount_spec::{Error, Result};
use tokio::net::unix::pipe::Receiver;

use super::control::{Control, readiness};
use super::{INIT, requirements};
use crate::{Executable, IdRange};

static WARM: Mutex<Option<Launched>> = Mutex::new(None);

/// A pid 1 that was started before anything was known of its sandbox. Unless the next machine to start has
/// taken it, it ends with this value.
#[must_use]
pub struct WarmUp(());

impl WarmUp {
    /// Lets pid 1 load and make its namespaces while this process is still reading its arguments.
    pub fn new(executable: &Executable) -> Self {
        // The real start meets any failure again, and reports it.
        replace_warm(Launched::new(INIT, executable).ok());
        Self(())
    }
}

impl Drop for WarmUp {
    fn drop(&mut self) {
        if let Some(Launched { process, .. }) = replace_warm(None) {
            process.kill();
            process.reap();
        }
    }
}

fn replace_warm(new: Option<Launched>) -> Option<Launched> {
    std::mem::replace(&mut WARM.lock().unwrap_or_else(PoisonError::into_inner), new)
}

/// A pid 1 that waits for its plan.
struct Launched {
    process: Process,
    control: Control,
    id_range: Option<IdRange>,
}

impl Launched {
    fn new(program: &str, executable: &Executable) -> Result<Self> {
        let id_range = requirements::id_range()?;
        let (control, theirs) = Control::pair()?;
        let launched =
            namespace::launch(&executable.path, &["sandmount", program], theirs.as_fd(), id_range.is_none());
        let pid = launched.map_err(|error| {
            requirements::explain(Error::from(error.cause).context(format!("cannot {}", error.step)))
        })?;
        let process = Process { pid, handle: pidfd_open(pid, PidfdFlags::empty()).map_err(io::Error::from)? };
        control.send(&id_range, None)?;
        Ok(Self { process, control, id_range })
    }
}

struct Process {
    pid: Pid,
    handle: OwnedFd,
}

impl Process {
    fn kill(&self) {
        // It fails only if the process has ended.
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }

    fn reap(&self) {
        reap(&self.handle);
    }
}

fn reap(handle: &OwnedFd) {
    // It fails only if the process has been reaped.
    let _ = rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(handle.as_fd()), WaitIdOptions::EXITED));
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let now = waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
        // If it was dropped without a wait for its end, a thread does the waiting.
        if matches!(now, Ok(None))
            && let Ok(handle) = self.handle.try_clone()
        {
            let _ = std::thread::Builder::new().spawn(move || reap(&handle));
        }
    }
}

/// Dropping it kills the sandbox.
pub(crate) struct Pid1 {
    process: Process,
    /// A pidfd polls like a pipe: it is readable once the process has ended.
    ended: Receiver,
}

impl Pid1 {
    /// Also returns the socket on which it waits for its plan, and the ids that it expects.
    pub(crate) fn start(executable: &Executable) -> Result<(Self, Control, Option<IdRange>)> {
        Self::watch(replace_warm(None).map_or_else(|| Launched::new(INIT, executable), Ok)?)
    }

    /// The same for another of the executable's programs.
    pub(crate) fn start_as(
        program: &str,
        executable: &Executable,
    ) -> Result<(Self, Control, Option<IdRange>)> {
        Self::watch(Launched::new(program, executable)?)
    }

    fn watch(launched: Launched) -> Result<(Self, Control, Option<IdRange>)> {
        let ended = readiness(&launched.process.handle)?;
        Ok((Self { process: launched.process, ended }, launched.control, launched.id_range))
    }

    pub(crate) fn pid(&self) -> Pid {
        self.process.pid
    }

    pub(crate) fn kill(&self) {
        self.process.kill();
    }

    pub(crate) async fn exited(&self) {
        // It fails only while the runtime shuts down.
        let _ = self.ended.readable().await;
    }
}
