//! Lets callers in, and passes each request to the part that does it.

use std::sync::Arc;
use std::time::Duration;

use sandmount_agent::Channel;
use sandmount_spec::{HostRule, Network, Result, Status};
use serde::Serialize;
use tokio::net::UnixListener;
use tokio::sync::MutexGuard;

use super::Supervisor;
use super::protocol::{self, Accepted, Ending, Heir, ProcessRequest, Request};
use crate::changes::review;
use crate::lock;

impl Supervisor {
    fn set_network(&self, network: Network, rules: Vec<HostRule>) -> Result<()> {
        let mut record = self.record();
        record.set_network(network, rules)?;
        self.machine.set_network(network, &record.spec.allow_hosts)?;
        self.lease.save(&record)?;
        lock(&self.record).spec = record.spec;
        Ok(())
    }

    pub(super) async fn serve(self: &Arc<Self>, listener: UnixListener) {
        while let Some(connection) = self.ended.run_until_cancelled(listener.accept()).await {
            match connection {
                // A request fails only when its caller has gone, so there is nobody to tell.
                Ok((connection, _)) => self.spawn(self.clone().answer(Channel::new(connection))),
                // Out of descriptors or memory, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    /// Waits for the transition under way. If that was the last, it waits for ever: the task is about to be
    /// dropped, and with it the connection, which tells the caller to try again.
    pub(super) async fn take_turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.turn.lock().await;
        if self.ended.is_cancelled() {
            std::future::pending::<()>().await;
        }
        turn
    }

    async fn answer(self: Arc<Self>, mut caller: Channel) -> Result<()> {
        let request = match protocol::receive(&mut caller).await {
            Ok(request) => request,
            Err(error) => return reply::<()>(&mut caller, Err(error)).await,
        };
        let (only_looks, needs_running) = match request {
            Request::Info
            | Request::Processes
            | Request::Process(_, ProcessRequest::Info | ProcessRequest::Wait) => (true, false),
            Request::Pause
            | Request::ChangeTerm(_)
            | Request::SetNetwork(..)
            | Request::Hold(_)
            | Request::End(_)
            | Request::Flush(_)
            | Request::Review(..) => (false, false),
            _ => (false, true),
        };
        // Left unaccepted, the caller goes to the next supervisor, which says what became of the machine.
        if needs_running && self.machine.remote().is_some_and(|remote| remote.has_failed()) {
            std::future::pending::<()>().await;
        }
        let _busy = (!only_looks).then(|| self.activity.begin());
        let turn = if only_looks { None } else { Some(self.take_turn().await) };
        let in_term =
            if matches!(request, Request::AgentInTerm) { lock(&self.record).check_in_term() } else { Ok(()) };
        let admitted = if needs_running && in_term.is_ok() { self.resume().await } else { in_term };
        if needs_running && admitted.is_ok() {
            self.catch_up().await;
        }
        let oom_kills = lock(&self.record).spec.limits.memory.map(|_| self.machine.oom_kills());
        reply(&mut caller, admitted.clone().map(|()| Accepted { oom_kills })).await?;
        admitted?;

        match request {
            Request::Info => reply(&mut caller, Ok(self.info().await)).await,
            Request::Wake => reply(&mut caller, Ok(())).await,
            Request::Pause => reply(&mut caller, self.pause().await).await,
            Request::ChangeTerm(change) => reply(&mut caller, self.change_term(change).await).await,
            Request::SetNetwork(network, rules) => reply(&mut caller, self.set_network(network, rules)).await,
            Request::Hold(heir) => self.hold(caller, heir).await,
            Request::End(ending) => self.end_for(caller, ending).await,
            Request::AddMount(mount) => reply(&mut caller, self.add_mount(*mount).await).await,
            Request::RemoveMount { path, force } => {
                reply(&mut caller, self.remove_mount(&path, force).await).await
            }
            Request::Processes => reply(&mut caller, Ok(self.processes.list())).await,
            Request::Review(paths, ask) => {
                let turn = turn.filter(|_| !ask.only_looks());
                let answer = async {
                    self.write_back().await?;
                    review::answer(&self.stores, &self.record().spec.mounts, &paths, ask).await
                };
                let answer = answer.await;
                drop(turn);
                review::send(&mut caller.writer, answer).await
            }
            // The rest may take long, and change nothing that a transition depends on.
            Request::Flush(path) => {
                drop(turn);
                let flush = async {
                    let mounts = self.record().mounts_at(path.as_ref())?;
                    self.write_back().await?;
                    self.stores.flush(&mounts).await?;
                    self.stores.tell_conflicts(&mounts)
                };
                reply(&mut caller, flush.await).await
            }
            Request::Start { command, service } => {
                drop(turn);
                reply(&mut caller, self.start_process(command, service).await).await
            }
            Request::Process(id, request) => {
                drop(turn);
                let result = self.process_request(id, request, &mut caller.reader).await;
                reply(&mut caller, result).await
            }
            Request::Agent | Request::AgentInTerm => {
                drop(turn);
                match self.machine.link().open().await {
                    Ok(agent) => caller.relay(agent).await,
                    Err(error) => reply::<()>(&mut caller, Err(error)).await?,
                }
                Ok(())
            }
        }
    }

    async fn hold(&self, mut caller: Channel, heir: Option<Heir>) -> Result<()> {
        let was_running = self.status() == Status::Running;
        let held = async {
            self.pause().await?;
            self.write_back().await?;
            let record = self.record();
            self.stores.flush(&record.spec.mounts).await?;
            if let Some(heir) = heir {
                heir.inherit(&self.home, &self.stores, &record).await?;
            }
            Ok(record)
        };
        if reply(&mut caller, held.await).await.is_ok() {
            caller.reader.closed().await;
        }
        if was_running { self.resume().await } else { Ok(()) }
    }

    async fn end_for(&self, mut caller: Channel, ending: Ending) -> Result<()> {
        let (has_ended, result) = self.try_to_end(ending, true).await;
        let told = reply(&mut caller, Ok((has_ended, result))).await;
        if has_ended {
            lock(&self.mourners).push(caller);
            self.ended.cancel();
        }
        told
    }
}

async fn reply<T: Serialize>(caller: &mut Channel, result: Result<T>) -> Result<()> {
    caller.writer.send(&result).await
}
