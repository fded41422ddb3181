//! A sandbox's processes as `/proc` shows them, for when no cgroup holds them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Pid;
use sandmount_spec::Usage;

/// The unit of times in `/proc`, whatever the kernel's own clock.
const TICKS_PER_SECOND: f64 = 100.0;
/// After this, the rest of a sandbox's description goes without the figures from `/proc`.
const COUNTING_TIMEOUT: Duration = Duration::from_secs(3);

/// Every process of the sandbox but its pid 1, by the host's numbers. It blocks.
pub(super) fn workload(init: Pid) -> Vec<Pid> {
    let namespace = |pid: Pid| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let Some(sandbox) = namespace(init) else { return Vec::new() };
    pids("/proc".as_ref()).filter(|pid| *pid != init && namespace(*pid).as_ref() == Some(&sandbox)).collect()
}

/// `init` is the folder in `/proc` of the sandbox's pid 1.
pub(super) async fn usage(init: PathBuf) -> Usage {
    // Reading about a process can wait for a mount that this very thread serves.
    let counting = tokio::task::spawn_blocking(move || count(&init));
    let counted = tokio::time::timeout(COUNTING_TIMEOUT, counting).await;
    counted.ok().and_then(|joined| joined.ok()?).unwrap_or_default()
}

fn count(init: &Path) -> Option<Usage> {
    // The sandbox's own `/proc` lists nobody else. The workload cannot move or cover a mount at its root.
    let proc = init.join("root/proc");
    let read = |pid: Pid, file| {
        Some(String::from_utf8_lossy(&fs::read(proc.join(format!("{pid}/{file}"))).ok()?).into_owned())
    };
    // Pid 1 has collected the time of every command that has ended.
    let (mut ticks, mut kibibytes, mut threads) = (times(&read(Pid::INIT, "stat")?)?.1, 0, 0);
    for pid in pids(&proc).filter(|pid| !pid.is_init()) {
        ticks += read(pid, "stat").and_then(|stat| times(&stat)).map_or(0, |(own, children)| own + children);
        let status = read(pid, "status").unwrap_or_default();
        kibibytes += field(&status, "RssAnon:") + field(&status, "RssShmem:");
        threads += field(&status, "Threads:");
    }
    let mut usage = Usage::default();
    usage.memory_bytes = Some(kibibytes << 10);
    usage.cpu_seconds = Some(ticks as f64 / TICKS_PER_SECOND);
    usage.pids = Some(threads);
    Some(usage)
}

fn pids(proc: &Path) -> impl Iterator<Item = Pid> + use<> {
    let entries = fs::read_dir(proc).into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// The ticks that a process has used itself, and those of the children that it has waited for.
fn times(stat: &str) -> Option<(u64, u64)> {
    // The process chooses its name, which may hold spaces and brackets.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ').skip(11).map(|ticks| ticks.parse::<u64>().ok());
    let mut pair = || Some(fields.next()?? + fields.next()??);
    Some((pair()?, pair()?))
}

fn field(status: &str, name: &str) -> u64 {
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processs_name_cannot_forge_its_times() {
        assert_eq!(times("7 (a) S 9 9 9) S 1 7 7 0 -1 0 0 0 0 0 10 20 3 4 20 0"), Some((30, 7)));
    }
}
