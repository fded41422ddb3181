//! Copies a tree exactly, as an overlay's upper folder needs.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use sandmount_spec::{Context, Result};

use super::Attributes;
use super::cursor::{self, Cursor, FOLDER};
use super::remove::{remove, remove_in};

/// Copies the folder `from` to the new path `to`, and returns the bytes that its files take.
///
/// Modes, owners, times, extended attributes, hard links, holes and whiteouts are kept. Nothing is
/// synced. On failure, nothing is left at `to`.
pub fn copy(from: &Path, to: &Path) -> Result<u64> {
    let failed = || format!("cannot copy {} to {}", from.display(), to.display());
    std::fs::DirBuilder::new().mode(0o700).create(to).with_context(failed)?;
    copy_contents(from, to).inspect_err(|_| drop(remove(to))).with_context(failed)
}

fn copy_contents(from: &Path, to: &Path) -> io::Result<u64> {
    let target = fs::open(to, FOLDER, Mode::empty())?;
    let links = Links::new(&target)?;
    let as_root = rustix::process::geteuid().is_root();
    let (source, top) = {
        let stat = fs::lstat(from)?;
        let unlocked = needs_unlocking(&stat, as_root);
        if let Some(mode) = unlocked {
            fs::chmod(from, mode)?;
        }
        let source = fs::open(from, FOLDER, Mode::empty())?;
        let top = Level::read(&source, &stat, as_root)?;
        (source, top)
    };
    let (source, target) = (Cursor::new(source), Cursor::new(target));
    let mut copier = Copier { source, target, levels: vec![top], links, as_root, bytes: 0 };
    let result = copier.run();
    // After a failure, the source's folders still get their modes back.
    while copier.levels.len() > 1 && copier.leave().is_ok() {}
    let Copier { source, target, levels, links, bytes, .. } = copier;
    let finished = match &levels[..] {
        [top] => links.remove(&target).and(top.finish(source, target)),
        _ => Ok(()),
    };
    result.and(finished).map(|()| bytes)
}

struct Copier {
    source: Cursor,
    target: Cursor,
    levels: Vec<Level>,
    links: Links,
    as_root: bool,
    bytes: u64,
}

/// A folder that is being copied.
struct Level {
    left: Vec<(CString, FileType)>,
    attributes: Attributes,
    unlocked: bool,
}

impl Level {
    fn read(folder: &OwnedFd, stat: &Stat, as_root: bool) -> io::Result<Self> {
        Ok(Self {
            left: cursor::list(folder)?,
            attributes: Attributes::of(stat, as_root).with_xattrs_of(folder)?,
            unlocked: needs_unlocking(stat, as_root).is_some(),
        })
    }

    fn finish(&self, source: impl AsFd, target: impl AsFd) -> io::Result<()> {
        if self.unlocked {
            fs::fchmod(source, self.attributes.mode)?;
        }
        self.attributes.apply(target)
    }
}

impl Copier {
    fn run(&mut self) -> io::Result<()> {
        loop {
            match self.levels.last_mut().and_then(|level| level.left.pop()) {
                Some((name, _)) => match fs::statat(&self.source, &name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => {}
                    stat => self.entry(&name, &stat?)?,
                },
                None if self.levels.len() > 1 => self.leave()?,
                None => return Ok(()),
            }
        }
    }

    fn leave(&mut self) -> io::Result<()> {
        let (source, target) = (self.source.ascend()?, self.target.ascend()?);
        self.levels.pop().map_or(Ok(()), |level| level.finish(source, target))
    }

    fn entry(&mut self, name: &CStr, stat: &Stat) -> io::Result<()> {
        let kind = FileType::from_raw_mode(stat.st_mode);
        if kind == FileType::Directory {
            fs::mkdirat(&self.target, name, Mode::RWXU)?;
            let target = cursor::open(&self.target, name, FOLDER)?;
            let source = self.open(name, stat, FOLDER)?;
            let level = Level::read(&source, stat, self.as_root)?;
            self.source.descend(source)?;
            self.levels.push(level);
            return self.target.descend(target);
        }
        if self.links.reuse(stat, &self.target, name)? {
            return Ok(());
        }
        let attributes = Attributes::of(stat, self.as_root);
        match kind {
            FileType::RegularFile => self.file(name, stat, attributes)?,
            FileType::Symlink => {
                fs::symlinkat(fs::readlinkat(&self.source, name, Vec::new())?, &self.target, name)?;
                attributes.apply_at(&self.target, name)?;
            }
            _ => {
                fs::mknodat(&self.target, name, kind, Mode::empty(), stat.st_rdev)?;
                attributes.apply_at(&self.target, name)?;
                fs::chmodat(&self.target, name, attributes.mode, AtFlags::empty())?;
            }
        }
        self.links.remember(stat, &self.target, name)
    }

    fn file(&mut self, name: &CStr, stat: &Stat, attributes: Attributes) -> io::Result<()> {
        // Should it have become a pipe meanwhile, opening it must not wait for a writer.
        let source = File::from(self.open(name, stat, OFlags::RDONLY | OFlags::NONBLOCK)?);
        let mode = attributes.mode;
        let attributes = attributes.with_xattrs_of(&source);
        if needs_unlocking(stat, self.as_root).is_some() {
            fs::fchmod(&source, mode)?;
        }
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let target = File::from(fs::openat(&self.target, name, flags, Mode::RUSR | Mode::WUSR)?);
        let size = stat.st_size as u64;
        if size > 0 && fs::ioctl_ficlone(&target, &source).is_err() {
            copy_data(&source, &target, size)?;
        }
        self.bytes += size.min(stat.st_blocks as u64 * 512);
        attributes?.apply(&target)
    }

    /// Opens an entry of the source, with its mode changed if it must be.
    fn open(&self, name: &CStr, stat: &Stat, flags: OFlags) -> io::Result<OwnedFd> {
        if let Some(mode) = needs_unlocking(stat, self.as_root) {
            cursor::change_mode(&self.source, name, mode)?;
        }
        Ok(cursor::open(&self.source, name, flags)?)
    }
}

/// The mode that lets the user read an entry of their own, if its present one does not.
fn needs_unlocking(stat: &Stat, as_root: bool) -> Option<Mode> {
    let is_folder = FileType::from_raw_mode(stat.st_mode) == FileType::Directory;
    let needed = if is_folder { Mode::RUSR | Mode::XUSR } else { Mode::RUSR };
    let mode = Mode::from_raw_mode(stat.st_mode);
    (!as_root && !mode.contains(needed)).then_some(mode | needed)
}

/// Copies the parts of a file that hold data, so that its holes stay holes.
fn copy_data(mut source: &File, mut target: &File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match fs::seek(source, fs::SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        end = fs::seek(source, fs::SeekFrom::Hole(start))?;
        source.seek(SeekFrom::Start(start))?;
        target.seek(SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), &mut target)?;
    }
    target.set_len(size)
}

/// Copies that more names will link to. Each has a name in a temporary folder, since the path to
/// its first name may be too long to use.
struct Links {
    folder: OwnedFd,
    name: CString,
    /// By that name, how many more are yet to come.
    awaited: HashMap<String, usize>,
}

impl Links {
    fn new(target: &OwnedFd) -> io::Result<Self> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let name = CString::new(format!(".links-{:x}", u128::from_ne_bytes(random)))?;
        fs::mkdirat(target, &name, Mode::RWXU)?;
        Ok(Self { folder: cursor::open(target, &name, FOLDER)?, name, awaited: HashMap::new() })
    }

    /// One mount can repeat an inode's number, as Btrfs does in each subvolume.
    fn key(stat: &Stat) -> String {
        format!("{}-{}", stat.st_dev, stat.st_ino)
    }

    fn remember(&mut self, stat: &Stat, folder: impl AsFd, name: &CStr) -> io::Result<()> {
        if stat.st_nlink > 1 {
            let key = Self::key(stat);
            fs::linkat(folder, name, &self.folder, key.as_str(), AtFlags::empty())?;
            self.awaited.insert(key, stat.st_nlink as usize - 1);
        }
        Ok(())
    }

    /// Makes `name` a link to an earlier copy, if there is one.
    fn reuse(&mut self, stat: &Stat, folder: impl AsFd, name: &CStr) -> io::Result<bool> {
        let key = Self::key(stat);
        match self.awaited.remove(&key) {
            None => return Ok(false),
            // One more link could pass the filesystem's limit, which an overlay's whiteouts reach.
            Some(1) => fs::renameat(&self.folder, key.as_str(), folder, name)?,
            Some(awaited) => {
                fs::linkat(&self.folder, key.as_str(), folder, name, AtFlags::empty())?;
                self.awaited.insert(key, awaited - 1);
            }
        }
        Ok(true)
    }

    fn remove(self, target: impl AsFd) -> io::Result<()> {
        remove_in(target.as_fd().try_clone_to_owned()?, self.name)
    }
}
