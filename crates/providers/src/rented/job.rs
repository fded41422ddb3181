//! One step on a machine, from the service's start of it to its exit.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use base64::prelude::*;
use sandmount_agent::CHUNK_LEN;
use sandmount_spec::text::{printable, within_limit};
use sandmount_spec::{OutputStream, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{IsolatedMachine, RemoteCommand, RemoteInput, RemoteOutput, RemoteStreams, garbled};

/// The exit code of a step that did nothing, because the machine has restarted or its mount server has died.
pub const RESTARTED: i32 = 200;

/// Dropping it stops the listening, and not the step.
pub(super) struct Job {
    output: mpsc::Receiver<(OutputStream, Vec<u8>)>,
    exit: AbortOnDropHandle<Result<i32>>,
}

pub(super) enum Piece {
    Output(OutputStream, Vec<u8>),
    /// The last.
    Exit(i32),
}

/// A step's standard input, which ends when this is dropped.
pub(super) struct Feed(mpsc::Sender<Vec<u8>>);

impl Feed {
    pub(super) fn new() -> (Self, RemoteInput) {
        let (sender, receiver) = mpsc::channel(RemoteInput::MAX_LEN / CHUNK_LEN);
        (Self(sender), RemoteInput(receiver))
    }

    /// What the step will no longer read is dropped.
    pub(super) async fn write(&self, bytes: &[u8]) {
        for chunk in bytes.chunks(CHUNK_LEN) {
            let _ = self.0.send(chunk.to_vec()).await;
        }
    }
}

/// A step that has ended.
pub(super) struct Finished {
    pub(super) code: i32,
    pub(super) stdout: Vec<u8>,
    pub(super) stderr: String,
}

impl Finished {
    pub(super) fn decoded(&self) -> Result<Vec<u8>> {
        BASE64_STANDARD.decode(self.stdout.trim_ascii()).map_err(|_| garbled())
    }

    /// A program that has left a daemon to do its work succeeds, and shows a failure only by printing nothing.
    pub(super) fn or_silent(self) -> Self {
        Self { code: if self.code == 0 && self.stdout.is_empty() { 1 } else { self.code }, ..self }
    }

    /// Why it failed, fit to be shown.
    pub(super) fn complaint(&self) -> String {
        match self.stderr.trim().lines().next_back() {
            Some(line) => format!("{:.500}", printable(line)),
            None => format!("exit code {}", self.code),
        }
    }
}

impl Job {
    pub(super) fn start(
        machine: &Arc<dyn IsolatedMachine>,
        command: RemoteCommand,
        input: Option<RemoteInput>,
    ) -> Self {
        let ((sender, output), machine) = (mpsc::channel(4), machine.clone());
        let streams = RemoteStreams { input, output: RemoteOutput(sender) };
        let exit = tokio::spawn(async move { machine.exec(command, streams).await });
        Self { output, exit: AbortOnDropHandle::new(exit) }
    }

    /// Its errors are the service's. It is safe to cancel, and must not be called after the last piece.
    pub(super) async fn next(&mut self) -> Result<Piece> {
        match self.output.recv().await {
            Some((stream, bytes)) => Ok(Piece::Output(stream, bytes)),
            None => (&mut self.exit).await.map_err(std::io::Error::other)?.map(Piece::Exit),
        }
    }

    pub(super) async fn finish(mut self) -> Result<Finished> {
        /// Room for a listing of two million files.
        const MAX_OUTPUT_LEN: usize = 192 << 20;
        const MAX_ERROR_LEN: usize = 64 << 10;
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        loop {
            match self.next().await? {
                Piece::Output(OutputStream::Stdout, bytes) => {
                    within_limit("bytes in an answer", stdout.len() + bytes.len(), MAX_OUTPUT_LEN)?;
                    stdout.extend_from_slice(&bytes);
                }
                Piece::Output(_, bytes) if stderr.len() < MAX_ERROR_LEN => stderr.extend_from_slice(&bytes),
                Piece::Output(..) => {}
                Piece::Exit(code) => {
                    return Ok(Finished {
                        code,
                        stdout,
                        stderr: String::from_utf8_lossy(&stderr).into_owned(),
                    });
                }
            }
        }
    }
}

impl RemoteCommand {
    /// A service takes only text, so if any of these is not, all are escaped for `printf %b`.
    pub(super) fn with_words(mut self, words: &[impl AsRef<OsStr>]) -> Self {
        let texts: Option<Vec<_>> =
            words.iter().map(|word| word.as_ref().to_str().map(str::to_owned)).collect();
        match texts {
            Some(texts) => self.args.extend(texts),
            None => {
                self.args.extend(words.iter().map(|word| escape(word.as_ref().as_bytes())));
                self.env.insert("SM_ESCAPED".into(), "yes".into());
            }
        }
        self
    }

    pub(super) fn with(mut self, variable: &str, value: impl ToString) -> Self {
        self.env.insert(format!("SM_{variable}"), value.to_string());
        self
    }

    pub(super) fn once(self) -> Self {
        Self { repeatable: false, ..self }
    }
}

fn escape(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'\\' | 0x80.. => format!("\\0{byte:03o}"),
        _ => char::from(byte).to_string(),
    };
    bytes.iter().map(escape).collect()
}
