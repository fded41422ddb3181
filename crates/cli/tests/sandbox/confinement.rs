//! The guards of `native` that the conformance suite does not reach. Each attempt does no harm if it succeeds.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Stdio;

use sandmount::SandboxSpec;
use sandmount_testkit::wait_for;

use crate::common::{Host, Ran, processes_with};

/// Starts a command that waits, and gives its folder in the host's `/proc`.
fn waiting_process(host: &Host, name: &str) -> String {
    let marker = format!("canary-{:x}", fastrand::u64(..));
    host.sandmount(&["exec", "-d", "-u", "0", name, "--", "sh", "-c", "sleep 600; true", &marker]).ok();
    format!("/proc/{}", wait_for("the command", || processes_with(&marker).first().copied()))
}

#[test]
fn the_host_sees_the_workload_as_its_caller_or_as_an_id_that_nobody_has() {
    for host in Host::both() {
        let status = fs::read_to_string(waiting_process(&host, &host.create(&[])) + "/status").unwrap();
        let id = if host.uid == 0 { 1_879_048_192 } else { host.uid };
        assert!(status.contains(&format!("Uid:\t{id}\t{id}\t{id}\t{id}\n")), "{status}");
    }
}

#[test]
fn neither_pid_1_nor_a_command_inherits_a_variable_or_a_descriptor() {
    // Only root can look into pid 1.
    let Some(host) = Host::root() else { return };
    host.write("canary", "canary");
    let script = r#"exec "$SANDMOUNT_BIN" run --name s -- sh -c 'env; ls -l /proc/self/fd/; cat' 7<canary"#;
    let mut run = host.program("sh");
    run.args(["-c", script]).env("CANARY", "canary").stdin(Stdio::piped()).stdout(Stdio::piped());
    let run = run.spawn().unwrap();
    wait_for("the sandbox", || (host.exec("s", "true").code == 0).then_some(()));

    let threads = fs::read_dir(format!("/proc/{}/task", run.id())).unwrap().flatten();
    let children: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let is_pid_1 = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| {
            status.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
        })
    };
    let pid_1 = children.split_whitespace().find(is_pid_1).unwrap();
    let look = format!("cat /proc/{pid_1}/environ; ls -l /proc/{pid_1}/fd/");
    // A descriptor may close while it is being listed.
    let of_pid_1 = wait_for("a whole listing", || {
        Some(Ran::of(host.program("sh").args(["-c", &look]))).filter(|ran| ran.code == 0)
    })
    .stdout;
    for seen in [of_pid_1, Ran::from(run.wait_with_output().unwrap()).ok()] {
        assert!(seen.contains("0 -> ") && !seen.contains("canary"), "{seen}");
    }
}

#[test]
fn a_setuid_program_gives_nothing_and_every_mount_is_nosuid() {
    let Some(root) = Host::root() else { return };
    // Root's own folder keeps it from the machine's other users.
    fs::set_permissions(root.path(""), Permissions::from_mode(0o700)).unwrap();
    let program = root.mkdir("in").join("id");
    Ran::of(root.program("cp").arg("/usr/bin/id").arg(&program)).ok();
    fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
    assert_eq!(root.run(&["-u", "501", "-v", "in:/in"], "test -u /in/id && /in/id -u").ok(), "501\n");

    for host in Host::both() {
        host.mkdir("in");
        let mounts = ["in:/rw", "in:/ro:ro", "in:/staged:staged", "volume://v:/v"].map(|mount| ["-v", mount]);
        let table = host.run(&mounts.concat(), "cat /proc/self/mountinfo").ok();
        let is_nosuid = |line: &str| line.split(' ').nth(5).unwrap().split(',').any(|flag| flag == "nosuid");
        assert!(table.contains(" /staged ") && table.lines().all(is_nosuid), "{table}");
    }
}

#[tokio::test]
async fn a_link_that_appears_during_a_copy_is_not_followed() {
    let host = Host::new();
    // More than are copied at once, so that most are opened after the first has been sent.
    for number in 0..100 {
        host.write(format!("shared/d/{number}"), "shared");
        host.write(format!("private/{number}"), "canary");
    }
    let sandbox = host.client().create(SandboxSpec::new()).await.unwrap();
    let mut swap = Some(|| {
        fs::rename(host.path("shared/d"), host.path("aside")).unwrap();
        symlink("../private", host.path("shared/d")).unwrap();
    });
    let files = sandbox.files();
    let copied = files
        .copy_in_with_progress(host.path("shared"), "copy", |_| _ = swap.take().map(|swap| swap()))
        .await;
    assert!(format!("{:#}", copied.unwrap_err()).contains("cannot read"));
    assert_eq!(host.exec(sandbox.name().as_str(), "grep -r canary copy; test -d copy/d").ok(), "");
}

#[test]
fn a_served_folder_follows_no_link_that_takes_a_folders_place() {
    let host = Host::new();
    host.mkdir("shared/d");
    host.write("private/canary", "canary");
    let script = "cd /served/d && mv /bound/d /bound/old && ln -s ../private /bound/d && ! cat canary";
    let mounts = ["-v", "shared:/bound", "--mount", "source=shared,path=/served,mode=scratch"];
    assert_eq!(host.run(&mounts, script).ok(), "");
}

#[test]
fn pid_1_is_closed_to_debuggers_whatever_their_capabilities() {
    // The kernel gives the files of such a process to the host's root, whom the sandbox does not know.
    let Some(host) = Host::root() else { return };
    assert_eq!(host.run(&[], "stat -c %u /proc/self/mem /proc/1/mem").ok(), "0\n65534\n");
}

#[test]
fn a_privileged_root_is_not_the_hosts() {
    let Some(host) = Host::root() else { return };
    let name = host.create(&["--provider-option", "privileged=true"]);
    assert_eq!(fs::metadata(waiting_process(&host, &name)).unwrap().uid(), 1_879_048_192);
}
