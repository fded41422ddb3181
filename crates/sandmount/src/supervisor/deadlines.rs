//! Ends or pauses the sandbox when its TTL or its term says so.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandmount_agent::Call;
use sandmount_agent::guest::GuestCall;
use sandmount_spec::{Result, Status};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::lifecycle::AGENT_PATIENCE;
use super::protocol::Ending;
use super::{Supervisor, daemon};
use crate::lock;
use crate::term::{Outcome, TermChange};

impl Supervisor {
    /// Starts the timer anew. Callers hold the turn, so the old one is stopped only while it waits.
    ///
    /// With `is_patient`, a deadline that has passed already waits until the sandbox is idle.
    pub(super) fn keep_deadlines(self: &Arc<Self>, is_patient: bool) {
        let (pause, expires_at) = {
            let record = lock(&self.record);
            let term = record.term.as_ref().filter(|term| term.outcome() != Outcome::Remove);
            (term.map(|term| (term.ends_at, term.outcome())), record.expires_at())
        };
        let mut timer = lock(&self.timer);
        *timer = None;
        if pause.is_none() && expires_at.is_none() {
            return;
        }
        let (supervisor, stop) = (self.clone(), CancellationToken::new());
        *timer = Some(stop.clone().drop_guard());
        self.spawn(stop.run_until_cancelled_owned(async move {
            if let Some((time, outcome)) = pause.filter(|(time, _)| expires_at.is_none_or(|end| *time < end))
            {
                supervisor.wait_until(time, is_patient).await;
                let _turn = supervisor.take_turn().await;
                let paused = match supervisor.pause_for(outcome).await {
                    Ok(true) => supervisor.end(Ending::Hibernate).await,
                    paused => paused.map(drop),
                };
                paused.unwrap_or_else(|error| daemon::log(&error));
            }
            if let Some(time) = expires_at {
                supervisor.wait_until(time, is_patient).await;
                supervisor.end_by_itself(Ending::Expire).await;
            }
        }));
    }

    async fn wait_until(&self, time: SystemTime, is_patient: bool) {
        // Unsent writes may have kept it past its time. Whoever woke it then gets to finish.
        if is_patient && time <= SystemTime::now() {
            drop(self.activity.idle_for(Duration::from_secs(1)).await);
        }
        // Timers stand still while the host sleeps, and a deadline does not.
        while let Ok(left) = time.duration_since(SystemTime::now()) {
            sleep(left.min(Duration::from_secs(60))).await;
        }
    }

    /// Returns whether it was paused, and whether it is still to be hibernated.
    pub(super) async fn change_term(self: &Arc<Self>, change: TermChange) -> Result<(bool, bool)> {
        let mut record = self.record();
        let was_paused = record.change_term(change)?;
        let hibernates = match change {
            TermChange::End(outcome @ Outcome::Pause { .. }) => self.pause_for(outcome).await?,
            _ => false,
        };
        self.lease.save(&record)?;
        lock(&self.record).term = record.term;
        // Whoever ends the term goes on to end the sandbox, and is the one to hear how that went.
        self.keep_deadlines(matches!(change, TermChange::End(_)));
        Ok((was_paused, hibernates))
    }

    /// Stops the timeouts of its commands. It then freezes it, or returns `true` if it is to be hibernated.
    async fn pause_for(&self, outcome: Outcome) -> Result<bool> {
        if self.status() == Status::Running {
            let stop_clocks = async {
                let mut channel = self.machine.link().open().await?;
                channel.writer.send(&Call::Guest(Box::new(GuestCall::StopClocks))).await?;
                channel.reader.reply::<()>().await
            };
            // Without it, a command may time out during the pause. That is no reason not to pause.
            let _ = timeout(AGENT_PATIENCE, stop_clocks).await;
        }
        let hibernates = outcome.hibernates(&self.record())?;
        if !hibernates {
            self.pause().await?;
        }
        Ok(hibernates)
    }
}
