//! Engines that are missing, unfit or restarted, and what `doctor` says of them.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Signal, kill_process};
use sandmount_testkit::wait_for;
use serde_json::{Value, json};

use super::{Engine, both_hosts, host};
use crate::common::{Host, Ran};

const RUN: &[&str] = &["run", "--provider", "docker", "--", "true"];
const DOCTOR: &[&str] = &["doctor", "--provider", "docker"];

fn at(host: &Host, engine: &str, args: &[&str]) -> Ran {
    Ran::of(host.command(args).env("DOCKER_HOST", engine))
}

fn address(socket: &Path) -> String {
    format!("unix://{}", socket.display())
}

/// A start fails, and `doctor` too, with these words.
#[track_caller]
fn assert_refused(host: &Host, engine: &str, words: [&str; 2]) {
    let (ran, checked) = (at(host, engine, RUN).fails(125, words[0]), at(host, engine, DOCTOR));
    assert!(ran.stderr.contains(words[1]), "{ran:?}");
    assert!(checked.code == 1 && words.iter().all(|it| checked.stdout.contains(it)), "{checked:?}");
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn doctor_tries_the_engine_only_when_asked() {
    for host in both_hosts() {
        let find = |checks: &Value, name: &str| {
            checks.as_array().unwrap().iter().find(|check| check["name"] == name).cloned()
        };
        let asked = host.json(DOCTOR);
        for name in ["docker engine", "docker sandboxes", "store mounts", "memory limits"] {
            assert_eq!(find(&asked, name).unwrap()["ok"], true, "{asked:#}");
        }

        let untouched = UnixListener::bind(host.path("untouched.sock")).unwrap();
        untouched.set_nonblocking(true).unwrap();
        for socket in ["untouched.sock", "missing.sock"] {
            let checks = at(&host, &address(&host.path(socket)), &["doctor", "--json"]).ok();
            let engine = find(&serde_json::from_str(&checks).unwrap(), "docker engine").unwrap();
            assert_eq!(engine["required"], false);
            assert_eq!(engine["ok"], socket == "untouched.sock" && host.uid == 0);
        }
        assert!(untouched.accept().is_err());
    }
}

#[test]
fn an_engine_that_is_out_of_reach_is_named_with_the_fix() {
    let Some(host) = host().map(|_| Host::ordinary()) else { return };
    let [missing, stopped, closed] =
        ["missing.sock", "stopped.sock", "closed.sock"].map(|name| host.path(name));
    drop(UnixListener::bind(&stopped).unwrap());
    fs::set_permissions(&stopped, Permissions::from_mode(0o666)).unwrap();
    let _closed = UnixListener::bind(&closed).unwrap();
    fs::set_permissions(&closed, Permissions::from_mode(0o600)).unwrap();
    for (socket, fix) in
        [(&missing, "install and start Docker"), (&stopped, "start it"), (&closed, "usermod")]
    {
        let reason = format!("cannot reach the Docker engine at {}", socket.display());
        assert_refused(&host, &address(socket), [&reason, fix]);
    }
    assert_refused(&host, "ssh://me:password@engine.invalid", ["ssh:// address", "on this machine"]);
    assert_refused(&host, "docker.sock", ["DOCKER_HOST is not", "unix:///PATH"]);
}

#[test]
fn an_engine_that_says_nothing_is_given_up_on() {
    let Some(host) = host() else { return };
    let _mute = UnixListener::bind(host.path("mute.sock")).unwrap();
    at(&host, &address(&host.path("mute.sock")), RUN).fails(125, "the Docker engine does not answer");
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn an_engine_that_cannot_serve_is_refused_by_its_kind() {
    let Some(host) = host() else { return };
    let kinds = [
        (
            json!({"KernelVersion": "6.1-other", "OperatingSystem": "Docker Desktop"}),
            ["in a VM", "own kernel"],
        ),
        (json!({"SecurityOptions": ["name=seccomp", "name=rootless"]}), ["is rootless", "native"]),
        (json!({"DefaultRuntime": "runsc"}), ["runtime is runsc", "microvm"]),
    ];
    for (index, (mut info, words)) in kinds.into_iter().enumerate() {
        if info["KernelVersion"].is_null() {
            info["KernelVersion"] = rustix::system::uname().release().to_str().unwrap().into();
        }
        // A stand-in, which describes itself and has nothing else.
        let socket = host.path(format!("{index}.sock"));
        let listener = UnixListener::bind(&socket).unwrap();
        thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                let request = BufReader::new(&caller).lines().next().and_then(Result::ok).unwrap_or_default();
                let status = if ["GET /info ", "GET /_ping "].iter().any(|it| request.starts_with(it)) {
                    200
                } else {
                    404
                };
                let info = info.to_string();
                let _ = write!(caller, "HTTP/1.1 {status} -\r\nContent-Length: {}\r\n\r\n{info}", info.len());
                thread::spawn(move || std::io::copy(&mut caller, &mut std::io::sink()));
            }
        });
        assert_refused(&host, &address(&socket), words);
    }
}

#[test]
fn a_sandbox_wakes_on_its_own_engine_for_a_caller_who_names_none() {
    let Some(host) = host() else { return };
    let name = host.create(&["--provider", "docker"]);
    host.sandmount(&["hibernate", &name]).ok();
    // An engine that never answered does not become its own.
    at(&host, &address(&host.path("mistyped.sock")), &["wake", &name]).fails(1, "mistyped.sock");
    // The usual socket is hidden, so that a fault here cannot reach the machine's own engine.
    let script = r#"mount -t tmpfs hidden /var/run && exec "$SANDMOUNT_BIN" wake "$0""#;
    Ran::of(host.program("unshare").args(["--mount", "sh", "-c", script, &name]).env_remove("DOCKER_HOST"))
        .ok();
    Engine::shared().only_container(&host);
}

#[test]
fn a_sandbox_comes_back_after_its_engine_is_stopped_or_killed() {
    let Some(host) = host() else { return };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/providers/docker");
    let mut command = Command::new(script);
    command.args(["sh", "-c", "echo $SANDMOUNT_TEST_ENGINE; exec cat"]);
    let mut own = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let folder = BufReader::new(own.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (hold, engine) = (Path::new(&folder).join("hold"), Engine(format!("unix://{folder}/docker.sock")));
    let exec = |script: &str| at(&host, &engine.0, &["exec", "kept", "--", "sh", "-c", script]);

    at(&host, &engine.0, &["create", "--provider", "docker", "--name", "kept"]).ok();
    for signal in [Signal::TERM, Signal::KILL] {
        exec("echo >> f").ok();
        if signal == Signal::KILL {
            at(&host, &engine.0, &["create", "--provider", "docker", "--name", "frozen"]).ok();
            host.sandmount(&["pause", "frozen"]).ok();
        }
        fs::write(&hold, "").unwrap();
        let dockerd = socket_peercred(UnixStream::connect(engine.socket()).unwrap()).unwrap().pid;
        kill_process(dockerd, signal).unwrap();
        wait_for("the engine to end", || (!Path::new(&format!("/proc/{dockerd}")).exists()).then_some(()));
        if signal == Signal::KILL {
            // Its containers run on, and a command does not pass through it.
            exec("true").ok();
            host.sandmount(&["rm", "frozen"]).ok();
        } else {
            wait_for("it to be found dead", || (host.status("kept") == "failed").then_some(()));
            exec("true").fails(125, "cannot reach the Docker engine");
        }
        fs::remove_file(&hold).unwrap();
        wait_for("the engine to start", || UnixStream::connect(engine.socket()).ok());
        engine.wait_until_rid_of(&host);
        wait_for("it to be found dead", || (host.status("kept") == "failed").then_some(()));
    }
    assert_eq!(exec("wc -l < f").ok(), "2\n");
    host.sandmount(&["rm", "kept"]).ok();
    assert!(engine.containers(&host).is_empty());
    drop(own.stdin.take());
    assert!(own.wait().unwrap().success());
}
