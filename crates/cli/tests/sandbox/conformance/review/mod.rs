//! Staged changes are shown, applied and discarded, and nothing but force drops them.

mod apply;
mod diff;
mod keeping;

use std::iter::once_with;

use sandmount_testkit::Bucket;

use super::{Feature, can, create, hosts, run};
use crate::common::{Host, Ran};

/// A user with a source that holds `a`, `b` and `dir/c`. Sandboxes stage it at /workspace.
struct Rig {
    host: Host,
    /// The mount's fields, but for its mode.
    mount: String,
}

impl Rig {
    fn new(host: Host, source: String) -> Self {
        let rig = Self { host, mount: format!("{source},path=/workspace") };
        rig.outside("mkdir dir; echo a > a; echo b > b; echo c > dir/c");
        rig
    }

    /// On a folder, where the provider can mount one.
    fn any() -> Option<Self> {
        if can(Feature::HostFolders) { Some(Self::folder()) } else { Self::bucket() }
    }

    fn bucket() -> Option<Self> {
        Some(Self::new(Host::new(), Bucket::minio()?.mount("", "refresh=0s")))
    }

    fn folder() -> Self {
        Self::folder_of(Host::new())
    }

    fn folder_of(host: Host) -> Self {
        let source = format!("source={}", host.mkdir("source").display());
        Self::new(host, source)
    }

    fn on_each_source() -> impl Iterator<Item = Self> {
        let folders = hosts().filter(|_| can(Feature::HostFolders)).map(Self::folder_of);
        let volume = || can(Feature::Volumes).then(|| Self::new(Host::new(), "source=volume://work".into()));
        let others = once_with(volume).chain(once_with(Self::bucket)).flatten();
        folders.chain(others).inspect(|rig| eprintln!("on {:.24}", rig.mount))
    }

    /// The options that mount the source.
    fn mounted(&self, mode: &str) -> [String; 2] {
        ["--mount".into(), format!("{},mode={mode}", self.mount)]
    }

    fn run_as(&self, mode: &str, options: &[&str], script: &str) -> Ran {
        let [flag, mount] = self.mounted(mode);
        run(&self.host, &[&[&*flag, &*mount], options].concat(), &format!("set -e; {script}"))
    }

    /// Someone else, at work on the source itself, from a `native` sandbox.
    #[track_caller]
    fn outside(&self, script: &str) -> String {
        let [flag, mount] = self.mounted("rw");
        self.host.run(&["--provider", "native", &flag, &mount], &format!("set -e; {script}")).ok()
    }

    /// The source's files, as `PATH:LINE` words.
    #[track_caller]
    fn source(&self) -> String {
        self.outside(SHOW)
    }

    /// Leaves the sandbox `job` hibernated, with what the script changed.
    #[track_caller]
    fn stage(&self, script: &str) {
        self.run_as("staged", &["--name", "job"], script).fails(0, "sandmount diff job");
    }

    /// The same, but `job` goes on running.
    #[track_caller]
    fn start(&self, script: &str) {
        create(&self.host, &["--name", "job", "--mount", &format!("{},mode=staged", self.mount)]);
        self.host.exec("job", script).ok();
    }

    #[track_caller]
    fn sandmount(&self, words: &str) -> Ran {
        self.host.sandmount(&words.split(' ').collect::<Vec<_>>())
    }

    /// A sandbox's changes, as `KIND PATH` from /workspace.
    #[track_caller]
    fn changes(&self, name: &str) -> Vec<String> {
        let describe = |change: &serde_json::Value| {
            let [kind, path] = ["kind", "path"].map(|field| change[field].as_str().unwrap());
            format!("{kind} {}", path.strip_prefix("/workspace/").unwrap())
        };
        self.host.json(&["diff", name])["changes"].as_array().unwrap().iter().map(describe).collect()
    }
}

const SHOW: &str = "echo $(grep -r . | LC_ALL=C sort)";
const UNTOUCHED: &str = "a:a b:b dir/c:c\n";
const EDIT: &str = "echo edited > a; rm b; echo new > dir/new";
const EDITED: &str = "a:edited dir/c:c dir/new:new\n";
