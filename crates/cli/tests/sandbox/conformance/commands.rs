use std::io::Read;
use std::process::Stdio;

use futures_util::future::join_all;
use sandmount::{Captured, Command, ErrorKind, OutputStream, SandboxSpec};
use sandmount_testkit::wait_for;

use super::{Feature, HAS_SLEEPER, can, create, hosts, long_enough, sandbox, slowness};
use crate::common::{Host, Ran};

#[test]
fn a_command_returns_when_it_exits_and_its_children_go_on() {
    for host in hosts() {
        let name = create(&host, &[]);
        let script = "(while [ ! -e go ]; do sleep 0.02; done; echo nobody reads this && touch wrote; sleep 600) & echo hi";
        assert_eq!(host.exec(&name, script).ok(), "hi\n");
        host.exec(&name, "touch go; while [ ! -e wrote ]; do sleep 0.02; done").ok();
    }
}

#[tokio::test]
async fn a_timeout_ends_the_whole_tree_and_only_that() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let bystander = sandbox.exec().start(Command::new(["sleep", "700"])).await.unwrap();
    let script = "(setsid sleep 600 &); nohup sleep 600 >/dev/null 2>&1 & echo out; echo err >&2; trap '' TERM; sleep 600";
    let output = sandbox.exec().run(Command::shell(script).timeout(long_enough(3))).await.unwrap();
    assert_eq!((output.stdout.text(), output.stderr.text()), ("out\n".into(), "err\n".into()));
    assert!(output.exit.timed_out && output.exit.code == 124);
    wait_for("the tree to end", || (host.exec(sandbox.name().as_str(), HAS_SLEEPER).code == 1).then_some(()));
    assert!(bystander.info().await.unwrap().running);
}

#[tokio::test]
async fn how_a_command_ended_is_a_result() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let missing = sandbox.exec().run(Command::new(["no-such-program"])).await.unwrap();
    assert!(missing.exit.code == 127 && missing.stderr.text().contains("no-such-program"));
    let killed = sandbox.exec().run("kill -9 $$").await.unwrap().exit;
    assert_eq!((killed.code, killed.signal, killed.timed_out), (137, Some(9), false));
    assert_eq!(sandbox.exec().run(Command::new([""; 0])).await.unwrap_err().kind(), ErrorKind::Invalid);
    let too_long = Command::new(["echo", &"x".repeat(Command::MAX_ARGS_LEN)]);
    assert_eq!(sandbox.exec().run(too_long).await.unwrap_err().kind(), ErrorKind::Limit);
}

#[tokio::test]
async fn a_character_split_across_chunks_arrives_whole() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let child = sandbox
        .exec()
        .spawn(r"printf 'a\360\237'; sleep 0.1; printf '\246\200\nb'; echo c >&2")
        .await
        .unwrap();
    let mut lines = Vec::new();
    let output =
        child.output_by_line(|stream, line| lines.push((stream as u8, line.to_owned()))).await.unwrap();
    lines.sort();
    assert_eq!(lines, [(1, "a🦀".into()), (1, "b".into()), (2, "c".into())]);
    assert_eq!(output.stdout.text(), "a🦀\nb");
}

#[tokio::test]
async fn collected_output_keeps_its_head_and_tail_and_counts_the_rest() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let output = sandbox
        .exec()
        .run("printf head; head -c 50000000 /dev/zero; printf tail; echo last >&2")
        .await
        .unwrap();
    let bytes = output.stdout.bytes();
    assert!(bytes.starts_with(b"head") && bytes.ends_with(b"tail") && bytes.len() == 2 * Captured::KEPT_LEN);
    assert_eq!(output.stdout.dropped(), 50_000_008 - 2 * Captured::KEPT_LEN as u64);
    assert_eq!(output.stderr.text(), "last\n");
}

#[test]
fn input_arrives_and_a_script_runs_untouched() {
    for host in hosts() {
        let name = create(&host, &["-e", "A=sandbox", "-e", "B=sandbox"]);
        assert_eq!(Ran::with_input(&mut host.command(&["exec", &name, "--", "cat"]), b"given").ok(), "given");
        assert_eq!(host.exec(&name, "cat <<'END'\n$HOME `x` \"\\n\"\nEND\n").ok(), "$HOME `x` \"\\n\"\n");
        let script = "echo $A $B $PWD $(id -u); touch ~/x /dev/stdout";
        let (user, uid) = match can(Feature::Users) {
            true => (&["-u", "4321"][..], "4321\n".to_owned()),
            false => (&[][..], host.exec(&name, "id -u").ok()),
        };
        let options = [&["exec", "-e", "B=command", "-w", "/tmp"], user, &[&name, "--", "sh", "-c", script]];
        assert_eq!(host.sandmount(&options.concat()).ok(), format!("sandbox command /tmp {uid}"));
    }
}

#[tokio::test]
async fn a_command_that_is_not_read_holds_up_no_other() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let stuck = sandbox.exec().spawn("yes").await.unwrap();
    let echo = async |n: usize| {
        sandbox.exec().run(Command::new(["echo", &n.to_string()])).await.unwrap().stdout.text()
    };
    let outputs = join_all((0..300 / slowness() as usize).map(echo)).await;
    assert!(outputs.iter().enumerate().all(|(n, output)| *output == format!("{n}\n")));
    stuck.control().signal(15).await;
    assert_eq!(stuck.output().await.unwrap().exit.signal, Some(15));
}

#[test]
fn a_command_ends_when_its_caller_is_killed() {
    let host = Host::new();
    let name = create(&host, &[]);
    // Its input is endless and never read, so the caller's end must be noticed behind that.
    let mut caller = host.command(&["exec", &name, "--", "sleep", "600"]);
    let mut caller =
        caller.stdin(std::fs::File::open("/dev/zero").unwrap()).stdout(Stdio::null()).spawn().unwrap();
    wait_for("the command to start", || (host.exec(&name, HAS_SLEEPER).code == 0).then_some(()));
    caller.kill().unwrap();
    caller.wait().unwrap();
    wait_for("the command to end", || (host.exec(&name, HAS_SLEEPER).code == 1).then_some(()));
}

#[test]
fn a_command_whose_caller_is_killed_never_sees_its_input_end() {
    let host = Host::new();
    let name = create(&host, &[]);
    let script = "sleep 600 & echo reading; read line; : > whole";
    let mut caller = host.command(&["exec", &name, "--", "sh", "-c", script]);
    let mut caller = caller.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _input = caller.stdin.take();
    caller.stdout.take().unwrap().read_exact(&mut [0; 8]).unwrap();
    wait_for("the command to start", || (host.exec(&name, HAS_SLEEPER).code == 0).then_some(()));
    caller.kill().unwrap();
    caller.wait().unwrap();
    wait_for("the command to end", || (host.exec(&name, HAS_SLEEPER).code == 1).then_some(()));
    host.exec(&name, "[ ! -e whole ]").ok();
}

#[test]
fn a_background_commands_output_and_exit_are_kept_even_through_hibernation() {
    for host in hosts() {
        let name = create(&host, &[]);
        let id =
            host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", "echo out; echo err >&2; exit 3"]).ok();
        assert_eq!(host.sandmount(&["logs", "--follow", &name, id.trim()]).ok(), "out\n");
        host.sandmount(&["hibernate", &name]).ok();
        let logs = host.sandmount(&["logs", &name, id.trim()]);
        assert_eq!((&*logs.stdout, &*logs.stderr), ("out\n", "err\n"));
        let listed = &host.json(&["ps", &name])[0];
        assert!(listed["exitCode"] == 3 && listed["running"] == false, "{listed}");
        assert_eq!(host.status(&name), "hibernated");
        host.sandmount(&["logs", &name, "9"]).fails(1, "has no background command 9");
    }
}

#[test]
fn kill_ends_a_background_commands_whole_tree() {
    for host in hosts() {
        let name = create(&host, &[]);
        host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", "setsid sleep 600 & touch up; sleep 600"])
            .ok();
        host.exec(&name, "while [ ! -e up ]; do sleep 0.02; done").ok();
        host.sandmount(&["kill", &name, "1"]).ok();
        assert!(host.sandmount(&["ps", &name]).ok().contains("was killed by SIGKILL"));
        wait_for("the tree to end", || (host.exec(&name, HAS_SLEEPER).code == 1).then_some(()));
    }
}

#[tokio::test]
async fn a_background_command_takes_input_and_keeps_the_end_of_a_long_log() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let process = sandbox.exec().start("head -c 30000000 /dev/zero; cat").await.unwrap();
    process.write(b"the end").await.unwrap();
    process.close_input().await.unwrap();
    assert!(process.wait().await.unwrap().success());
    let (mut logs, mut kept) = (process.logs().await.unwrap(), Vec::new());
    while let Some((OutputStream::Stdout, bytes)) = logs.next().await.unwrap() {
        kept.extend(bytes);
    }
    assert!(kept.ends_with(b"the end") && (8_000_000..17_000_000).contains(&kept.len()), "{}", kept.len());
    assert_eq!(process.write(b"more").await.unwrap_err().kind(), ErrorKind::NotReady);
}
