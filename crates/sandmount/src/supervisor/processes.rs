//! Runs background commands as an ordinary client of the agent, and keeps their output and exit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustix::process::Signal;
use sandmount_agent::protocol::Input;
use sandmount_agent::{Call, Control, Event, Frame, Reader, Running, gone};
use sandmount_spec::text::within_limit;
use sandmount_spec::{Command, Context, ErrorKind, Exit, OutputStream, ProcessInfo, Result};
use tokio_util::sync::CancellationToken;

use super::activity::Busy;
use super::protocol::ProcessRequest;
use super::{Supervisor, daemon};
use crate::background::{self, Entry, Kept, LogWriter, not_running};
use crate::lock;
use crate::state::Folder;

const MAX_RUNNING: usize = 256;
/// Past this, the oldest commands that have ended are forgotten.
const MAX_KEPT: usize = 1000;

pub(super) struct Processes {
    table: Mutex<BTreeMap<u32, Slot>>,
    /// From now on a command ends because the sandbox does, so its exit is not its own.
    is_ending: AtomicBool,
}

struct Slot {
    entry: Entry,
    live: Option<Live>,
}

#[derive(Clone)]
struct Live {
    control: Control,
    ended: CancellationToken,
}

impl Slot {
    fn info(&self) -> ProcessInfo {
        self.entry.info(self.live.is_some())
    }
}

impl Processes {
    pub(super) fn load(folder: &Folder) -> Result<Self> {
        let slots =
            background::load_all(folder)?.into_iter().map(|entry| (entry.id, Slot { entry, live: None }));
        Ok(Self { table: Mutex::new(slots.collect()), is_ending: AtomicBool::new(false) })
    }

    pub(super) fn list(&self) -> Vec<ProcessInfo> {
        lock(&self.table).values().map(Slot::info).collect()
    }

    pub(super) fn expect_the_end(&self) {
        self.is_ending.store(true, Ordering::Relaxed);
    }

    fn live(&self) -> Vec<(u32, Live)> {
        lock(&self.table).iter().filter_map(|(id, slot)| Some((*id, slot.live.clone()?))).collect()
    }

    /// Kills the commands that still run, and returns once the last output of each is logged.
    pub(super) async fn finish_all(&self) {
        let live = self.live();
        for (_, live) in &live {
            kill(&live.control).await;
        }
        for (_, live) in &live {
            live.ended.cancelled().await;
        }
    }

    /// Leaves each running command with the agent, once its output so far is logged. Returns their ids.
    pub(super) async fn leave_all(&self) -> Vec<u32> {
        let live = self.live();
        for (id, live) in &live {
            live.control.send(Input::Leave(*id)).await;
            live.ended.cancelled().await;
        }
        live.into_iter().map(|(id, _)| id).collect()
    }

    /// Notes that those commands wait in a saved machine, unless they ended just before.
    pub(super) fn mark_kept(&self, ids: &[u32], folder: &Folder) -> Result<()> {
        let mut table = lock(&self.table);
        let entries = table.values_mut().map(|slot| &mut slot.entry);
        entries.filter(|entry| ids.contains(&entry.id) && entry.exit.is_none()).try_for_each(|entry| {
            entry.kept = Some(Kept::GoesOn);
            entry.save(folder)
        })
    }
}

impl Supervisor {
    pub(super) async fn start_process(self: &Arc<Self>, command: Command, service: bool) -> Result<u32> {
        self.launch(None, command, service).await
    }

    fn stopped_entries(&self, is_wanted: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        let table = lock(&self.processes.table);
        let stopped = table.values().filter(|slot| slot.live.is_none()).map(|slot| &slot.entry);
        stopped.filter(|entry| is_wanted(entry)).cloned().collect()
    }

    /// Goes on with the commands that a saved machine kept, if it was restored. Otherwise they are gone.
    pub(super) async fn rejoin_processes(self: &Arc<Self>, is_restored: bool) -> Result<()> {
        for mut entry in self.stopped_entries(|entry| entry.kept.is_some()) {
            let kept = entry.kept.take();
            if !is_restored {
                entry.save(&self.lease.folder)?;
                self.with_slot(entry.id, |slot| slot.entry.kept = None)?;
                continue;
            }
            let mut channel = self.machine.link().open().await?;
            channel.writer.send(&Call::Rejoin(entry.id)).await?;
            let running = Running::rejoined(channel).await?;
            if kept == Some(Kept::Killed) {
                kill(running.control()).await;
            }
            let busy = (!entry.service).then(|| self.activity.begin());
            self.catch_up().await;
            self.follow(Some(entry.id), |_| entry, running, busy, self.machine.oom_kills())?;
        }
        Ok(())
    }

    pub(super) async fn restart_services(self: &Arc<Self>) {
        for entry in self.stopped_entries(|entry| entry.service) {
            if let Err(error) = self.launch(Some(entry.id), entry.command, true).await {
                let message = format!("sandmount: cannot start the service again: {error:#}\n");
                let logged = LogWriter::open(&self.lease.folder, entry.id)
                    .and_then(|mut log| log.append(OutputStream::Stderr, message.as_bytes()));
                logged.unwrap_or_else(|_| daemon::log(&error));
            }
        }
    }

    async fn launch(self: &Arc<Self>, id: Option<u32>, command: Command, service: bool) -> Result<u32> {
        let running_now = lock(&self.processes.table).values().filter(|slot| slot.live.is_some()).count();
        within_limit("background commands", running_now + 1, MAX_RUNNING)?;
        let (busy, oom_kills) = ((!service).then(|| self.activity.begin()), self.machine.oom_kills());
        let mut channel = self.machine.link().open().await?;
        let call = if self.machine.keeper().is_some() { Call::Lasting } else { Call::Exec };
        channel.writer.send(&call(command.clone())).await?;
        let running = Running::started(channel).await?;
        let entry =
            |id| Entry { id, command, service, started_at: SystemTime::now(), exit: None, kept: None };
        self.follow(id, entry, running, busy, oom_kills)
    }

    /// Lists a command that is running, and keeps its output and exit. `oom_kills` is the count before it.
    fn follow(
        self: &Arc<Self>,
        id: Option<u32>,
        entry: impl FnOnce(u32) -> Entry,
        running: Running,
        busy: Option<Busy>,
        oom_kills: u64,
    ) -> Result<u32> {
        let (folder, mut table) = (&self.lease.folder, lock(&self.processes.table));
        let is_new = id.is_none();
        let id = id.unwrap_or_else(|| table.last_key_value().map_or(1, |(last, _)| last + 1));
        let entry = entry(id);
        // The record comes last, or a service that was refused would start at the next wake.
        let log = LogWriter::open(folder, id).context("cannot keep the command's output")?;
        match entry.save(folder) {
            // Its last record will do, so a full disk does not keep a service from starting again.
            Err(error) if !is_new && error.kind() == ErrorKind::Limit => daemon::log(&error),
            saved => saved?,
        }
        let live = Live { control: running.control().clone(), ended: CancellationToken::new() };
        table.insert(id, Slot { entry, live: Some(live) });
        if table.len() > MAX_KEPT {
            let mut ended = table.extract_if(.., |_, slot| slot.live.is_none() && !slot.entry.service);
            ended.next().inspect(|(_, oldest)| oldest.entry.delete(folder));
        }

        let supervisor = self.clone();
        self.spawn(async move {
            let mut exit = record_output(running, log).await.ok();
            if let Some(exit) = exit.as_mut().filter(|exit| !exit.success()) {
                supervisor.catch_up().await;
                exit.out_of_memory = supervisor.machine.oom_kills() > oom_kills;
            }
            supervisor.record_exit(id, exit);
            drop(busy);
        });
        Ok(id)
    }

    fn record_exit(&self, id: u32, exit: Option<Exit>) {
        let mut table = lock(&self.processes.table);
        let Some(slot) = table.get_mut(&id) else { return };
        if exit.is_some() && !self.processes.is_ending.load(Ordering::Relaxed) {
            slot.entry.exit = exit;
            slot.entry.save(&self.lease.folder).unwrap_or_else(|error| daemon::log(&error));
        }
        slot.live.take().inspect(|live| live.ended.cancel());
    }

    fn with_slot<T>(&self, id: u32, action: impl FnOnce(&mut Slot) -> T) -> Result<T> {
        lock(&self.processes.table)
            .get_mut(&id)
            .map(action)
            .ok_or_else(|| Entry::not_found(&self.lease.folder, id))
    }

    pub(super) async fn process_request(
        &self,
        id: u32,
        request: ProcessRequest,
        caller: &mut Reader,
    ) -> Result<ProcessInfo> {
        if request == ProcessRequest::Kill {
            self.with_slot(id, |slot| slot.entry.retire(&self.lease.folder))??;
        }
        match (request, self.with_slot(id, |slot| slot.live.clone())?) {
            (ProcessRequest::Write, None) => return Err(not_running(id)),
            (ProcessRequest::Write, Some(live)) => {
                while let Frame::Data(_, bytes) = caller.next::<()>().await?.ok_or_else(gone)? {
                    live.control.write(&bytes).await?;
                }
            }
            (ProcessRequest::Info, _) | (_, None) => {}
            (ProcessRequest::Signal(signal), Some(live)) => live.control.send(Input::SignalAll(signal)).await,
            (ProcessRequest::CloseInput, Some(live)) => live.control.send(Input::EndOfInput).await,
            (ProcessRequest::Kill | ProcessRequest::Wait, Some(live)) => {
                if request == ProcessRequest::Kill {
                    kill(&live.control).await;
                }
                live.ended.run_until_cancelled(caller.closed()).await;
            }
        }
        self.with_slot(id, |slot| slot.info())
    }
}

async fn kill(command: &Control) {
    command.send(Input::SignalAll(Signal::KILL.as_raw())).await;
    command.send(Input::Signal(Signal::KILL.as_raw())).await;
}

async fn record_output(mut running: Running, mut log: LogWriter) -> Result<Exit> {
    loop {
        match running.next().await? {
            // A full disk costs output, not the command.
            Event::Output(stream, bytes) => drop(log.append(stream, &bytes)),
            Event::Exit(exit) => return Ok(exit),
        }
    }
}
