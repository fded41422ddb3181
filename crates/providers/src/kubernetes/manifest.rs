//! The claim and the pod that a sandbox asks Kubernetes for.
//!
//! Neither container has a service account's token. The workload's has no volume but the one with the agent.

use sandmount_spec::{Limits, Result};
use serde_json::{Value, json};

use super::api::Object;
use super::inside::{self, CACHE, CLAIM, HOME, KIT, RECORD_FOLDER};
use super::secret::Secret;
use super::settings::Placement;
use super::tunnel::PORT;

pub(super) const SIDECAR: &str = "sidecar";
pub(super) const NUMBER: &str = "sandmount.dev/pod";
const WORKLOAD: &str = "workload";
/// How long a pod that is being deleted has to send its writes. The rest stay in its journal.
pub const GRACE_SECONDS: u64 = 120;

/// What a pod is to run.
pub struct Plan<'a> {
    pub secret: &'a Secret,
    pub placement: Placement,
    /// How many pods the sandbox has had, this one included.
    pub number: u64,
    /// The image and its limits. Without them, the sidecar runs alone.
    pub workload: Option<(&'a str, Limits)>,
}

pub(super) fn claim(plan: &Plan<'_>) -> Value {
    json!({
        "metadata": plan.secret.part_metadata(),
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": plan.placement.storage_class,
            "resources": { "requests": { "storage": plan.placement.storage.to_string() } },
        },
    })
}

pub(super) fn pod(plan: &Plan<'_>, sidecar_image: &str) -> Result<Value> {
    let Plan { secret, placement, .. } = plan;
    let mut containers = vec![sidecar(plan, sidecar_image)];
    containers.extend(plan.workload.map(|(image, limits)| workload(image, limits)).transpose()?);
    let pull_secrets: Vec<_> =
        placement.image_pull_secrets.iter().map(|name| json!({ "name": name })).collect();
    let mut metadata = secret.part_metadata();
    metadata["annotations"][NUMBER] = json!(plan.number.to_string());
    Ok(json!({
        "metadata": metadata,
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "runtimeClassName": placement.runtime_class,
            "nodeSelector": placement.node_selector,
            "tolerations": placement.tolerations,
            "imagePullSecrets": pull_secrets,
            "containers": containers,
            "volumes": [
                { "name": "claim", "persistentVolumeClaim": { "claimName": secret.part_name() } },
                { "name": "record", "secret": { "secretName": secret.metadata().name, "defaultMode": 0o400 } },
                // The working copy of the record has keys in it, so it stays off every disk.
                { "name": "home", "emptyDir": { "medium": "Memory" } },
                { "name": "cache", "emptyDir": {} },
                { "name": "kit", "emptyDir": {} },
            ],
        },
    }))
}

fn sidecar(plan: &Plan<'_>, image: &str) -> Value {
    let mut container = json!({
        "name": SIDECAR,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["sandmount", inside::SIDECAR, plan.number.to_string()],
        "ports": [{ "name": "sandmount", "containerPort": PORT }],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": { "privileged": true, "runAsUser": 0, "runAsGroup": 0 },
        "resources": { "requests": { "cpu": "10m", "memory": "32Mi" } },
        "volumeMounts": [
            { "name": "claim", "mountPath": CLAIM },
            { "name": "record", "mountPath": RECORD_FOLDER, "readOnly": true },
            { "name": "home", "mountPath": HOME },
            { "name": "cache", "mountPath": CACHE },
            { "name": "kit", "mountPath": KIT },
        ],
    });
    if plan.workload.is_some() {
        container["args"] = json!([inside::INSTALL]);
        // The kubelet starts the next container once this has returned. An init container would do the same
        // a second later, when the kubelet next looks.
        container["lifecycle"] =
            json!({ "postStart": { "exec": { "command": ["sandmount", inside::INSTALL] } } });
    }
    container
}

fn workload(image: &str, limits: Limits) -> Result<Value> {
    let kit = inside::unguessable_kit()?;
    let memory = limits.memory.map(|bytes| ("memory".to_owned(), json!(bytes.to_string())));
    let cpu = limits.cpus.map(|cpus| ("cpu".to_owned(), json!(format!("{}m", (cpus * 1000.0).round()))));
    Ok(json!({
        "name": WORKLOAD,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": inside::agent_command(&kit),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": inside::USER,
            "runAsGroup": inside::USER,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": { "drop": ["ALL"] },
            // The runtime's filter would keep the agent in the pod's network. It installs a filter of its own
            // once it has left.
            "seccompProfile": { "type": "Unconfined" },
        },
        "resources": { "limits": memory.into_iter().chain(cpu).collect::<serde_json::Map<_, _>>() },
        "volumeMounts": [{ "name": "kit", "mountPath": kit, "readOnly": true }],
    }))
}
