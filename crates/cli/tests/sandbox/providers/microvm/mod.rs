//! The microvm provider, in real QEMU.

mod failures;
mod hibernation;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use sandmount_testkit::{Bucket, tool, wait_for};
use serde_json::json;

use crate::common::{Host, Ran};
use crate::conformance::{create, run};
use crate::images::registry::busybox_root;
use crate::network::world::{PORT, World};

fn host() -> Option<Host> {
    super::host("microvm")
}

fn children(parent: u32) -> Vec<u32> {
    let listed = Ran::of(Command::new("pgrep").args(["-P", &parent.to_string()]));
    listed.stdout.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// The processes in a running sandbox's jail whose command lines have `word`.
fn jailed(host: &Host, name: &str, word: &str) -> Vec<u32> {
    let supervisor = host.json(&["inspect", name])["supervisorPid"].as_u64().unwrap() as u32;
    let has_word = |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains(word);
    children(supervisor).into_iter().flat_map(children).filter(has_word).collect()
}

fn qemu(host: &Host, name: &str) -> u32 {
    jailed(host, name, "-machine")[0]
}

#[test]
fn each_sandbox_has_a_kernel_randomness_and_a_clock_of_its_own() {
    let Some(host) = host() else { return };
    let script =
        "cat /proc/sys/kernel/random/boot_id; head -c 8 /dev/urandom | od -An -tx8; uname -r; date +%s";
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (before, outputs) = (now(), [(); 2].map(|()| run(&host, &[], script).ok()));
    let [first, second] = outputs.each_ref().map(|output| output.lines().collect::<Vec<_>>());
    assert!(first[0] != second[0] && first[1] != second[1], "{outputs:?}");
    assert!(env::var("SANDMOUNT_KERNEL").unwrap().ends_with(first[2]), "{outputs:?}");
    assert!((before - 1..=now() + 1).contains(&first[3].parse().unwrap()), "{outputs:?}");
}

#[test]
fn qemu_and_virtiofsd_are_confined_and_the_host_enforces_read_only() {
    let (Some(host), Some(bucket)) = (host(), Bucket::minio()) else { return };
    host.write("in/f", "original");
    let secret = host.write("secret", "secret");
    let name = create(&host, &["-v", "in:/in:ro", "--mount", &bucket.mount("", "path=/store")]);
    let key = bucket.mount_keys().into_iter().find(|(key, _)| *key == "secret_access_key").unwrap().1;
    let all = jailed(&host, &name, "");
    assert_eq!(all.len(), 3);
    for pid in all {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let status = read("status");
        assert!(status.contains("NoNewPrivs:\t1") && !status.contains("Uid:\t0\t"), "{status}");
        // Ours, which stops setuid bits and devices, and the program's own.
        assert!(
            status.contains("Seccomp_filters:\t") && !status.contains("Seccomp_filters:\t1\n"),
            "{status}"
        );
        assert!(status.contains("Seccomp:\t2") && !(read("cmdline") + &read("environ")).contains(&key));
        for kind in ["user", "mnt", "pid", "net", "ipc"] {
            let namespace = |of: &str| fs::read_link(format!("/proc/{of}/ns/{kind}")).unwrap();
            assert_ne!(namespace(&pid.to_string()), namespace("self"));
        }
        assert!(!Path::new(&format!("/proc/{pid}/root{}", secret.display())).exists());
    }
    // Whatever the guest's kernel asks of virtiofsd, this is all that it has to work with.
    let mounts =
        fs::read_to_string(format!("/proc/{}/mountinfo", jailed(&host, &name, "dir=/mounts")[0])).unwrap();
    let modes: Vec<_> = mounts.lines().map(|line| &line.split(' ').nth(5).unwrap()[..15]).collect();
    assert_eq!(modes, ["ro,nosuid,nodev"; 3], "{mounts}");
}

#[test]
fn an_ordinary_user_owns_the_files_and_keeps_processes_too() {
    let (Some(_), Some(bucket)) = (host(), Bucket::minio()) else { return };
    let host = Host::ordinary();
    host.mkdir("out");
    let name = create(&host, &["-v", "out:/out", "--mount", &bucket.mount("", "path=/data,mode=rw")]);
    let script =
        "id -u; echo a > /out/f; echo b > /data/f; echo c > ~/f; stat -c %u /out/f /data/f ~/f; sleep 600 &";
    assert_eq!(host.exec(&name, script).ok(), format!("{}\n", host.uid).repeat(4));
    assert_eq!(std::os::unix::fs::MetadataExt::uid(&fs::metadata(host.path("out/f")).unwrap()), host.uid);
    assert_eq!(host.json(&["hibernate", &name])["processesKept"], true);
    assert_eq!(host.exec(&name, "cat /out/f /data/f ~/f; pgrep -c sleep").ok(), "a\nb\nc\n1\n");
    assert_eq!(host.sandmount(&["exec", "-u", "0", &name, "--", "id", "-u"]).ok(), "0\n");
    for user in ["0", &host.uid.to_string()] {
        let open_pid_1 =
            ["exec", "-u", user, &name, "--", "cat", "/proc/1/mem", "/proc/1/environ", "/proc/1/fd/0"];
        assert_eq!(host.sandmount(&open_pid_1).stderr.matches("Permission denied").count(), 3);
    }
}

#[test]
fn no_mount_shows_the_folder_of_prepared_guests() {
    let Some(host) = host() else { return };
    host.write("d/guests/prepared.guest", "");
    let script = "ls /d/guests; ! touch /d/guests/planted && ! mv /d/guests /d/aside";
    let mut native = host.command(&["run", "--provider", "native", "-v", "d:/d", "--", "sh", "-c", script]);
    assert_eq!(Ran::of(native.env("SANDMOUNT_GUESTS", host.path("d/guests"))).ok(), "");
}

#[test]
fn an_image_with_no_libc_runs_and_can_be_committed() {
    let Some(host) = host() else { return };
    let Some(()) = busybox_root(&host, "bare") else { return };
    let name = create(&host, &["--image", "./bare"]);
    host.exec(&name, "echo made > /f; rm /bin/id").ok();
    host.sandmount(&["images", "commit", &name, "localhost:1/made"]).ok();
    for provider in ["microvm", "native"] {
        let options = ["--provider", provider, "--image", "localhost:1/made"];
        assert_eq!(host.run(&options, "cat /f; test ! -e /bin/id").ok(), "made\n");
    }
}

#[test]
fn a_command_sees_what_the_host_changed_just_before_it() {
    let Some(host) = host() else { return };
    host.write("d/f", "");
    host.write("one", "");
    let name = create(&host, &["-v", "d:/d", "-v", "one:/one"]);
    for length in 1..=5 {
        let text = "x".repeat(length);
        fs::rename(host.write("new", &text), host.path("d/f")).unwrap();
        host.write("one", &text);
        assert_eq!(host.exec(&name, "cat /d/f /one").ok(), text.repeat(2));
    }
}

#[test]
fn the_guest_keeps_its_cache_until_virtiofsd_would_run_out_of_descriptors() {
    let Some(host) = host() else { return };
    let mut limited = host.program("prlimit");
    limited.arg("--nofile=2000").arg(host.executable()).args([
        "run",
        "--provider",
        "microvm",
        "--",
        "sh",
        "-ec",
    ]);
    let script = "dropped() { ! grep -qx 'drop_slab 0' /proc/vmstat; }
        sleep 0.5; if dropped; then exit 9; fi
        seq 1100 | xargs touch; until dropped; do sleep 0.1; done; seq 1101 2000 | xargs touch";
    Ran::of(limited.arg(script)).ok();
}

#[test]
fn a_flush_sends_what_was_written_through_a_mapping() {
    let (Some(host), Some(bucket)) = (host(), Bucket::minio()) else { return };
    bucket.put("f", "before");
    let name = create(&host, &["--mount", &bucket.mount("", "path=/data,mode=rw")]);
    let program = "import mmap, os, time
m = mmap.mmap(os.open('/data/f', os.O_RDWR), 0); m[:] = b'mapped'; open('done', 'w'); time.sleep(600)";
    host.sandmount(&["exec", "-d", &name, "--", "python3", "-c", program]).ok();
    host.exec(&name, "until [ -e done ]; do sleep 0.1; done").ok();
    host.sandmount(&["mounts", "flush", &name]).ok();
    assert_eq!(bucket.text("f").as_deref(), Some("mapped"));
}

#[test]
fn the_limits_apply_and_the_machine_is_no_larger_than_they_need() {
    let Some(host) = host() else { return };
    let name = create(&host, &["--memory", "32M", "--cpus", "0.5", "--pids", "10"]);
    host.exec(&name, "head -c 200M /dev/zero | tail").fails(137, "out of memory");
    assert!(!host.exec(&name, "kill -9 $$").fails(137, "").stderr.contains("memory"));
    let size = host.exec(&name, "nproc; awk '/MemTotal/ { print ($2 < 512 * 1024) }' /proc/meminfo").ok();
    assert_eq!(size, "1\n1\n");
    // What it gets of a processor, by the guest's own clock.
    let busy = host.exec(&name, r#"bash -c 'TIMEFORMAT=%P; time (timeout 2 sh -c "while :; do :; done")'"#);
    assert!(busy.stderr.trim().parse::<f64>().unwrap() < 75.0, "{busy:?}");
    let filled = host.exec(&name, "for i in $(seq 30); do sleep 600 & done");
    assert!(filled.stderr.to_lowercase().contains("fork"), "{filled:?}");
    let inspect = || host.json(&["inspect", &name])["usage"].take();
    let usage = wait_for("the guest to answer", || Some(inspect()).filter(|usage| !usage["pids"].is_null()));
    assert!(usage["pids"] == 9 && usage["oomKills"].as_u64().unwrap() > 0, "{usage}");
}

#[test]
fn the_network_rules_hold_through_the_proxy_and_the_device_also_after_a_wake() {
    let Some(_) = host().and(tool("curl")) else { return };
    World::visit(|_| {
        let host = Host::new();
        let reach = |name: &str, options: &str, hosts: &str| {
            let script =
                format!("for h in {hosts}; do curl -gfs {options} http://$h:{PORT} || echo no; done");
            host.exec(name, &script).ok().replace('\n', " ")
        };
        let (ruled, open) =
            (create(&host, &["--allow-host", "*.test"]), create(&host, &["--network", "open"]));
        for _ in 0..2 {
            assert_eq!(reach(&ruled, "", "public.test private.test"), "203.0.113.10 no ");
            assert_eq!(reach(&ruled, "--noproxy '*'", "203.0.113.10"), "no ");
            let hosts = "public.test [2001:db8::10] private.test own.test";
            assert_eq!(reach(&open, "", hosts), "203.0.113.10 2001:db8::10 no no ");
            let refused = ["10.0.0.5", "203.0.113.1"].map(|address| format!("{address}:{PORT}"));
            assert_eq!(host.json(&["inspect", &open])["refusedHosts"], json!(refused));
            [&ruled, &open].iter().for_each(|name| _ = host.sandmount(&["hibernate", name]).ok());
        }
    });
}

#[test]
fn the_native_providers_limits_hold_on_cgroup_v2_and_debians_kernel() {
    let Some(_) = host() else { return };
    let mut guest = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/guest.py"));
    let script = r#"test "$(stat -fc %T /sys/fs/cgroup)" = cgroup2fs && CI=true "$0" --skip server:: limits:: --skip providers::"#;
    let report = Ran::of(guest.args(["sh", "-c", script]).arg(env::current_exe().unwrap())).ok();
    assert!(report.contains("limits::running_out_of_memory") && report.contains(" 0 failed"), "{report}");
}
