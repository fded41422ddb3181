//! The words that callers of the filesystem use.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

pub use rustix::io::Errno;

pub type Result<T, E = Errno> = std::result::Result<T, E>;

/// Names one node. A file that another writer replaces gets a new one, so what the kernel has cached
/// under an `Ino` can never belong to another version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ino(pub u64);

impl Ino {
    pub const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
}

/// Ids as the sandbox counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attr {
    pub ino: Ino,
    pub kind: Kind,
    pub size: u64,
    pub mode: u16,
    pub links: u32,
    pub owner: Owner,
    pub atime: SystemTime,
    pub mtime: SystemTime,
    pub ctime: SystemTime,
}

/// What a name stands for, if anything, and how long the caller may rely on that.
#[derive(Clone, Copy, Debug)]
pub struct Found {
    pub attr: Option<Attr>,
    pub valid_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug)]
pub enum SetTime {
    Now,
    To(SystemTime),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SetAttr {
    pub size: Option<u64>,
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
}

/// Room for unsent writes, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

/// What the workload is told when this machine's disk fails us.
pub(crate) fn local_errno(error: io::Error) -> Errno {
    match Errno::from_io_error(&error) {
        Some(Errno::NOSPC | Errno::DQUOT) => Errno::NOSPC,
        Some(Errno::MFILE | Errno::NFILE) => Errno::NFILE,
        Some(Errno::FBIG) => Errno::FBIG,
        _ => {
            // An errno cannot carry the cause, and a supervisor's standard error is its log.
            let _ = writeln!(io::stderr(), "sandmount: a mount's journal or spool failed: {error}");
            Errno::IO
        }
    }
}
