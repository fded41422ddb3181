//! A sandbox's folder, and the lease on it.
//!
//! The lease is a lock on the folder. A running sandbox's supervisor holds it for life, and others ask the
//! supervisor. Otherwise whoever wants to change the sandbox takes it. The kernel frees it when its holder
//! dies, so status is observed rather than remembered. A folder with no record is only debris.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandmount_providers::images::Images;
use sandmount_providers::{PROVIDERS, stored, tree};
use sandmount_spec::{Context, Error, ErrorKind, Name, Result};
use tokio::net::{UnixListener, UnixStream};

use super::{Home, Record};

const RECORD: &str = "record.json";
const SOCKET: &str = "supervisor.sock";

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub(crate) name: Name,
    path: PathBuf,
    /// Where its home keeps images.
    images: PathBuf,
}

pub(crate) enum Reach {
    /// A connection to its supervisor, which may be about to end.
    Online(UnixStream),
    Offline(Lease),
}

impl Folder {
    pub(crate) fn new(home: &Home, name: Name) -> Self {
        Self { path: home.sandboxes().join(name.as_str()), images: home.images(), name }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The mount server's journals and spools.
    pub(crate) fn mounts(&self) -> PathBuf {
        self.path.join("mounts")
    }

    /// What the sandbox sees in place of `.git`, when it works in the host's own working tree.
    pub(crate) fn git(&self) -> PathBuf {
        self.path.join("git")
    }

    pub(crate) fn processes(&self) -> PathBuf {
        self.path.join("processes")
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.path.join("supervisor.log")
    }

    pub(crate) fn record(&self) -> Result<Option<Record>> {
        let mut record = stored::load::<Record>(&self.path.join(RECORD))?;
        if let Some(record) = &mut record {
            // The home may have been moved since this was saved.
            Images::new(self.images.clone()).relocate(&mut record.image);
        }
        Ok(record)
    }

    pub(crate) fn not_found(&self) -> Error {
        Error::new(ErrorKind::NotFound, format!("there is no sandbox named {}", self.name))
            .with_hint("`sandmount ls` lists the sandboxes")
    }

    /// Waits out any transition, and reaches the sandbox. With `create`, it need not exist.
    pub(crate) async fn reach(&self, create: bool) -> Result<Reach> {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Some(reach) = self.try_reach(create).await? {
                return Ok(reach);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(16));
        }
    }

    /// Waits for a supervisor that has just hung up to let go of the lease too, which the kernel may do later.
    /// Until then the sandbox would seem to be starting.
    pub(crate) async fn settle(&self) {
        // By then it is someone else's, who may keep it for long.
        const PATIENCE: Duration = Duration::from_secs(2);
        let _ = tokio::time::timeout(PATIENCE, self.reach(false)).await;
    }

    /// `None` while someone else is starting, stopping or changing it.
    pub(crate) async fn try_reach(&self, create: bool) -> Result<Option<Reach>> {
        let is_new = create && self.make()?;
        if !is_new && let Ok(connection) = self.connect().await {
            return Ok(Some(Reach::Online(connection)));
        }
        let lock = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && create => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(self.not_found()),
            lock => lock.with_context(|| format!("cannot open {}", self.path.display()))?,
        };
        match lock.try_lock() {
            // A folder that its last holder removed can still be locked, to no purpose.
            Ok(()) if !self.is(&lock) => Ok(None),
            Ok(()) => Ok(Some(Reach::Offline(Lease { folder: self.clone(), lock }))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", self.path.display()))
            }
        }
    }

    fn is(&self, open: &File) -> bool {
        let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|metadata| metadata.ino());
        inode(open.metadata()) == inode(fs::metadata(&self.path))
    }

    fn make(&self) -> Result<bool> {
        match DirBuilder::new().mode(0o700).create(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true).with_context(|| format!("cannot make {}", self.path.display())),
        }
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        match UnixStream::connect(self.path.join(SOCKET)).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let folder = File::open(&self.path)?;
                UnixStream::connect(short_socket_path(&folder)).await
            }
            connection => connection,
        }
    }
}

/// A socket's path can have only 108 bytes.
fn short_socket_path(folder: &File) -> PathBuf {
    Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(SOCKET)
}

/// The sole right to change a sandbox.
pub(crate) struct Lease {
    pub(crate) folder: Folder,
    lock: File,
}

impl Lease {
    /// The lease that another process passed on.
    pub(crate) fn inherit(folder: Folder, lock: OwnedFd) -> Self {
        Self { folder, lock: lock.into() }
    }

    pub(crate) fn save(&self, record: &Record) -> Result<()> {
        stored::save(&self.folder.path.join(RECORD), record, record.is_precious())
    }

    /// Most starts and stops change nothing, and are the quicker for not writing.
    pub(crate) fn save_if_changed(&self, record: &Record) -> Result<()> {
        let json = |record: &Record| serde_json::to_vec(record).ok();
        let is_saved = self.folder.record().is_ok_and(|saved| saved.as_ref().and_then(json) == json(record));
        if is_saved { Ok(()) } else { self.save(record) }
    }

    pub(crate) fn listen(&self) -> Result<UnixListener> {
        self.stop_listening();
        UnixListener::bind(short_socket_path(&self.lock)).context("cannot make the supervisor's socket")
    }

    pub(crate) fn stop_listening(&self) {
        // Usually it is not there.
        let _ = fs::remove_file(self.folder.path.join(SOCKET));
    }

    /// Whether the last supervisor ended without tidying up: it was killed, or the host went down.
    pub(crate) fn was_abandoned(&self) -> bool {
        self.folder.path.join(SOCKET).exists()
    }

    pub(crate) fn is_empty(&self) -> bool {
        fs::read_dir(&self.folder.path).is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Writes everything that the sandbox has on this filesystem to the disk.
    pub(crate) fn sync(&self) -> Result<()> {
        rustix::fs::syncfs(&self.lock).map_err(io::Error::from).context("cannot sync the sandbox's files")
    }

    /// Removes the sandbox. Once its provider has let go, every step is tried even when one fails. It blocks.
    pub(crate) fn destroy(&self, record: Option<&Record>) -> Result<()> {
        // If ours is gone already, a folder of that name is someone else's.
        if !self.folder.is(&self.lock) {
            return Ok(());
        }
        // A first start that was cut short has no record to say whose it was.
        let own = record.and_then(|record| record.provider().ok());
        let providers = if own.is_some() { own.as_slice() } else { PROVIDERS };
        providers.iter().try_for_each(|provider| provider.remove(self.folder.path()))?;
        let released = providers.iter().try_for_each(|provider| provider.release(self.folder.path()));
        // Once the record is gone, so is the sandbox, wherever the rest is interrupted.
        let _ = fs::remove_file(self.folder.path.join(RECORD));
        released.and(tree::remove(&self.folder.path))
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn lease(folder: &Folder) -> Option<Lease> {
        match folder.try_reach(true).await.unwrap()? {
            Reach::Offline(lease) => Some(lease),
            Reach::Online(_) => None,
        }
    }

    #[tokio::test]
    async fn a_lease_is_exclusive_and_does_not_reach_its_names_next_owner() {
        let state = tempfile::tempdir().unwrap();
        let folder = Folder::new(&Home::at(state.path()).unwrap(), "s".parse().unwrap());
        let first = lease(&folder).await.unwrap();
        assert!(lease(&folder).await.is_none());
        first.destroy(None).unwrap();
        let _second = lease(&folder).await.unwrap();
        first.destroy(None).unwrap();
        assert!(folder.path().exists());
    }
}
