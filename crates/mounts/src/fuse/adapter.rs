//! FUSE requests as calls to the filesystem. What is not here gets fuser's ENOSYS, after which the
//! kernel stops asking: it keeps locks itself, and says that there are no extended attributes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags,
    RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, FileType, OFlags};
use sandmount_fs::{
    Access, Attr, Directory, Errno, Fs, Ino, MAX_NAME_LEN, New, Owner, Replace, Result, SetAttr,
};

use super::Requests;
use super::answers::{Answers, GENERATION, data, done, written};
use super::convert::{self, MAX_WRITE, errno};
use super::handles::{self, Handles};
use super::root::Root;
use crate::Ids;

/// How many reads ahead, write-backs and releases the kernel may have outstanding.
const MAX_BACKGROUND: u16 = 128;
/// Attributes change only through the kernel or in a lookup, so even `refresh=0` lets it keep them a while.
const MIN_ATTR_LIFE: Duration = Duration::from_secs(1);

pub(super) struct Adapter {
    requests: Arc<Requests>,
    root: Root,
    answers: Answers,
    read_only: bool,
    /// A read-only store has no use for opens, and without them cached files cost no round trip.
    skips_opens: bool,
    handles: Arc<Handles>,
    dirs: Arc<Mutex<HashMap<u64, Arc<Directory>>>>,
    last_dir: AtomicU64,
}

async fn make_empty_file(fs: &Arc<Fs>, dir: Ino, name: &OsStr, mode: u16, owner: Owner) -> Result<Attr> {
    let attr = fs.create(dir, name, New::File, mode, owner).await?;
    fs.release(attr.ino, Access::Write).await;
    Ok(attr)
}

impl Adapter {
    pub(super) fn new(requests: Arc<Requests>, fs: &Fs, root: Root, ids: Ids, name_life: Duration) -> Self {
        let options = fs.options();
        Self {
            requests,
            answers: Answers {
                ids,
                name_life,
                attr_life: if root.is_file() { Duration::ZERO } else { options.refresh.max(MIN_ATTR_LIFE) },
            },
            read_only: options.read_only,
            skips_opens: !fs.needs_opens(),
            root,
            handles: Arc::default(),
            dirs: Arc::default(),
            last_dir: AtomicU64::new(0),
        }
    }

    fn make(
        &self,
        dir: INodeNo,
        name: &OsStr,
        new: New<'static>,
        mode: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let (answers, dir, name, mode) = (self.answers, Ino(dir.0), name.to_owned(), mode as u16);
        self.requests.run(|fs| async move {
            let attr = match new {
                New::File => make_empty_file(&fs, dir, &name, mode, answers.owner(owner)).await,
                _ => fs.create(dir, &name, new, mode, answers.owner(owner)).await,
            };
            answers.made(reply, attr);
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let needed = InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_ATOMIC_O_TRUNC;
        let welcome = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let lacking =
            |flags| io::Error::new(io::ErrorKind::Unsupported, format!("this kernel's FUSE lacks {flags:?}"));
        config.add_capabilities(needed | (welcome & config.capabilities())).map_err(lacking)?;
        self.skips_opens &= config.capabilities().contains(InitFlags::FUSE_NO_OPEN_SUPPORT);
        let can_bypass = config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        self.handles = Arc::new(Handles::new(can_bypass, !self.root.is_file()));
        // These fail only for values that are out of fuser's range.
        let _ = config.set_max_write(MAX_WRITE);
        let _ = config.set_max_background(MAX_BACKGROUND);
        Ok(())
    }

    fn lookup(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (answers, name) = (self.answers, name.to_owned());
        self.requests.run(|fs| async move {
            let found = fs.lookup(Ino(dir.0), &name).await;
            answers
                .entry(reply, found.map(|found| (found.attr.unwrap_or(convert::MISSING), found.valid_for)));
        });
    }

    fn forget(&self, _: &Request, ino: INodeNo, references: u64) {
        self.requests.now(|fs| fs.forget(Ino(ino.0), references));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        let (answers, root) = (self.answers, self.root.clone());
        self.requests.run(|fs| async move {
            answers.attr(reply, root.node(&fs, ino, handle).await.and_then(|ino| fs.attr(ino)));
        });
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let (answers, root) = (self.answers, self.root.clone());
        let set = SetAttr {
            size,
            mode: mode.map(|mode| mode as u16),
            uid: uid.map(|uid| answers.ids.sandbox_uid(uid)),
            gid: gid.map(|gid| answers.ids.sandbox_gid(gid)),
            atime: atime.map(convert::time),
            mtime: mtime.map(convert::time),
        };
        self.requests.run(|fs| async move {
            answers.attr(reply, async { fs.set_attr(root.node(&fs, ino, handle).await?, set).await }.await);
        });
    }

    fn readlink(&self, _: &Request, ino: INodeNo, reply: ReplyData) {
        self.requests.now(|fs| data(reply, fs.read_link(Ino(ino.0)).map(|target| vec![target.into_vec()])));
    }

    fn mknod(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        _rdev: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        match FileType::from_raw_mode(mode) {
            FileType::RegularFile => self.make(dir, name, New::File, mode, owner, reply),
            FileType::Fifo => self.make(dir, name, New::Fifo, mode, owner, reply),
            FileType::Socket => self.make(dir, name, New::Socket, mode, owner, reply),
            _ => reply.error(errno(Errno::PERM)),
        }
    }

    fn mkdir(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        self.make(dir, name, New::Directory, mode, owner, reply);
    }

    fn symlink(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: fuser::Owner,
        reply: ReplyEntry,
    ) {
        let (answers, name, target) = (self.answers, name.to_owned(), target.as_os_str().to_owned());
        self.requests.run(|fs| async move {
            answers.made(
                reply,
                fs.create(Ino(dir.0), &name, New::Symlink(&target), 0o777, answers.owner(owner)).await,
            );
        });
    }

    fn link(&self, _: &Request, ino: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (answers, name) = (self.answers, name.to_owned());
        self.requests
            .run(|fs| async move { answers.made(reply, fs.link(Ino(ino.0), Ino(dir.0), &name).await) });
    }

    fn unlink(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.requests.run(|fs| async move { done(reply, fs.unlink(Ino(dir.0), &name).await) });
    }

    fn rmdir(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        self.requests.run(|fs| async move { done(reply, fs.remove_dir(Ino(dir.0), &name).await) });
    }

    fn rename(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        to_dir: INodeNo,
        to_name: &OsStr,
        flags: RenameFlags,
        _: Option<fuser::Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(errno(Errno::INVAL));
        }
        let replace = if flags.is_empty() { Replace::Allow } else { Replace::Refuse };
        let (name, to_name) = (name.to_owned(), to_name.to_owned());
        self.requests.run(|fs| async move {
            done(reply, fs.rename((Ino(dir.0), &name), (Ino(to_dir.0), &to_name), replace).await);
        });
    }

    fn create(
        &self,
        _: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        owner: fuser::Owner,
        reply: ReplyCreate,
    ) {
        let (answers, name) = (self.answers, name.to_owned());
        let (handles, flags) = (self.handles.clone(), OFlags::from_bits_retain(flags as u32));
        self.requests.run(|fs| async move {
            match fs.create(Ino(dir.0), &name, New::File, mode as u16, answers.owner(owner)).await {
                Ok(attr) => {
                    let ((handle, hints), attr) =
                        (handles.create(attr.ino, flags), convert::attr(&attr, answers.ids));
                    reply.created_with_ttls(
                        &answers.attr_life,
                        &answers.name_life,
                        &attr,
                        GENERATION,
                        handle,
                        hints,
                    );
                    fs.expect_new_file();
                }
                // It has appeared since the kernel looked. This makes it look again, and open what it finds.
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => reply.error(errno(Errno::STALE)),
                Err(error) => reply.error(errno(error)),
            }
        });
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        if self.skips_opens {
            return reply.error(errno(Errno::NOSYS));
        }
        let (handles, root, flags) =
            (self.handles.clone(), self.root.clone(), OFlags::from_bits_retain(flags.0 as u32));
        self.requests.run(|fs| async move {
            let opened = async {
                let ino = root.node(&fs, ino, None).await?;
                let (handle, hints) = handles.open(ino, flags)?;
                let opened = fs.open_file(ino, handles::access(handle), flags.contains(OFlags::TRUNC)).await;
                opened.map(|()| (handle, hints)).inspect_err(|_| handles.release(ino, handle))
            };
            match opened.await {
                Ok((handle, hints)) => reply.opened(handle, hints),
                Err(error) => reply.error(errno(error)),
            }
        });
    }

    fn read(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let ino = self.root.opened(ino, handle);
        self.requests.run(|fs| async move { data(reply, fs.read(ino, offset, len as usize).await) });
    }

    fn write(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let ino = self.root.opened(ino, handle);
        if let Some(result) = self.requests.now(|fs| fs.try_write(ino, offset, bytes)).flatten() {
            return written(reply, bytes.len(), result);
        }
        let bytes = bytes.to_vec();
        self.requests
            .run(|fs| async move { written(reply, bytes.len(), fs.write(ino, offset, &bytes).await) });
    }

    /// Only sets the size: an object has no space to set aside, and no holes.
    fn fallocate(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (ino, end) = (self.root.opened(ino, handle), offset.saturating_add(len));
        match FallocateFlags::from_bits_retain(mode as u32) {
            FallocateFlags::KEEP_SIZE => reply.ok(),
            mode if !mode.is_empty() => reply.error(errno(Errno::OPNOTSUPP)),
            _ => self.requests.run(|fs| async move {
                let result = match fs.attr(ino) {
                    Ok(attr) if attr.size < end => {
                        fs.set_attr(ino, SetAttr { size: Some(end), ..SetAttr::default() }).await
                    }
                    result => result,
                };
                done(reply, result.map(drop));
            }),
        }
    }

    /// This is `close`. The release that follows the last one is not waited for.
    fn flush(&self, _: &Request, ino: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let ino = self.root.opened(ino, handle);
        match handles::access(handle) {
            _ if self.read_only => reply.error(errno(Errno::NOSYS)),
            Access::Read => reply.ok(),
            Access::Write => self.requests.run(|fs| async move { done(reply, fs.close_file(ino).await) }),
        }
    }

    fn release(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        let ino = self.root.opened(ino, handle);
        self.handles.release(ino, handle);
        self.requests.run(|fs| async move {
            fs.release(ino, handles::access(handle)).await;
            reply.ok();
        });
    }

    fn fsync(&self, _: &Request, ino: INodeNo, handle: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        let ino = self.root.opened(ino, handle);
        self.requests.run(|fs| async move { done(reply, fs.sync(ino).await) });
    }

    fn fsyncdir(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        datasync: bool,
        reply: ReplyEmpty,
    ) {
        self.fsync(request, ino, handle, datasync, reply);
    }

    /// Many programs open a directory and never read it, so it is not listed yet.
    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.opened(FileHandle(self.last_dir.fetch_add(1, Ordering::Relaxed)), FopenFlags::empty());
    }

    fn readdirplus(
        &self,
        _: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let (answers, dirs) = (self.answers, self.dirs.clone());
        self.requests.run(|fs| async move {
            let result = async {
                let known = dirs.lock().get(&handle.0).filter(|_| offset > 0).cloned();
                let dir = match known {
                    Some(dir) => dir,
                    None => {
                        let dir = Arc::new(fs.read_dir(Ino(ino.0)).await?);
                        dirs.lock().insert(handle.0, dir.clone());
                        dir
                    }
                };
                fs.entries(&dir, offset as usize, |next, name, attr, life| {
                    let attr = convert::attr(attr, answers.ids);
                    !reply.add_with_ttls(
                        attr.ino,
                        next as u64,
                        name,
                        &answers.attr_life,
                        &life.min(answers.name_life),
                        &attr,
                        GENERATION,
                    )
                })
            };
            match result.await {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(error)),
            }
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.dirs.lock().remove(&handle.0);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u32 = 4096;
        self.requests.now(|fs| {
            let space = fs.space();
            let (total, free) = (space.total / u64::from(BLOCK), space.free / u64::from(BLOCK));
            reply.statfs(total, free, free, total, free, BLOCK, MAX_NAME_LEN as u32, BLOCK);
        });
    }
}
