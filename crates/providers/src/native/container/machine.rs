//! The outside's handle on a sandbox in a container.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use async_trait::async_trait;
use rustix::process::{Signal, pidfd_send_signal};
use sandmount_agent::protocol::User;
use sandmount_agent::{Call, Link};
use sandmount_linux::cgroup::Cgroup;
use sandmount_spec::os_text::OsText;
use sandmount_spec::{Result, Usage};
use tokio::net::unix::pipe::Receiver;

use crate::native::control::{Control, readiness};
use crate::native::network::Gateway;
use crate::native::placer::{PlacerProcess, Target};
use crate::native::processes;
use crate::{Boot, Executable, IdRange, Machine, Placer};

/// A container's pid 1. It is not our child, and may have no pid in our namespace, so it is known only by
/// descriptors. Dropping it kills it.
pub(super) struct Guest {
    /// Its folder in its own `/proc`.
    pub(super) process: OwnedFd,
    /// A pidfd, which is readable once the process has ended.
    handle: Receiver,
    socket: UnixStream,
    /// The container's cgroup, as the runtime shows it in the root that is about to be replaced.
    memory: Option<(File, Cgroup)>,
}

impl Guest {
    pub(super) fn new(process: OwnedFd, handle: OwnedFd, control: &Control) -> Result<Self> {
        let memory = [("", true), ("memory", false)].into_iter().find_map(|(part, v2)| {
            let folder = File::open(path_of(&process).join("root/sys/fs/cgroup").join(part)).ok()?;
            Cgroup::for_reading_memory(path_of(&folder), v2).map(|cgroup| (folder, cgroup))
        });
        let socket = control.as_fd().try_clone_to_owned()?.into();
        Ok(Self { process, handle: readiness(handle)?, socket, memory })
    }

    fn kill(&self) {
        // A signal reaches it only from a pid namespace above its own. From any other, it ends with its link.
        if pidfd_send_signal(&self.handle, Signal::KILL).is_err() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.kill();
    }
}

fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

/// Its limits are the container's, which whoever started that has set.
pub(crate) struct Contained {
    guest: Guest,
    link: Link,
    user: User,
    id_range: Option<IdRange>,
    executable: Executable,
    private: Vec<OsText>,
    gateway: Gateway,
    has_memory_limit: bool,
}

impl Contained {
    pub(super) fn new(
        boot: &Boot<'_>,
        guest: Guest,
        control: Control,
        gateway: Gateway,
        user: User,
        id_range: Option<IdRange>,
    ) -> Result<Self> {
        let socket = control.into_socket();
        socket.set_nonblocking(true)?;
        let (link, connections) = Link::to_agent(tokio::net::UnixStream::from_std(socket)?);
        gateway.serve(connections);
        Ok(Self {
            guest,
            link,
            user,
            id_range,
            executable: boot.executable.clone(),
            private: boot.private.iter().map(OsText::from).collect(),
            gateway,
            has_memory_limit: boot.spec.limits.memory.is_some(),
        })
    }

    /// Without a limit, the workload's own figures say more than the container's.
    fn limited_cgroup(&self) -> Option<&Cgroup> {
        self.guest.memory.as_ref().filter(|_| self.has_memory_limit).map(|(_, cgroup)| cgroup)
    }
}

#[async_trait]
impl Machine for Contained {
    fn link(&self) -> &Link {
        &self.link
    }

    fn user(&self) -> &User {
        &self.user
    }

    fn id_range(&self) -> Option<IdRange> {
        self.id_range
    }

    fn placer(&self) -> Result<Box<dyn Placer>> {
        let target =
            Target { rootless: self.id_range.is_none(), private: self.private.clone(), mounts: None };
        Ok(Box::new(PlacerProcess::spawn(&self.executable, &target, self.guest.process.as_fd())?))
    }

    async fn set_frozen(&self, frozen: bool) -> Result<()> {
        let mut channel = self.link.open().await?;
        channel.writer.send(&if frozen { Call::Pause } else { Call::Resume }).await?;
        channel.reader.reply().await
    }

    async fn usage(&self) -> Usage {
        let mut usage = processes::usage(path_of(&self.guest.process)).await;
        if let Some(limited) = self.limited_cgroup().map(Cgroup::usage) {
            usage.memory_bytes = limited.memory_bytes.or(usage.memory_bytes);
            usage.oom_kills = limited.oom_kills;
        }
        usage
    }

    fn oom_kills(&self) -> u64 {
        self.limited_cgroup().map_or(0, Cgroup::oom_kills)
    }

    fn refused_hosts(&self) -> Vec<String> {
        self.gateway.refused_hosts()
    }

    fn kill(&self) {
        self.guest.kill();
    }

    async fn exited(&self) {
        // It fails only while the runtime shuts down.
        let _ = self.guest.handle.readable().await;
    }
}
