//! Turns a command into a process: its user, environment, folder and standard streams.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::{env, io};

use rustix::fs::{Gid, Mode, OFlags, Uid, fchown, open};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use sandmount_linux::command::{self, SpawnError};
use sandmount_linux::namespace::IdMaps;
use sandmount_spec::text::printable;
use sandmount_spec::{Command, Context, Error, Exit, Result, TerminalSize};
use tokio::sync::oneshot;

use super::children::Family;
use super::{Agent, Identities, users};
use crate::protocol::User;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) enum Launch {
    Started(Family, oneshot::Receiver<Exit>, Streams),
    /// The program could not be run. As in a shell, that is a result with a message.
    Refused(Exit, String),
}

/// The agent's ends. With a terminal, input and output are both its master.
pub(super) struct Streams {
    pub(super) input: OwnedFd,
    pub(super) output: OwnedFd,
    pub(super) error: Option<OwnedFd>,
}

/// It blocks, because the program and `/etc/passwd` may be on a slow mount.
pub(super) fn launch(agent: &Agent, command: &Command) -> Result<Launch> {
    command.validate()?;
    let user = command.user.as_deref().map_or_else(|| Ok(agent.user.clone()), users::resolve)?;
    // A user such as `nobody` is meant to have no home, and a command can do without one.
    if user.home.starts_with("/home") || user.uid == 0 {
        let _ = agent.provide(&user.home, &user);
    }
    // The workload may have removed it. If it cannot be made, entering it fails below.
    let _ = agent.provide(&agent.settings.workdir, &agent.user);
    let renewed = agent.lasting.env();
    let env = environment(agent, renewed.as_deref().unwrap_or(&agent.settings.env), &user, command);
    let dir = agent.settings.workdir.join(command.dir.as_ref().map_or(OsStr::new(""), |dir| &dir.0));
    let (ours, theirs) =
        command.terminal.map_or_else(pipes, terminal).context("cannot make the command's streams")?;

    let ids = user.ids();
    let who = match agent.identities {
        Identities::Many => {
            // Without this the user could not open /dev/stdout.
            let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
            let owned = theirs.iter().try_for_each(|end| fchown(end, Some(uid), Some(gid)));
            owned.map_err(|errno| cannot_become(&user, errno.into()))?;
            command::User::Switch(&ids)
        }
        Identities::One(_) if (user.uid, user.gid) == (agent.user.uid, agent.user.gid) => command::User::Same,
        Identities::One(password) => command::User::Disguise(
            IdMaps::single((user.uid, user.gid), (agent.user.uid, agent.user.gid)),
            password,
        ),
    };
    let program = Path::new(&command.args[0].0);
    let programs = match env.get("PATH") {
        Some(path) if !program.as_os_str().as_encoded_bytes().contains(&b'/') && program != Path::new("") => {
            env::split_paths(path).map(|folder| folder.join(program)).collect()
        }
        _ => vec![program.to_owned()],
    };
    let programs = c_strings(programs)?;
    let args = c_strings(command.args.iter().map(|arg| &arg.0))?;
    let env = c_strings(env.iter().map(|(key, value)| [key.as_ref(), value.as_os_str()].join("=".as_ref())))?;
    let c_dir = c_string(&dir)?;

    let spawned = agent.children.adopt(|tag| {
        let stdio = theirs.each_ref().map(AsFd::as_fd);
        let terminal = command.terminal.is_some();
        command::Command {
            programs: &programs,
            args: &args,
            env: &env,
            dir: &c_dir,
            stdio,
            terminal,
            user: who,
            tag,
            cgroups: &agent.cgroups,
        }
        .spawn()
    });
    match spawned {
        Ok((family, exit)) => Ok(Launch::Started(family, exit, ours)),
        Err(SpawnError::Program(error)) => Ok(refusal(program, &error)),
        Err(SpawnError::Dir(error)) => {
            Err(error).with_context(|| format!("cannot use {} as the working folder", dir.display()))
        }
        Err(SpawnError::User(error)) => Err(cannot_become(&user, error)),
        Err(SpawnError::Process(error)) => Err(cannot_start(error)),
    }
}

pub(super) fn cannot_start(error: io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::AGAIN) => {
            Error::new(sandmount_spec::ErrorKind::Limit, "the sandbox is at its limit of processes")
        }
        _ => Error::from(error).context("cannot start a process"),
    }
}

fn cannot_become(user: &User, error: io::Error) -> Error {
    Error::from(error).context(format!("cannot run as user {}:{}", user.uid, user.gid))
}

fn refusal(program: &Path, error: &io::Error) -> Launch {
    let (code, reason) = match error.kind() {
        io::ErrorKind::NotFound => (127, "command not found".to_owned()),
        _ => (126, error.to_string()),
    };
    let message = format!("sandmount: {}: {reason}\n", printable(&program.to_string_lossy()));
    Launch::Refused(Exit::with_code(code), message)
}

fn environment<'a>(
    agent: &Agent,
    shared: &'a BTreeMap<String, String>,
    user: &User,
    command: &'a Command,
) -> BTreeMap<&'a str, OsString> {
    let mut env = BTreeMap::from([
        ("PATH", PATH.into()),
        ("HOME", user.home.clone().into()),
        ("USER", user.name.clone().into()),
        ("LOGNAME", user.name.clone().into()),
        ("LANG", "C.UTF-8".into()),
    ]);
    if agent.settings.install_in_home {
        let local = user.home.join(".local");
        env.insert("PATH", [local.join("bin").as_os_str(), PATH.as_ref()].join(":".as_ref()));
        env.insert("NPM_CONFIG_PREFIX", local.into());
        env.insert("PIP_BREAK_SYSTEM_PACKAGES", "1".into());
    }
    if command.terminal.is_some() {
        env.insert("TERM", "xterm-256color".into());
    }
    env.extend(shared.iter().chain(&command.env).map(|(key, value)| (key.as_str(), value.into())));
    env
}

fn c_string(text: impl Into<OsString>) -> Result<CString> {
    CString::new(text.into().into_vec()).map_err(|_| Error::invalid("the command contains a NUL byte"))
}

fn c_strings(texts: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Vec<CString>> {
    texts.into_iter().map(c_string).collect()
}

fn pipes() -> io::Result<(Streams, [OwnedFd; 3])> {
    let (their_input, input) = pipe_with(PipeFlags::CLOEXEC)?;
    let (output, their_output) = pipe_with(PipeFlags::CLOEXEC)?;
    let (error, their_error) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok((Streams { input, output, error: Some(error) }, [their_input, their_output, their_error]))
}

fn terminal(size: TerminalSize) -> io::Result<(Streams, [OwnedFd; 3])> {
    let master = open("/dev/pts/ptmx", OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    unlockpt(&master)?;
    resize(&master, size)?;
    let peer = ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    let ours = Streams { input: master.try_clone()?, output: master, error: None };
    Ok((ours, [peer.try_clone()?, peer.try_clone()?, peer]))
}

pub(super) fn resize(master: impl AsFd, size: TerminalSize) -> io::Result<()> {
    Ok(tcsetwinsize(master, Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}
