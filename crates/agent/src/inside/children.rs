//! Pid 1's duties: reaping every process, and signalling many at once.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, kill_process_group, wait};
use sandmount_linux::command::{all_processes, processes_tagged};
use sandmount_spec::Exit;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::OomScore;

#[derive(Default)]
pub(super) struct Children(Mutex<State>);

#[derive(Default)]
struct State {
    last_tag: u32,
    waiting: HashMap<Pid, oneshot::Sender<Exit>>,
    /// While commands are being spawned, an unknown pid may be one of them that was quick to end.
    spawning: usize,
    unclaimed: HashMap<Pid, Exit>,
    /// While paused, the processes that the workload had stopped itself.
    stopped_before_pause: Option<HashSet<Pid>>,
    oom_score: Option<OomScore>,
}

/// A command's first process, and the tag that all its descendants carry.
#[derive(Clone, Copy)]
pub(super) struct Family {
    pub(super) leader: Pid,
    tag: u32,
}

pub(super) fn exits() -> io::Result<unix::Signal> {
    unix::signal(SignalKind::child())
}

impl Children {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn set_oom_score(&self, score: Option<OomScore>) {
        self.state().oom_score = score;
    }

    pub(super) fn are_yet_to_come(&self) -> bool {
        self.state().last_tag == 0
    }

    /// Runs `spawn` with a fresh tag, and gives the end of the process that it made.
    pub(super) fn adopt<E>(
        &self,
        spawn: impl FnOnce(u32) -> Result<Pid, E>,
    ) -> Result<(Family, oneshot::Receiver<Exit>), E> {
        let tag = {
            let mut state = self.state();
            state.spawning += 1;
            state.oom_score.iter().for_each(|score| score.set_expendable(true));
            state.last_tag = state.last_tag.wrapping_add(1);
            state.last_tag
        };
        let spawned = spawn(tag);
        let mut state = self.state();
        let adopted = spawned.map(|leader| {
            let (sender, receiver) = oneshot::channel();
            match state.unclaimed.remove(&leader) {
                Some(exit) => drop(sender.send(exit)),
                None => drop(state.waiting.insert(leader, sender)),
            }
            (Family { leader, tag }, receiver)
        });
        state.spawning -= 1;
        if state.spawning == 0 {
            state.unclaimed.clear();
            state.oom_score.iter().for_each(|score| score.set_expendable(false));
        }
        adopted
    }

    pub(super) fn reap(&self) {
        let mut state = self.state();
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            match state.waiting.remove(&pid) {
                Some(waiter) => drop(waiter.send(exit_of(status))),
                None if state.spawning > 0 => drop(state.unclaimed.insert(pid, exit_of(status))),
                None => {}
            }
        }
    }

    pub(super) async fn pause(&self) {
        let stopped = || all_processes().into_iter().filter(|&pid| state_of(pid) == Some('T')).collect();
        self.state().stopped_before_pause.get_or_insert_with(stopped);
        signal_everyone(Signal::STOP);
        wait_until(Duration::from_secs(1), || {
            all_processes().into_iter().all(|pid| state_of(pid) != Some('R'))
        })
        .await;
    }

    pub(super) fn resume(&self) {
        let Some(stopped) = self.state().stopped_before_pause.take() else { return };
        // Children go first, so that a shell never finds its job stopped.
        for pid in all_processes().into_iter().rev().filter(|pid| !stopped.contains(pid)) {
            let _ = kill_process(pid, Signal::CONT);
        }
    }
}

/// Signals that find nobody are ignored throughout: a process that has gone needs none.
impl Family {
    pub(super) fn signal_group(self, signal: Signal) {
        let _ = kill_process_group(self.leader, signal);
    }

    pub(super) fn signal_all(self, signal: Signal) {
        let mut done = HashSet::new();
        loop {
            let fresh: Vec<_> =
                processes_tagged(self.tag).into_iter().filter(|&pid| done.insert(pid)).collect();
            for &pid in &fresh {
                let _ = kill_process(pid, signal);
            }
            // A process may fork just before it is killed. After any other signal it may fork for ever.
            if fresh.is_empty() || signal != Signal::KILL {
                break;
            }
        }
    }

    pub(super) fn kill(self) {
        self.signal_group(Signal::KILL);
        self.signal_all(Signal::KILL);
    }
}

pub(super) async fn terminate() {
    signal_everyone(Signal::TERM);
    // Interactive shells ignore SIGTERM, and a stopped process hears nothing until it continues.
    for pid in all_processes().into_iter().filter(|&pid| has_terminal(pid)) {
        let _ = kill_process(pid, Signal::HUP);
    }
    signal_everyone(Signal::CONT);
    wait_until(Duration::from_secs(3), || all_processes().is_empty()).await;
}

fn signal_everyone(signal: Signal) {
    // Group 1 is `kill(-1)`: everyone but us, in one step that no fork can slip past.
    let _ = kill_process_group(Pid::INIT, signal);
}

async fn wait_until(patience: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !is_done() && Instant::now() < deadline {
        sleep(Duration::from_millis(2)).await;
    }
}

/// A field of `/proc/PID/stat`, counted from the one after the name.
fn stat_field(pid: Pid, index: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(index)?.to_owned())
}

fn state_of(pid: Pid) -> Option<char> {
    stat_field(pid, 0)?.chars().next()
}

fn has_terminal(pid: Pid) -> bool {
    stat_field(pid, 4).is_some_and(|device| device != "0")
}

fn exit_of(status: WaitStatus) -> Exit {
    match status.terminating_signal() {
        Some(signal) => Exit::with_signal(signal),
        None => Exit::with_code(status.exit_status().unwrap_or_default() as u8),
    }
}
