//! Memory, CPU and process limits, usage, and the freezer.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::Stdio;

use sandmount::Limits;
use sandmount_linux::cgroup::Cgroup;
use sandmount_testkit::{skip, wait_for};
use serde_json::Value;

use crate::common::{Host, Ran};

/// Holds about 200 MB.
const HOG: &str = "head -c 200M /dev/zero | tail";
/// Leaves a process with a child that it never collects, and that no cgroup lists.
const ZOMBIE: &str = "(sleep 600 & echo $! >child; exec sleep 600) &
    until grep -qs sleep /proc/$!/comm; do sleep 0.01; done
    kill -9 $(cat child); until grep -q zombie /proc/$(cat child)/status; do sleep 0.01; done";

/// Whoever runs the tests, if they may set every limit.
fn able_host() -> Option<Host> {
    let host = Host::new();
    let checks: Vec<Value> = serde_json::from_str(&host.sandmount(&["doctor", "--json"]).stdout).unwrap();
    let limits: Vec<_> =
        checks.iter().filter(|check| check["name"].as_str().unwrap().ends_with("limits")).collect();
    assert_eq!(limits.len(), 3);
    if let Some(missing) = limits.iter().find(|check| check["ok"] != true) {
        skip("limits", missing["fix"].as_str().unwrap());
        return None;
    }
    Some(host)
}

/// The cgroups on this machine that belong to a sandbox of this name.
fn cgroups_of(name: &str) -> Vec<PathBuf> {
    let (mut found, mut unseen) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(folder) = unseen.pop() {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        unseen
            .extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        if folder.file_name().unwrap().to_string_lossy().starts_with(&format!("sandmount-{name}-")) {
            found.push(folder);
        }
    }
    found
}

#[test]
fn running_out_of_memory_is_named_and_the_sandbox_lives_on() {
    let Some(host) = able_host() else { return };
    host.run(&["--memory", "32M"], HOG).fails(137, "out of memory");
    let name = host.create(&["--memory", "32M"]);
    host.exec(&name, HOG).fails(137, "out of memory");
    assert!(!host.exec(&name, "kill -9 $$").fails(137, "").stderr.contains("memory"));
    host.exec(&name, "head -c 16M /dev/zero >/dev/shm/held").ok();
    let usage = &host.json(&["inspect", &name])["usage"];
    assert!(usage["oomKills"].as_u64().unwrap() >= 1, "{usage}");
    assert!((16 << 20..=32 << 20).contains(&usage["memoryBytes"].as_u64().unwrap()), "{usage}");
}

#[test]
fn a_sandbox_that_is_full_of_processes_still_takes_commands() {
    let Some(host) = able_host() else { return };
    let name = host.create(&["--pids", "10"]);
    let filled = host.exec(&name, "for i in $(seq 30); do sleep 600 & done");
    assert!(filled.code != 0 && filled.stderr.to_lowercase().contains("fork"), "{filled:?}");
    host.exec(&name, "echo").ok();
    assert_eq!(host.json(&["inspect", &name])["usage"]["pids"], 9);
}

#[test]
fn a_busy_sandbox_is_held_to_its_share_of_a_cpu() {
    let Some(host) = able_host() else { return };
    let name = host.create(&["--cpus", "0.1"]);
    host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", "while :; do :; done"]).ok();
    let cgroup = &cgroups_of(&name)[0];
    let read = |file| fs::read_to_string(cgroup.join(file));
    assert!(
        ["10000\n", "10000 100000\n"]
            .contains(&&*read("cpu.max").or_else(|_| read("cpu.cfs_quota_us")).unwrap())
    );
    wait_for("the kernel to hold it back", || {
        (!read("cpu.stat").unwrap().contains("nr_throttled 0\n")).then_some(())
    });
}

#[test]
fn no_cgroup_outlives_its_sandbox_however_that_ends() {
    let Some(host) = able_host() else { return };
    let name = &format!("ends{}", std::process::id());
    let options = ["--name", name, "--memory", "32M", "--cpus", "1", "--pids", "64"];
    host.run(&options, "sleep 600 &").ok();
    host.run(&[&options[..], &["-u", "no-such-user"]].concat(), "true").fails(125, "no-such-user");
    assert_eq!(cgroups_of(name), [] as [PathBuf; 0]);

    host.create(&options);
    let one_start = cgroups_of(name).len();
    host.sandmount(&["hibernate", name]).ok();
    assert!(one_start > 0 && cgroups_of(name).is_empty());
    host.exec(name, "sleep 600 &").ok();
    host.sandmount(&["pause", name]).ok();
    host.kill_supervisor(name);
    host.exec(name, HOG).fails(137, "out of memory");
    assert_eq!(cgroups_of(name).len(), one_start);
    host.sandmount(&["pause", name]).ok();
    host.sandmount(&["rm", name]).ok();
    assert_eq!(cgroups_of(name), [] as [PathBuf; 0]);
}

#[test]
fn prune_removes_a_cgroup_that_could_not_go_with_its_sandbox() {
    let Some(host) = able_host() else { return };
    let name = &format!("stuck{}", std::process::id());
    host.create(&["--name", name, "--pids", "64"]);
    // A cgroup with a child cannot be removed.
    let child = cgroups_of(name)[0].join("child");
    fs::create_dir(&child).unwrap();
    let refused = host.sandmount(&["rm", name]);
    fs::remove_dir(child).unwrap();
    refused.fails(1, "cannot remove").fails(1, "sandmount prune");
    assert_eq!(host.sandmount(&["ls", "--json"]).ok().trim(), "[]");
    assert_eq!(cgroups_of(name).len(), 1);

    host.sandmount(&["prune"]).ok();
    assert_eq!(cgroups_of(name), [] as [PathBuf; 0]);
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn the_freezer_takes_every_process_and_none_can_tell() {
    let Some(host) = able_host() else { return };
    let name = host.create(&[]);
    host.exec(&name, ZOMBIE).ok();
    host.exec(&name, "(trap 'touch noticed' CONT; sleep 600 & wait) &").ok();
    assert!(cgroups_of(&name).is_empty());
    for alive in [4, 5] {
        host.exec(&name, "sleep 600 &").ok();
        wait_for("them all to start", || {
            (host.json(&["inspect", &name])["usage"]["pids"] == alive + 1).then_some(())
        });
        host.sandmount(&["pause", &name]).ok();
        let cgroup = &cgroups_of(&name)[0];
        let read = |files: [&str; 2]| {
            files.iter().find_map(|file| fs::read_to_string(cgroup.join(file)).ok()).unwrap()
        };
        let state = read(["cgroup.events", "freezer.state"]);
        assert!(state.contains("frozen 1") || state == "FROZEN\n", "{state}");
        assert_eq!(read(["workload/cgroup.procs", "cgroup.procs"]).lines().count(), alive);
    }
    host.exec(&name, "test ! -e noticed").ok();
}

#[test]
fn usage_is_reported_without_any_cgroup() {
    for host in Host::both() {
        let name = host.create(&[]);
        let usage = || host.json(&["inspect", &name])["usage"].clone();
        assert_eq!(usage()["pids"], 0);
        host.exec(&name, "dd if=/dev/zero bs=20M count=1 | while :; do :; done &").ok();
        wait_for("the processes to show", || {
            let now = usage();
            (now["pids"] == 2 && now["memoryBytes"].as_u64()? > 20 << 20 && now["cpuSeconds"].as_f64()? > 0.0)
                .then_some(())
        });
    }
}

/// Cgroups that are given to an ordinary user, as a service manager would.
struct Delegated(Cgroup, Vec<PathBuf>);

impl Delegated {
    fn to(uid: u32) -> Self {
        let mut ample = Limits::default();
        (ample.memory, ample.cpus, ample.pids) = (Some(1 << 30), Some(1.0), Some(1000));
        let cgroup = Cgroup::plan(&format!("test-{}", std::process::id()), &ample).unwrap();
        let folder = |entrance: &dyn AsRawFd| {
            fs::read_link(format!("/proc/self/fd/{}", entrance.as_raw_fd()))
                .unwrap()
                .parent()
                .unwrap()
                .to_owned()
        };
        let folders: Vec<PathBuf> = cgroup.create(&ample).unwrap().iter().map(|it| folder(it)).collect();
        for folder in &folders {
            let paths = ["", "cgroup.procs", "cgroup.subtree_control"].map(|file| folder.join(file));
            paths.iter().filter(|path| path.exists()).for_each(|path| chown(path, Some(uid), None).unwrap());
        }
        Self(cgroup, folders)
    }
}

impl Drop for Delegated {
    fn drop(&mut self) {
        self.1.iter().for_each(|folder| drop(fs::remove_dir(folder.join("main"))));
        let _ = self.0.remove();
    }
}

#[test]
fn an_ordinary_user_gets_limits_in_a_delegated_cgroup_and_an_error_outside_one() {
    let Some(_) = Host::root().and_then(|_| able_host()) else { return };
    let host = Host::ordinary();
    let refused = host.run(&["--memory", "32M"], "echo ran").fails(125, "cannot enforce the limits");
    assert!(
        refused.stdout.is_empty() && refused.stderr.contains("hint:") && host.sandbox_folders().is_empty()
    );

    let delegated = Delegated::to(host.uid);
    let script = r#"read _; exec "$SANDMOUNT_BIN" run --memory 32M --cpus 1 --pids 20 -- sh -c "$0""#;
    let mut command = host.program("sh");
    let child =
        command.args(["-c", script, HOG]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    for folder in &delegated.1 {
        fs::write(folder.join("cgroup.procs"), child.id().to_string()).unwrap();
    }
    Ran::from(child.wait_with_output().unwrap()).fails(137, "out of memory");
}
