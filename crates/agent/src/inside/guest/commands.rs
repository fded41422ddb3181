//! Commands that the agent holds. Each is an ordinary command, whose caller is the agent itself.
//!
//! Output goes to whoever is attached, at the pace of the slowest, and is dropped while nobody is.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::Signal;
use sandmount_spec::text::within_limit;
use sandmount_spec::{Error, ErrorKind, Exit, Result};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::lock;
use crate::guest::{Action, Held, Selector, Start};
use crate::inside::children::Family;
use crate::inside::{Agent, exec};
use crate::protocol::Input;
use crate::{CHUNK_LEN, Channel, Control, Event, Frame, Reader, Running, gone};

const MAX_HELD: usize = 1024;
const MAX_WRITE_LEN: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Commands {
    /// By pid, until each has ended.
    running: Mutex<BTreeMap<u32, Arc<Slot>>>,
    are_clocks_stopped: watch::Sender<bool>,
}

struct Slot {
    held: Held,
    family: Family,
    exit: watch::Receiver<Option<Exit>>,
    control: Control,
    takes_input: AtomicBool,
    has_timed_out: AtomicBool,
    followers: Mutex<Vec<mpsc::Sender<Event>>>,
}

type Following = (Held, mpsc::Receiver<Event>);

pub(super) async fn start(agent: &Arc<Agent>, start: Start) -> Result<Following> {
    let Start { mut command, tag, takes_input } = start;
    let commands = &agent.kept().commands;
    within_limit("commands that are running", lock(&commands.running).len() + 1, MAX_HELD)?;
    let limit = command.timeout.take();
    let (ours, theirs) = tokio::io::duplex(2 * CHUNK_LEN);
    let (tell, started) = oneshot::channel();
    tokio::spawn(exec::run(agent.clone(), command.clone(), Channel::new(theirs), Some(tell)));
    let mut running = Running::started(Channel::new(ours)).await?;
    let Ok((family, exit)) = started.await else {
        // The program could not be run, and its only output says why.
        let Event::Output(_, reason) = running.next().await? else { return Err(gone()) };
        return Err(Error::invalid(
            String::from_utf8_lossy(&reason).trim_start_matches("sandmount: ").trim(),
        ));
    };
    let takes_input = takes_input || command.terminal.is_some();
    let control = running.control().clone();
    if !takes_input {
        control.send(Input::EndOfInput).await;
    }
    let slot = Arc::new(Slot {
        held: Held { pid: family.leader.as_raw_pid().unsigned_abs(), tag, command },
        family,
        exit,
        control,
        takes_input: takes_input.into(),
        has_timed_out: false.into(),
        followers: Mutex::default(),
    });
    let following = slot.follow();
    lock(&commands.running).insert(slot.held.pid, slot.clone());
    tokio::spawn(slot.clone().pass_on(running));
    tokio::spawn(slot.see_out(agent.clone(), limit));
    Ok(following)
}

/// Sends a command's output and exit, until the caller leaves.
pub(super) async fn follow(following: Result<Following>, channel: Channel) -> Result<()> {
    let Channel { mut reader, mut writer } = channel;
    writer.send(&following.as_ref().map(|(held, _)| held)).await?;
    let (_, mut events) = following?;
    let forward = async {
        loop {
            match events.recv().await.ok_or_else(gone)? {
                Event::Output(stream, bytes) => writer.send_data(stream as u8, &bytes).await?,
                Event::Exit(exit) => return writer.send(&exit).await,
            }
        }
    };
    tokio::select! {
        result = forward => result,
        () = reader.closed() => Ok(()),
    }
}

impl Commands {
    pub(super) fn set_clocks_stopped(&self, stopped: bool) {
        self.are_clocks_stopped.send_if_modified(|now| std::mem::replace(now, stopped) != stopped);
    }

    pub(super) fn list(&self) -> Vec<Held> {
        lock(&self.running).values().filter(|slot| slot.is_running()).map(|slot| slot.held.clone()).collect()
    }

    fn find(&self, selector: &Selector) -> Result<Arc<Slot>> {
        let running = lock(&self.running);
        let mut running = running.values().filter(|slot| slot.is_running());
        let (found, wanted) = match selector {
            Selector::Pid(pid) => (running.find(|slot| slot.held.pid == *pid), format!("pid {pid}")),
            Selector::Tag(tag) => {
                (running.find(|slot| slot.held.tag.as_ref() == Some(tag)), format!("tag `{tag:.80}`"))
            }
        };
        found
            .cloned()
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("no command with {wanted} is running")))
    }

    pub(super) fn attach(&self, selector: &Selector) -> Result<Following> {
        Ok(self.find(selector)?.follow())
    }

    pub(super) async fn write(&self, selector: &Selector, caller: &mut Reader) -> Result<()> {
        let mut bytes = Vec::new();
        while let Frame::Data(_, chunk) = caller.next::<()>().await?.ok_or_else(gone)? {
            within_limit("bytes in one write of input", bytes.len() + chunk.len(), MAX_WRITE_LEN)?;
            bytes.extend_from_slice(&chunk);
        }
        let slot = self.find(selector)?;
        if !slot.takes_input.load(Ordering::Relaxed) {
            return Err(Error::invalid("the command's input is closed, or it was started with none"));
        }
        tokio::select! {
            written = slot.control.write(&bytes) => written,
            () = caller.closed() => Err(gone()),
        }
    }

    pub(super) async fn act(&self, selector: &Selector, action: Action) -> Result<()> {
        // A process that waits on a stuck mount does not die.
        const PATIENCE: Duration = Duration::from_secs(5);
        let slot = self.find(selector)?;
        match (action, slot.held.command.terminal) {
            (Action::CloseInput, Some(_)) => {
                return Err(Error::invalid("a terminal's input cannot be closed").with_hint("send Ctrl-D"));
            }
            (Action::CloseInput, None) => {
                slot.takes_input.store(false, Ordering::Relaxed);
                slot.control.send(Input::EndOfInput).await;
            }
            (Action::Resize(_), None) => return Err(Error::invalid("the command has no terminal")),
            (Action::Resize(size), Some(_)) => slot.control.send(Input::Resize(size)).await,
            (Action::Signal(number), _) => {
                let signal = Signal::from_named_raw(number)
                    .ok_or_else(|| Error::invalid(format!("{number} is not a signal")))?;
                slot.family.signal_group(signal);
                if signal == Signal::KILL {
                    let _ = timeout(PATIENCE, slot.ended()).await;
                }
            }
        }
        Ok(())
    }

    /// Waits for `time`, not counting any while the clocks are stopped.
    async fn run_down(&self, mut time: Duration) {
        let mut clocks = self.are_clocks_stopped.subscribe();
        loop {
            // Neither wait can fail while `self` keeps the channel open.
            let _ = clocks.wait_for(|stopped| !stopped).await;
            let began = Instant::now();
            tokio::select! {
                () = sleep(time) => return,
                _ = clocks.changed() => time = time.saturating_sub(began.elapsed()),
            }
        }
    }
}

impl Slot {
    fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    async fn ended(&self) {
        let _ = self.exit.clone().wait_for(Option::is_some).await;
    }

    fn follow(&self) -> Following {
        let (sender, events) = mpsc::channel(4);
        let mut followers = lock(&self.followers);
        followers.retain(|follower| !follower.is_closed());
        followers.push(sender);
        (self.held.clone(), events)
    }

    async fn pass_on(self: Arc<Self>, mut running: Running) {
        while let Ok(mut event) = running.next().await {
            if let Event::Exit(exit) = &mut event
                && self.has_timed_out.load(Ordering::Relaxed)
            {
                *exit = exit.after_timeout();
            }
            let followers = lock(&self.followers).clone();
            for follower in followers {
                // It fails only for one that has left.
                let _ = follower.send(event.clone()).await;
            }
        }
    }

    /// Kills it at its timeout, and forgets it at its end, though its last output may still be on its way.
    async fn see_out(self: Arc<Self>, agent: Arc<Agent>, limit: Option<Duration>) {
        let commands = &agent.kept().commands;
        if let Some(limit) = limit {
            tokio::select! {
                biased;
                () = self.ended() => {}
                () = commands.run_down(limit) => {
                    self.has_timed_out.store(true, Ordering::Relaxed);
                    self.family.signal_group(Signal::KILL);
                }
            }
        }
        self.ended().await;
        lock(&commands.running).retain(|_, slot| !Arc::ptr_eq(slot, &self));
    }
}
