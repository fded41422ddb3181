//! A server that cannot outlive the test executable, however that ends.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use rustix::process::{
    Pid, Signal, getpriority_process, kill_process, setpriority_pgrp, setpriority_process,
};
use rustix::thread::gettid;
use tempfile::TempDir;

use crate::wait_for;

/// Statics are never dropped, so a shell does the cleaning up, when the pipe from this process closes.
const WATCHER: &str = r#"
{ "$@" </dev/null & echo $! >pid; wait $!; : >ended; } &
read -r _
[ -e ended ] || kill -9 "$(cat pid)"
wait
[ ! -e litter ] || xargs rm -f <litter
rm -rf "$PWD"
"#;

/// A program that runs in a scratch folder of its own, with an empty environment.
pub struct Daemon {
    watcher: Child,
    folder: PathBuf,
}

impl Daemon {
    /// `configure` gets the folder, and adds the program's arguments and variables to the command. It may
    /// list in a file `litter` there whatever else the program will leave behind.
    pub fn start(program: impl AsRef<OsStr>, configure: impl FnOnce(&Path, &mut Command)) -> Self {
        let folder =
            tempfile::Builder::new().prefix("sandmount-server-").tempdir_in(scratch()).unwrap().keep();
        let log = File::create(folder.join("log")).unwrap();
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHER, "sh"]).arg(program).current_dir(&folder).process_group(0);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", &folder).env("TMPDIR", &folder);
        command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        configure(&folder, &mut command);
        Self { watcher: command.spawn().unwrap(), folder }
    }

    /// Fails with the program's log if it ends first.
    pub fn wait_until(&self, mut is_ready: impl FnMut() -> bool) {
        wait_for("a server to start", || {
            let log = || fs::read_to_string(self.folder.join("log")).unwrap_or_default();
            assert!(!self.folder.join("ended").exists(), "the server ended:\n{}", log());
            is_ready().then_some(())
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.watcher.wait();
    }
}

/// A server of one test's own, whose files outlast it.
pub(crate) struct Restartable {
    daemon: Mutex<Daemon>,
    start: Box<dyn Fn(&Path) -> Daemon>,
    data: TempDir,
}

impl Restartable {
    /// `start` gets the folder for those files, and returns once the server is ready.
    pub(crate) fn new(start: impl Fn(&Path) -> Daemon + 'static) -> Self {
        let data = TempDir::with_prefix_in("sandmount-data-", scratch()).unwrap();
        Self { daemon: start(data.path()).into(), start: Box::new(start), data }
    }

    pub(crate) fn restart(&self, signal: Signal) {
        let mut daemon = self.daemon.lock().unwrap();
        let pid = fs::read_to_string(daemon.folder.join("pid")).unwrap().trim().parse().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
        wait_for("the server to end", || daemon.folder.join("ended").exists().then_some(()));
        // Clients wait only so long for it, however busy the machine is. Without root, this is refused.
        let (thread, usual) = (Some(gettid()), getpriority_process(Some(gettid())).unwrap());
        let _ = setpriority_process(thread, -15);
        *daemon = (self.start)(self.data.path());
        setpriority_process(thread, usual).unwrap();
        // Its threads have inherited that, and would starve other tests.
        let _ = setpriority_pgrp(Some(Pid::from_child(&daemon.watcher)), usual);
    }
}

/// Memory if there is plenty, since servers sync every write.
pub(crate) fn scratch() -> PathBuf {
    match rustix::fs::statvfs("/dev/shm") {
        Ok(space) if space.f_bavail * space.f_frsize > 3 << 30 => "/dev/shm".into(),
        _ => std::env::temp_dir(),
    }
}

/// A free loopback port, from below the range that the kernel hands out, so that no client takes it meanwhile.
pub fn free_port() -> u16 {
    static OURS: Mutex<Range<u16>> = Mutex::new(0..0);
    wait_for("a free port", || {
        let mut ours = OURS.lock().unwrap();
        if ours.is_empty() {
            *ours = claim_ports()?;
        }
        ours.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
    })
}

/// A block of ports that no other test executable hands out. Whoever listens on its first port has it.
fn claim_ports() -> Option<Range<u16>> {
    let first = 100 * fastrand::u16(120..300);
    std::mem::forget(TcpListener::bind(("127.0.0.1", first)).ok()?);
    Some(first + 1..first + 100)
}

/// The URL by which the product reaches a server on this loopback port. A provider whose sandboxes have a
/// loopback of their own names another address that leads to this one.
pub fn endpoint(port: u16) -> String {
    let address = std::env::var("SANDMOUNT_TEST_SERVER_ADDRESS");
    format!("http://{}:{port}", address.as_deref().unwrap_or("127.0.0.1"))
}
