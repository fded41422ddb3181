//! Staged changes are shown, applied and discarded, and nothing but force drops them.

mod apply;
mod keeping;

use std::iter::once_with;

use sandmount_testkit::Bucket;

use super::{Feature, can, create, hosts, run};
use crate::common::{Host, Ran};

/// A user with a source that holds `a`, `b` and `dir/c`. Sandboxes stage it at /workspace.
pub(crate) struct Rig {
    pub(crate) host: Host,
    /// The mount's fields, but for its mode.
    pub(crate) mount: String,
}

impl Rig {
    pub(crate) fn new(host: Host, source: String) -> Self {
        let rig = Self { host, mount: format!("{source},path=/workspace") };
        rig.outside("mkdir dir; echo a > a; echo b > b; echo c > dir/c");
        rig
    }

    /// On a folder, where the provider can mount one.
    pub(crate) fn any() -> Option<Self> {
        if can(Feature::HostFolders) { Some(Self::folder()) } else { Self::bucket() }
    }

    pub(crate) fn bucket() -> Option<Self> {
        Some(Self::new(Host::new(), Bucket::minio()?.mount("", "refresh=0s")))
    }

    pub(crate) fn folder() -> Self {
        Self::folder_of(Host::new())
    }

    pub(crate) fn folder_of(host: Host) -> Self {
        let source = format!("source={}", host.mkdir("source").display());
        Self::new(host, source)
    }

    pub(crate) fn on_each_source() -> impl Iterator<Item = Self> {
        let folders = hosts().filter(|_| can(Feature::HostFolders)).map(Self::folder_of);
        let volume = || can(Feature::Volumes).then(|| Self::new(Host::new(), "source=volume://work".into()));
        let others = once_with(volume).chain(once_with(Self::bucket)).flatten();
        folders.chain(others).inspect(|rig| eprintln!("on {:.24}", rig.mount))
    }

    /// The options that mount the source.
    pub(crate) fn mounted(&self, mode: &str) -> [String; 2] {
        ["--mount".into(), format!("{},mode={mode}", self.mount)]
    }

    pub(crate) fn run_as(&self, mode: &str, options: &[&str], script: &str) -> Ran {
        let [flag, mount] = self.mounted(mode);
        run(&self.host, &[&[&*flag, &*mount], options].concat(), &format!("set -e; {script}"))
    }

    /// Someone else, at work on the source itself, from a `native` sandbox.
    #[track_caller]
    pub(crate) fn outside(&self, script: &str) -> String {
        let [flag, mount] = self.mounted("rw");
        self.host.run(&["--provider", "native", &flag, &mount], &format!("set -e; {script}")).ok()
    }

    /// The source's files, as `PATH:LINE` words.
    #[track_caller]
    pub(crate) fn source(&self) -> String {
        self.outside(SHOW)
    }

    /// Leaves the sandbox `job` hibernated, with what the script changed.
    #[track_caller]
    pub(crate) fn stage(&self, script: &str) {
        self.run_as("staged", &["--name", "job"], script).fails(0, "sandmount diff job");
    }

    /// The same, but `job` goes on running.
    #[track_caller]
    pub(crate) fn start(&self, script: &str) {
        create(&self.host, &["--name", "job", "--mount", &format!("{},mode=staged", self.mount)]);
        self.host.exec("job", script).ok();
    }

    #[track_caller]
    pub(crate) fn sandmount(&self, words: &str) -> Ran {
        self.host.sandmount(&words.split(' ').collect::<Vec<_>>())
    }

    /// A sandbox's changes, as `KIND PATH` from /workspace.
    #[track_caller]
    pub(crate) fn changes(&self, name: &str) -> Vec<String> {
        let describe = |change: &serde_json::Value| {
            let [kind, path] = ["kind", "path"].map(|field| change[field].as_str().unwrap());
            format!("{kind} {}", path.strip_prefix("/workspace/").unwrap())
        };
        self.host.json(&["diff", name])["changes"].as_array().unwrap().iter().map(describe).collect()
    }
}

pub(crate) const SHOW: &str = "echo $(grep -r . | LC_ALL=C sort)";
pub(crate) const UNTOUCHED: &str = "a:a b:b dir/c:c\n";
pub(crate) const EDIT: &str = "echo edited > a; rm b; echo new > dir/new";
pub(crate) const EDITED: &str = "a:edited dir/c:c dir/new:new\n";

#[test]
fn every_kind_of_change_is_shown() {
    for rig in Rig::on_each_source() {
        rig.outside("mkdir src; for n in 1 2 3 4; do echo $n > src/$n; done; echo x > tool; echo old > name");
        rig.stage(&format!(
            r"{EDIT}; mv src lib; mv name renamed; chmod 755 tool; ln -s dir/c link; mkdir empty
            printf '\0\1' > image; seq 300000 > huge"
        ));
        let expected = "\
diff --git a/workspace/a b/workspace/a
--- a/workspace/a
+++ b/workspace/a
@@ -1 +1 @@
-a
+edited
diff --git a/workspace/b b/workspace/b
deleted file mode 100644
--- a/workspace/b
+++ /dev/null
@@ -1 +0,0 @@
-b
diff --git a/workspace/dir/new b/workspace/dir/new
new file mode 100644
--- /dev/null
+++ b/workspace/dir/new
@@ -0,0 +1 @@
+new
# /workspace/empty: new folder, mode 755
diff --git a/workspace/huge b/workspace/huge
new file mode 100644
# /workspace/huge: too large to show, 1988895 bytes
diff --git a/workspace/image b/workspace/image
new file mode 100644
# /workspace/image: binary, 2 bytes
# 4 files renamed from /workspace/src/ to /workspace/lib/
diff --git a/workspace/link b/workspace/link
new file mode 120000
--- /dev/null
+++ b/workspace/link
@@ -0,0 +1 @@
+dir/c
\\ No newline at end of file
diff --git a/workspace/name b/workspace/renamed
rename from workspace/name
rename to workspace/renamed
diff --git a/workspace/tool b/workspace/tool
old mode 100644
new mode 100755
";
        assert_eq!(rig.sandmount("diff job").ok(), expected);
        rig.sandmount("apply job").ok();
        let applied = rig.outside("echo *; cat lib/4 link renamed; stat -c %a tool; wc -c < huge");
        assert_eq!(applied, "a dir empty huge image lib link renamed tool\n4\nc\nold\n755\n1988895\n");
    }
}
