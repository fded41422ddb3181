//! Answers `Call::Exec` as the agent would: input, output, signals and the timeout.
//!
//! The service is never asked twice for a command. If the caller leaves before its end, all that it started
//! is killed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::future::pending;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use rustix::process::Signal;
use sandmount_agent::protocol::{self, INPUT_WINDOW, Input, User};
use sandmount_agent::{Channel, Frame, Reader, Writer, gone};
use sandmount_spec::{Command, Context, Error, ErrorKind, OutputStream, Result};
use tokio::sync::{Mutex, mpsc};

use super::job::{Feed, Finished, Job, RESTARTED};
use super::output::{Event, Output};
use super::{Remote, RemoteCommand, garbled, secret};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command that has started.
struct Started {
    process: Process,
    output: Output,
    /// Its two streams may overtake each other, and so the news of its start.
    early: Vec<u8>,
    feed: Feed,
}

struct Process {
    remote: Arc<Remote>,
    user: User,
    pid: String,
    /// The last digits of its tag.
    number: String,
    has_terminal: bool,
}

pub(super) async fn answer(remote: Arc<Remote>, command: Command, channel: Channel) -> Result<()> {
    let Channel { reader, mut writer } = channel;
    let started = start(remote, &command).await;
    writer.queue(&started.as_ref().map(drop))?;
    let Ok(Started { process, mut output, early, feed }) = started else { return writer.flush().await };
    let session = Session {
        process,
        writer: Mutex::new(writer),
        unwanted: Default::default(),
        timed_out: AtomicBool::new(false),
        is_over: AtomicBool::new(false),
    };
    let (chunks, queue) = mpsc::channel(INPUT_WINDOW);
    // Its input stays open until it is killed, or it would take a part for the whole.
    let mut feed = Some(feed);
    let result = tokio::select! {
        biased;
        result = session.forward(&mut output, early) => result,
        result = session.listen(reader, chunks) => result,
        result = session.feed(&mut feed, queue) => result,
        never = session.enforce(command.timeout) => never,
    };
    let Session { process, writer, is_over, .. } = session;
    drop(writer);
    if result.is_err() {
        process.signal_all(Signal::KILL.as_raw()).await?;
    }
    drop(feed);
    // A relay ends only once its output has been read.
    if !is_over.into_inner() {
        while !matches!(output.next().await?, Event::Exit(_) | Event::Broken(_)) {}
    }
    if result.is_ok() {
        output.linger();
    }
    result
}

async fn start(remote: Arc<Remote>, command: &Command) -> Result<Started> {
    command.validate()?;
    let user = match &command.user {
        Some(name) => remote.find_user(name).await?,
        None => remote.user().clone(),
    };
    if remote.has_mounts() {
        remote.check_keeps_keys_from(&user)?;
    }
    let dir = Path::new(remote.workdir()).join(command.dir.as_ref().map_or("".as_ref(), |dir| &*dir.0));
    let number = format!("{:07}", remote.commands.fetch_add(1, Ordering::Relaxed) % 9_000_000);
    let mut may_restore = Some(remote.times_restored().await);
    'attempt: loop {
        let (mark, (feed, input)) = (secret()?, Feed::new());
        let step = step(&remote, command, &user, &dir).with("NUMBER", &number).with("MARK", &mark);
        let mut output = Output::new(remote.clone(), Job::start(&remote.machine, step, Some(input)), mark);
        let mut early = Vec::new();
        let pid = loop {
            let finished = match output.next().await? {
                Event::Started(pid) => break pid.to_string(),
                Event::Refused(error) => {
                    return Err(error)
                        .with_context(|| format!("cannot use {} as the working folder", dir.display()));
                }
                Event::NoTerminal => {
                    let error = Error::new(ErrorKind::Unsupported, "a terminal needs the program `script`");
                    return Err(remote.provider.blame(&error.with_hint("use an image that has util-linux")));
                }
                Event::Output(OutputStream::Stderr, bytes) if early.len() < 32 << 20 => {
                    early.extend(bytes);
                    continue;
                }
                Event::Output(OutputStream::Stderr, _) => return Err(garbled()),
                Event::Output(..) => continue,
                Event::Broken(Finished { code: RESTARTED, .. }) if let Some(seen) = may_restore.take() => {
                    remote.restore(seen).await?;
                    continue 'attempt;
                }
                Event::Broken(finished) => finished,
                Event::Exit(exit) => {
                    let stderr = String::from_utf8_lossy(&early).into_owned();
                    Finished { code: exit.code.into(), stdout: Vec::new(), stderr }
                }
            };
            let message = format!("cannot start a process: {}", finished.complaint());
            return Err(remote.provider.blame(&Error::new(ErrorKind::Unavailable, message)));
        };
        let process = Process { remote, user, pid, number, has_terminal: command.terminal.is_some() };
        return Ok(Started { process, output, early, feed });
    }
}

fn step(remote: &Remote, command: &Command, user: &User, dir: &Path) -> RemoteCommand {
    let mut words: Vec<OsString> = vec!["command".into(), dir.into()];
    // `env` would take it for a variable.
    if command.args.first().is_some_and(|program| program.0.as_bytes().contains(&b'=')) {
        words.extend(["/bin/sh", "-c", r#"exec "$@""#, "sandmount"].map(Into::into));
    }
    words.extend(command.args.iter().map(|arg| arg.0.clone()));
    let owner = remote.user();
    let mut step = remote.step_for(user, &words).once();
    step = step.with("WORKDIR", remote.workdir()).with("OWNER", format!("{}:{}", owner.uid, owner.gid));
    // A user such as `nobody` is meant to have no home.
    if remote.survey.has_root && user.home.parent() == Some("/home".as_ref()) {
        step = step.with("HOME", user.home.display());
    }
    if let Some(size) = command.terminal {
        step = step.with("SIZE", format!("{} {}", size.rows, size.columns));
    }
    // Under their own names, they would reach root's part of the script.
    let env = environment(remote, user, command);
    step = step.with("WORDS", env.len());
    env.iter()
        .enumerate()
        .fold(step, |step, (index, (name, value))| step.with(&index.to_string(), format!("{name}={value}")))
}

fn environment<'a>(remote: &'a Remote, user: &User, command: &'a Command) -> BTreeMap<&'a str, String> {
    let mut env = BTreeMap::from([
        ("PATH", PATH.to_owned()),
        ("HOME", user.home.to_string_lossy().into_owned()),
        ("USER", user.name.clone()),
        ("LOGNAME", user.name.clone()),
        ("LANG", "C.UTF-8".to_owned()),
    ]);
    env.extend(command.terminal.map(|_| ("TERM", "xterm-256color".to_owned())));
    let given = remote.survey.env.iter().chain(&remote.env).chain(&command.env);
    env.extend(given.map(|(name, value)| (name.as_str(), value.clone())));
    env
}

impl Process {
    /// To its process group, as a terminal would.
    async fn signal(&self, signal: i32) -> Result<()> {
        let step = self.remote.step_for(&self.user, &["signal_group", &self.pid, &signal.to_string()]);
        self.remote.finish(if is_final(signal) { step } else { step.once() }, None).await.map(drop)
    }

    async fn signal_all(&self, signal: i32) -> Result<()> {
        let name = if signal == Signal::KILL.as_raw() { "KILL".to_owned() } else { signal.to_string() };
        let step = self.remote.step(&["signal_all", &self.number, &name]);
        self.remote.finish(if is_final(signal) { step } else { step.once() }, None).await.map(drop)
    }
}

/// Whether sending it twice means no more than sending it once.
fn is_final(signal: i32) -> bool {
    [Signal::KILL, Signal::TERM, Signal::HUP, Signal::PIPE].iter().any(|known| known.as_raw() == signal)
}

struct Session {
    process: Process,
    writer: Mutex<Writer>,
    /// For standard output and error, whether nobody reads it.
    unwanted: [AtomicBool; 2],
    timed_out: AtomicBool,
    /// The last event has come.
    is_over: AtomicBool,
}

impl Session {
    async fn forward(&self, output: &mut Output, early: Vec<u8>) -> Result<()> {
        let send = async |stream: OutputStream, bytes: &[u8]| {
            let mut writer = self.writer.lock().await;
            writer.send_data(stream as u8, bytes).await.and(writer.flush().await)
        };
        send(OutputStream::Stderr, &early).await?;
        let mut has_been_told = false;
        loop {
            let event = output.next().await;
            let is_last = matches!(event, Err(_) | Ok(Event::Exit(_) | Event::Broken(_)));
            self.is_over.store(is_last, Ordering::Relaxed);
            let failure = match event {
                Ok(Event::Output(stream, _))
                    if self.unwanted[stream as usize - 1].load(Ordering::Relaxed) =>
                {
                    if !std::mem::replace(&mut has_been_told, true) {
                        self.process.signal(Signal::PIPE.as_raw()).await?;
                    }
                    continue;
                }
                Ok(Event::Output(stream, bytes)) => {
                    send(stream, &bytes).await?;
                    continue;
                }
                Ok(Event::Exit(exit)) => {
                    let exit =
                        if self.timed_out.load(Ordering::Relaxed) { exit.after_timeout() } else { exit };
                    return self.writer.lock().await.send(&protocol::Output::Exit(exit)).await;
                }
                Ok(Event::Broken(finished)) => output.broken(&finished),
                Ok(_) => continue,
                Err(error) => error,
            };
            self.writer.lock().await.send(&protocol::Output::Failed(failure.clone())).await?;
            return Err(failure);
        }
    }

    /// Runs apart from the output, so that a caller who is slow to read cannot delay the timeout.
    async fn enforce(&self, timeout: Option<Duration>) -> Result<()> {
        if let Some(timeout) = timeout {
            tokio::time::sleep(timeout).await;
            self.timed_out.store(true, Ordering::Relaxed);
            self.process.signal_all(Signal::KILL.as_raw()).await?;
        }
        pending().await
    }

    /// Acts on the caller's messages. It ends only when the caller does.
    async fn listen(&self, mut reader: Reader, chunks: mpsc::Sender<Bytes>) -> Result<()> {
        let (mut chunks, process) = (Some(chunks), &self.process);
        loop {
            let sent = match reader.next().await?.ok_or_else(gone)? {
                Frame::Data(_, bytes) => match &chunks {
                    Some(chunks) => chunks.try_send(bytes).map_err(|_| gone()),
                    None => self.writer.lock().await.send(&protocol::Output::InputTaken).await,
                },
                Frame::Message(Input::EndOfInput) => {
                    chunks = None;
                    Ok(())
                }
                Frame::Message(Input::Signal(signal @ 1..=64)) => process.signal(signal).await,
                Frame::Message(Input::SignalAll(signal @ 1..=64)) => process.signal_all(signal).await,
                Frame::Message(Input::Resize(size)) if process.has_terminal => {
                    let words = ["resize", &process.pid, &size.rows.to_string(), &size.columns.to_string()];
                    process
                        .remote
                        .finish(process.remote.step_for(&process.user, &words), None)
                        .await
                        .map(drop)
                }
                Frame::Message(Input::CloseOutput(_)) if process.has_terminal => {
                    process.signal(Signal::HUP.as_raw()).await
                }
                Frame::Message(Input::CloseOutput(stream)) => {
                    self.unwanted[stream as usize - 1].store(true, Ordering::Relaxed);
                    Ok(())
                }
                Frame::Message(_) => Ok(()),
            };
            // A signal has no answer. Whoever sent one that was lost sees that the command goes on.
            drop(sent);
        }
    }

    async fn feed(&self, open: &mut Option<Feed>, mut chunks: mpsc::Receiver<Bytes>) -> Result<()> {
        let feed = open.as_ref().ok_or_else(gone)?;
        while let Some(bytes) = chunks.recv().await {
            feed.write(&bytes).await;
            self.writer.lock().await.send(&protocol::Output::InputTaken).await?;
        }
        *open = None;
        pending().await
    }
}
