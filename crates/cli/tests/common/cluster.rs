//! A host's share of the test cluster, when there is one: a pool that no other test sees.

use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use super::{Host, Ran, processes_with};

impl Host {
    pub(crate) fn pool(&self) -> Option<String> {
        env::var_os("SANDMOUNT_KUBE_NAMESPACE")?;
        Some(self.dir.path().file_name()?.to_str()?.to_owned())
    }

    /// `kubectl ARGS`, on the objects in this host's pool.
    pub(crate) fn kubectl(&self, args: &[&str]) -> Ran {
        let selector = format!("--selector=sandmount.dev/pool={}", self.pool().unwrap());
        Ran::of(Command::new("kubectl").args(args).arg(selector))
    }

    /// The pool's objects of these kinds, but for those that are being deleted.
    #[track_caller]
    pub(crate) fn objects(&self, kinds: &str) -> Vec<Value> {
        let mut list: Value =
            serde_json::from_str(&self.kubectl(&["get", kinds, "--output=json"]).ok()).unwrap();
        let mut items: Vec<Value> = serde_json::from_value(list["items"].take()).unwrap();
        items.retain(|item| item["metadata"]["deletionTimestamp"].is_null());
        items
    }

    /// The pid of a sandbox's sidecar, as this machine knows it.
    #[track_caller]
    pub(super) fn sidecar(&self, name: &str) -> u32 {
        let pod = self.objects("pods").into_iter().find(|pod| sandbox_of(pod) == name).unwrap();
        let id = pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
        let id = id.rsplit('/').next().unwrap();
        let is_in_it =
            |pid: &u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|it| it.contains(id));
        processes_with("__sidecar").into_iter().find(is_in_it).unwrap()
    }

    pub(super) fn left_in_cluster(&self) -> Vec<String> {
        if self.pool().is_none() {
            return Vec::new();
        }
        // A pod cannot remove anything from the cluster. It leaves that to the next caller, or to a server.
        if self.objects("pods").iter().any(|pod| pod["status"]["phase"] != "Running") {
            self.sandmount(&["ls"]).ok();
        }
        let mut names: Vec<_> =
            self.objects("secrets,pods,persistentvolumeclaims").iter().map(sandbox_of).collect();
        names.sort();
        names.dedup();
        names
    }

    pub(super) fn empty_pool(&self) {
        if self.pool().is_some() {
            self.kubectl(&["delete", "secrets,pods,persistentvolumeclaims", "--force", "--wait=false"]);
        }
    }
}

fn sandbox_of(object: &Value) -> String {
    object["metadata"]["annotations"]["sandmount.dev/sandbox"].as_str().unwrap().to_owned()
}
