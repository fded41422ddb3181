//! `sandmount run`: streams, signals, exit codes and cleaning up.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Stdio};

use rustix::process::Signal;
use sandmount_testkit::{noise, wait_for};

use crate::common::{Host, Ran, processes_with, signal};

/// Starts a script, and waits for its first line.
fn start(host: &Host, options: &[&str], script: &str) -> Child {
    let args = [&["run"], options, &["--", "sh", "-c", script]].concat();
    let mut child = host.command(&args).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    child
}

#[test]
fn output_streams_stay_apart_and_the_exit_code_is_the_commands() {
    for host in Host::both() {
        let ran = host.run(&[], "echo out; echo err >/dev/stderr; exit 7");
        assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (7, "out\n", "err\n"));
        assert!(host.sandbox_folders().is_empty());
    }
}

#[test]
fn any_input_arrives_exactly() {
    for host in Host::both() {
        let input = host.write("input", noise(1, 5 << 20));
        let output =
            host.command(&["run", "--", "cat"]).stdin(std::fs::File::open(input).unwrap()).output().unwrap();
        assert!(output.status.success() && output.stdout == noise(1, 5 << 20));
    }
}

#[test]
fn input_that_is_never_read_or_never_ends_holds_nothing_up() {
    let host = Host::new();
    assert_eq!(
        Ran::with_input(&mut host.command(&["run", "--", "echo", "hi"]), &noise(1, 8 << 20)).ok(),
        "hi\n"
    );
    let mut child = host.command(&["run", "--", "true"]).stdin(Stdio::piped()).spawn().unwrap();
    let _still_open = child.stdin.take();
    assert!(child.wait().unwrap().success());
}

#[test]
fn arguments_reach_the_program_untouched() {
    let host = Host::new();
    let args = ["run", "--", "printf", "[%s]", "", "a b", "$HOME;*", "--help"].map(OsStr::new);
    let output = host.command(&args).arg(OsStr::from_bytes(b"\xff\n")).output().unwrap();
    assert_eq!(output.stdout, b"[][a b][$HOME;*][--help][\xff\n]");
}

#[test]
fn a_program_that_cannot_run_gives_the_shells_codes() {
    for host in Host::both() {
        host.sandmount(&["run", "--", "no-such-program"]).fails(127, "no-such-program: command not found");
        host.sandmount(&["run", "--", "/etc/passwd"]).fails(126, "/etc/passwd: Permission denied");
        host.run(&[], "kill -9 $$").fails(137, "killed by SIGKILL");
    }
}

#[test]
fn a_timeout_gives_124_and_the_output_so_far() {
    let ran =
        Host::new().run(&["--timeout", "10s"], "echo out; echo err >&2; sleep 600").fails(124, "timed out");
    assert!(ran.stdout == "out\n" && ran.stderr.starts_with("err\n"), "{ran:?}");
}

#[test]
fn signals_are_forwarded_and_the_sandbox_still_goes() {
    for host in Host::both() {
        for (number, name) in
            [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP"), (Signal::USR1, "USR1")]
        {
            let child = start(
                &host,
                &[],
                &format!("trap 'echo {name}; exit 5' {name}; echo ready; while :; do sleep 0.05; done"),
            );
            signal(child.id(), number);
            let ran = Ran::from(child.wait_with_output().unwrap());
            assert_eq!((ran.code, ran.stdout.trim()), (5, name));
        }
        let child = start(&host, &[], "echo ready; exec sleep 600");
        signal(child.id(), Signal::TERM);
        assert_eq!(Ran::from(child.wait_with_output().unwrap()).code, 143);
        assert!(host.sandbox_folders().is_empty());
    }
}

#[test]
fn a_reader_that_leaves_ends_the_command_as_a_pipe_would() {
    let host = Host::new();
    let mut child = start(&host, &[], "exec yes ready");
    drop(child.stdout.take());
    let ran = Ran::from(child.wait_with_output().unwrap());
    assert_eq!((ran.code, &*ran.stderr), (141, ""));
}

#[test]
fn hundreds_of_megabytes_stream_in_constant_memory() {
    let host = Host::new();
    let script = "echo ready; head -c 600000000 /dev/zero; echo done >&2; exec sleep 600";
    let mut child = start(&host, &[], script);
    let copied =
        std::io::copy(&mut child.stdout.take().unwrap().take(600_000_000), &mut std::io::sink()).unwrap();
    let mut last_line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut last_line).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    signal(child.id(), Signal::TERM);
    child.wait().unwrap();
    assert_eq!((copied, &*last_line), (600_000_000, "done\n"));
    let peak_kib: u64 =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib < 100_000, "{peak_kib} KiB");
}

#[test]
fn nothing_outlives_run() {
    for host in Host::both() {
        let marker = format!("600.{}{}", std::process::id(), host.uid);
        host.mkdir("out");
        let script =
            format!("mkdir -p a/b && chmod 0 a; sleep {marker} & setsid sleep {marker} & echo started");
        assert_eq!(host.run(&["-v", "out:/out"], &script).ok(), "started\n");
        assert!(processes_with(&marker).is_empty() && host.sandbox_folders().is_empty());
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap();
        assert!(!mounts.contains(host.home().parent().unwrap().to_str().unwrap()));
    }
}

#[test]
fn the_sandbox_dies_with_a_killed_run_and_its_name_is_free_again() {
    for host in Host::both() {
        let marker = format!("601.{}{}", std::process::id(), host.uid);
        let mut child =
            start(&host, &["--name", "job"], &format!("setsid sleep {marker} & echo ready; wait"));
        child.kill().unwrap();
        child.wait().unwrap();
        wait_for("the workload to end", || processes_with(&marker).is_empty().then_some(()));
        assert_eq!(host.status("job"), "failed");
        assert_eq!(host.run(&["--name", "job"], "hostname").ok(), "job\n");
    }
}

#[test]
fn the_environment_is_only_what_was_asked_for() {
    let host = Host::new();
    host.write("vars", "\u{feff}export A=\"1 1\" \r\n# note\r\nB=file\r\nFROM_CALLER\r\n");
    let args = ["run", "--env-file", "vars", "-e", "B=x=y", "-e", "MINE", "-e", "UNSET", "--", "env"];
    let env = Ran::of(host.command(&args).env("MINE", "m").env("FROM_CALLER", "c").env("SECRET", "s")).ok();
    let usual = ["HOME", "LANG", "LOGNAME", "NPM_CONFIG_PREFIX", "PATH", "PIP_BREAK_SYSTEM_PACKAGES", "USER"];
    let rest: Vec<_> = env.lines().filter(|line| !usual.contains(&line.split('=').next().unwrap())).collect();
    assert_eq!(rest, ["A=1 1", "B=x=y", "FROM_CALLER=c", "MINE=m"]);
}

#[test]
fn the_user_is_the_caller_with_an_empty_writable_home_and_workspace() {
    for host in Host::both() {
        host.write("../home/secret", "s");
        let script = "id -u; echo $HOME; ls -A $HOME; pwd; touch ~/x x /tmp/x /dev/shm/x; whoami >/dev/null";
        assert_eq!(
            host.run(&[], script).ok(),
            format!("{}\n{}\n/workspace\n", host.uid, host.home().display())
        );
        assert_eq!(
            host.run(&["-u", "1234:99", "-w", "/tmp"], "touch ~/x /workspace/x; id -u; id -g; pwd").ok(),
            "1234\n99\n/tmp\n"
        );
        assert_eq!(host.run(&["-u", "root"], "touch /etc/x /x; id -un").ok(), "root\n");
    }
}

#[test]
fn bad_input_gives_125_and_the_cause_and_nothing_runs() {
    let host = Host::new();
    host.write("out/file", "");
    for (options, cause) in [
        (&["-v", "missing:/x"][..], "there is no such folder or file: missing"),
        (&["-v", "out"], "no absolute path"),
        (&["-v", "out:relative"], "no absolute path"),
        (&["-v", "out:/"], "would hide the sandbox's own root"),
        (&["-v", "out:/proc"], "needs its own /proc"),
        (&["-v", "out:/x:rx"], "unknown mode `rx`"),
        (&["-v", ".:/out"], "are mounted at /out"),
        (&["-v", "out/file:/etc"], "the source is a file"),
        (&["-v", "out:/usr/no/such"], "its parent is read-only"),
        (&["-v", "/dev/null:/x"], "a device or a pipe"),
        (&["--mount", "source=out,pth=/x"], "did you mean `path`?"),
        (&["--provider", "nativ"], "did you mean `native`?"),
        (&["--name", "../x"], "not a valid name"),
        (&["--timeout", "soon"], "not a duration"),
        (&["--env-file", "missing"], "cannot read missing"),
        (&["-e", "=x"], "cannot be an environment variable"),
        (&["-u", "nemo"], "no user named `nemo`"),
        (&["-w", "/missing"], "cannot use /missing as the working folder"),
        (&["--no-such-flag"], "unexpected argument"),
    ] {
        host.run(&[&["-v", "out:/out"], options].concat(), "touch /out/ran").fails(125, cause);
        assert!(!host.path("out/ran").exists() && host.sandbox_folders().is_empty(), "{options:?}");
    }
}

#[test]
fn an_error_has_its_causes_and_a_hint_and_no_terminal_escapes() {
    let expected = "error: cannot mount a\\u{1b}[2J at /x
  caused by: there is no such folder or file: a\\u{1b}[2J
hint: create it first; for a folder that sandmount keeps, use volume://NAME
";
    assert_eq!(Host::new().run(&["-v", "a\u{1b}[2J:/x"], "true").stderr, expected);
}

#[test]
fn doctor_tries_a_sandbox_and_gives_the_fix_for_what_fails() {
    for host in Host::both() {
        let checks = host.json(&["doctor"]);
        let checks = checks.as_array().unwrap();
        assert!(checks.iter().any(|check| check["name"] == "native sandboxes" && check["ok"] == true));
        assert!(checks.iter().all(|check| check["ok"] == true || check["fix"].is_string()), "{checks:#?}");
        let ran = Ran::of(host.command(&["doctor"]).env("SANDMOUNT_HOME", "/proc/nowhere"));
        assert!(ran.code == 1 && ran.stdout.contains("fix: set SANDMOUNT_HOME"), "{ran:?}");
    }
}
