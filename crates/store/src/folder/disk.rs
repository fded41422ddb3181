//! The store's calls as blocking work. ESTALE stands for a condition that does not hold.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps, UTIME_OMIT, chmod,
    fdatasync, fstat, linkat, openat, readlinkat, renameat, renameat_with, statat, symlinkat, unlinkat,
    utimensat,
};
use rustix::io::{Errno, Result};

use super::place::{Place, Root, give, make_dir, sync_names};
use super::status::{self, kind, version};
use crate::{Condition, List, Object, Page, Posix, Version};

const TEMPORARY: &str = ".sandmount-tmp-";

pub(super) struct Disk {
    root: Root,
    /// Whether ids mean the same here as to the caller, and may be given away.
    has_owners: bool,
    /// Held from a look at a condition until the change, so that our own calls cannot come in between.
    turn: Mutex<()>,
}

/// A name that is removed unless it was renamed into place.
struct Temporary<'a>(BorrowedFd<'a>, OsString);

impl<'a> Temporary<'a> {
    fn new(dir: BorrowedFd<'a>) -> Result<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self(dir, format!("{TEMPORARY}{:016x}", u64::from_le_bytes(random)).into()))
    }
}

impl Drop for Temporary<'_> {
    fn drop(&mut self) {
        let _ = unlinkat(self.0, &self.1, AtFlags::empty());
    }
}

impl Disk {
    pub(super) fn new(root: Root, has_owners: bool) -> Self {
        Self { root, has_owners, turn: Mutex::default() }
    }

    /// `None` for what is neither a file, a directory nor a symlink.
    fn describe(
        &self,
        dir: BorrowedFd,
        name: &OsStr,
        stat: &Stat,
        key: String,
    ) -> Result<Option<(Object, Posix)>> {
        let target = match kind(stat) {
            FileType::Symlink => Some(OsString::from_vec(readlinkat(dir, name, [])?.into_bytes())),
            FileType::RegularFile | FileType::Directory => None,
            _ => return Ok(None),
        };
        let size = if kind(stat) == FileType::Directory { 0 } else { stat.st_size as u64 };
        let (modified, owner) =
            (status::modified(stat), self.has_owners.then_some((stat.st_uid, stat.st_gid)));
        let posix =
            Posix { mode: Some(stat.st_mode as u16 & 0o7777), modified: Some(modified), owner, target };
        Ok(Some((Object { key, size, version: version(stat), modified, cold: false }, posix)))
    }

    pub(super) fn stat(&self, key: &str) -> Result<(Object, Posix)> {
        let place = self.root.find(key).map_err(missing)?;
        let stat = place.stat()?.filter(|stat| is_kind_of(stat, key)).ok_or(Errno::NOENT)?;
        self.describe(place.dir(), place.name, &stat, key.to_owned())?.ok_or(Errno::NOENT)
    }

    pub(super) fn list(&self, request: &List) -> Result<Page> {
        let (prefix, mut page) = (&request.prefix, Page::default());
        let mut add = |(object, posix): (Object, Posix)| {
            page.posix.insert(object.key.clone(), posix);
            if object.key.ends_with('/') {
                page.directories.push(object.key)
            } else {
                page.objects.push(object)
            }
        };
        if let Some((key, _)) = self.root.only.as_ref().filter(|_| prefix.is_empty()) {
            self.stat(key)
                .map(&mut add)
                .or_else(|errno| if errno == Errno::NOENT { Ok(()) } else { Err(errno) })?;
            return Ok(page);
        }
        let dir =
            match self.root.find(prefix).and_then(|place| place.open(OFlags::DIRECTORY)).map_err(missing) {
                Err(Errno::NOENT) => return Ok(page),
                dir => dir?,
            };
        let names =
            Dir::read_from(&dir)?.map(|entry| Ok(OsString::from_vec(entry?.file_name().to_bytes().into())));
        let mut names = names.collect::<Result<Vec<_>>>()?;
        names.retain(|name| {
            name != "." && name != ".." && !name.as_encoded_bytes().starts_with(TEMPORARY.as_bytes())
        });
        // No name has a NUL, so a key that stands for one which is not UTF-8 can be reported and never used.
        let text = |name: &OsString| {
            name.to_str().map_or_else(|| name.to_string_lossy().replace('\u{fffd}', "\0"), str::to_owned)
        };
        let mut names: Vec<_> = names.into_iter().map(|name| (text(&name), name)).collect();
        names.retain(|(text, _)| request.token.as_ref().is_none_or(|last| text > last));
        let mut next = None;
        if let Some(limit) =
            request.limit.map(|limit| limit.max(1) as usize).filter(|&limit| limit < names.len())
        {
            names.sort();
            names.truncate(limit);
            next = names.last().map(|(text, _)| text.clone());
        }
        for (text, name) in names {
            let found = statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW).and_then(|stat| {
                let slash = if kind(&stat) == FileType::Directory { "/" } else { "" };
                self.describe(dir.as_fd(), &name, &stat, [prefix, &text, slash].concat())
            });
            match found {
                // It went, or stopped being a symlink, while we were reading.
                Err(Errno::NOENT | Errno::INVAL) => {}
                found => found?.into_iter().for_each(&mut add),
            }
        }
        Ok(Page { next, ..page })
    }

    pub(super) fn open(&self, key: &str, expected: &Version) -> Result<File> {
        let file = match self.root.find(key).map_err(missing)?.open(OFlags::RDONLY) {
            Err(Errno::LOOP | Errno::NXIO) => return Err(Errno::STALE),
            file => file?,
        };
        if status::has_bytes_of(&fstat(&file)?, expected) { Ok(file.into()) } else { Err(Errno::STALE) }
    }

    pub(super) fn make_dir(&self, key: &str, posix: &Posix) -> Result<Version> {
        let place = self.root.make_way(key, self.owner(posix))?;
        make_dir(place.dir(), place.name, self.owner(posix))?;
        place.stat()?.filter(|stat| is_kind_of(stat, key)).map(|stat| version(&stat)).ok_or(Errno::STALE)
    }

    /// The file gets its name only once `fill` has written it and it is on the disk.
    pub(super) fn write(
        &self,
        key: &str,
        condition: &Condition,
        posix: &Posix,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<Version> {
        let place = self.root.make_way(key, self.owner(posix))?;
        let old = check(&place, condition)?.filter(|old| kind(old) == FileType::RegularFile);
        let (temporary, flags) = (Temporary::new(place.dir())?, OFlags::WRONLY | OFlags::CLOEXEC);
        let private = Mode::from_raw_mode(0o600);
        // A file without a name leaves nothing behind if we are killed. Not every filesystem has them.
        let (file, has_name) = match openat(place.dir(), ".", flags | OFlags::TMPFILE, private) {
            Ok(file) => (file, false),
            Err(_) => {
                (openat(place.dir(), &temporary.1, flags | OFlags::CREATE | OFlags::EXCL, private)?, true)
            }
        };
        let file = File::from(file);
        fill(&file)?;
        let mode = posix.mode.unwrap_or(old.map_or(0o644, |old| old.st_mode as u16));
        let owner = posix.owner.or(old.map(|old| (old.st_uid, old.st_gid)));
        self.set(file.as_fd(), false, &Posix { mode: Some(mode), owner, ..posix.clone() })?;
        fdatasync(&file)?;

        let turn = self.turn();
        let link = |name| linkat(CWD, path_of(file.as_fd()), place.dir(), name, AtFlags::SYMLINK_FOLLOW);
        match (has_name, condition) {
            (false, Condition::Absent) => link(place.name)?,
            (false, _) => {
                link(&temporary.1).and_then(|()| replace(place.dir(), &temporary.1, &place, condition))?
            }
            (true, _) => replace(place.dir(), &temporary.1, &place, condition)?,
        }
        let written = version(&fstat(&file)?);
        drop(turn);
        sync_names(place.dir()).map(|()| written)
    }

    pub(super) fn symlink(&self, key: &str, target: &OsStr, condition: &Condition) -> Result<Version> {
        let (place, turn) = (self.root.make_way(key, None)?, self.turn());
        let temporary = Temporary::new(place.dir())?;
        let name = if *condition == Condition::Absent { place.name } else { &temporary.1 };
        symlinkat(target, place.dir(), name)?;
        // It goes to whoever has the directory. A symlink's owner grants nothing.
        let parent = fstat(place.dir())?;
        give(place.dir(), name, self.has_owners.then_some((parent.st_uid, parent.st_gid)))?;
        if name != place.name {
            replace(place.dir(), name, &place, condition)?;
        }
        let made = version(&place.stat()?.ok_or(Errno::STALE)?);
        drop(turn);
        sync_names(place.dir()).map(|()| made)
    }

    pub(super) fn rename(
        &self,
        from: &str,
        expected: &Version,
        to: &str,
        condition: &Condition,
    ) -> Result<Version> {
        let (source, turn) = (self.root.find(from).map_err(missing)?, self.turn());
        let stat = source.stat()?.ok_or(Errno::NOENT)?;
        if !status::is(&stat, expected) {
            return Err(Errno::STALE);
        }
        let place = self.root.make_way(to, self.has_owners.then_some((stat.st_uid, stat.st_gid)))?;
        replace(source.dir(), source.name, &place, condition)?;
        let moved = version(&place.stat()?.ok_or(Errno::STALE)?);
        drop(turn);
        sync_names(place.dir())?;
        sync_names(source.dir()).map(|()| moved)
    }

    pub(super) fn delete(&self, key: &str, expected: &Version) -> Result<()> {
        let delete = || {
            let (place, turn) = (self.root.find(key).map_err(missing)?, self.turn());
            let flags = match place.stat()? {
                Some(stat) if key.ends_with('/') && is_kind_of(&stat, key) => AtFlags::REMOVEDIR,
                Some(stat) if is_kind_of(&stat, key) && status::is(&stat, expected) => AtFlags::empty(),
                Some(_) if !key.ends_with('/') => return Err(Errno::STALE),
                _ => return Ok(()),
            };
            unlinkat(place.dir(), place.name, flags)?;
            drop(turn);
            sync_names(place.dir())
        };
        delete().or_else(|errno| if errno == Errno::NOENT { Ok(()) } else { Err(errno) })
    }

    pub(super) fn set_posix(&self, key: &str, expected: &Version, posix: &Posix) -> Result<Version> {
        let (file, _turn): (OwnedFd, _) =
            (self.root.find(key).map_err(missing)?.open(OFlags::PATH)?, self.turn());
        let stat = fstat(&file)?;
        let is_dir = kind(&stat) == FileType::Directory;
        if !(is_dir || kind(&stat) == FileType::RegularFile) || !status::is(&stat, expected) {
            return Err(Errno::STALE);
        }
        self.set(file.as_fd(), is_dir, posix)?;
        Ok(version(&fstat(&file)?))
    }

    fn set(&self, file: BorrowedFd, is_dir: bool, posix: &Posix) -> Result<()> {
        give(file, "".as_ref(), self.owner(posix))?;
        if let Some(mode) = posix.mode {
            // A program must never get to run as someone else on the host.
            let allowed = if is_dir { 0o3777 } else { 0o1777 };
            chmod(path_of(file), Mode::from_raw_mode(u32::from(mode) & allowed))?;
        }
        let Some(time) = posix.modified else { return Ok(()) };
        let last_access = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
        let times = Timestamps { last_access, last_modification: status::timespec(time) };
        utimensat(CWD, path_of(file), &times, AtFlags::empty())
    }

    fn owner(&self, posix: &Posix) -> Option<(u32, u32)> {
        posix.owner.filter(|_| self.has_owners)
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check(place: &Place, condition: &Condition) -> Result<Option<Stat>> {
    let stat = place.stat()?;
    if status::meets(stat.as_ref(), condition) { Ok(stat) } else { Err(Errno::STALE) }
}

fn replace(dir: BorrowedFd, name: &OsStr, place: &Place, condition: &Condition) -> Result<()> {
    if check(place, condition)?.is_none() {
        match renameat_with(dir, name, place.dir(), place.name, RenameFlags::NOREPLACE) {
            // The filesystem lacks the flag.
            Err(Errno::INVAL) => {}
            renamed => return renamed,
        }
    }
    renameat(dir, name, place.dir(), place.name)
}

fn is_kind_of(stat: &Stat, key: &str) -> bool {
    (kind(stat) == FileType::Directory) == (key.is_empty() || key.ends_with('/'))
}

/// What is below something other than a directory is simply not there.
fn missing(errno: Errno) -> Errno {
    if matches!(errno, Errno::NOTDIR | Errno::LOOP) { Errno::NOENT } else { errno }
}

/// A path that leads to this very file, for the calls that take no descriptor.
fn path_of(file: BorrowedFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}
