//! How many sandboxes, commands and connections there may be. Past a limit, a request is refused at once.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use sandmount::{Client, Error, ErrorKind};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, watch};

use crate::web::{Answer, Failure};

pub(crate) type Slot = OwnedSemaphorePermit;

pub(crate) struct Capacity {
    max_sandboxes: Option<usize>,
    /// How many sandboxes are being created. Each may have its folder already, or not yet.
    creating: watch::Sender<usize>,
    /// Held from a count until its room is taken.
    counting: Mutex<()>,
    pub(crate) commands: Pool,
    pub(crate) connections: Pool,
}

pub(crate) struct Pool {
    free: Arc<Semaphore>,
    size: usize,
}

/// Room for a sandbox, kept while it is being created.
pub(crate) struct Reservation(watch::Sender<usize>);

impl Capacity {
    /// With 0 `sandboxes`, there may be any number.
    pub(crate) fn new(sandboxes: usize, commands: usize, connections: usize) -> Self {
        Self {
            max_sandboxes: Some(sandboxes).filter(|&limit| limit > 0),
            creating: watch::Sender::new(0),
            counting: Mutex::default(),
            commands: Pool::new(commands),
            connections: Pool::new(connections),
        }
    }

    pub(crate) fn unlimited() -> Self {
        Self::new(0, usize::MAX, usize::MAX)
    }

    pub(crate) fn command(&self) -> Answer<Slot> {
        self.commands.take("commands")
    }

    pub(crate) fn connection(&self) -> Answer<Slot> {
        self.connections.take("connections")
    }

    /// Sandboxes are counted by their records, so those of other servers and of the CLI count too.
    pub(crate) async fn sandbox(&self, client: &Client) -> Answer<Option<Reservation>> {
        const PATIENCE: Duration = Duration::from_secs(30);
        let Some(limit) = self.max_sandboxes else { return Ok(None) };
        let mut changes = self.creating.subscribe();
        let deadline = tokio::time::Instant::now() + PATIENCE;
        loop {
            let turn = self.counting.lock().await;
            // In this order, one whose creation ends meanwhile is not missed.
            let room = limit.saturating_sub(*changes.borrow_and_update());
            let existing = client.count(room).await?;
            if existing < room {
                self.creating.send_modify(|creating| *creating += 1);
                return Ok(Some(Reservation(self.creating.clone())));
            }
            drop(turn);
            // Those under way may have been counted twice, so the answer is in doubt until they end.
            if existing >= limit || tokio::time::timeout_at(deadline, changes.changed()).await.is_err() {
                return Err(full("sandboxes", limit));
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.send_modify(|creating| *creating -= 1);
    }
}

impl Pool {
    fn new(size: usize) -> Self {
        let size = size.min(Semaphore::MAX_PERMITS);
        Self { free: Arc::new(Semaphore::new(size)), size }
    }

    fn take(&self, what: &str) -> Answer<Slot> {
        self.free.clone().try_acquire_owned().map_err(|_| full(what, self.size))
    }

    pub(crate) fn in_use(&self) -> usize {
        self.size - self.free.available_permits()
    }
}

fn full(what: &str, limit: usize) -> Failure {
    let error = Error::new(ErrorKind::Limit, format!("too many {what}: this server's limit is {limit}"))
        .with_hint(format!("try again when there are fewer, or start the server with a higher --max-{what}"));
    Failure::with_status(error, StatusCode::TOO_MANY_REQUESTS)
}
