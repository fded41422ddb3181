//! A connection to the kernel.
//!
//! One thread reads the requests, so they start in the kernel's order: a file's release is seen before
//! the rename that follows its close. A request that can be answered at once is answered on that
//! thread, and any other moves to the runtime at its first wait.
//!
//! Only a flush or a review tells the kernel to drop a name or a page. Otherwise names expire, and another
//! version of a file is another inode. Such a message waits for locks that the workload holds while it waits
//! for us, and a server that was killed in that state could never exit.

mod adapter;
mod answers;
mod convert;
mod handles;
mod root;

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{self, Waker};
use std::thread;
use std::time::Duration;

use fuser::{INodeNo, Notifier, Session, SessionACL};
use parking_lot::Mutex;
use sandmount_fs::{Fs, Ino, Stale};
use sandmount_spec::{Context, Error, ErrorKind, Result};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::adapter::Adapter;
use self::root::Root;
use crate::Ids;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// For each file.
const WRITE_BACK_TIME: Duration = Duration::from_secs(120);

pub(crate) struct Connection {
    requests: Arc<Requests>,
    notifier: Notifier,
    /// The mount is one file, and the kernel has one inode for all its versions.
    is_file: bool,
}

/// Runs requests until the connection ends. A request that is dropped answers EIO.
struct Requests {
    fs: Mutex<Option<Arc<Fs>>>,
    runtime: Handle,
    waiting: TaskTracker,
    ended: CancellationToken,
}

impl Connection {
    pub(crate) async fn start(
        fs: Arc<Fs>,
        file: Option<String>,
        device: OwnedFd,
        ids: Ids,
        name_life: Duration,
    ) -> Result<Self> {
        let is_file = file.is_some();
        let requests = Arc::new(Requests {
            fs: Mutex::new(Some(fs.clone())),
            runtime: Handle::current(),
            waiting: TaskTracker::new(),
            ended: CancellationToken::new(),
        });
        let adapter = Adapter::new(requests.clone(), &fs, Root::new(file), ids, name_life);
        let (started, notifier) = oneshot::channel();
        // The thread ends, and closes the device, when the kernel lets go of the mount.
        let serve = move || match Session::from_fd(adapter, device, SessionACL::All, fuser::Config::default())
        {
            Ok(session) => {
                widen_read_ahead(session.as_fd());
                let _ = started.send(Ok(session.notifier())).map(|()| session.run());
            }
            Err(error) => _ = started.send(Err(error)),
        };
        thread::Builder::new().name("fuse".into()).spawn(serve).context("cannot start the FUSE thread")?;
        let Ok(Ok(notifier)) = timeout(HANDSHAKE_TIME, notifier).await else {
            requests.end();
            return Err(Error::new(ErrorKind::Timeout, "the kernel did not start the FUSE connection"));
        };
        Ok(Self { requests, is_file, notifier: notifier.context("cannot start the FUSE connection")? })
    }

    /// Has the kernel send us what was written to these files through mappings.
    ///
    /// Dropping their pages is the only way to ask.
    pub(crate) async fn write_back(&self, files: Vec<Ino>) -> Result<()> {
        for file in files {
            let (notifier, file) = (self.notifier.clone(), if self.is_file { Ino::ROOT } else { file });
            // It fails if the kernel no longer has the file, or the mount, and then it has no pages either.
            let done = tokio::task::spawn_blocking(move || _ = notifier.inval_inode(INodeNo(file.0), 0, 0));
            if timeout(WRITE_BACK_TIME, done).await.is_err() {
                return Err(Error::new(ErrorKind::Timeout, "the kernel did not write back a mapped file"));
            }
        }
        Ok(())
    }

    /// The filesystem must be answering, since the workload may hold a lock that this needs.
    pub(crate) async fn drop_cached(&self, stale: Stale) {
        const PATIENCE: Duration = Duration::from_secs(60);

        let notifier = self.notifier.clone();
        // Each fails if the kernel no longer has the mount, and whatever is missed expires soon.
        let done = tokio::task::spawn_blocking(move || {
            stale
                .names
                .iter()
                .for_each(|(dir, name)| _ = notifier.inval_entry(INodeNo(dir.0), name.as_ref()));
            stale.nodes.iter().for_each(|node| _ = notifier.inval_inode(INodeNo(node.0), -1, 0));
        });
        let _ = timeout(PATIENCE, done).await;
    }

    pub(crate) async fn end(&self) {
        self.requests.end();
        self.requests.waiting.wait().await;
    }
}

/// Has the kernel read 1 MiB at a time rather than 128 KiB, which FUSE itself cannot ask for. It takes root,
/// and Linux 6.16 to name the connection. Without it large reads just take more round trips.
fn widen_read_ahead(device: BorrowedFd) -> Option<()> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", device.as_raw_fd())).ok()?;
    let minor: u32 =
        info.lines().find_map(|line| line.strip_prefix("fuse_connection:"))?.trim().parse().ok()?;
    fs::write(format!("/sys/class/bdi/0:{minor}/read_ahead_kb"), "1024").ok()
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.requests.end();
    }
}

impl Requests {
    /// For a request that never waits.
    fn now<T>(&self, request: impl FnOnce(&Arc<Fs>) -> T) -> Option<T> {
        self.fs.lock().as_ref().map(request)
    }

    fn run<F: Future<Output = ()> + Send + 'static>(&self, request: impl FnOnce(Arc<Fs>) -> F) {
        self.now(|fs| {
            let _in_runtime = self.runtime.enter();
            let mut request = Box::pin(request(fs.clone()));
            if request.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending() {
                self.waiting.spawn(self.ended.clone().run_until_cancelled_owned(request));
            }
        });
    }

    fn end(&self) {
        *self.fs.lock() = None;
        self.ended.cancel();
        self.waiting.close();
    }
}
