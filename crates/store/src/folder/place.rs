//! Getting from a key to a name in an open directory, without following a symlink or leaving the root.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, ResolveFlags, Stat, Uid, chownat, fsync, mkdirat, openat, openat2, statat,
};
use rustix::io::{Errno, Result};

pub(super) struct Root {
    pub(super) dir: OwnedFd,
    /// For a source that is one file: its key, and its name in `dir`. No other name can be reached.
    pub(super) only: Option<(String, OsString)>,
}

/// A name in a directory. The root is `.` in itself.
pub(super) struct Place<'a> {
    root: BorrowedFd<'a>,
    below: Option<OwnedFd>,
    pub(super) name: &'a OsStr,
}

impl Root {
    /// A parent that is missing is ENOENT, and one that is not a directory is ENOTDIR.
    pub(super) fn find<'a>(&'a self, key: &'a str) -> Result<Place<'a>> {
        let (dir, name) = self.split(key)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let below = match dir.map(|dir| openat2(&self.dir, dir, flags, Mode::empty(), resolve)) {
            // A seccomp filter may refuse the call.
            Some(Err(Errno::NOSYS | Errno::PERM)) => self.descend(dir, |_, _| Ok(()))?,
            Some(Err(Errno::LOOP)) => return Err(Errno::NOTDIR),
            below => below.transpose()?,
        };
        Ok(Place { root: self.dir.as_fd(), below, name })
    }

    /// As [`Self::find`], but missing parents are made, and given to `owner`.
    pub(super) fn make_way<'a>(&'a self, key: &'a str, owner: Option<(u32, u32)>) -> Result<Place<'a>> {
        match self.find(key) {
            Err(Errno::NOENT) => {}
            found => return found,
        }
        let (dir, name) = self.split(key)?;
        let below = self.descend(dir, |parent, name| make_dir(parent, name.as_ref(), owner))?;
        Ok(Place { root: self.dir.as_fd(), below, name })
    }

    fn descend(
        &self,
        dir: Option<&str>,
        before: impl Fn(BorrowedFd, &str) -> Result<()>,
    ) -> Result<Option<OwnedFd>> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        dir.into_iter().flat_map(|dir| dir.split('/')).try_fold(None, |parent: Option<OwnedFd>, name| {
            let parent = parent.as_ref().unwrap_or(&self.dir).as_fd();
            before(parent, name)?;
            openat(parent, name, flags, Mode::empty()).map(Some)
        })
    }

    fn split<'a>(&'a self, key: &'a str) -> Result<(Option<&'a str>, &'a OsStr)> {
        let path = key.strip_suffix('/').unwrap_or(key);
        match &self.only {
            _ if key.is_empty() => Ok((None, ".".as_ref())),
            _ if key.len() > super::MAX_KEY_LEN => Err(Errno::NAMETOOLONG),
            Some((only, name)) if key == only => Ok((None, name)),
            Some(_) => Err(Errno::NOTDIR),
            None if path.split('/').any(|part| matches!(part, "" | "." | "..")) => Err(Errno::INVAL),
            None => Ok(path
                .rsplit_once('/')
                .map_or((None, path.as_ref()), |(dir, name)| (Some(dir), name.as_ref()))),
        }
    }
}

impl Place<'_> {
    pub(super) fn dir(&self) -> BorrowedFd<'_> {
        self.below.as_ref().map_or(self.root, AsFd::as_fd)
    }

    pub(super) fn stat(&self) -> Result<Option<Stat>> {
        match statat(self.dir(), self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => stat.map(Some),
        }
    }

    /// It never waits, even if a pipe has taken the name.
    pub(super) fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        openat(
            self.dir(),
            self.name,
            flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }
}

/// Whatever has the name already is left for the caller to find.
pub(super) fn make_dir(parent: BorrowedFd, name: &OsStr, owner: Option<(u32, u32)>) -> Result<()> {
    match mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
        Err(Errno::EXIST) => Ok(()),
        made => made.and_then(|()| give(parent, name, owner)).and_then(|()| sync_names(parent)),
    }
}

/// Makes a directory's names survive a power loss, unless we may not read it or its filesystem cannot.
pub(super) fn sync_names(dir: BorrowedFd) -> Result<()> {
    // A descriptor that is only a path cannot be synced.
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    match openat(dir, ".", flags, Mode::empty()).and_then(fsync) {
        Err(Errno::ACCESS | Errno::INVAL | Errno::OPNOTSUPP) => Ok(()),
        synced => synced,
    }
}

/// With an empty name it is `dir` itself that is given. Some filesystems have no owners, or refuse root.
pub(super) fn give(dir: BorrowedFd, name: &OsStr, owner: Option<(u32, u32)>) -> Result<()> {
    let Some((uid, gid)) = owner.filter(|&(uid, gid)| uid != u32::MAX && gid != u32::MAX) else {
        return Ok(());
    };
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    match chownat(dir, name, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), flags) {
        Err(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP) => Ok(()),
        given => given,
    }
}
