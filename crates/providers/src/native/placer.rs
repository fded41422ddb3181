//! Changes a running sandbox's mounts, from a process that steps into its mount namespace.
//!
//! Only a process with one thread can do that. It stays outside the pid namespace, where the workload
//! cannot see it, and a mount is fully restricted before the workload can reach it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, openat, openat2};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::Pid;
use sandmount_linux::mount::{self, Attributes, Tree};
use sandmount_linux::namespace;
use sandmount_spec::os_text::OsText;
use sandmount_spec::{Context, Error, ErrorKind, Result, SandboxPath};
use serde::{Deserialize, Serialize};

use super::control::{Control, Helper};
use super::{PLACER, host_tree, requirements};
use crate::{Attachment, Executable, MountId, Placer};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Target {
    pub(crate) rootless: bool,
    pub(crate) private: Vec<OsText>,
    /// The path of the mount namespace to change, if that is not pid 1's own.
    pub(crate) mounts: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Attach(SandboxPath, Attachment),
    Detach(MountId),
}

/// The supervisor's handle on the process.
pub(crate) struct PlacerProcess(Helper);

impl PlacerProcess {
    /// `init` is the folder in `/proc` of the sandbox's pid 1.
    pub(crate) fn spawn(executable: &Executable, target: &Target, init: BorrowedFd<'_>) -> Result<Self> {
        let helper =
            Helper::spawn(executable, PLACER).context("cannot start the program that places mounts")?;
        helper.control.send(target, Some(init))?;
        Ok(Self(helper))
    }
}

#[async_trait]
impl Placer for PlacerProcess {
    async fn attach(&mut self, path: &SandboxPath, what: Attachment) -> Result<(MountId, Option<OwnedFd>)> {
        self.0.control.send(&Request::Attach(path.clone(), what), None)?;
        self.0.control.reply().await
    }

    async fn detach(&mut self, id: MountId) -> Result<()> {
        self.0.control.send(&Request::Detach(id), None)?;
        self.0.control.reply::<MountId>().await.map(drop)
    }
}

pub(super) fn main() -> Result<()> {
    let control = Control::from_stdin()?;
    let (target, init) = control.receive()?;
    let namespaces = Namespaces::open(target, init).context("cannot enter the sandbox's namespaces");
    while let Ok((request, _)) = control.receive() {
        let outcome = namespaces.as_ref().map_err(Error::clone).and_then(|namespaces| match request {
            Request::Attach(path, what) => namespaces.attach(path.as_path(), what),
            Request::Detach(id) => Ok(namespaces.detach(id).map(|()| (id, None))?),
        });
        let device = outcome.as_ref().ok().and_then(|(_, device)| device.as_ref());
        control.send(&outcome.as_ref().map(|(id, _)| id), device.map(AsFd::as_fd))?;
    }
    Ok(())
}

pub(crate) struct Namespaces {
    /// Our own folder in the host's /proc.
    own_proc: File,
    host: File,
    sandbox: File,
    /// The workload's user namespace, when we are the host's root and can map ids with it.
    workload: Option<File>,
    private: Vec<PathBuf>,
}

impl Namespaces {
    fn open(target: Target, init: Option<OwnedFd>) -> io::Result<Self> {
        let init = init.ok_or(Errno::MFILE)?;
        let of_sandbox = |kind: &str| {
            io::Result::Ok(File::from(openat(&init, format!("ns/{kind}"), OFlags::CLOEXEC, Mode::empty())?))
        };
        let sandbox = target.mounts.as_ref().map_or_else(|| of_sandbox("mnt"), File::open)?;
        let workload = if target.rootless {
            // Only in the outer user namespace, and in a copy of the host's mounts, may we bind them.
            namespace::enter(namespace::owner(&sandbox)?)?;
            namespace::copy_mounts()?;
            None
        } else {
            Some(of_sandbox("user")?)
        };
        // These show the host's processes and devices, and a mount of `/` would bring them along.
        let kernel = ["/proc", "/sys", "/dev/pts"].map(PathBuf::from);
        let private = target.private.into_iter().map(|path| path.0.into()).chain(kernel).collect();
        Ok(Self {
            own_proc: File::open("/proc/self")?,
            host: File::open("/proc/self/ns/mnt")?,
            sandbox,
            workload,
            private,
        })
    }

    /// For the pid 1 of a virtual machine, whose mounts have the workload's ids already.
    pub(crate) fn without_mapping(sandbox: Pid) -> io::Result<Self> {
        let init = File::open(format!("/proc/{sandbox}"))?.into();
        Ok(Self {
            workload: None,
            ..Self::open(Target { rootless: false, private: Vec::new(), mounts: None }, Some(init))?
        })
    }

    pub(crate) fn attach(&self, path: &Path, what: Attachment) -> Result<(MountId, Option<OwnedFd>)> {
        namespace::enter(&self.host)?;
        let (tree, device) = match what {
            Attachment::Host { source, read_only } => {
                (Some(self.host_tree(&source, read_only, &self.private)?), None)
            }
            Attachment::Volume { source, read_only } => {
                (Some(self.host_tree(&source, read_only, &[])?), None)
            }
            Attachment::Store { read_only, is_dir } => {
                fuse(read_only, is_dir).map(|(tree, device)| (Some(tree), Some(device)))?
            }
            Attachment::Barrier => (None, None),
        };
        namespace::enter(&self.sandbox)?;
        let target = open_in_sandbox(path)?;
        let tree = match tree {
            Some(tree) => tree,
            None => {
                let itself = Tree::clone_of(&target, true)?;
                itself.restrict(Attributes::READ_ONLY)?;
                itself
            }
        };
        tree.attach(target)?;
        Ok((MountId(mount::id_of(&tree)?), device))
    }

    fn host_tree(&self, source: &Path, read_only: bool, private: &[PathBuf]) -> Result<Tree> {
        let parts = host_tree::private_parts(source, private);
        if !parts.is_empty() {
            namespace::copy_mounts()?;
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
                .map_err(io::Error::from)?;
            host_tree::hide(&parts, source, !read_only).context("cannot hide sandmount's own files in it")?;
        }
        let attributes = if read_only { Attributes::READ_ONLY } else { Attributes::WRITABLE };
        let tree =
            host_tree::clone(source, attributes).map_err(|error| match Errno::from_io_error(&error) {
                Some(Errno::LOOP) => {
                    Error::new(ErrorKind::Permission, "a link has taken the place of the source or a parent")
                }
                _ => error.into(),
            })?;
        let Some(workload) = &self.workload else { return Ok(tree) };
        let mapped = tree.map_ids(workload.as_fd(), true).or_else(|_| tree.map_ids(workload.as_fd(), false));
        let is_read_only = || {
            rustix::fs::statvfs(source).is_ok_and(|status| status.f_flag.contains(StatVfsMountFlags::RDONLY))
        };
        match mapped {
            // Unmapped, its files belong to nobody, and what anyone may read can still be read.
            Err(error) if !read_only && !is_read_only() => Err(Error::new(
                ErrorKind::Unsupported,
                "its filesystem cannot map ids, so the sandbox could not write to it",
            )
            .with_cause(error)
            .with_hint("mount it with :ro, or run sandmount as an ordinary user")),
            _ => Ok(tree),
        }
    }

    pub(crate) fn detach(&self, id: MountId) -> io::Result<()> {
        namespace::enter(&self.sandbox)?;
        let mut table = Vec::new();
        File::from(openat(&self.own_proc, "mountinfo", OFlags::CLOEXEC, Mode::empty())?)
            .read_to_end(&mut table)?;
        // The workload may have renamed a parent, and may be doing so now.
        let Some(path) = mount::find_mount_point(&table, id.0) else { return Ok(()) };
        let mount = open_in_sandbox(&path)?;
        if mount::id_of(&mount)? != id.0 {
            return Err(Errno::BUSY.into());
        }
        rustix::process::fchdir(&self.own_proc)?;
        Ok(unmount(format!("fd/{}", mount.as_raw_fd()), UnmountFlags::DETACH)?)
    }
}

/// Our root is the sandbox's by now, so its links cannot lead out.
fn open_in_sandbox(path: &Path) -> io::Result<OwnedFd> {
    Ok(openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
}

/// The kernel wants the device opened in the user namespace that mounts it.
pub(crate) fn fuse(read_only: bool, is_dir: bool) -> Result<(Tree, OwnedFd)> {
    let device =
        fs::File::options().read(true).write(true).open("/dev/fuse").map_err(requirements::no_fuse)?;
    let descriptor = format!("fd={}", device.as_raw_fd());
    let options = [
        descriptor.as_str(),
        "source=sandmount",
        "subtype=sandmount",
        if is_dir { "rootmode=40000" } else { "rootmode=100000" },
        "user_id=0",
        "group_id=0",
        "allow_other",
        "default_permissions",
    ];
    let attributes = if read_only { Attributes::READ_ONLY } else { Attributes::WRITABLE };
    Ok((Tree::create("fuse", &options, attributes).context("cannot make a FUSE mount")?, device.into()))
}
