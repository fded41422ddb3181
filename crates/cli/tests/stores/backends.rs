//! Every kind of store in real sandboxes. A new kind adds one line to `backends!`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use sandmount_testkit::{Backend, FileServer, Relay, free_port, noise, on_path};

use crate::common::{Host, Ran};

macro_rules! backends {
    ($cases:tt $($name:ident: $backend:expr,)*) => { $(backends!(@one $name $backend; $cases);)* };
    (@one $name:ident $backend:expr; [$($case:ident,)*]) => {
        mod $name {
            use super::*;
            $(#[test]
            fn $case() {
                if let Some(backend) = $backend {
                    super::$case(&Mounter::new(backend));
                }
            })*
        }
    };
}

backends! {
    [
        everyday_work_is_there_on_a_fresh_mount,
        wrong_keys_a_missing_root_and_a_dead_server_fail_the_mount,
        a_restart_in_mid_transfer_loses_nothing,
        keys_are_rotated_while_a_file_is_open,
    ]
    s3: Backend::minio(),
    azurite: Backend::azurite(),
    gcs_stand_in: Backend::gcs_stand_in(),
    dropbox_stand_in: Backend::dropbox_stand_in(),
    sftp_openssh: Backend::share(FileServer::Sshd),
    sftp_rclone: Backend::share(FileServer::RcloneSftp),
    webdav_apache: Backend::share(FileServer::Apache),
    webdav_rclone: Backend::share(FileServer::RcloneDav),
    rclone: Backend::rclone(),
}

backends! {
    [
        everyday_work_is_there_on_a_fresh_mount,
        wrong_keys_a_missing_root_and_a_dead_server_fail_the_mount,
        keys_are_rotated_while_a_file_is_open,
    ]
    gcs_emulator: Backend::gcs_emulator(false),
}

backends! {
    [a_restart_in_mid_transfer_loses_nothing,]
    gcs_emulator_on_disk: Backend::gcs_emulator(true),
}

/// A user who mounts a backend at /data, through a relay.
pub(crate) struct Mounter {
    pub(crate) host: Host,
    relay: Relay,
    backend: Backend,
}

impl Mounter {
    pub(crate) fn new(backend: Backend) -> Self {
        Self { host: Host::new(), relay: Relay::to(backend.port), backend }
    }

    fn mount_of(&self, source: &str, keys: &[(&'static str, String)], port: u16) -> String {
        let quoted = |(name, value): (&str, String)| format!(r#""{name}={}","#, value.replace('"', r#""""#));
        self.backend.fields(source, keys, port).into_iter().map(quoted).collect::<String>()
            + "path=/data,mode=rw"
    }

    pub(crate) fn mount(&self, keys: &[(&'static str, String)]) -> String {
        self.mount_of(&self.backend.source, keys, self.relay.port)
    }

    /// `sandmount`, with the PATH that has rclone on it.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = self.host.command(args);
        command.env("PATH", std::env::var_os("PATH").unwrap());
        command
    }

    /// `sandmount run` of a script that stops at its first failure, with an empty cache.
    fn script(&self, mount: &str, script: &str) -> Command {
        if self.host.sandbox_folders().is_empty() {
            let _ = fs::remove_dir_all(self.host.state().join("cache"));
        }
        let folder = format!("{}:/in:ro", self.host.mkdir("in").display());
        // The timeout turns a hang into a failure.
        let mut command =
            self.command(&["run", "--mount", mount, "-v", &folder, "-w", "/data", "--timeout", "10m"]);
        command.args(["-e", "LC_ALL=C", "--", "bash", "-euo", "pipefail", "-c", script]);
        command
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        Ran::of(&mut self.script(&self.mount(&[]), script)).ok()
    }
}

fn everyday_work_is_there_on_a_fresh_mount(user: &Mounter) {
    everyday_work(|script| user.sh(script));
}

/// `sh` runs a script in a fresh mount at /data.
pub(crate) fn everyday_work(sh: impl Fn(&str) -> String) {
    const STEPS: [&str; 3] = [
        "mkdir -p a/b empty; echo one > a/b/f; seq 300000 > a/large; echo x > '-é 😀 #?%'; : > nothing
         printf '#!/bin/sh\\necho ran' > script; chmod 755 script; ln -s a/b link; echo 1 > p; echo 2 > q",
        "echo two >> a/b/f; mv a/b c; mv a/large c/; rmdir a; mv p t; mv q p; mv t q; chmod 600 nothing; ./script",
        "rm link; mkdir link; mv c/f link/; rm -r c; echo file > c; echo 3 > p; sync p; echo 4 > p",
    ];
    const DESCRIBE: &str =
        r"find . -mindepth 1 -printf '%p %y %m %l\n' | sort; find . -type f -exec cksum {} + | sort";
    for done in 1..=STEPS.len() {
        sh(STEPS[done - 1]);
        let both = sh(&format!(
            "{DESCRIBE}; echo ==; cd $(mktemp -d); ({}) >/dev/null; {DESCRIBE}",
            STEPS[..done].join("; ")
        ));
        let (mounted, local) = both.split_once("==\n").unwrap();
        assert_eq!(mounted, local, "after step {done}");
    }

    sh("git init -q --template= /tmp/origin; cd /tmp/origin; mkdir src; seq 100 > src/a; ln -s src/a l; git add .
             commit() { git -c user.name=t -c user.email=t@example.com commit -qam $1; }; commit first
             git clone -q --template= --no-local . /data/clone; cd /data/clone; echo more >> src/a; commit second");
    assert_eq!(
        sh("cd clone; git fsck --strict 2>&1; git status --short; git log --format=%s"),
        "second\nfirst\n"
    );
}

fn wrong_keys_a_missing_root_and_a_dead_server_fail_the_mount(user: &Mounter) {
    let Backend { source, port, wrong_keys, missing_source, .. } = &user.backend;
    for (mount, cause) in [
        (user.mount(&wrong_keys.0), wrong_keys.1),
        (user.mount_of(&missing_source.0, &[], *port), missing_source.1),
        (user.mount_of(source, &[], free_port()), "onnection refused"),
    ] {
        let ran = Ran::of(&mut user.script(&mount, "echo ran")).fails(125, cause);
        assert_eq!(ran.stdout, "");
        let is_secret =
            |name: &str| ["pass", "secret", "key_pem", "token"].iter().any(|part| name.contains(part));
        assert!(
            user.backend.keys.iter().all(|(name, value)| !is_secret(name) || !ran.stderr.contains(value)),
            "{ran:?}"
        );
    }
    assert_eq!(user.host.sandbox_folders(), [""; 0]);
}

#[test]
fn a_silent_server_fails_every_kind_of_mount() {
    let (host, silent) = (Host::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = silent.local_addr().unwrap().port();
    let url = format!("http://127.0.0.1:{port}");
    let host_key = format!("SHA256:{}", "A".repeat(43));
    let mut sources = vec![
        format!("gs://b,endpoint={url},token=t"),
        format!("az://c,endpoint={url},account=me,key=a2V5"),
        format!("dropbox:///,endpoint={url},token=t"),
        format!("dav://127.0.0.1:{port}/d"),
        format!("sftp://me@127.0.0.1:{port}/d,pass=p,known_hosts={host_key}"),
    ];
    sources.extend(on_path("rclone").then(|| format!("rclone://box/d,type=webdav,url={url}")));
    let start = |source| {
        let mut run = host.command(&["run", "--mount", &format!("source={source},path=/data"), "--", "true"]);
        run.env("PATH", std::env::var_os("PATH").unwrap()).stderr(Stdio::piped()).spawn().unwrap()
    };
    for run in Vec::from_iter(sources.iter().map(start)) {
        Ran::from(run.wait_with_output().unwrap()).fails(125, "no answer from");
    }
}

fn a_restart_in_mid_transfer_loses_nothing(user: &Mounter) {
    // Enough to be sent in parts.
    user.host.write("in/large", noise(1, 17 << 20));
    for script in [
        "for i in {1..10}; do echo $i > small$i; done; cp /in/large .",
        "cmp /in/large large; for i in {1..10}; do test $(< small$i) = $i; done; test $(ls -A | wc -l) = 11",
    ] {
        user.relay.break_after(12 << 20);
        let mut command = user.script(&user.mount(&[]), script);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        user.relay.wait_until_broken();
        (user.backend.restart)();
        user.relay.resume();
        Ran::from(child.wait_with_output().unwrap()).ok();
    }
}

fn keys_are_rotated_while_a_file_is_open(user: &Mounter) {
    user.sh("echo old > old");
    let name = Ran::of(&mut user.command(&["create", "--mount", &user.mount(&[])])).ok();
    let script =
        "exec 3> /data/new 4< /data/old; echo before >&3; echo open; read -r _; cat <&4 >&3; sync /data/new";
    let mut command = user.command(&["exec", name.trim(), "--", "sh", "-ec", script]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    let mount = user.mount(&(user.backend.rotate)());
    user.relay.cut();
    Ran::of(&mut user.command(&["mounts", "add", name.trim(), "--mount", &mount])).ok();
    writeln!(child.stdin.as_ref().unwrap()).unwrap();
    Ran::from(child.wait_with_output().unwrap()).ok();
    user.host.sandmount(&["rm", name.trim()]).ok();
    assert_eq!(Ran::of(&mut user.script(&mount, "cat new")).ok(), "before\nold\n");
}
