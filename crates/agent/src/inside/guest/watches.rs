//! Watches folders with inotify. Changes wait in a bounded queue, and losing one is an error.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::{fs, io};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use sandmount_spec::text::within_limit;
use sandmount_spec::{Context, Error, ErrorKind, Result};
use tokio::net::unix::pipe::Receiver;
use tokio::task::AbortHandle;

use super::{entries, lock};
use crate::Channel;
use crate::guest::{Change, ChangeKind, Watch};
use crate::inside::blocking;
use crate::inside::users::Names;

/// Each takes one of the inotify instances that the host gives a user for all its sandboxes.
const MAX_GATHERING: usize = 32;
const MAX_QUEUED: usize = 16_384;
/// The most changes in one message.
const BATCH: usize = 1024;

const KINDS: [(ReadFlags, ChangeKind); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), ChangeKind::Created),
    (ReadFlags::MODIFY, ChangeKind::Written),
    (ReadFlags::DELETE, ChangeKind::Removed),
    (ReadFlags::MOVED_FROM, ChangeKind::Renamed),
    (ReadFlags::ATTRIB, ChangeKind::Attributes),
];

/// The watches that gather changes with no caller.
#[derive(Default)]
pub(super) struct Watches(Mutex<HashMap<u64, (Arc<Watcher>, AbortHandle)>>);

impl Watches {
    pub(super) async fn gather(&self, watch: Watch) -> Result<u64> {
        within_limit("watchers", lock(&self.0).len() + 1, MAX_GATHERING)?;
        let watcher = Watcher::new(watch).await?;
        let gatherer = watcher.clone();
        let task = tokio::spawn(async move { while gatherer.wait_and_read().await.is_ok() {} });
        // An id from before a hibernation must not name another watch after it.
        let id = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        lock(&self.0).insert(id, (watcher, task.abort_handle()));
        Ok(id)
    }

    /// It includes every change that was made before the call, as far as one message holds them.
    pub(super) async fn take(&self, id: u64) -> Result<Vec<Change>> {
        let watcher = lock(&self.0).get(&id).ok_or_else(no_such_watcher)?.0.clone();
        watcher.take().await
    }

    pub(super) fn stop(&self, id: u64) -> Result<()> {
        lock(&self.0).remove(&id).map(|(_, task)| task.abort()).ok_or_else(no_such_watcher)
    }
}

fn no_such_watcher() -> Error {
    Error::new(ErrorKind::NotFound, "there is no such watcher")
}

pub(super) async fn stream(watch: Watch, channel: Channel) -> Result<()> {
    let Channel { mut reader, mut writer } = channel;
    let watcher = Watcher::new(watch).await;
    writer.send(&watcher.as_ref().map(drop)).await?;
    let watcher = watcher?;
    let forward = async {
        loop {
            match watcher.take().await {
                Ok(changes) if changes.is_empty() => watcher.wait().await?,
                changes => {
                    writer.send(&changes).await?;
                    changes?;
                }
            }
        }
    };
    tokio::select! {
        result = forward => result,
        () = reader.closed() => Ok(()),
    }
}

struct Watcher {
    /// An inotify descriptor polls as a pipe does.
    readiness: Receiver,
    /// It is locked only on threads that may block.
    state: Mutex<State>,
}

impl Watcher {
    async fn new(watch: Watch) -> Result<Arc<Self>> {
        let context = format!("cannot watch {}", watch.folder.display());
        let state = blocking(move || State::new(watch)).await.context(context)?;
        let readiness = Receiver::from_owned_fd_unchecked(state.inotify.try_clone()?)?;
        Ok(Arc::new(Self { readiness, state: Mutex::new(state) }))
    }

    /// Waits until there may be events. Whoever calls it must then read them all.
    async fn wait(&self) -> Result<()> {
        self.readiness.readable().await?;
        let _ = self.readiness.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        Ok(())
    }

    async fn wait_and_read(self: &Arc<Self>) -> Result<()> {
        self.wait().await?;
        let watcher = self.clone();
        blocking(move || lock(&watcher.state).read()).await
    }

    /// A failure is told after the changes that came before it.
    async fn take(self: &Arc<Self>) -> Result<Vec<Change>> {
        let watcher = self.clone();
        blocking(move || {
            let mut state = lock(&watcher.state);
            let read = state.read();
            let count = state.queue.len().min(BATCH);
            if count == 0 {
                read?;
            }
            Ok(state.queue.drain(..count).collect())
        })
        .await
    }
}

struct State {
    watch: Watch,
    inotify: OwnedFd,
    /// The path of each watched folder, below the top one.
    folders: HashMap<i32, PathBuf>,
    queue: Vec<Change>,
    failure: Option<Error>,
}

impl State {
    fn new(watch: Watch) -> Result<Self> {
        if !fs::metadata(&watch.folder)?.is_dir() {
            return Err(io::Error::from(Errno::NOTDIR).into());
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(explain)?;
        let mut state = Self { watch, inotify, folders: HashMap::new(), queue: Vec::new(), failure: None };
        state.add(Path::new(""), |_| {})?;
        Ok(state)
    }

    /// Watches a folder, and for a recursive watch all below it, each before it is listed.
    fn add(&mut self, top: &Path, mut on_content: impl FnMut(PathBuf)) -> Result<()> {
        let events = KINDS.iter().fold(0, |all, (flags, _)| all | flags.bits());
        let flags = WatchFlags::from_bits_retain(events) | WatchFlags::ONLYDIR;
        let mut pending = vec![top.to_owned()];
        while let Some(folder) = pending.pop() {
            let path = self.watch.folder.join(&folder);
            let id = match inotify::add_watch(&self.inotify, &path, flags) {
                // It has gone again.
                Err(Errno::NOENT | Errno::NOTDIR) if folder != Path::new("") => continue,
                added => added.map_err(explain)?,
            };
            let entries = self.watch.recursive.then(|| fs::read_dir(path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let below = folder.join(entry.file_name());
                pending.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then(|| below.clone()));
                on_content(below);
            }
            self.folders.insert(id, folder);
        }
        Ok(())
    }

    /// Queues all that the kernel has. After one failure it only repeats that.
    fn read(&mut self) -> Result<()> {
        if self.failure.is_none() {
            self.failure = self.read_events().err();
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn read_events(&mut self) -> Result<()> {
        let mut events = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 8 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // The workload can make them for ever. Past this many, the queue overflows anyway.
        while events.len() <= MAX_QUEUED {
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event.map_err(explain)?,
            };
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
            events.push((event.wd(), event.events(), name));
        }
        let names = LazyLock::new(Names::load);
        for (id, flags, name) in events {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(overflow());
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&id);
            }
            // One without a name is about a watched folder itself, which its parent reports too.
            let Some(path) = self.folders.get(&id).zip(name).map(|(folder, name)| folder.join(name)) else {
                continue;
            };
            let Some(&(_, kind)) = KINDS.iter().find(|(own, _)| own.intersects(flags)) else { continue };
            self.push(&path, kind, &names)?;
            match kind {
                _ if !(self.watch.recursive && flags.contains(ReadFlags::ISDIR)) => {}
                ChangeKind::Created => {
                    // What was put in a new folder before it was watched made no event.
                    let mut missed = Vec::new();
                    self.add(&path, |path| missed.extend(flags.contains(ReadFlags::CREATE).then_some(path)))?;
                    missed.iter().try_for_each(|path| self.push(path, kind, &names))?;
                }
                ChangeKind::Renamed => {
                    for (id, _) in self.folders.extract_if(|_, folder| folder.starts_with(&path)) {
                        // It fails only if the folder has been deleted since.
                        let _ = inotify::remove_watch(&self.inotify, id);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn push(
        &mut self,
        path: &Path,
        kind: ChangeKind,
        names: &LazyLock<Names, impl FnOnce() -> Names>,
    ) -> Result<()> {
        if self.queue.len() >= MAX_QUEUED {
            return Err(overflow());
        }
        let full = self.watch.folder.join(path);
        let is_there = self.watch.with_entries && !matches!(kind, ChangeKind::Removed | ChangeKind::Renamed);
        let metadata = is_there.then(|| fs::symlink_metadata(&full).ok()).flatten();
        let entry = metadata.map(|metadata| entries::entry(&full, &metadata, names));
        self.queue.push(Change { path: path.to_string_lossy().into_owned(), kind, entry });
        Ok(())
    }
}

fn overflow() -> Error {
    Error::new(ErrorKind::Limit, format!("over {MAX_QUEUED} changes were waiting, so the watch has ended"))
        .with_hint("take them more often, or watch less")
}

fn explain(errno: Errno) -> Error {
    let limit = |what: &str| {
        Error::new(ErrorKind::Limit, format!("the host allows no more inotify {what}"))
            .with_hint(format!("raise the sysctl fs.inotify.max_user_{what}"))
    };
    match errno {
        Errno::MFILE => limit("instances"),
        Errno::NOSPC => limit("watches"),
        _ => io::Error::from(errno).into(),
    }
}
