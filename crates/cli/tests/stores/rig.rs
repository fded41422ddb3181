//! A bucket, and a user who mounts it at /data. Every run is a new sandbox with an empty cache.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use sandmount_testkit::{Bucket, Proxy};

use crate::common::{Host, Ran};

#[derive(Clone)]
pub(crate) struct Rig {
    pub(crate) host: Arc<Host>,
    pub(crate) bucket: Bucket,
    prefix: String,
    mode: &'static str,
    fields: String,
    options: Vec<String>,
}

impl Rig {
    pub(crate) fn new(bucket: Bucket) -> Self {
        let host = Arc::new(Host::new());
        Self { host, bucket, prefix: String::new(), mode: "rw", fields: String::new(), options: Vec::new() }
    }

    pub(crate) fn minio() -> Option<Self> {
        Bucket::minio().map(Self::new)
    }

    pub(crate) fn on_each_server() -> impl Iterator<Item = Self> {
        Bucket::on_each_server().inspect(|bucket| eprintln!("on {:?}", bucket.server)).map(Self::new)
    }

    pub(crate) fn by(self, host: Host) -> Self {
        Self { host: Arc::new(host), ..self }
    }

    pub(crate) fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.to_owned(), ..self }
    }

    pub(crate) fn read_only(self) -> Self {
        Self { mode: "ro", ..self }
    }

    pub(crate) fn staged(self) -> Self {
        Self { mode: "staged", ..self }
    }

    /// More fields for the mount.
    pub(crate) fn fields(self, fields: &str) -> Self {
        Self { fields: format!("{},{fields}", self.fields), ..self }
    }

    /// More options for `run`.
    pub(crate) fn options<const N: usize>(mut self, options: [&str; N]) -> Self {
        self.options.extend(options.map(str::to_owned));
        self
    }

    pub(crate) fn proxied(self) -> (Self, Proxy) {
        let proxy = Proxy::to(&self.bucket);
        (Self { bucket: self.bucket.through(&proxy), ..self }, proxy)
    }

    /// The bucket's keys, without directory markers and sandmount's own records.
    pub(crate) fn files(&self) -> Vec<String> {
        let is_file = |key: &String| !matches!(key.rsplit('/').next(), Some("" | ".sandmount"));
        self.bucket.list().into_iter().filter(is_file).collect()
    }

    /// `sandmount run` of a bash script, which stops at its first failure. `fails COMMAND` expects one.
    pub(crate) fn command(&self, script: &str) -> Command {
        if self.host.sandbox_folders().is_empty() {
            let _ = fs::remove_dir_all(self.host.state().join("cache"));
        }
        let mount = self.bucket.mount(&self.prefix, &format!("path=/data,mode={}{}", self.mode, self.fields));
        // The timeout turns a hang into a failure.
        let mut command = self.host.command(&[
            "run",
            "--mount",
            &mount,
            "-w",
            "/data",
            "-e",
            "LC_ALL=C",
            "--timeout",
            "10m",
        ]);
        command.args(&self.options).args([
            "--",
            "bash",
            "-euo",
            "pipefail",
            "-c",
            &format!("fails() {{ ! \"$@\"; }}\n{script}"),
        ]);
        command
    }

    pub(crate) fn run(&self, script: &str) -> Ran {
        Ran::of(&mut self.command(script))
    }

    /// Asserts success, and gives standard output.
    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    pub(crate) fn spawn(&self, script: &str) -> Child {
        self.command(script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    }

    /// A sandbox that has started, and takes one line at a time.
    pub(crate) fn shell(&self) -> Shell {
        let mut child = self.spawn(r#"while read -r line; do eval "$line" </dev/null; printf '\0'; done"#);
        let mut shell = Shell { output: BufReader::new(child.stdout.take().unwrap()), child };
        shell.run(":");
        shell
    }
}

pub(crate) struct Shell {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Shell {
    /// Asserts success, and gives standard output.
    #[track_caller]
    pub(crate) fn run(&mut self, line: &str) -> String {
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{line}");
        let mut output = Vec::new();
        self.output.read_until(0, &mut output).unwrap();
        if output.pop() != Some(0) {
            panic!(
                "`{line}` failed: {}",
                std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
            );
        }
        String::from_utf8(output).unwrap()
    }

    pub(crate) fn finish(self) -> Ran {
        self.child.wait_with_output().unwrap().into()
    }
}
