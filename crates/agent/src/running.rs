//! The client's side of a running command.

use std::sync::Arc;

use bytes::Bytes;
use sandmount_spec::{Error, ErrorKind, Exit, OutputStream, Result};
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio::task::JoinHandle;

use crate::protocol::{BYTES, INPUT_WINDOW, Input, Output};
use crate::{CHUNK_LEN, Channel, Frame, Reader, Writer, gone};

/// What a running command does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A chunk of output, which may end anywhere, even inside a character.
    Output(OutputStream, Bytes),
    /// The last event.
    Exit(Exit),
}

/// A command that has started. Dropping it before the command ends kills all that the command started.
pub struct Running {
    events: mpsc::Receiver<Result<Event>>,
    control: Control,
    pump: JoinHandle<()>,
}

/// Sends input and signals to a running command.
#[derive(Clone)]
pub struct Control(Arc<Shared>);

struct Shared {
    writer: Mutex<Option<Writer>>,
    window: Semaphore,
}

impl Running {
    /// Waits for the start of the command that was called on `channel`.
    pub async fn started(mut channel: Channel) -> Result<Self> {
        channel.reader.reply::<()>().await?;
        Ok(Self::new(channel, INPUT_WINDOW))
    }

    /// The same after a [`crate::Call::Rejoin`].
    pub async fn rejoined(mut channel: Channel) -> Result<Self> {
        let untaken = channel.reader.reply().await?;
        Ok(Self::new(channel, INPUT_WINDOW.saturating_sub(untaken)))
    }

    fn new(channel: Channel, window: usize) -> Self {
        let shared = Shared { writer: Mutex::new(Some(channel.writer)), window: Semaphore::new(window) };
        let control = Control(Arc::new(shared));
        let (sender, events) = mpsc::channel(4);
        let pump = tokio::spawn(pump(channel.reader, sender, control.clone()));
        Self { events, control, pump }
    }

    /// The next event. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Event> {
        self.events.recv().await.unwrap_or_else(|| Err(gone()))
    }

    pub fn control(&self) -> &Control {
        &self.control
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.pump.abort();
        let shared = self.control.0.clone();
        shared.window.close();
        // Copies of the control must not keep the channel open.
        if shared.writer.try_lock().map(|mut writer| writer.take()).is_err()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(async move { drop(shared.writer.lock().await.take()) });
        }
    }
}

/// Reads apart from the caller, so that input flows while the caller is busy writing it.
async fn pump(mut reader: Reader, events: mpsc::Sender<Result<Event>>, control: Control) {
    let window = &control.0.window;
    loop {
        let event = match reader.next().await {
            Ok(Some(Frame::Message(Output::InputTaken))) => {
                window.add_permits(usize::from(window.available_permits() < INPUT_WINDOW));
                continue;
            }
            Ok(Some(Frame::Message(Output::Exit(exit)))) => Ok(Event::Exit(exit)),
            Ok(Some(Frame::Message(Output::Failed(error)))) => Err(error),
            Ok(Some(Frame::Data(1, bytes))) => Ok(Event::Output(OutputStream::Stdout, bytes)),
            Ok(Some(Frame::Data(_, bytes))) => Ok(Event::Output(OutputStream::Stderr, bytes)),
            Ok(None) => Err(gone()),
            Err(error) => Err(error),
        };
        let is_last = !matches!(event, Ok(Event::Output(..)));
        if is_last {
            window.close();
        }
        if events.send(event).await.is_err() || is_last {
            return;
        }
    }
}

impl Control {
    /// Writes to standard input, as fast as the command reads it.
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        for chunk in bytes.chunks(CHUNK_LEN) {
            self.0.window.acquire().await.map_err(|_| ended())?.forget();
            let mut writer = self.0.writer.lock().await;
            // The other end hangs up at the exit, which we may not have read yet. The events say how it ended.
            writer.as_mut().ok_or_else(ended)?.send_data(BYTES, chunk).await.map_err(|_| ended())?;
        }
        Ok(())
    }

    /// Sends a message. For a command that has ended there is nothing left to do, which is no error.
    pub async fn send(&self, input: Input) {
        if let Some(writer) = self.0.writer.lock().await.as_mut() {
            let _ = writer.send(&input).await;
        }
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::NotReady, "the command has ended")
}
