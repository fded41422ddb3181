//! Limits, usage and freezing for a workload, on cgroup v2, v1 or a mix of the two.
//!
//! Only the workload joins. The sandbox's pid 1 stays outside, so it outlives any shortage of memory or
//! pids. A cgroup is planned first and made second, so that its paths can be recorded before it exists.

mod place;

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use sandmount_spec::{Context, Error, ErrorKind, Limits, Result, Usage};
use serde::{Deserialize, Serialize};

use place::Hierarchy;

const PREFIX: &str = "sandmount-";
/// The child that holds the processes on v2. While a cgroup hands its controllers down, systemd
/// cannot take them away from it.
const LEAF: &str = "workload";
const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// How long processes get to freeze, or to die.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Controller {
    Memory,
    Cpu,
    Pids,
    Freezer,
}

impl Controller {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Pids => "pids",
            Self::Freezer => "freezer",
        }
    }

    /// The version of cgroups by which this process could use the controller. It changes nothing.
    pub fn probe(self) -> Result<&'static str> {
        let all = Hierarchy::all();
        let hierarchy = self.hierarchy(&all)?;
        hierarchy.parent_for(&[self], false).map(|_| if hierarchy.v1.is_some() { "v1" } else { "v2" })
    }

    fn hierarchy(self, all: &[Hierarchy]) -> Result<&Hierarchy> {
        // Only the freezer is ever in both versions. With v2, a frozen process can still be killed.
        all.iter().filter(|it| it.has(self)).min_by_key(|it| it.v1.is_some()).ok_or_else(|| {
            let name = self.name();
            Error::new(ErrorKind::Unsupported, format!("this machine has no {name} cgroup controller"))
                .with_hint(format!(
                    "mount /sys/fs/cgroup, and boot with `cgroup_enable={name}` if it lacks {name}"
                ))
        })
    }
}

/// A sandbox's cgroup in each hierarchy that it needs. The default is none at all.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroup {
    groups: Vec<Group>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Group {
    dir: PathBuf,
    v2: bool,
    controllers: Vec<Controller>,
}

impl Cgroup {
    /// Chooses the place of a cgroup that can enforce `limits`. With no limits it does no I/O.
    pub fn plan(id: &str, limits: &Limits) -> Result<Self> {
        let wanted = [
            limits.memory.map(|_| Controller::Memory),
            limits.cpus.map(|_| Controller::Cpu),
            limits.pids.map(|_| Controller::Pids),
        ];
        let mut cgroup = Self::default();
        cgroup.extend(id, wanted.into_iter().flatten().collect()).context("cannot enforce the limits")?;
        Ok(cgroup)
    }

    /// Adds a freezer to a plan that has none.
    pub fn plan_freezer(&mut self, id: &str) -> Result<()> {
        self.extend(id, vec![Controller::Freezer])
    }

    /// Another's cgroup, only to read its figures from. `None` if `dir` does not account for memory.
    pub fn for_reading_memory(dir: PathBuf, v2: bool) -> Option<Self> {
        let accounts = dir.join(if v2 { "memory.current" } else { "memory.usage_in_bytes" }).exists();
        accounts.then(|| Self { groups: vec![Group { dir, v2, controllers: vec![Controller::Memory] }] })
    }

    pub fn has_freezer(&self) -> bool {
        self.freezer().is_some()
    }

    fn extend(&mut self, id: &str, mut wanted: Vec<Controller>) -> Result<()> {
        let all = if wanted.is_empty() { Vec::new() } else { Hierarchy::all() };
        while let Some(first) = wanted.first() {
            let hierarchy = first.hierarchy(&all)?;
            let controllers: Vec<_> = wanted.extract_if(.., |it| hierarchy.has(*it)).collect();
            let dir = hierarchy.parent_for(&controllers, true)?.join(format!("{PREFIX}{id}"));
            self.groups.push(Group { dir, v2: hierarchy.v1.is_none(), controllers });
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Makes what was planned for the same `limits`. Returns the files that a process with one thread
    /// writes `0` to, in order to join.
    pub fn create(&self, limits: &Limits) -> Result<Vec<OwnedFd>> {
        let create = |group: &Group| {
            group.make()?;
            group.controllers.iter().try_for_each(|controller| group.limit(*controller, limits))?;
            // Moving one thread, as v1 can, spares a wait for every CPU to pass a quiescent state.
            let entrance = group.leaf().join(if group.v2 { "cgroup.procs" } else { "tasks" });
            Ok(File::options().write(true).open(entrance)?.into())
        };
        self.groups.iter().map(create).collect::<Result<_>>().context("cannot enforce the limits")
    }

    /// The figures that the cgroup's controllers keep. Memory leaves out cache that is not in use.
    pub fn usage(&self) -> Usage {
        let mut usage = Usage::default();
        // A group that only freezes holds just the processes that were there at the last pause.
        for group in self.groups.iter().filter(|group| group.controllers != [Controller::Freezer]) {
            let number = |file, key| number(&group.dir.join(file), key);
            let (memory, idle, cpu) = match group.v2 {
                true => (
                    number("memory.current", ""),
                    number("memory.stat", "inactive_file "),
                    number("cpu.stat", "usage_usec ").map(|micros| micros as f64 / 1e6),
                ),
                false => (
                    number("memory.usage_in_bytes", ""),
                    number("memory.stat", "total_inactive_file "),
                    number("cpuacct.usage", "").map(|nanos| nanos as f64 / 1e9),
                ),
            };
            let memory = memory.map(|bytes| bytes.saturating_sub(idle.unwrap_or(0)));
            usage.memory_bytes = usage.memory_bytes.or(memory);
            usage.cpu_seconds = usage.cpu_seconds.or(cpu);
            usage.pids = usage.pids.or(number("pids.current", ""));
        }
        usage.oom_kills = self.oom_kills();
        usage
    }

    pub fn oom_kills(&self) -> u64 {
        let group = self.groups.iter().find(|group| group.controllers.contains(&Controller::Memory));
        let events = group.map(|it| it.dir.join(if it.v2 { "memory.events" } else { "memory.oom_control" }));
        events.and_then(|events| number(&events, "oom_kill ")).unwrap_or(0)
    }

    /// Freezes the processes that `list` finds, and blocks until they have stopped.
    pub fn freeze(&self, list: impl Fn() -> Vec<Pid>) -> Result<()> {
        let group =
            self.freezer().ok_or_else(|| Error::new(ErrorKind::Unsupported, "there is no freezer"))?;
        group.make()?;
        group.set_frozen(true)?;
        // A zombie can be moved, but never shows among the members.
        let (mut moved, mut result) = (HashSet::new(), Ok(()));
        // Whatever joins a frozen cgroup freezes, so each round leaves fewer that can fork.
        let settled = wait_until(|| {
            let was_frozen = group.is_frozen();
            let inside = members(&group.leaf());
            let mut outside = list();
            outside.retain(|pid| !inside.contains(pid) && moved.insert(*pid));
            result = outside.iter().try_for_each(|pid| {
                let has_ended = || test_kill_process(*pid) == Err(Errno::SRCH);
                write(&group.leaf().join("cgroup.procs"), pid)
                    .or_else(|error| has_ended().then_some(()).ok_or(error))
            });
            result.is_err() || (was_frozen && outside.is_empty())
        });
        if !settled {
            result = Err(Error::new(ErrorKind::Timeout, "a process would not freeze")
                .with_hint("it may be waiting for a mount that does not answer"));
        }
        result.or_else(|error| group.set_frozen(false).and(Err(error)))
    }

    pub fn thaw(&self) -> Result<()> {
        self.freezer().filter(|group| group.dir.exists()).map_or(Ok(()), |group| group.set_frozen(false))
    }

    /// Kills what is left, and blocks until every group is gone. It is no error if they never existed.
    pub fn remove(&self) -> Result<()> {
        // On v1, nothing dies until the freezer, which was planned last, lets go.
        let results: Vec<_> = self.groups.iter().rev().map(Group::remove).collect();
        results.into_iter().collect()
    }

    fn freezer(&self) -> Option<&Group> {
        self.groups.iter().find(|group| group.v2 || group.controllers.contains(&Controller::Freezer))
    }
}

impl Group {
    fn leaf(&self) -> PathBuf {
        if self.v2 { self.dir.join(LEAF) } else { self.dir.clone() }
    }

    fn make(&self) -> Result<()> {
        fs::create_dir_all(self.leaf()).with_context(|| format!("cannot make {}", self.dir.display()))?;
        if self.v2 { place::enable(&self.dir, &self.controllers) } else { Ok(()) }
    }

    fn limit(&self, controller: Controller, limits: &Limits) -> Result<()> {
        let set = |file: &str, value: &dyn Display| write(&self.dir.join(file), value);
        let quota = limits.cpus.map(|cpus| (cpus * CPU_PERIOD_MICROS).round());
        match (controller, limits.memory, quota, limits.pids) {
            (Controller::Memory, Some(bytes), ..) => {
                let (memory, swap, swap_bytes) = match self.v2 {
                    true => ("memory.max", "memory.swap.max", 0),
                    false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", bytes),
                };
                set(memory, &bytes)?;
                if self.dir.join(swap).exists() { set(swap, &swap_bytes) } else { require_no_swap() }
            }
            (Controller::Cpu, _, Some(quota), _) if self.v2 => {
                set("cpu.max", &format!("{quota} {CPU_PERIOD_MICROS}"))
            }
            (Controller::Cpu, _, Some(quota), _) => {
                set("cpu.cfs_period_us", &CPU_PERIOD_MICROS)?;
                set("cpu.cfs_quota_us", &quota)
                    .map_err(|error| error.with_hint("ask for no more CPUs than sandmount itself may use"))
            }
            (Controller::Pids, .., Some(pids)) => set("pids.max", &pids),
            _ => Ok(()),
        }
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        match self.v2 {
            true => write(&self.dir.join("cgroup.freeze"), u8::from(frozen)),
            false => write(&self.dir.join("freezer.state"), if frozen { "FROZEN" } else { "THAWED" }),
        }
    }

    fn is_frozen(&self) -> bool {
        match self.v2 {
            true => number(&self.dir.join("cgroup.events"), "frozen ") == Some(1),
            false => fs::read(self.dir.join("freezer.state")).is_ok_and(|state| state == b"FROZEN\n"),
        }
    }

    fn remove(&self) -> Result<()> {
        // The paths may come from a file, and a wrong one would cost other processes their lives.
        if !self.dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
            return Err(Error::invalid(format!("{} is not a sandbox's cgroup", self.dir.display())));
        }
        let mut result = Ok(());
        wait_until(|| {
            result = [self.leaf(), self.dir.clone()].iter().try_for_each(|dir| match fs::remove_dir(dir) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            });
            let is_busy = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
            if is_busy {
                // Each of these may find its process gone or its file absent, and the next round tells.
                members(&self.leaf()).into_iter().for_each(|pid| _ = kill_process(pid, Signal::KILL));
                let _ = self.set_frozen(false);
            }
            !is_busy
        });
        result.map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot remove {}", self.dir.display()))
                .with_cause(error)
        })
    }
}

fn require_no_swap() -> Result<()> {
    if fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this machine swaps, and its cgroups do not count swap",
        )
        .with_hint("boot with `swapaccount=1`"));
    }
    Ok(())
}

fn members(dir: &Path) -> HashSet<Pid> {
    let list = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// The number that follows `key` on a line of `file`.
fn number(file: &Path, key: &str) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
}

fn write(file: &Path, value: impl Display) -> Result<()> {
    let value = value.to_string();
    let written =
        File::options().write(true).open(file).and_then(|mut file| file.write_all(value.as_bytes()));
    written.with_context(|| format!("cannot write `{value}` to {}", file.display()))
}

/// Polls, as v1 announces neither of the states that we wait for. Returns false if time ran out.
fn wait_until(mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(200), PATIENCE / 100));
    }
    true
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn another_process_can_remove_a_frozen_cgroup_and_its_members() {
        let mut cgroup = Cgroup::default();
        if let Err(error) = cgroup.plan_freezer(&format!("test-{}", std::process::id())) {
            assert!(std::env::var_os("CI").is_none(), "{error:#}");
            return eprintln!("skipped: {error:#}");
        }
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        cgroup.freeze(|| vec![Pid::from_child(&child)]).unwrap();
        assert!(cgroup.groups[0].is_frozen());
        let recorded: Cgroup = serde_json::from_str(&serde_json::to_string(&cgroup).unwrap()).unwrap();
        recorded.remove().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(9));
        assert!(!cgroup.groups[0].dir.exists());
        recorded.remove().unwrap();
    }

    #[test]
    fn a_folder_that_is_not_a_sandboxes_cgroup_is_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let group = Group { dir: folder.path().into(), v2: false, controllers: Vec::new() };
        assert!(Cgroup { groups: vec![group] }.remove().is_err() && folder.path().exists());
    }
}
