//! Starts a command of the workload, and finds all that it started.
//!
//! A command's processes carry its tag in `RLIMIT_LOCKS`, a limit that Linux no longer enforces but still
//! inherits. Unlike a session or a parent, it survives `setsid` and double forks, and it needs no cgroup.

use std::ffi::{CStr, CString};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit};

use crate::identity::{self, Ids};
use crate::namespace::IdMaps;
use crate::seccomp::Password;
use crate::vfork::{self, Strings};
use crate::{checked, descriptors};

/// Who a command runs as.
pub enum User<'a> {
    /// The caller's own ids.
    Same,
    Switch(&'a Ids),
    /// The caller's ids under other numbers, in a nested user namespace.
    Disguise(IdMaps, Password),
}

pub struct Command<'a> {
    /// The places where the program may be, in order.
    pub programs: &'a [CString],
    pub args: &'a [CString],
    /// Each is `KEY=VALUE`.
    pub env: &'a [CString],
    pub dir: &'a CStr,
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether standard input is a terminal, to become the command's own.
    pub terminal: bool,
    pub user: User<'a>,
    /// Tells this command's processes from all others.
    pub tag: u32,
    /// The files from [`crate::cgroup::Cgroup::create`].
    pub cgroups: &'a [OwnedFd],
}

/// The step at which a command failed to start. A child that was made is left for pid 1 to reap.
#[derive(Debug)]
pub enum SpawnError {
    Process(io::Error),
    User(io::Error),
    Dir(io::Error),
    Program(io::Error),
}

impl Command<'_> {
    /// Starts the command as the leader of a new session. It blocks while the program is being opened.
    pub fn spawn(&self) -> Result<Pid, SpawnError> {
        let shell = c"/bin/sh".to_owned();
        let (argv, envp) = (Strings::new(self.args), Strings::new(self.env));
        let mut script_argv = Strings::new([&shell].into_iter().chain(self.args));
        let groups = if let User::Switch(ids) = self.user { ids.raw_groups() } else { Vec::new() };

        let limit = limit_for(self.tag);

        let mut steps = || {
            self.detach(limit).map_err(|errno| SpawnError::Process(errno.into()))?;
            self.become_user(&groups).map_err(|errno| SpawnError::User(errno.into()))?;
            process::chdir(self.dir).map_err(|errno| SpawnError::Dir(errno.into()))?;
            let mut reason = Errno::NOENT;
            for program in self.programs {
                match exec(program, &argv, &envp) {
                    Errno::NOENT | Errno::NOTDIR => {}
                    Errno::ACCESS => reason = Errno::ACCESS,
                    // As in a shell, a file with no `#!` is a shell script.
                    Errno::NOEXEC => {
                        script_argv.set(1, program);
                        exec(&shell, &script_argv, &envp);
                        return Err(SpawnError::Program(Errno::NOEXEC.into()));
                    }
                    errno => return Err(SpawnError::Program(errno.into())),
                }
            }
            Err::<(), _>(SpawnError::Program(reason.into()))
        };
        let mut failure = None;
        // SAFETY: the steps are raw system calls on data prepared above, and an error made from an errno does
        // not allocate.
        let pid = unsafe { vfork::run(0, &mut || failure = steps().err()) }.map_err(SpawnError::Process)?;
        failure.map_or(Ok(pid), Err)
    }

    fn detach(&self, limit: u64) -> Result<(), Errno> {
        self.cgroups.iter().try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))?;
        process::setsid()?;
        if self.terminal {
            process::ioctl_tiocsctty(self.stdio[0])?;
        }
        descriptors::set_stdio(self.stdio)?;
        descriptors::close_on_exec()?;
        process::setrlimit(Resource::Locks, Rlimit { current: Some(limit), maximum: Some(limit) })
    }

    fn become_user(&self, groups: &[process::Gid]) -> Result<(), Errno> {
        match &self.user {
            User::Same => Ok(()),
            User::Switch(ids) => identity::become_user(ids.uid, ids.gid, groups),
            User::Disguise(maps, password) => {
                // SAFETY: this takes plain numbers, and leaves the descriptor table alone.
                checked(unsafe { libc::syscall(libc::SYS_unshare, libc::CLONE_NEWUSER, password.0) })?;
                maps.write_own()?;
                // A new namespace starts with every capability.
                identity::bound_capabilities()
            }
        }
    }
}

fn exec(program: &CStr, argv: &Strings<'_>, envp: &Strings<'_>) -> Errno {
    // SAFETY: the path ends with NUL, and both arrays end with null and outlive the call.
    checked(unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), envp.as_ptr()) })
        .err()
        .unwrap_or(Errno::NOEXEC)
}

/// High enough that a program which looks at the limit sees no limit to speak of.
///
/// A limit can only be lowered, so an agent that another agent started keeps its tags below its own.
fn limit_for(tag: u32) -> u64 {
    let own = process::getrlimit(Resource::Locks).maximum;
    own.map_or(1 << 40, |own| own / 2) + u64::from(tag)
}

/// Every process in this pid namespace but pid 1, in rising order.
pub fn all_processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(|pid| !pid.is_init())
        .collect()
}

/// The processes that descend from the command with this tag.
pub fn processes_tagged(tag: u32) -> Vec<Pid> {
    let limit = limit_for(tag).to_string();
    let is_tagged = |pid: &Pid| {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        let row = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        row.and_then(|row| row.split_whitespace().nth(1)) == Some(&limit)
    };
    all_processes().into_iter().filter(is_tagged).collect()
}
