//! The last that the guest's kernel, QEMU and virtiofsd said, to tell why one of them stopped.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sandmount_spec::text::printable;
use sandmount_spec::{Error, Result};
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use super::vm::socket_pair;

const KEPT: usize = 8 << 10;
const LINES_TOLD: usize = 4;

#[derive(Clone, Default)]
pub(super) struct Console {
    tail: Arc<Mutex<Vec<u8>>>,
    closed: CancellationToken,
}

impl Console {
    /// Also returns the end that they write to.
    pub(super) fn open() -> Result<(Self, OwnedFd)> {
        let ((mut reader, writer), console) = (socket_pair()?, Self::default());
        let Self { tail, closed } = console.clone();
        tokio::spawn(async move {
            let mut buffer = vec![0; KEPT];
            while let Ok(length @ 1..) = reader.read(&mut buffer).await {
                let mut tail = tail.lock().unwrap_or_else(PoisonError::into_inner);
                tail.extend(&buffer[..length]);
                let excess = tail.len().saturating_sub(KEPT);
                tail.drain(..excess);
            }
            closed.cancel();
        });
        Ok((console, writer))
    }

    /// Waits a moment for the last words of a machine that is ending.
    pub(super) async fn settle(&self) {
        let _ = tokio::time::timeout(Duration::from_secs(1), self.closed.cancelled()).await;
    }

    /// Gives an error those words as its cause, if there are any.
    pub(super) fn explain(&self, error: Error) -> Error {
        let tail = self.tail.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&tail);
        let mut lines: Vec<_> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.contains("warning: hub 0"))
            .collect();
        // A trace follows, which says nothing of the reason.
        if let Some(panic) = lines.iter().position(|line| line.contains("Kernel panic")) {
            lines.truncate(panic + 1);
        }
        let words = lines[lines.len().saturating_sub(LINES_TOLD)..].join("; ");
        if words.is_empty() { error } else { error.with_cause(format!("{:.1000}", printable(&words))) }
    }
}
