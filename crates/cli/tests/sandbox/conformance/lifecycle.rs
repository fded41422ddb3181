use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use sandmount::{ErrorKind, SandboxSpec, Status};
use sandmount_testkit::{Bucket, Fault, Proxy, wait_for};

use super::{Feature, Storage, can, create, hosts, lacks, provider, sandbox, ttl, wait_for_status};
use crate::common::{Host, Ran, processes_with};

fn race(host: &Host, count: usize, args: &[&str]) -> Vec<Ran> {
    let spawn = |_| host.command(args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let racers: Vec<Child> = (0..count).map(spawn).collect();
    racers.into_iter().map(|racer| racer.wait_with_output().unwrap().into()).collect()
}

/// A command that removes a file of the image's, and one that checks it. On a rented machine, root has them all.
fn removal_from_the_image() -> (&'static str, &'static str) {
    if super::runs_as_root() { ("rm -f /etc/hosts", "! test -e /etc/hosts") } else { (":", ":") }
}

#[test]
fn every_write_survives_hibernation_three_times() {
    for host in hosts() {
        let name = create(&host, &["--label", "team=a"]);
        let (remove, is_removed) = removal_from_the_image();
        for round in 1..=3 {
            host.exec(&name, &format!("for f in f ~/g /tmp/f; do echo {round} >> $f; done; {remove}")).ok();
            let supervisor = host.supervisor(&name);
            assert_eq!(host.json(&["hibernate", &name])["status"], "hibernated");
            let has_ended = || fs::read(format!("/proc/{supervisor}/cmdline")).unwrap_or_default().is_empty();
            if provider() == "kubernetes" {
                // Its node stops a pod after the cluster has deleted it.
                wait_for("the sidecar to end", || has_ended().then_some(()));
            }
            assert!(has_ended(), "the supervisor is still there");
            host.sandmount(&["hibernate", &name]).ok();
        }
        assert_eq!(
            host.exec(&name, &format!("cat f ~/g /tmp/f && {is_removed}")).ok(),
            "1\n2\n3\n".repeat(3)
        );
        let listed = &host.json(&["ls"])[0];
        assert!(
            listed["status"] == "running"
                && listed["provider"] == provider()
                && listed["labels"]["team"] == "a"
        );
        host.sandmount(&["rm", &name]).ok();
        assert!(host.sandbox_folders().is_empty());
        host.exec(&name, "true").fails(125, "there is no sandbox named");
    }
}

#[test]
fn pause_freezes_and_any_use_continues() {
    if lacks(Feature::Pause) {
        return;
    }
    for host in hosts() {
        let Some(out) = Storage::new(&host, "out") else { return };
        let name = create(&host, &["--mount", &out.mount("/out", "rw")]);
        let ticks = || out.read("ticks").map_or(0, |ticks| ticks.len());
        let tick = "while :; do echo >> /out/ticks; sync /out/ticks; sleep 0.01; done";
        host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", tick]).ok();
        wait_for("a tick", || (ticks() > 0).then_some(()));
        assert_eq!(host.json(&["pause", &name])["status"], "paused");
        host.sandmount(&["mounts", "flush", &name]).ok();
        let frozen = ticks();
        // Only time can show that nothing happens.
        thread::sleep(Duration::from_millis(300));
        assert_eq!((ticks(), host.status(&name)), (frozen, "paused".into()));
        host.exec(&name, "true").ok();
        wait_for("another tick", || (ticks() > frozen).then_some(()));
        for end in ["hibernate", "rm"] {
            host.sandmount(&["pause", &name]).ok();
            host.sandmount(&[end, &name]).ok();
        }
    }
}

#[test]
fn twenty_starts_at_once_give_one_sandbox() {
    let host = Host::new();
    let results = race(&host, 20, &["create", "--provider", &provider(), "--name", "one"]);
    assert_eq!(results.iter().filter(|ran| ran.code == 0).count(), 1);
    assert_eq!(
        results.iter().filter(|ran| ran.code == 1 && ran.stderr.contains("already exists")).count(),
        19
    );

    host.sandmount(&["exec", "--service", "one", "--", "sh", "-c", "echo >> starts; exec sleep 600"]).ok();
    host.exec("one", "while [ ! -s starts ]; do sleep 0.02; done").ok();
    host.sandmount(&["hibernate", "one"]).ok();
    let starts = if can(Feature::KeepsProcesses) { 1 } else { 2 };
    let script = format!("while [ $(wc -l < starts) -lt {starts} ]; do sleep 0.02; done; wc -l < starts");
    for ran in race(&host, 20, &["exec", "one", "--", "sh", "-c", &script]) {
        assert_eq!(ran.ok(), format!("{starts}\n"));
    }
}

#[test]
fn a_command_at_the_very_moment_of_the_idle_timeout_runs_once() {
    let host = Host::new();
    let name = create(&host, &["--idle-timeout", "100ms"]);
    // Elsewhere a wake takes seconds, and the race is in code that they share.
    let delays = (70..110).step_by(if provider() == "native" { 1 } else { 10 });
    for delay in delays.clone() {
        thread::sleep(Duration::from_millis(delay));
        host.exec(&name, "echo >> runs").ok();
    }
    assert_eq!(host.exec(&name, "wc -l < runs").ok(), format!("{}\n", delays.count()));
}

#[test]
fn commands_keep_a_sandbox_awake_and_services_start_again() {
    for host in hosts() {
        let name = create(&host, &["--idle-timeout", "1s"]);
        let service = "trap 'echo stopped; exit' TERM; echo started; while :; do sleep 0.05; done";
        host.sandmount(&["exec", "--service", &name, "--", "sh", "-c", service]).ok();
        host.sandmount(&["exec", "-d", &name, "--", "sleep", "2"]).ok();
        wait_for_status(&host, &name, "hibernated");
        assert_eq!(host.json(&["ps", &name])[1]["exitCode"], 0);
        let logs = || host.sandmount(&["logs", &name, "1"]).ok();
        let before = logs();
        host.sandmount(&["wake", &name]).ok();
        // Looking would not keep it awake.
        host.sandmount(&["exec", "-d", &name, "--", "sleep", "600"]).ok();
        if can(Feature::KeepsProcesses) {
            assert_eq!(
                (logs(), &host.json(&["ps", &name])[0]["running"]),
                ("started\n".into(), &true.into())
            );
        } else {
            assert!(before.ends_with("started\nstopped\n"), "{before}");
            wait_for("the service to start again", || {
                logs().starts_with(&format!("{before}started\n")).then_some(())
            });
        }

        host.sandmount(&["kill", &name, "1"]).ok();
        host.sandmount(&["hibernate", &name]).ok();
        host.sandmount(&["wake", &name]).ok();
        assert_eq!(host.json(&["ps", &name])[0]["running"], false);
    }
}

#[test]
fn a_ttl_removes_a_sandbox_running_or_hibernated() {
    let host = Host::new();
    create(&host, &["--name", "running", &ttl(3)]);
    // This one is past its time before it has even started.
    host.sandmount(&["create", "--provider", &provider(), "--ttl", "1ms"]);
    wait_for("it to remove itself", || host.sandbox_folders().is_empty().then_some(()));
    create(&host, &["--name", "asleep", &ttl(3), "--idle-timeout", "100ms"]);
    wait_for("ls to expire it", || host.json(&["ls"]).as_array().unwrap().is_empty().then_some(()));
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn a_create_that_is_killed_halfway_leaks_nothing() {
    let (host, Some(bucket)) = (Host::new(), Bucket::minio()) else { return };
    let name = format!("halfway-{}", std::process::id());
    for kill_the_supervisor_too in [false, true] {
        let proxy = Proxy::to(&bucket);
        proxy.set_rule(|_| Some(Fault::Stall));
        let mount = bucket.through(&proxy).mount("", "path=/data");
        let mut creator = host
            .command(&["create", "--provider", &provider(), "--name", &name, "--mount", &mount])
            .spawn()
            .unwrap();
        wait_for("the store to be asked", || proxy.take_requests().pop());
        assert_eq!(host.status(&name), "starting");
        creator.kill().unwrap();
        creator.wait().unwrap();
        if kill_the_supervisor_too {
            for supervisor in processes_with(&name) {
                // It may just have ended by itself.
                let _ = kill_process(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL);
            }
        }
        proxy.set_rule(|_| None);
        create(&host, &["--name", &name]);
        host.sandmount(&["rm", &name]).ok();
        wait_for("its processes to end", || processes_with(&name).is_empty().then_some(()));
        assert!(host.sandbox_folders().is_empty());
    }
}

#[tokio::test]
async fn sandboxes_started_together_share_no_locks_or_descriptors() {
    let host = Host::new();
    let (a, b) = tokio::join!(sandbox(&host, SandboxSpec::new()), sandbox(&host, SandboxSpec::new()));
    a.hibernate().await.unwrap();
    a.wake().await.unwrap();
    let descriptors = format!("/proc/{}/fd", host.supervisor(b.name().as_str()));
    let open: Vec<_> = fs::read_dir(descriptors)
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .collect();
    assert!(open.iter().all(|path| !path.to_string_lossy().contains(a.name().as_str())), "{open:?}");

    // A shell's extra descriptor is not close-on-exec, and this would wait for as long as anyone held it.
    let script = r#""$SANDMOUNT_BIN" create --name c 7>&1 >/dev/null | cat"#;
    Ran::of(host.program("sh").args(["-c", script])).ok();
}

#[tokio::test]
async fn close_removes_a_sandbox_unless_someone_named_it() {
    let host = Host::new();
    let named = sandbox(&host, SandboxSpec::new().with_name("kept".parse().unwrap())).await;
    let unnamed = sandbox(&host, SandboxSpec::new()).await;
    named.close().await.unwrap();
    unnamed.close().await.unwrap();
    assert_eq!(named.info().await.unwrap().status, Status::Hibernated);
    assert_eq!(unnamed.info().await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_fork_copies_the_files_shares_the_mounts_and_drops_the_ports() {
    if lacks(Feature::Fork) {
        return;
    }
    for host in hosts() {
        let Some(out) = Storage::new(&host, "out") else { return };
        let name =
            create(&host, &["--mount", &out.mount("/out", "rw"), "-p", "80", "-e", "A=1", "-e", "B=1"]);
        host.exec(&name, "echo base > f; mkdir -m 0 closed; rm /etc/hosts").ok();
        let forked = host.sandmount(&["fork", "-e", "B=2", &name, "copy"]);
        assert!(forked.stderr.contains("/out is shared with") && forked.stdout == "copy\n", "{forked:?}");
        assert_eq!(
            host.exec("copy", "echo copy >> f; cat f; echo $A$B > /out/x; sync /out/x; ! test -e /etc/hosts")
                .ok(),
            "base\ncopy\n"
        );
        assert_eq!(host.exec(&name, "cat f /out/x").ok(), "base\n12\n");
        let copy = host.json(&["inspect", "copy"]);
        assert_eq!((&copy["provider"], &copy["ports"]), (&provider().into(), &serde_json::json!([])));

        host.sandmount(&["hibernate", "copy"]).ok();
        host.sandmount(&["fork", "copy", "third"]).ok();
        assert_eq!(
            (host.exec("third", "cat f").ok(), host.status("copy")),
            ("base\ncopy\n".into(), "hibernated".into())
        );
        host.sandmount(&["fork", &name, "third"]).fails(1, "already exists");
    }
}

#[test]
fn a_published_port_reaches_a_service_also_after_a_wake() {
    if lacks(Feature::Ports) {
        return;
    }
    // A service's machine keeps the low ports to root.
    let inner = if ["e2b", "vercel"].contains(&provider().as_str()) { "8080" } else { "80" };
    for host in hosts() {
        let name = create(&host, &["-p", inner]);
        host.exec(&name, "echo served > index.html").ok();
        host.sandmount(&["exec", "--service", &name, "--", "python3", "-m", "http.server", inner]).ok();
        for stop in ["pause", "hibernate", "pause"] {
            let port = host.json(&["inspect", &name])["ports"][0].clone();
            assert_eq!(port["address"], "127.0.0.1");
            wait_for("the page", || {
                let mut connection =
                    TcpStream::connect(("127.0.0.1", port["hostPort"].as_u64().unwrap() as u16)).unwrap();
                let mut page = String::new();
                connection
                    .write_all(b"GET / HTTP/1.0\r\n\r\n")
                    .and_then(|()| connection.read_to_string(&mut page))
                    .ok()?;
                page.ends_with("served\n").then_some(())
            });
            let taken = format!("{}:80", port["hostPort"]);
            host.sandmount(&["create", "--provider", &provider(), "-p", &taken]).fails(3, "cannot publish");
            host.sandmount(&[stop, &name]).ok();
            if stop == "hibernate" {
                host.sandmount(&["wake", &name]).ok();
            }
        }
    }
}

#[test]
fn a_workload_cannot_make_its_sandbox_unusable_by_breaking_its_folders() {
    if super::is_rented() {
        return;
    }
    for host in hosts() {
        let name = create(&host, &[]);
        host.exec(&name, "cd /; rmdir /workspace").ok();
        host.exec(&name, "touch f; chmod 0 /").ok();
        host.sandmount(&["hibernate", &name]).ok();
        assert_eq!(host.exec(&name, "ls").ok(), "f\n");
    }
}
