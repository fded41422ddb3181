//! Making and entering namespaces.

use std::convert::Infallible;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fmt, io, mem};

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{self, Pid, Signal};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::mount::{Attributes, Tree};
use crate::vfork::{self, Strings};
use crate::{checked, descriptors, identity};

/// A user namespace's ids in terms of its parent's.
pub struct IdMaps {
    uids: String,
    gids: String,
    /// The only map that a process may write for itself, and only once it has given up `setgroups`.
    single: bool,
}

impl IdMaps {
    /// One (uid, gid) inside, which is the caller's own outside.
    pub fn single(inside: (u32, u32), outside: (u32, u32)) -> Self {
        let line = |inside, outside| format!("{inside} {outside} 1");
        Self { uids: line(inside.0, outside.0), gids: line(inside.1, outside.1), single: true }
    }

    /// Ids from 0 to `count` inside, which start at `base` outside.
    pub fn range(base: u32, count: u32) -> Self {
        let line = format!("0 {base} {count}");
        Self { uids: line.clone(), gids: line, single: false }
    }

    /// Ids from `base` on, which have the same numbers outside.
    pub fn same(base: u32, count: u32) -> Self {
        let line = format!("{base} {base} {count}");
        Self { uids: line.clone(), gids: line, single: false }
    }

    /// Gives them to the user namespace of the process that has this folder in `/proc`.
    pub fn write_for(&self, process: BorrowedFd<'_>) -> io::Result<()> {
        Ok(self.write(process)?)
    }

    fn write(&self, process: BorrowedFd<'_>) -> Result<(), Errno> {
        let write = |name: &CStr, text: &str| {
            let file = openat(process, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::io::write(file, text.as_bytes()).map(drop)
        };
        if self.single {
            write(c"setgroups", "deny")?;
        }
        write(c"uid_map", &self.uids)?;
        write(c"gid_map", &self.gids)
    }

    pub(crate) fn write_own(&self) -> Result<(), Errno> {
        self.write(openat(CWD, c"/proc/self", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.as_fd())
    }
}

/// The step at which starting pid 1 failed.
#[derive(Debug)]
pub struct LaunchError {
    pub step: &'static str,
    pub cause: io::Error,
}

impl fmt::Display for LaunchError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot {}: {}", self.step, self.cause)
    }
}

impl std::error::Error for LaunchError {}

fn at<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> LaunchError {
    move |cause| LaunchError { step, cause: cause.into() }
}

/// Starts `program` as pid 1 of new mount, pid and uts namespaces, with `input` as its standard
/// input and nothing else of ours: no memory, environment, descriptor or terminal.
///
/// With `rootless` it is also root of a new user namespace. It dies with the calling thread.
pub fn launch(
    program: &Path,
    args: &[&str],
    input: BorrowedFd<'_>,
    rootless: bool,
) -> Result<Pid, LaunchError> {
    let program = CString::new(program.as_os_str().as_bytes()).map_err(at("name the executable"))?;
    let args: Result<Vec<_>, _> = args.iter().map(|&arg| CString::new(arg)).collect();
    let args = args.map_err(at("pass the arguments"))?;
    let (argv, envp) = (Strings::new(&args), Strings::new([]));
    let null = File::options().write(true).open("/dev/null").map_err(at("open /dev/null"))?;
    let maps = IdMaps::single((0, 0), (process::geteuid().as_raw(), process::getegid().as_raw()));

    let steps = || -> Result<Infallible, LaunchError> {
        process::set_parent_process_death_signal(Some(Signal::KILL))
            .map_err(at("tie pid 1 to its parent"))?;
        process::setsid().map_err(at("leave the terminal"))?;
        if rootless {
            maps.write_own().map_err(at("map the user into its namespace"))?;
        }
        descriptors::set_stdio([input, null.as_fd(), null.as_fd()]).map_err(at("pass the socket"))?;
        descriptors::close_on_exec().map_err(at("close descriptors"))?;
        // The workload can reach this file through /proc/self/exe, so it must be on a read-only mount.
        let executable = Tree::clone_at(CWD, &program, false).map_err(at("bind the executable"))?;
        executable.restrict(Attributes::READ_ONLY).map_err(at("make the executable read-only"))?;
        let executable = executable.as_fd().as_raw_fd();
        // SAFETY: the path is an empty C string, and both arrays end with null and outlive the call.
        let result = unsafe {
            libc::syscall(
                libc::SYS_execveat,
                executable,
                c"".as_ptr(),
                argv.as_ptr(),
                envp.as_ptr(),
                libc::AT_EMPTY_PATH,
            )
        };
        Err(at("run the executable")(checked(result).err().unwrap_or(Errno::NOEXEC)))
    };
    let flags = libc::CLONE_NEWNS
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWUTS
        | if rootless { libc::CLONE_NEWUSER } else { 0 };
    let mut failure = None;
    // SAFETY: the steps are raw system calls on data prepared above, and an error made from an errno does
    // not allocate.
    let pid =
        unsafe { vfork::run(flags, &mut || failure = steps().err()) }.map_err(at("create namespaces"))?;
    failure.map_or(Ok(pid), |failure| {
        vfork::reap(pid);
        Err(failure)
    })
}

/// Makes a user namespace with nobody in it.
pub fn create_user(maps: &IdMaps) -> io::Result<OwnedFd> {
    // The child exits at once, but keeps its namespace until it is reaped.
    // SAFETY: the child does nothing.
    let pid = unsafe { vfork::run(libc::CLONE_NEWUSER, &mut || {}) }?;
    let child = openat(CWD, format!("/proc/{pid}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let namespace = child.and_then(|child| {
        maps.write(child.as_fd())?;
        openat(child, "ns/user", OFlags::CLOEXEC, Mode::empty())
    });
    vfork::reap(pid);
    Ok(namespace?)
}

/// Moves this thread into new network and ipc namespaces, which are the slow ones to make, and returns them.
///
/// `proc` is a procfs of our pid namespace.
pub fn create_network_and_ipc(proc: BorrowedFd<'_>) -> io::Result<[OwnedFd; 2]> {
    unshare(UnshareFlags::NEWNET | UnshareFlags::NEWIPC)?;
    raise_loopback()?;
    let open = |path: &str| openat(proc, path, OFlags::CLOEXEC, Mode::empty());
    Ok([open("thread-self/ns/net")?, open("thread-self/ns/ipc")?])
}

/// Enters a namespace of any kind. For a user or mount namespace the process must have one thread.
pub fn enter(namespace: impl AsFd) -> io::Result<()> {
    Ok(move_into_link_name_space(namespace.as_fd(), None)?)
}

/// Waits until the process has one thread. The kernel counts a thread for a moment after it was joined.
pub fn wait_until_alone() {
    // Unsharing the thread group does nothing, and fails only while it has other members.
    const THREAD_GROUP: UnshareFlags = UnshareFlags::from_bits_retain(libc::CLONE_THREAD as u32);
    while unshare(THREAD_GROUP).is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput) {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
}

/// Enters a user namespace and becomes its root.
pub fn enter_as_root(namespace: impl AsFd) -> io::Result<()> {
    enter(namespace)?;
    Ok(identity::become_user(0, 0, &[])?)
}

/// Moves into a new user namespace below the present one.
pub fn nest_user(maps: &IdMaps) -> io::Result<()> {
    unshare(UnshareFlags::NEWUSER)?;
    Ok(maps.write_own()?)
}

/// Moves into a new user namespace that has no ids until another process maps them.
pub fn unshare_user() -> io::Result<()> {
    unshare(UnshareFlags::NEWUSER)
}

/// Moves into a private copy of the present mount namespace.
pub fn copy_mounts() -> io::Result<()> {
    unshare(UnshareFlags::NEWNS)
}

fn unshare(namespace: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound, and no caller asks for that.
    Ok(unsafe { unshare_unsafe(namespace) }?)
}

/// The user namespace that owns another namespace.
pub fn owner(namespace: impl AsFd) -> io::Result<OwnedFd> {
    // SAFETY: this request takes no argument, and returns a new descriptor that nothing else owns.
    unsafe {
        let owner = checked(libc::ioctl(namespace.as_fd().as_raw_fd(), libc::NS_GET_USERNS))?;
        Ok(OwnedFd::from_raw_fd(owner as i32))
    }
}

/// Brings up `lo`, which is down in a new network namespace.
fn raise_loopback() -> io::Result<()> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    // SAFETY: `ifreq` is plain data, for which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
    // SAFETY: this request reads one `ifreq`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })?;
    Ok(())
}
