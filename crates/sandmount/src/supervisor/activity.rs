//! Whether a sandbox is in use.

use std::time::Duration;

use tokio::sync::watch;

/// Counts the calls and commands under way. Any change, or a touch, starts the idle time anew.
#[derive(Clone, Default)]
pub(crate) struct Activity(watch::Sender<usize>);

/// Keeps the sandbox from being idle.
pub(crate) struct Busy(Activity);

impl Activity {
    pub(crate) fn begin(&self) -> Busy {
        self.0.send_modify(|count| *count += 1);
        Busy(self.clone())
    }

    pub(crate) fn touch(&self) {
        self.0.send_modify(|_| {});
    }

    /// Waits until nothing has happened for `time`. The result tells whether that is still so.
    pub(crate) async fn idle_for(&self, time: Duration) -> impl Fn() -> bool + use<> {
        let mut changes = self.0.subscribe();
        loop {
            // Neither wait can fail while `self` keeps the channel open.
            let _ = changes.wait_for(|count| *count == 0).await;
            if tokio::time::timeout(time, changes.changed()).await.is_err() {
                return move || changes.has_changed().is_ok_and(|changed| !changed);
            }
        }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}
