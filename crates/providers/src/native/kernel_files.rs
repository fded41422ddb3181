//! The sandbox's `/proc`, `/sys` and `/dev`.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{CWD, FileType, makedev, mkdirat, mknodat, symlinkat};
use sandmount_linux::mount::{Attributes, Tree};
use sandmount_spec::{Context, Result};

use super::root::open_in;

const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// They are made apart from the root, and attached to it once both are ready.
pub(crate) struct KernelFiles {
    proc: Tree,
    /// To cover `/proc/keys`. The user's keys are not namespaced, and that file would name them.
    null: Option<Tree>,
    /// The kernel refuses one when the host's own is partly covered, as in a container. Few programs need it.
    sys: Option<Tree>,
    dev: Tree,
    in_dev: Vec<(&'static str, Tree)>,
}

impl KernelFiles {
    /// `/sys` shows the network namespace of the thread that calls this.
    pub(super) fn new(proc: Tree) -> Result<Self> {
        // Devices work on it, and the workload can make none.
        let dev = Tree::create("tmpfs", &["mode=755"], Attributes::DEVICES).context("cannot mount /dev")?;
        Ok(Self {
            proc,
            null: Some(host_device("null").context("cannot bind /dev/null")?),
            sys: Tree::create("sysfs", &[], Attributes::READ_ONLY.no_exec()).ok(),
            in_dev: fill(&dev).context("cannot fill /dev")?,
            dev,
        })
    }

    /// For a privileged sandbox.
    pub(super) fn open_up(&mut self) -> Result<()> {
        // The kernel lets it mount a `/proc` of its own only if nothing covers this one.
        self.null = None;
        let fuse = mknodat(&self.dev, "fuse", FileType::CharacterDevice, 0o666.into(), makedev(10, 229));
        fuse.map_err(io::Error::from).context("cannot make /dev/fuse")
    }

    pub(crate) fn attach(self, root: BorrowedFd<'_>) -> Result<()> {
        for (name, tree) in [("proc", Some(&self.proc)), ("sys", self.sys.as_ref()), ("dev", Some(&self.dev))]
        {
            let attached = tree.map_or(Ok(()), |tree| tree.attach(open_in(root, name.as_ref())?));
            attached.with_context(|| format!("cannot mount /{name}"))?;
        }
        for (name, tree) in &self.in_dev {
            tree.attach_at(&self.dev, name).with_context(|| format!("cannot mount /dev/{name}"))?;
        }
        match self.null.map_or(Ok(()), |null| null.attach_at(&self.proc, "keys")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.context("cannot mask /proc/keys"),
        }
    }
}

/// Returns what is still to be mounted in it.
fn fill(dev: &Tree) -> io::Result<Vec<(&'static str, Tree)>> {
    LINKS.iter().try_for_each(|(name, target)| symlinkat(*target, dev, *name))?;
    mkdirat(dev, "shm", 0o1777.into())?;
    mkdirat(dev, "pts", 0o755.into())?;
    let mut mounts =
        vec![("pts", Tree::create("devpts", &["ptmxmode=0666", "mode=0620"], Attributes::DEVICES)?)];
    for (name, major, minor) in DEVICES {
        // Only the host's root may make a node, which is far cheaper than binding one.
        if mknodat(dev, name, FileType::CharacterDevice, 0o666.into(), makedev(major, minor)).is_err() {
            mknodat(dev, name, FileType::RegularFile, 0o644.into(), 0)?;
            mounts.push((name, host_device(name)?));
        }
    }
    Ok(mounts)
}

/// A read-only mount still lets a device be written. It keeps the host's node from being changed.
pub(crate) fn host_device(name: &str) -> io::Result<Tree> {
    let device = Tree::clone_of(open_in(CWD, &Path::new("/dev").join(name))?, false)?;
    device.restrict(Attributes::DEVICES.read_only())?;
    Ok(device)
}
