//! A folder or a file on this machine, as a store.
//!
//! Every path is resolved from a descriptor of the root, and no symlink is ever followed. A file is written
//! beside its place and renamed into it, and never gets a setuid or setgid bit. A name that is made, moved or
//! removed is on the disk when the call returns.

mod disk;
mod place;
mod status;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write as _};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstat, openat2};
use rustix::io::Errno;

use self::disk::Disk;
use self::place::Root;
use crate::meter::Meter;
use crate::{
    Attributes, Body, Capabilities, Condition, Download, Error, ErrorKind, List, Nature, Object, Page, Posix,
    Result, Store, Traffic, Version, Write,
};

/// In bytes, as in Linux.
const MAX_KEY_LEN: usize = 4095;
const CHUNK: u64 = 1 << 20;

pub struct FolderStore {
    disk: Arc<Disk>,
    meter: Meter,
}

/// How long a piece of disk work takes.
#[derive(Clone, Copy)]
enum Pace {
    /// As a rule it is over sooner than another thread could take it.
    Quick,
    Slow,
}

impl FolderStore {
    pub const CAPABILITIES: Capabilities = Capabilities {
        max_key_len: MAX_KEY_LEN,
        max_object_size: i64::MAX as u64,
        conditional_write: false,
        conditional_copy: false,
        conditional_delete: false,
    };

    /// `path` must have no symlinks in it. For root, files have their owners; for anyone else, they have none.
    pub fn folder(path: &Path) -> io::Result<Self> {
        Ok(Self::from_fd(open_dir(path)?, rustix::process::geteuid().is_root()))
    }

    /// A store that has nothing but the file at `path`, under `key`.
    pub fn file(path: &Path, key: &str) -> io::Result<Self> {
        let (dir, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        let root = Root { dir: open_dir(dir)?, only: Some((key.to_owned(), name.to_owned())) };
        Ok(Self::new(root, rustix::process::geteuid().is_root()))
    }

    pub fn from_fd(dir: OwnedFd, has_owners: bool) -> Self {
        Self::new(Root { dir, only: None }, has_owners)
    }

    /// As [`Store::write`], for a file whose bytes are still arriving. It blocks.
    pub fn write_from(&self, key: &str, write: &Write, mut bytes: impl io::Read) -> Result<Version> {
        let posix = write.attributes.posix.clone().unwrap_or_default();
        let fill = |to: &File| {
            let mut to = io::BufWriter::with_capacity(256 << 10, to);
            let copied = io::copy(&mut bytes, &mut to).and_then(|_| to.flush());
            copied.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NODATA))
        };
        self.disk.write(key, &write.condition, &posix, fill).map_err(|errno| error(key, errno))
    }

    fn new(root: Root, has_owners: bool) -> Self {
        Self { disk: Arc::new(Disk::new(root, has_owners)), meter: Meter::default() }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        pace: Pace,
        key: &str,
        work: impl FnOnce(&Disk, &str) -> Result<T, Errno> + Send + 'static,
    ) -> Result<T> {
        self.meter.request();
        let result = match pace {
            Pace::Quick => work(&self.disk, key),
            Pace::Slow => {
                let (disk, key) = (self.disk.clone(), key.to_owned());
                tokio::task::spawn_blocking(move || work(&disk, &key)).await.unwrap_or(Err(Errno::CANCELED))
            }
        };
        result.map_err(|errno| error(key, errno))
    }
}

fn open_dir(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map_err(|errno| match errno {
        Errno::LOOP => io::Error::new(
            io::ErrorKind::PermissionDenied,
            "a link has taken the place of the source or a parent",
        ),
        errno => errno.into(),
    })
}

fn error(key: &str, errno: Errno) -> Error {
    let kind = match errno {
        Errno::NOENT => return Error::not_found(key),
        Errno::STALE | Errno::EXIST | Errno::NOTEMPTY | Errno::NOTDIR | Errno::ISDIR | Errno::LOOP => {
            return Error::changed(key);
        }
        Errno::NODATA => return Error::unreadable_body(io::ErrorKind::UnexpectedEof.into()),
        Errno::ACCESS | Errno::PERM | Errno::ROFS => ErrorKind::Denied,
        Errno::NOSPC | Errno::DQUOT => ErrorKind::Full,
        Errno::NAMETOOLONG | Errno::FBIG => ErrorKind::TooLarge,
        Errno::XDEV | Errno::INVAL | Errno::OPNOTSUPP => ErrorKind::Unsupported,
        _ => ErrorKind::Other,
    };
    Error::new(kind, io::Error::from(errno).to_string())
}

/// ENODATA if the file ends too soon.
fn read_chunk(file: &File, range: Range<u64>) -> Result<Bytes, Errno> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::NODATA))?;
    Ok(bytes.into())
}

fn chunks(range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(CHUNK as usize).map(move |start| start..range.end.min(start + CHUNK))
}

fn append(mut file: &File, bytes: &[u8]) -> Result<(), Errno> {
    file.write_all(bytes).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

fn copy(from: &File, size: u64, to: &File) -> Result<(), Errno> {
    chunks(0..size).try_for_each(|range| append(to, &read_chunk(from, range)?))
}

fn check_unchanged(file: &File, version: &Version) -> Result<(), Errno> {
    if status::has_bytes_of(&fstat(file)?, version) { Ok(()) } else { Err(Errno::STALE) }
}

#[async_trait]
impl Store for FolderStore {
    fn capabilities(&self) -> Capabilities {
        Self::CAPABILITIES
    }

    fn nature(&self) -> Nature {
        Nature { posix: true, local: true, ..Nature::FOLDERS }
    }

    fn traffic(&self) -> Traffic {
        self.meter.traffic()
    }

    async fn list(&self, request: &List) -> Result<Page> {
        let asked = request.clone();
        self.on_disk(Pace::Quick, &request.prefix, move |disk, _| disk.list(&asked)).await
    }

    async fn stat(&self, key: &str) -> Result<(Object, Attributes)> {
        let (object, posix) = self.on_disk(Pace::Quick, key, Disk::stat).await?;
        Ok((object, Attributes { posix: Some(posix), ..Attributes::default() }))
    }

    async fn read(&self, key: &str, version: &Version, range: Range<u64>) -> Result<Download> {
        let (expected, version) = (version.clone(), version.clone());
        let file = self.on_disk(Pace::Quick, key, move |disk, key| disk.open(key, &expected)).await?;
        self.meter.read(range.end.saturating_sub(range.start));
        let key = key.to_owned();
        let bytes = chunks(range).map(move |range| {
            let bytes = read_chunk(&file, range);
            // Someone may be writing to it in place.
            check_unchanged(&file, &version).and(bytes).map_err(|errno| error(&key, errno))
        });
        Ok(Download { attributes: Attributes::default(), bytes: stream::iter(bytes).boxed() })
    }

    async fn write(&self, key: &str, body: Body, write: &Write) -> Result<Version> {
        let (condition, posix) =
            (write.condition.clone(), write.attributes.posix.clone().unwrap_or_default());
        self.meter.wrote(body.size());
        self.on_disk(Pace::Slow, key, move |disk, key| match body {
            _ if key.ends_with('/') => disk.make_dir(key, &posix),
            Body::Bytes(bytes) => disk.write(key, &condition, &posix, |to| append(to, &bytes)),
            Body::File { file, size } => disk.write(key, &condition, &posix, |to| copy(&file, size, to)),
        })
        .await
    }

    async fn copy(&self, from: &Object, to: &str, write: &Write) -> Result<Version> {
        let (condition, posix) =
            (write.condition.clone(), write.attributes.posix.clone().unwrap_or_default());
        let Object { key, version, size, .. } = from.clone();
        self.on_disk(Pace::Slow, to, move |disk, to| {
            let file = disk.open(&key, &version)?;
            disk.write(to, &condition, &posix, |to| {
                let copied = copy(&file, size, to);
                check_unchanged(&file, &version).and(copied)
            })
        })
        .await
    }

    async fn delete(&self, key: &str, version: &Version) -> Result<()> {
        let version = version.clone();
        self.on_disk(Pace::Slow, key, move |disk, key| disk.delete(key, &version)).await
    }

    async fn abort_parts(&self, _key: &str, _token: &str) -> Result<()> {
        Ok(())
    }

    async fn rename(
        &self,
        from: &str,
        version: &Version,
        to: &str,
        condition: &Condition,
    ) -> Result<Version> {
        let (version, to, condition) = (version.clone(), to.to_owned(), condition.clone());
        self.on_disk(Pace::Slow, from, move |disk, from| disk.rename(from, &version, &to, &condition)).await
    }

    async fn set_posix(&self, key: &str, version: &Version, posix: &Posix) -> Result<Version> {
        let (version, posix) = (version.clone(), posix.clone());
        self.on_disk(Pace::Quick, key, move |disk, key| disk.set_posix(key, &version, &posix)).await
    }

    async fn symlink(&self, key: &str, target: &OsStr, condition: &Condition) -> Result<Version> {
        let (target, condition) = (target.to_owned(), condition.clone());
        self.on_disk(Pace::Slow, key, move |disk, key| disk.symlink(key, &target, &condition)).await
    }
}
