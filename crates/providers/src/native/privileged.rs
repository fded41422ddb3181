//! The option that makes a sandbox's root more like the root of a machine, at the cost of its isolation.
//!
//! That root has every capability in its user namespace, no seccomp filter, `/dev/fuse`, and a mount namespace
//! of its own. That one is a copy of ours, so the kernel locks the flags of whatever we mount.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mount::{MountPropagationFlags, mount_change};
use sandmount_linux::{namespace, process};
use sandmount_spec::{Error, ErrorKind, Result, SandboxSpec};

use crate::IdRange;

pub(super) const OPTION: &str = "privileged";

pub(super) fn is_wanted(spec: &SandboxSpec, id_range: Option<IdRange>) -> Result<bool> {
    let is_wanted = super::flag(spec, OPTION)?;
    if is_wanted && id_range.is_none() {
        return Err(Error::new(ErrorKind::Unsupported, format!("{OPTION} needs sandmount to run as root")));
    }
    Ok(is_wanted)
}

/// In pid 1: moves into the workload's user namespace, and into a copy of the mounts. Returns the original,
/// whose later changes reach the copy.
pub(super) fn enter(workload: &OwnedFd) -> io::Result<OwnedFd> {
    namespace::wait_until_alone();
    mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?;
    let original = File::open("/proc/self/ns/mnt")?;
    namespace::enter_as_root(workload)?;
    namespace::copy_mounts()?;
    process::seal()?;
    Ok(original.into())
}

/// How the placer finds the original mounts, which no process is in.
pub(super) fn path_to(original: &OwnedFd) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), original.as_raw_fd())
}
