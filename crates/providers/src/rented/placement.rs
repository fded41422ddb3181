//! The mounts that we have made on a rented machine. This runs there, as root, and it blocks.
//!
//! It follows no link, because a workload could have one lead to the programs that root runs.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, mkdirat, openat, statat};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use sandmount_linux::mount::{self, Attributes, Tree};
use sandmount_spec::{Error, ErrorKind, Result, SandboxPath};
use serde::{Deserialize, Serialize};

use crate::native;
use crate::stored::{self, Stored};

/// Root runs what is in these, or trusts it.
const SYSTEM: [&str; 11] = [
    "/bin",
    "/etc",
    "/lib",
    "/lib64",
    "/root",
    "/sbin",
    "/usr/bin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/sbin",
    "/var/lib/sandmount",
];

#[derive(Default, Serialize, Deserialize)]
struct Table {
    /// From the bottom up.
    mounts: Vec<Placement>,
}

impl Stored for Table {
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Placement {
    path: SandboxPath,
    id: u64,
    /// Of a store's settings. A barrier has none.
    hash: Option<String>,
}

pub struct Placements {
    file: PathBuf,
    table: Table,
}

impl Placements {
    /// Unmounts what an earlier server left dead, and nothing else.
    pub fn new(folder: &Path) -> Result<Self> {
        let file = folder.join("placements.json");
        let mut placements = Self { table: stored::load(&file)?.unwrap_or_default(), file };
        // After a restart, their ids are those of other mounts.
        let mounted = mountinfo()?;
        placements.table.mounts.retain(|placement| placement.is_in_place(&mounted));
        placements.detach_where(|_| true).map(|()| placements)
    }

    pub fn has_store(&self, path: &SandboxPath) -> bool {
        self.table.mounts.iter().any(|placement| placement.path == *path && placement.hash.is_some())
    }

    /// Drops the store at `path` if it has other settings, or the workload has moved it.
    pub fn drop_changed(&mut self, path: &SandboxPath, hash: &str) -> Result<()> {
        let mounted = mountinfo()?;
        self.detach_where(|placement| {
            let is_other = |own: &String| own != hash || !placement.is_in_place(&mounted);
            placement.path == *path && placement.hash.as_ref().is_some_and(is_other)
        })
    }

    /// Makes the folder that a mount will cover.
    pub fn prepare(&self, path: &SandboxPath, must_be_empty: bool) -> Result<()> {
        if self.has_store(path) {
            return Ok(());
        }
        let folder = open(path.as_path())?;
        let is_content = |entry: rustix::fs::DirEntry| !matches!(entry.file_name().to_bytes(), b"." | b"..");
        if must_be_empty && Dir::read_from(folder).map_err(io::Error::from)?.flatten().any(is_content) {
            return Err(Error::new(
                ErrorKind::Conflict,
                "it is not empty, and the mount would hide what is there",
            )
            .with_hint("choose another path, or move the content away first"));
        }
        Ok(())
    }

    /// Gives the FUSE device to serve the store on, unless it is mounted already.
    pub fn attach(&mut self, path: &SandboxPath, hash: &str, read_only: bool) -> Result<Option<OwnedFd>> {
        if let Some(store) = self.table.mounts.iter().position(|it| it.path == *path && it.hash.is_some()) {
            let above: Vec<_> = self.table.mounts[store + 1..].iter().map(|placement| placement.id).collect();
            return self.detach_where(|it| it.path == *path && above.contains(&it.id)).map(|()| None);
        }
        let (tree, device) = native::fuse(read_only, true)?;
        self.place(path, Some(hash.to_owned()), &tree, open(path.as_path())?).map(|()| Some(device))
    }

    /// Makes the folder read-only, so that writes meant for a mount that failed are not kept here.
    pub fn bar(&mut self, path: &SandboxPath) -> Result<()> {
        if self.table.mounts.iter().rfind(|it| it.path == *path).is_some_and(|top| top.hash.is_none()) {
            return Ok(());
        }
        let folder = open(path.as_path())?;
        let tree = Tree::clone_of(&folder, true)?;
        tree.restrict(Attributes::READ_ONLY)?;
        self.place(path, None, &tree, folder)
    }

    fn place(&mut self, path: &SandboxPath, hash: Option<String>, tree: &Tree, at: OwnedFd) -> Result<()> {
        tree.attach(at)?;
        self.table.mounts.push(Placement { path: path.clone(), id: mount::id_of(tree)?, hash });
        stored::save(&self.file, &self.table, false)
    }

    pub fn detach(&mut self, path: &SandboxPath) -> Result<()> {
        self.detach_where(|placement| placement.path == *path)
    }

    /// Only the top of a stack can be unmounted, so all that covers a chosen mount goes with it.
    fn detach_where(&mut self, is_chosen: impl Fn(&Placement) -> bool) -> Result<()> {
        while let Some(chosen) = self.table.mounts.iter().rfind(|placement| is_chosen(placement)) {
            let id =
                self.table.mounts.iter().rfind(|top| top.path == chosen.path).map_or(chosen.id, |top| top.id);
            if let Some(point) = mount::find_mount_point(&mountinfo()?, id) {
                let mount = openat(CWD, point, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
                    .map_err(io::Error::from)?;
                // The workload may be renaming a parent just now.
                if mount::id_of(&mount)? != id {
                    return Err(io::Error::from(Errno::BUSY).into());
                }
                unmount(format!("/proc/self/fd/{}", mount.as_raw_fd()), UnmountFlags::DETACH)
                    .map_err(io::Error::from)?;
            }
            // The mounts inside it have gone too, and their ids will be used again.
            let mounted = mountinfo()?;
            self.table.mounts.retain(|it| it.id != id && mount::find_mount_point(&mounted, it.id).is_some());
            stored::save(&self.file, &self.table, false)?;
        }
        Ok(())
    }
}

impl Placement {
    fn is_in_place(&self, mountinfo: &[u8]) -> bool {
        mount::find_mount_point(mountinfo, self.id).as_deref() == Some(self.path.as_path())
    }
}

fn mountinfo() -> io::Result<Vec<u8>> {
    fs::read("/proc/self/mountinfo")
}

/// Opens a folder, and makes what is missing of it.
fn open(path: &Path) -> Result<OwnedFd> {
    let overlaps = |system: &&&str| path.starts_with(system) || Path::new(system).starts_with(path);
    if let Some(system) = SYSTEM.iter().find(overlaps) {
        return Err(Error::new(ErrorKind::Permission, format!("the machine's root depends on {system}"))
            .with_hint("choose another path, such as one in /mnt"));
    }
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let root = openat(CWD, "/", flags, Mode::empty()).map_err(io::Error::from)?;
    path.iter().skip(1).try_fold(root, |parent, name| {
        let status = statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW);
        let made = match status.map(|status| FileType::from_raw_mode(status.st_mode)) {
            Ok(FileType::Directory) => Ok(()),
            Ok(FileType::Symlink) => {
                return Err(
                    Error::invalid(format!("{} is a link", name.display())).with_hint("give the real path")
                );
            }
            Ok(_) => return Err(Error::invalid("the source is a folder, but the sandbox has a file there")),
            Err(_) => mkdirat(&parent, name, 0o755.into()),
        };
        made.and_then(|()| openat(parent.as_fd(), name, flags, Mode::empty())).map_err(|errno| match errno {
            Errno::ROFS => {
                Error::new(ErrorKind::Permission, "it does not exist, and its parent is read-only")
                    .with_hint("create it in the outer mount's source first, or choose another path")
            }
            errno => io::Error::from(errno).into(),
        })
    })
}
