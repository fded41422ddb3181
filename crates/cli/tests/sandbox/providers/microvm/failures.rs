use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::Signal;
use sandmount_testkit::{Bucket, Fault, Proxy, wait_for};
use serde_json::Value;

use super::{host, jailed, qemu};
use crate::common::{Host, Ran, processes_with, signal};
use crate::conformance::{create, wait_for_status};

const RUN: &[&str] = &["run", "--provider", "microvm", "--", "true"];

/// A script in QEMU's place. Another process writes it, since a file that this one had open might not run.
fn false_qemu(host: &Host, version: &str, rest: &str) -> PathBuf {
    let script = format!("#!/bin/sh\n[ \"$1\" != --version ] || exec echo QEMU version {version}\n{rest}\n");
    let path = host.mkdir("tools/bin").join("qemu");
    Ran::of(host.program("cp").arg(host.write("script", script)).arg(&path)).ok();
    fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn what_is_missing_is_named_with_its_fix_and_leaves_nothing() {
    let Some(host) = host() else { return };
    let (missing, junk) = (host.path("missing"), host.write("junk", "junk"));
    let old = false_qemu(&host, "7.2.1", "");
    for (variable, value, check, problem, fix) in [
        ("SANDMOUNT_QEMU", &missing, "QEMU", "No such file", "apt install qemu-system-x86"),
        ("SANDMOUNT_QEMU", &old, "QEMU", "is version 7.2.1", "bookworm-backports"),
        ("SANDMOUNT_VIRTIOFSD", &junk, "virtiofsd", "Permission denied", "cargo install"),
        ("SANDMOUNT_KERNEL", &junk, "kernel", "not a Linux kernel", "linux-image-cloud-amd64"),
    ] {
        Ran::of(host.command(RUN).env(variable, value)).fails(125, problem).fails(125, fix);
        let doctor =
            Ran::of(host.command(&["doctor", "--provider", "microvm", "--json"]).env(variable, value));
        let checks: Vec<Value> = serde_json::from_str(&doctor.fails(1, "").stdout).unwrap();
        let failed = checks.iter().find(|check| check["ok"] == false).unwrap();
        assert!(
            failed["name"] == format!("microvm {check}") && failed["fix"].as_str().unwrap().contains(fix)
        );
    }
    Ran::of(host.command(RUN).env("SANDMOUNT_ACCEL", "tgc")).fails(125, "tcg");
    assert!(host.sandbox_folders().is_empty());
    assert!(host.sandmount(&["doctor", "--provider", "microvm"]).ok().contains("microvm sandboxes"));
}

#[test]
fn a_guest_that_never_boots_or_dies_trying_is_an_error_and_leaves_nothing() {
    let Some(host) = host() else { return };
    let (guests, marker) = (host.path("guests"), format!("600.{}", std::process::id()));
    let run = |qemu: PathBuf, patience: &str| {
        let mut command = host.command(RUN);
        Ran::of(
            command
                .env("SANDMOUNT_QEMU", qemu)
                .env("SANDMOUNT_BOOT_TIMEOUT", patience)
                .env("SANDMOUNT_GUESTS", &guests),
        )
    };
    let stuck = false_qemu(&host, "10.0.0", &format!("exec sleep {marker}"));
    run(stuck, "1s").fails(125, "the guest did not boot within 1s");
    let broken = false_qemu(&host, "10.0.0", "echo no such device >&2; exit 1");
    run(broken, "2m").fails(125, "the guest did not boot").fails(125, "no such device");
    assert!(host.sandbox_folders().is_empty() && processes_with(&marker).is_empty());
    assert_eq!(fs::read_dir(guests).unwrap().count(), 0);
}

#[test]
fn a_machine_that_is_killed_from_outside_says_so_and_loses_no_write() {
    let (Some(host), Some(bucket)) = (host(), Bucket::minio()) else { return };
    let proxy = Proxy::to(&bucket);
    host.mkdir("out");
    let store = bucket.through(&proxy).mount("", "path=/data,mode=rw");
    let name = create(&host, &["-v", "out:/out", "--mount", &store]);
    let mut written = String::new();
    for (victim, word) in [("QEMU", "-machine"), ("virtiofsd", "dir=/mounts")] {
        proxy.set_rule(|request| (request.method == "PUT").then_some(Fault::Drop));
        let script = format!(
            "for f in f /tmp/f /data/f /out/f; do echo {victim} >> $f; done; touch /out/{victim}; sleep 600"
        );
        let caller =
            host.command(&["exec", &name, "--", "sh", "-c", &script]).stderr(Stdio::piped()).spawn().unwrap();
        wait_for("the writes", || host.path("out").join(victim).exists().then_some(()));
        let qemu = qemu(&host, &name);
        signal(jailed(&host, &name, word)[0], Signal::KILL);
        proxy.set_rule(|_| None);
        Ran::from(caller.wait_with_output().unwrap()).fails(125, "the sandbox stopped");
        wait_for_status(&host, &name, "failed");
        let reason = host.json(&["inspect", &name])["reason"].to_string();
        assert!(reason.contains("virtual machine ended") && reason.contains(victim), "{reason}");
        assert!(!fs::exists(format!("/proc/{qemu}")).unwrap());
        written += &format!("{victim}\n");
        assert_eq!(host.exec(&name, "cat f /tmp/f /out/f /data/f").ok(), written.repeat(4));
        host.sandmount(&["mounts", "flush", &name]).ok();
        assert_eq!(bucket.text("f"), Some(written.clone()));
    }
    let qemu = qemu(&host, &name);
    host.kill_supervisor(&name);
    wait_for("QEMU to go with it", || (!fs::exists(format!("/proc/{qemu}")).unwrap()).then_some(()));
}

#[test]
fn with_no_variables_it_finds_what_is_installed_and_misses_kvm() {
    let (Some(_), Some(host)) = (host(), Host::root()) else { return };
    const SCRIPT: &str = r#"set -e
        mount --bind "${SANDMOUNT_KERNEL%/*}" /boot
        test ! -e /dev/kvm || { touch none; mount --bind none /dev/kvm; mount -o remount,bind,ro /dev/kvm; }
        PATH=${SANDMOUNT_QEMU%/*}:$PATH
        unset SANDMOUNT_QEMU SANDMOUNT_VIRTIOFSD SANDMOUNT_KERNEL SANDMOUNT_ACCEL
        exec "$SANDMOUNT_BIN" doctor --provider microvm"#;
    let said = Ran::of(host.program("unshare").args(["--mount", "sh", "-c", SCRIPT])).fails(1, "").stdout;
    let [qemu, virtiofsd] = ["SANDMOUNT_QEMU", "SANDMOUNT_VIRTIOFSD"].map(|name| env::var(name).unwrap());
    for part in [&qemu, &virtiofsd, "at /boot/vmlinuz-", "cannot open /dev/kvm", "SANDMOUNT_ACCEL=tcg"] {
        assert!(said.contains(part), "{part}: {said}");
    }
}
