use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use sandmount::{Code, Language, OutputStream, SandboxSpec};
use sandmount_testkit::{Bucket, wait_for};

use super::{host, qemu};
use crate::common::{Host, Ran};
use crate::conformance::{create, sandbox};

#[test]
fn a_process_goes_on_with_its_memory_and_none_of_its_output_is_lost() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    let counter = "i=0; while :; do i=$((i + 1)); echo $i; sleep 0.01; done";
    host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", counter]).ok();
    host.exec(&name, "echo held > /dev/shm/f").ok();
    let counted = || host.sandmount(&["logs", &name, "1"]).ok();
    for stop in ["wake", "pause"] {
        let (before, qemu) = (counted().len(), qemu(&host, &name));
        wait_for("it to count on", || (counted().len() > before).then_some(()));
        host.sandmount(&[stop, &name]).ok();
        let hibernated = host.json(&["hibernate", &name]);
        assert!(hibernated["status"] == "hibernated" && hibernated["processesKept"] == true, "{hibernated}");
        assert!(!Path::new(&format!("/proc/{qemu}")).exists());
        assert_eq!(host.exec(&name, "cat /dev/shm/f").ok(), "held\n");
        assert_eq!(host.json(&["ps", &name])[0]["running"], true);
    }
    let before = counted().len();
    wait_for("it to count on", || (counted().len() > before).then_some(()));
    host.sandmount(&["kill", &name, "1"]).ok();
    assert!(host.sandmount(&["ps", &name]).ok().contains("was killed by SIGKILL"));
    assert!(counted().lines().zip(1..).all(|(line, n)| line == n.to_string()), "{}", counted());
}

#[test]
fn looking_at_a_machine_while_it_is_saved_costs_no_process() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    host.sandmount(&["exec", "-d", &name, "--", "sleep", "600"]).ok();
    std::thread::scope(|scope| {
        let hibernating = scope.spawn(|| host.sandmount(&["hibernate", &name]).ok());
        while !hibernating.is_finished() {
            host.sandmount(&["inspect", &name]);
        }
    });
    assert_eq!(host.sandmount(&["wake", &name]).stderr, "");
    assert_eq!(host.json(&["ps", &name])[0]["running"], true);
}

#[test]
fn a_command_that_is_frozen_on_its_way_to_exec_costs_no_other_process() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    host.sandmount(&["exec", "-d", &name, "--", "sleep", "600"]).ok();
    // Looking for the program in all of these takes a while.
    let folders: String = (0..10_000).map(|number| format!("/{number}:")).collect();
    let path = format!("PATH={folders}/usr/bin:/bin");
    std::thread::scope(|scope| {
        scope.spawn(|| host.sandmount(&["exec", "--env", &path, &name, "--", "sleep", "600"]));
        wait_for("its process", || (host.json(&["inspect", &name])["usage"]["pids"] == 2).then_some(()));
        host.sandmount(&["hibernate", &name]).ok();
    });
    assert_eq!(host.sandmount(&["wake", &name]).stderr, "");
    assert_eq!(host.json(&["ps", &name])[0]["running"], true);
}

#[tokio::test]
async fn an_interpreter_keeps_its_variables_and_a_command_its_input() {
    let Some(host) = host() else { return };
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    sandbox.code().run(Code::new(Language::Python, "x = 6 * 7")).await.unwrap();
    let echo = sandbox.exec().start("cat; exit 3").await.unwrap();
    let doomed = sandbox.exec().start("sleep 600").await.unwrap();
    echo.write(b"before, ").await.unwrap();
    assert!(sandbox.hibernate().await.unwrap().processes_kept);
    doomed.kill().await.unwrap();

    assert_eq!(sandbox.code().run(Code::python("x")).await.unwrap().results[0].data, "42");
    assert_eq!(doomed.wait().await.unwrap().signal, Some(9));
    echo.write(b"after").await.unwrap();
    echo.close_input().await.unwrap();
    assert_eq!(echo.wait().await.unwrap().code, 3);
    let (mut logs, mut output) = (echo.logs().await.unwrap(), Vec::new());
    while let Some((OutputStream::Stdout, bytes)) = logs.next().await.unwrap() {
        output.extend(bytes);
    }
    assert_eq!(output, b"before, after");
}

#[test]
fn files_that_were_open_still_read_and_write_while_other_mounts_come_and_go() {
    let (Some(host), Some(bucket)) = (host(), Bucket::minio()) else { return };
    bucket.put("dir/in", "one\ntwo\n");
    host.write("gone/f", "");
    host.write("late/f", "late\n");
    host.mkdir("kept");
    let store = bucket.mount("", "path=/data,mode=rw");
    let name = create(&host, &["--mount", &store, "-v", "gone:/gone", "-v", "kept:/data/kept"]);
    let script = "cd /data/dir; exec 3< in 4> out 5> /data/kept/out 6> /tmp/out
        copy() { read line <&3; for to in 4 5 6; do echo $line >&$to; done; }
        copy; touch /tmp/half; until [ -e /tmp/go ]; do sleep 0.05; done; copy; ls";
    host.sandmount(&["exec", "-d", &name, "--", "sh", "-ec", script]).ok();
    host.exec(&name, "until [ -e /tmp/half ]; do sleep 0.05; done").ok();
    host.sandmount(&["hibernate", &name]).ok();
    assert_eq!(bucket.text("dir/out").as_deref(), Some("one\n"));

    host.sandmount(&["mounts", "rm", &name, "/gone"]).ok();
    host.sandmount(&["mounts", "add", &name, "-v", "late:/late"]).ok();
    assert_eq!(host.exec(&name, "ls /gone; cat /late/f; touch /tmp/go").ok(), "late\n");
    assert_eq!(host.sandmount(&["logs", "--follow", &name, "1"]).ok(), "in\nout\n");
    host.sandmount(&["mounts", "flush", &name]).ok();
    let written =
        [bucket.text("dir/out").unwrap(), host.read("kept/out"), host.exec(&name, "cat /tmp/out").ok()];
    assert_eq!(written, ["one\ntwo\n"; 3]);
}

#[test]
fn a_saved_machine_that_cannot_be_restored_is_reported_and_the_files_are_kept() {
    let Some(host) = host() else { return };
    host.write("d/f", "mounted\n");
    let name = create(&host, &["-v", "d:/d"]);
    host.exec(&name, "echo kept > f").ok();
    host.sandmount(&["exec", "-d", &name, "--", "sleep", "600"]).ok();
    host.sandmount(&["exec", "--service", &name, "--", "sleep", "700"]).ok();
    let folder = host.state().join("sandboxes").join(&name);
    let (snapshot, record) = (folder.join("machine.snapshot"), folder.join("machine.json"));
    let overwrite =
        || File::options().write(true).open(&snapshot).unwrap().write_all_at(b"damage", 9 << 20).unwrap();
    let edit = |old: &str, new: &str| {
        fs::write(&record, fs::read_to_string(&record).unwrap().replace(old, new)).unwrap()
    };
    let upgrade = || edit(r#""build":""#, r#""build":"0"#);
    let move_house = || edit(r#""processor":""#, r#""processor":"0"#);
    let cases: [(&dyn Fn(), _); 3] =
        [(&overwrite, "damaged"), (&upgrade, "another build"), (&move_house, "another kind of processor")];
    for (spoil, reason) in cases {
        assert_eq!(host.json(&["hibernate", &name])["processesKept"], true);
        spoil();
        host.sandmount(&["wake", &name]).fails(0, "cannot restore its processes").fails(0, reason);
        assert!(host.json(&["inspect", &name])["processesLost"].as_str().unwrap().contains(reason));
        assert_eq!(host.exec(&name, "cat f /d/f").ok(), "kept\nmounted\n");
        let listed = host.json(&["ps", &name]);
        assert!(
            listed[0]["running"] == false && listed[1]["running"] == true && !snapshot.exists(),
            "{listed}"
        );
    }
    host.sandmount(&["hibernate", &name]).ok();
    assert!(host.json(&["wake", &name])["processesLost"].is_null());
}

#[test]
fn a_wake_needs_none_of_the_variables_and_one_that_fails_keeps_the_processes() {
    let Some(host) = host() else { return };
    let name = create(&host, &[]);
    host.exec(&name, "sleep 600 &").ok();
    host.sandmount(&["hibernate", &name]).ok();
    let mut wake = host.command(&["wake", &name]);
    Ran::of(wake.env("SANDMOUNT_QEMU", host.path("missing"))).fails(1, "SANDMOUNT_QEMU");
    for variable in std::env::var("SANDMOUNT_TEST_ENV").unwrap().split(' ') {
        wake.env_remove(variable);
    }
    Ran::of(&mut wake).ok();
    assert_eq!(host.exec(&name, "pgrep -c sleep").ok(), "1\n");
}

#[test]
fn a_program_that_the_host_upgrades_before_or_during_a_hibernation_is_named() {
    let Some(host) = host() else { return };
    host.mkdir("programs");
    host.mkdir("mounted");
    // Only this test's mount namespace has that folder in /usr.
    let script = r#"mount --bind programs /usr/local; mkdir programs/mounted; cp /bin/sleep programs; cp /bin/sleep mounted
        sandmount() { "$SANDMOUNT_BIN" "$@" >/dev/null; }
        start() { sandmount exec s -- sh -c "$1 600 & until grep -q $1 /proc/\$!/maps; do sleep 0.1; done"; }
        upgrade() { cp programs/sleep programs/new; echo >> programs/new; mv programs/new programs/sleep; }
        sandmount create --provider microvm --name s -v mounted:/usr/local/mounted
        start /usr/local/sleep; upgrade; sandmount hibernate s; sandmount wake s
        start /usr/local/mounted/sleep; start /usr/local/sleep; sandmount hibernate s; upgrade; sandmount wake s"#;
    let ran = Ran::of(host.program("unshare").args(["--mount", "sh", "-ec", script])).fails(0, "");
    assert_eq!(ran.stderr.matches("/usr/local/sleep, which it was running").count(), 2, "{ran:?}");
}

#[test]
fn a_large_machine_is_prepared_by_its_own_user_and_wakes_on_fewer_processors() {
    let Some(host) = host().and_then(|_| Host::root()).map(|_| Host::ordinary()) else { return };
    // The tests' folder of guests is closed to this user. A process that was killed has left a draft.
    let draft = host.write(host.state().join("cache/guests/0123456789abcdef01234567.new"), "");
    let name = create(&host, &["--memory", "4G", "--cpus", "2"]);
    assert!(!draft.exists());

    let size = "nproc; awk '/MemTotal/ { print ($2 > 4096 * 1024) }' /proc/meminfo";
    let before = host.exec(&name, &format!("sleep 600 & {size}")).ok();
    assert_eq!(before, format!("{}\n1\n", std::thread::available_parallelism().unwrap().get().min(2)));
    host.sandmount(&["hibernate", &name]).ok();
    let only = rustix::thread::sched_getcpu().to_string();
    Ran::of(host.program("taskset").args(["--cpu-list", &only]).arg(host.executable()).args(["wake", &name]))
        .ok();
    assert_eq!(host.exec(&name, &format!("pgrep -c sleep; {size}")).ok(), format!("1\n{before}"));
}
