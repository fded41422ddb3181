//! The guest's half of each mount: from its slot in the share to its path in the sandbox.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{FsPickFlags, UnmountFlags, fsconfig_reconfigure, fspick, unmount};
use rustix::process::Pid;
use sandmount_linux::namespace;
use sandmount_spec::{Result, SandboxPath};

use crate::microvm::orders::{MOUNTS, Slot};
use crate::native::placer::Namespaces;
use crate::native::root::open_in;
use crate::{Attachment, MountId};

pub(super) struct Mounts {
    own: File,
    namespaces: Namespaces,
    attached: BTreeMap<u64, (MountId, Option<Source>)>,
}

/// A slot, opened.
enum Source {
    /// It is a filesystem of its own.
    Folder(OwnedFd),
    File(OwnedFd),
}

fn slot_path(slot: u64) -> PathBuf {
    Path::new("/").join(MOUNTS).join(slot.to_string())
}

impl Mounts {
    pub(super) fn new(agent: Pid) -> io::Result<Self> {
        let own = File::open("/proc/self/ns/mnt")?;
        Ok(Self { own, namespaces: Namespaces::without_mapping(agent)?, attached: BTreeMap::new() })
    }

    pub(super) fn attach(&mut self, slot: u64, path: &SandboxPath, what: Slot) -> Result<()> {
        let (what, source) = match what {
            Slot::Barrier => (Attachment::Barrier, None),
            Slot::Shared { read_only } => {
                let source = slot_path(slot);
                // Looking into a folder is what makes it a mount here too.
                let opened = match fs::metadata(source.join(".")) {
                    Err(error) if error.kind() == io::ErrorKind::NotADirectory => Source::File,
                    found => found.map(|_| Source::Folder)?,
                }(open_in(CWD, &source)?);
                (Attachment::Volume { source, read_only }, Some(opened))
            }
        };
        let attached = self.namespaces.attach(path.as_path(), what);
        namespace::enter(&self.own)?;
        self.attached.insert(slot, (attached?.0, source));
        Ok(())
    }

    pub(super) fn detach(&mut self, slot: u64) -> Result<()> {
        if let Some((id, _)) = self.attached.get(&slot) {
            let detached = self.namespaces.detach(*id);
            namespace::enter(&self.own)?;
            detached?;
        }
        self.attached.remove(&slot);
        // The host's filesystem lasts until the guest has forgotten it. Only a folder's slot is a mount.
        let _ = unmount(slot_path(slot), UnmountFlags::DETACH);
        Ok(forget_names(open_in(CWD, &Path::new("/").join(MOUNTS))?)?)
    }

    /// Drops what is cached of each mount. Whatever this misses expires within a second.
    pub(super) fn refresh(&self) {
        for source in self.attached.values().filter_map(|(_, source)| source.as_ref()) {
            let _ = match source {
                Source::Folder(folder) => forget_names(folder),
                Source::File(file) => {
                    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
                    statx(file, "", flags, StatxFlags::BASIC_STATS).map(drop).map_err(io::Error::from)
                }
            };
        }
    }
}

/// Configuring a filesystem anew, even with no change, drops its names and files that are not in use.
fn forget_names(mount: impl std::os::fd::AsFd) -> io::Result<()> {
    Ok(fsconfig_reconfigure(fspick(
        mount,
        "",
        FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC,
    )?)?)
}
