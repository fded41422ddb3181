//! microsandbox's `sandbox.start`: creates the sandbox of that name, or wakes it and gives it these volumes.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandmount::{Error, ErrorKind, MountSpec, Result, Sandbox, SandboxSpec, Source};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Address;
use crate::admission::Wanted;
use crate::compat::is_set;
use crate::rest::mount_options::VolumeOptions;
use crate::server::Server;
use crate::web::{Answer, Scalar, TextOr, from_value};

pub(super) const WORKDIR_LABEL: &str = "microsandbox.workdir";
/// What the client sends when its user chooses nothing.
const DEFAULT_IMAGES: [&str; 2] = ["microsandbox/python", "microsandbox/node"];
const DEFAULT_LIMITS: (Option<u32>, Option<f64>) = (Some(512), Some(1.0));

#[derive(Deserialize)]
struct Params {
    #[serde(flatten)]
    address: Address,
    config: Option<Config>,
}

#[derive(Default, Deserialize)]
struct Config {
    image: Option<String>,
    /// In MiB.
    memory: Option<u32>,
    cpus: Option<f64>,
    volumes: Option<Vec<TextOr<VolumeOptions>>>,
    ports: Option<Vec<Scalar>>,
    envs: Option<Variables>,
    workdir: Option<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an array of KEY=VALUE, or an object")]
enum Variables {
    Assignments(Vec<String>),
    ByName(BTreeMap<String, String>),
}

pub(super) async fn start(server: &Arc<Server>, params: Value) -> Answer<Value> {
    let Params { address, config } = from_value(params)?;
    let config = config.unwrap_or_default();
    let (has_default_limits, workdir) =
        ((config.memory, config.cpus) == DEFAULT_LIMITS, config.workdir.clone());
    let has_volumes = config.volumes.is_some();
    let mut wanted = config.wanted(server)?;
    let name = address.name()?;
    wanted.spec.name = Some(name.clone());

    let mut note = "";
    let sandbox = loop {
        if server.client.has(name.as_str()).await
            && let Ok(sandbox) = server.client.get(name.as_str())
        {
            match reuse(server, &sandbox, wanted.clone(), has_volumes).await {
                // It was removed, or expired, just now.
                Err(error)
                    if error.kind() == ErrorKind::NotFound && !server.client.has(name.as_str()).await => {}
                Err(error) => return Err(error.into()),
                Ok(()) => {
                    let news = "it existed already, so of this config only its volumes were applied";
                    return Ok(format!("Sandbox {name} started successfully: {news}").into());
                }
            }
        }
        match server.create(wanted.clone()).await {
            Err(failure)
                if failure.error.kind() == ErrorKind::AlreadyExists
                    && server.client.has(name.as_str()).await => {}
            // Nobody chose these limits, and the client has no way to leave them out.
            Err(failure)
                if failure.error.kind() == ErrorKind::Unsupported
                    && has_default_limits
                    && note.is_empty() =>
            {
                wanted.spec.limits = Default::default();
                note = ", with no memory or CPU limit: this machine cannot enforce them";
            }
            created => break created?,
        }
    };
    if !note.is_empty() {
        tracing::warn!(sandbox = name.as_str(), "started{note}");
    }
    if let Some(folder) = workdir {
        sandbox.files().mkdir(folder).await?;
    }
    Ok(format!("Sandbox {name} started successfully{note}").into())
}

/// With `has_volumes`, they replace the host folders that it had, apart from a profile's.
async fn reuse(server: &Server, sandbox: &Sandbox, wanted: Wanted, has_volumes: bool) -> Result<()> {
    let volumes = server.policy.admit(wanted.spec.clone())?.mounts;
    let kept = server.admit(wanted).await?.mounts;
    let mut existing = sandbox.mounts().list().await?;
    // One that is inside another must go first.
    existing.sort_by(|a, b| b.path.cmp(&a.path));
    for old in existing {
        let replaces =
            |new: &MountSpec| new.path == old.path && (&new.source, new.mode) != (&old.source, old.mode);
        let is_dropped = has_volumes
            && matches!(old.source, Source::Host(_))
            && kept.iter().all(|new| new.path != old.path);
        if is_dropped || volumes.iter().any(replaces) {
            sandbox.mounts().remove(&old.path).await?;
        }
    }
    for volume in volumes {
        server.add_mount(sandbox, volume).await?;
    }
    sandbox.wake().await
}

impl Config {
    fn wanted(self, server: &Server) -> Result<Wanted> {
        if let Some((name, _)) = self.others.iter().find(|(_, value)| is_set(value)) {
            let message = format!("sandmount does not support microsandbox's `{name:.40}`");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let profile = self.image.as_deref().and_then(|image| server.profile_named(image));
        let mut spec = SandboxSpec::new();
        spec.image =
            self.image.filter(|image| profile.is_none() && !DEFAULT_IMAGES.contains(&image.as_str()));
        if profile.is_none() || (self.memory, self.cpus) != DEFAULT_LIMITS {
            spec.limits.memory = self.memory.map(|mib| u64::from(mib) << 20);
            // The client rounds half a core down to none.
            spec.limits.cpus = self.cpus.map(|cpus| if cpus == 0.0 { 0.5 } else { cpus });
        }
        spec.mounts = self.volumes.into_iter().flatten().map(VolumeOptions::either).collect::<Result<_>>()?;
        spec.ports =
            self.ports.iter().flatten().map(|port| port.to_string().parse()).collect::<Result<_>>()?;
        spec.labels.extend(self.workdir.map(|folder| (WORKDIR_LABEL.to_owned(), folder)));
        match self.envs {
            Some(Variables::Assignments(all)) => {
                for assignment in all {
                    let pair = assignment
                        .split_once('=')
                        .ok_or_else(|| Error::invalid("each of `envs` is KEY=VALUE"))?;
                    spec.env.insert(pair.0.to_owned(), pair.1.to_owned());
                }
            }
            Some(Variables::ByName(all)) => spec.env = all,
            None => {}
        }
        Ok(Wanted { spec, profile, key: None })
    }
}
