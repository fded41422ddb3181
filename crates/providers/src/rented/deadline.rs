//! The time at which the service stops a machine, unless it hears from us.

use std::sync::Weak;
use std::time::Duration;

use sandmount_spec::{Error, ErrorKind, Result};
use tokio::time::{Instant, sleep};

use super::{Remote, lock};

impl Remote {
    /// How long it has until the service stops it.
    pub async fn time_left(&self) -> Result<Option<Duration>> {
        let deadline = *lock(&self.deadline);
        match deadline {
            Some(deadline) => Ok(Some(deadline.saturating_duration_since(Instant::now()))),
            None => self.machine.keep_alive().await.map_err(|error| self.explain(&error)),
        }
    }
}

/// Puts off the service's deadline. Once it will go no further, the machine fails while it can still flush.
pub(super) async fn keep_alive(remote: Weak<Remote>) {
    const LAST_MOMENT: Duration = Duration::from_secs(45);
    const RETRY: Duration = Duration::from_secs(5);
    // A short run is over before this, and saves the request.
    sleep(Duration::from_secs(2)).await;
    while let Some(remote) = remote.upgrade().filter(|remote| !remote.failed.is_cancelled()) {
        let before = *lock(&remote.deadline);
        let pause = match remote.machine.keep_alive().await {
            Ok(None) => return,
            Ok(Some(left)) => {
                let deadline = Instant::now() + left;
                *lock(&remote.deadline) = Some(deadline);
                if let Some(mounts) = remote.mounts() {
                    mounts.expect_stop(left).await;
                }
                let has_not_moved = before.is_some_and(|before| deadline < before + Duration::from_secs(1));
                if left <= LAST_MOMENT && has_not_moved {
                    let error =
                        Error::new(ErrorKind::Limit, "the machine has run for as long as it may at a time");
                    remote.fail(remote.provider.blame(&error.with_hint("its next use starts it again")));
                }
                left / 3
            }
            Err(error) => {
                // Nobody is asking, but a machine that is gone has to fail.
                remote.explain(&error);
                RETRY
            }
        };
        drop(remote);
        sleep(pause).await;
    }
}
