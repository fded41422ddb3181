//! A sandbox's settings in Vercel's terms.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sandmount_spec::{Error, ErrorKind, Limits, Result};
use serde_json::{Value, json};

use crate::rented::service::{endpoint, secret, variable};
use crate::rented::{Egress, MachineSpec};

pub(super) const VARIABLES: &[&str] = &[
    "VERCEL_API_URL",
    "VERCEL_OIDC_TOKEN",
    "VERCEL_PROJECT_ID",
    "VERCEL_REGION",
    "VERCEL_TEAM_ID",
    "VERCEL_TOKEN",
];
pub(super) const KEYS_HINT: &str =
    "set VERCEL_TOKEN, VERCEL_TEAM_ID and VERCEL_PROJECT_ID, or a fresh VERCEL_OIDC_TOKEN";
const MEMORY_PER_VCPU: u64 = 2 << 30;

pub(super) struct Account {
    pub(super) url: String,
    pub(super) token: String,
    pub(super) team: String,
    pub(super) project: String,
}

impl Account {
    /// As in Vercel's own clients, an OIDC token comes first, and names its team and project.
    pub(super) fn of(spec: &MachineSpec) -> Result<Self> {
        let missing = |name: &str| {
            Error::new(ErrorKind::Unauthorized, format!("{name} is not set")).with_hint(KEYS_HINT)
        };
        let (token, claims) = match secret(spec, "VERCEL_OIDC_TOKEN")? {
            Some(token) => (token, claims(token).unwrap_or_default()),
            None => (secret(spec, "VERCEL_TOKEN")?.ok_or_else(|| missing("VERCEL_TOKEN"))?, Value::Null),
        };
        let id = |option: &str, name: &str, claim: &str| {
            let id = setting(spec, option, name).or(claims[claim].as_str());
            id.map(str::to_owned).ok_or_else(|| missing(name))
        };
        Ok(Self {
            url: endpoint(spec, "VERCEL_API_URL")?.unwrap_or_else(|| "https://api.vercel.com".into()),
            token: token.to_owned(),
            team: id("team_id", "VERCEL_TEAM_ID", "owner_id")?,
            project: id("project_id", "VERCEL_PROJECT_ID", "project_id")?,
        })
    }
}

fn claims(token: &str) -> Option<Value> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()
}

fn setting<'a>(spec: &'a MachineSpec, option: &str, name: &str) -> Option<&'a str> {
    spec.options.get(option).map(String::as_str).or_else(|| variable(spec, name))
}

pub(super) fn region(spec: &MachineSpec) -> Option<&str> {
    // `vercel dev` calls the developer's own machine `dev1`.
    setting(spec, "region", "VERCEL_REGION").filter(|region| *region != "dev1")
}

/// Machines come in fixed sizes, and a limit that is not one of them is refused rather than rounded.
pub(super) fn vcpus(limits: &Limits) -> Result<Option<u64>> {
    let by_memory = limits.memory.map(|bytes| bytes as f64 / MEMORY_PER_VCPU as f64);
    let Some(vcpus) = limits.cpus.or(by_memory) else { return Ok(None) };
    if (vcpus != 1.0 && vcpus % 2.0 != 0.0) || by_memory.is_some_and(|by_memory| by_memory != vcpus) {
        return Err(Error::new(ErrorKind::Unsupported, "the service has no machine of that size")
            .with_hint("a machine has 1 CPU or an even number, with 2G of memory for each"));
    }
    Ok(Some(vcpus as u64))
}

pub(super) fn policy(network: &Egress) -> Value {
    let hosts = match network {
        Egress::Open => return json!({ "mode": "allow-all" }),
        Egress::Only(hosts) if hosts.is_empty() => return json!({ "mode": "deny-all" }),
        Egress::Only(hosts) => hosts,
    };
    let (mut domains, mut subnets) = (Vec::new(), Vec::new());
    for host in hosts {
        match host.parse() {
            Ok(IpAddr::V4(address)) => subnets.push(format!("{address}/32")),
            Ok(IpAddr::V6(address)) => subnets.push(format!("{address}/128")),
            Err(_) if host.contains('/') => subnets.push(host.clone()),
            Err(_) => domains.push(host),
        }
    }
    let mut policy = json!({ "allow": domains });
    if !subnets.is_empty() {
        policy["subnets"] = json!({ "allow": subnets });
    }
    policy
}
