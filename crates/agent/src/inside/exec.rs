//! One command, from its start to its exit: input, output, signals and the timeout.
//!
//! The call ends when the first process does, whoever still holds its pipes. If the caller leaves before
//! that, all that the command started is killed.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::process::Signal;
use sandmount_spec::{Command, Exit, OutputStream, Result};
use tokio::sync::{Mutex, Notify, mpsc, oneshot, watch};

use super::children::Family;
use super::launch::{self, Launch, Streams};
use super::pipe::{Sink, Source};
use super::{Agent, blocking};
use crate::protocol::{INPUT_WINDOW, Input, Output};
use crate::{Channel, Frame, Reader, Writer, gone};

/// The most that a pipe can hold. More than this after the exit comes from a process left behind.
const MAX_BACKLOG: usize = 1 << 20;

struct Session {
    family: Family,
    writer: Mutex<Writer>,
    exit: watch::Receiver<Option<Exit>>,
    /// Tells standard output or error that nobody reads it.
    unwanted: [Notify; 2],
    terminal: Option<Arc<Sink>>,
}

/// Hears of a command's processes and of its exit, if it starts.
pub(super) type Observer = oneshot::Sender<(Family, watch::Receiver<Option<Exit>>)>;

pub(super) async fn run(
    agent: Arc<Agent>,
    command: Command,
    channel: Channel,
    observer: Option<Observer>,
) -> Result<()> {
    let Channel { reader, mut writer } = channel;
    let timeout = command.timeout;
    // Until the first command, nothing else needs the agent, so that one does without the wait for a thread.
    let launched = if agent.children.are_yet_to_come() {
        launch::launch(&agent, &command)
    } else {
        blocking(move || launch::launch(&agent, &command)).await
    };
    writer.queue(&launched.as_ref().map(drop))?;
    match launched {
        Ok(Launch::Started(family, exit, streams)) => {
            let exit = watch_for_exit(family, exit, timeout);
            let _ = observer.map(|observer| observer.send((family, exit.clone())));
            converse(family, exit, streams, Channel { reader, writer }).await
        }
        Ok(Launch::Refused(exit, message)) => {
            writer.send_data(OutputStream::Stderr as u8, message.as_bytes()).await?;
            writer.send(&Output::Exit(exit)).await
        }
        Err(_) => writer.flush().await,
    }
}

/// Runs apart from the call, so that a caller who is slow to read cannot delay the timeout.
fn watch_for_exit(
    family: Family,
    mut exit: oneshot::Receiver<Exit>,
    timeout: Option<Duration>,
) -> watch::Receiver<Option<Exit>> {
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let exit = match tokio::time::timeout(timeout.unwrap_or(Duration::MAX), &mut exit).await {
            Ok(exit) => exit,
            Err(_) => {
                family.kill();
                exit.await.map(Exit::after_timeout)
            }
        };
        sender.send_replace(exit.ok());
    });
    receiver
}

async fn converse(
    family: Family,
    exit: watch::Receiver<Option<Exit>>,
    streams: Streams,
    channel: Channel,
) -> Result<()> {
    let Channel { reader, writer } = channel;
    let input = Arc::new(Sink::new(streams.input).inspect_err(|_| family.kill())?);
    let output = Source::new(streams.output).inspect_err(|_| family.kill())?;
    let error = streams.error.map(Source::new).transpose().inspect_err(|_| family.kill())?;
    let terminal = error.is_none().then(|| input.clone());
    let session =
        Session { family, writer: Mutex::new(writer), exit, unwanted: Default::default(), terminal };

    let (chunks, queue) = mpsc::channel(INPUT_WINDOW);
    let finish = async {
        session.writer.lock().await.flush().await?;
        let errors = async {
            match error {
                Some(error) => session.forward(error, OutputStream::Stderr).await,
                None => Ok(()),
            }
        };
        tokio::try_join!(session.forward(output, OutputStream::Stdout), errors)?;
        let exit = session.exited().await?;
        session.writer.lock().await.send(&Output::Exit(exit)).await
    };
    // Its input stays open until it is killed, or it could take a part for the whole.
    let mut input = Some(input);
    let result = tokio::select! {
        biased;
        result = finish => result,
        result = session.listen(reader, chunks) => result,
        result = session.feed(&mut input, queue) => result,
    };
    result.inspect_err(|_| family.kill())
}

impl Session {
    async fn exited(&self) -> Result<Exit> {
        self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).ok_or_else(gone)
    }

    /// Sends one stream, up to what it held when the command exited.
    async fn forward(&self, pipe: Source, stream: OutputStream) -> Result<()> {
        let send = async |bytes: Vec<u8>| self.writer.lock().await.send_data(stream as u8, &bytes).await;
        loop {
            tokio::select! {
                biased;
                _ = self.exited() => break,
                () = self.unwanted[stream as usize - 1].notified() => return Ok(()),
                bytes = pipe.read() => match bytes {
                    Some(bytes) => send(bytes).await?,
                    None => return Ok(()),
                },
            }
        }
        let mut backlog = 0;
        while backlog < MAX_BACKLOG {
            match pipe.read_now() {
                Ok(bytes) if bytes.is_empty() => return Ok(()),
                Ok(bytes) => {
                    backlog += bytes.len();
                    send(bytes).await?;
                }
                Err(_) => break,
            }
        }
        // Closing the pipe would kill a process left in the background at its next write.
        tokio::spawn(async move { while pipe.read().await.is_some() {} });
        Ok(())
    }

    /// Acts on the caller's messages. It ends only when the caller does.
    async fn listen(&self, mut reader: Reader, chunks: mpsc::Sender<Bytes>) -> Result<()> {
        let mut chunks = Some(chunks);
        let signal = |number| Signal::from_named_raw(number);
        loop {
            match reader.next().await?.ok_or_else(gone)? {
                Frame::Data(_, bytes) => match &chunks {
                    Some(chunks) => chunks.try_send(bytes).map_err(|_| gone())?,
                    None => self.writer.lock().await.send(&Output::InputTaken).await?,
                },
                Frame::Message(Input::EndOfInput) => chunks = None,
                Frame::Message(Input::Signal(number)) => {
                    signal(number).into_iter().for_each(|signal| self.family.signal_group(signal))
                }
                Frame::Message(Input::SignalAll(number)) => {
                    signal(number).into_iter().for_each(|signal| self.family.signal_all(signal))
                }
                Frame::Message(Input::Resize(size)) => {
                    // It fails only once the terminal is closed.
                    let _ = self.terminal.as_ref().map(|master| launch::resize(master, size));
                }
                Frame::Message(Input::CloseOutput(_)) if self.terminal.is_some() => {
                    self.family.signal_group(Signal::HUP)
                }
                Frame::Message(Input::CloseOutput(stream)) => self.unwanted[stream as usize - 1].notify_one(),
                Frame::Message(Input::Leave(_)) => {}
            }
        }
    }

    /// Writes standard input. What the command will no longer read is dropped.
    async fn feed(&self, open: &mut Option<Arc<Sink>>, mut chunks: mpsc::Receiver<Bytes>) -> Result<()> {
        let input = open.as_ref().ok_or_else(gone)?;
        let mut at_line_start = true;
        while let Some(bytes) = chunks.recv().await {
            at_line_start = bytes.ends_with(b"\n");
            let _ = input.write_all(&bytes).await;
            self.writer.lock().await.send(&Output::InputTaken).await?;
        }
        if self.terminal.is_some() {
            // Ctrl-D ends the input only at the start of a line. Elsewhere it first ends the line.
            let _ = input.write_all(if at_line_start { b"\x04" } else { b"\x04\x04" }).await;
        }
        *open = None;
        pending().await
    }
}
