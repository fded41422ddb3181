//! What only a real sandbox shows of SFTP and of the private rclone process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::Signal;
use sandmount_testkit::{Backend, FileServer, Share, wait_for};

use crate::backends::Mounter;
use crate::common::{Host, Ran, processes_with, signal};

#[test]
fn sftp_has_real_renames_modes_and_symlinks() {
    let Some(share) = Share::start(FileServer::Sshd).map(Arc::new) else { return };
    let (user, root) = (Mounter::new(Backend::of(share.clone())), share.root());
    fs::create_dir(root.join("d")).unwrap();
    fs::write(root.join("d/f"), "data").unwrap();
    let before = fs::metadata(root.join("d/f")).unwrap().ino();
    user.sh("mv d e; sync .; mv e/f e/g; chmod 751 e/g; touch -d @1000 e/g; ln -s e/g link");
    let after = fs::metadata(root.join("link")).unwrap();
    assert_eq!((after.ino(), after.mode() & 0o7777, after.mtime()), (before, 0o751, 1000));
    assert_eq!([&root, &root.join("e")].map(|dir| fs::read_dir(dir).unwrap().count()), [2, 1]);
}

/// The fields of a process's `stat` after its name, if it is alive.
fn status(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect::<Vec<_>>())
        .filter(|fields| fields[0] != "Z")
}

fn rclone_of(host: &Host, name: &str) -> Option<u32> {
    let supervisor = host.json(&["inspect", name])["supervisorPid"].to_string();
    processes_with("sandmount-rclone-")
        .into_iter()
        .find(|pid| status(*pid).is_some_and(|fields| fields[1] == supervisor))
}

#[test]
fn rclone_is_private_is_replaced_when_it_dies_and_dies_with_its_owner() {
    let Some(backend) = Backend::rclone() else { return };
    let password = backend.keys.iter().find(|(name, _)| *name == "pass").unwrap().1.clone();
    let user = Mounter::new(backend);
    let (host, mount) = (&user.host, user.mount(&[]));
    Ran::of(&mut user.command(&["create", "--name", "box", "--mount", &mount])).ok();
    let first = rclone_of(host, "box").unwrap();

    let shown = |file| fs::read_to_string(format!("/proc/{first}/{file}")).unwrap();
    assert!(!shown("cmdline").contains(&password) && !shown("environ").contains(&password));
    for guard in ["AWS_EC2_METADATA_DISABLED=true", "GOOGLE_APPLICATION_CREDENTIALS=/dev/null"] {
        assert!(shown("environ").split('\0').any(|variable| variable == guard), "{guard}");
    }
    let arguments = shown("cmdline");
    let socket = arguments.split('\0').find(|argument| argument.contains("sandmount-rclone-")).unwrap();
    assert_eq!(UnixStream::connect(socket).unwrap_err().kind(), std::io::ErrorKind::NotFound);
    assert!(!host.home().join(".config").exists());

    signal(first, Signal::KILL);
    host.exec("box", "echo data > /data/f && sync /data/f").ok();
    let second = rclone_of(host, "box").unwrap();
    host.sandmount(&["mounts", "rm", "box", "/data"]).ok();
    wait_for("rclone to end with its mount", || status(second).is_none().then_some(()));

    Ran::of(&mut user.command(&["mounts", "add", "box", "--mount", &mount])).ok();
    let third = rclone_of(host, "box").unwrap();
    host.kill_supervisor("box");
    wait_for("rclone to end with its owner", || status(third).is_none().then_some(()));
}

#[test]
fn a_missing_rclone_gives_the_install_hint() {
    let host = Host::new();
    let mut command = host.command(&["run", "-v", "rclone://any/path:/data", "--", "true"]);
    Ran::of(command.env("PATH", host.mkdir("empty")))
        .fails(125, "rclone is not installed")
        .fails(125, "apt install rclone");
}
