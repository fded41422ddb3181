//! A sandbox's settings in E2B's terms.

use sandmount_spec::{Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::rented::service::{endpoint, secret, variable};
use crate::rented::{Egress, MachineSpec};

pub(super) const VARIABLES: &[&str] = &["E2B_API_KEY", "E2B_API_URL", "E2B_DOMAIN", "E2B_SANDBOX_URL"];
pub(super) const KEYS_HINT: &str = "set E2B_API_KEY to your team's key";
/// The name of the tag in a machine's metadata.
pub(super) const TAG: &str = "sandmount";
pub(super) const GUEST_PORT: &str = "49983";
const MEMORY_STEP: u64 = 128 << 20;

pub(super) struct Account {
    pub(super) url: String,
    pub(super) key: String,
    domain: Option<String>,
    /// One URL for every machine, which a header then chooses among.
    guests: Option<String>,
}

impl Account {
    pub(super) fn of(spec: &MachineSpec) -> Result<Self> {
        let missing = || Error::new(ErrorKind::Unauthorized, "E2B_API_KEY is not set").with_hint(KEYS_HINT);
        let key = secret(spec, "E2B_API_KEY")?.ok_or_else(missing)?.to_owned();
        let (url, given) = (endpoint(spec, "E2B_API_URL")?, variable(spec, "E2B_DOMAIN"));
        if given.is_some_and(|domain| !is_domain(domain)) {
            return Err(Error::invalid("E2B_DOMAIN is not a domain such as e2b.app"));
        }
        // Whoever names only a server of their own does not mean E2B's domain.
        let domain = given.or(url.is_none().then_some("e2b.app"));
        Ok(Self {
            url: url.unwrap_or_else(|| format!("https://api.{}", domain.unwrap_or_default())),
            key,
            domain: domain.map(str::to_owned),
            guests: endpoint(spec, "E2B_SANDBOX_URL")?,
        })
    }

    /// `domain` is the one that the service gave for this machine.
    pub(super) fn guest_url(&self, id: &str, domain: Option<&str>) -> String {
        let domain = domain.filter(|domain| is_domain(domain)).or(self.domain.as_deref());
        match (&self.guests, domain) {
            (Some(url), _) => url.clone(),
            (None, Some(domain)) => format!("https://{GUEST_PORT}-{id}.{domain}"),
            (None, None) => self.url.clone(),
        }
    }
}

fn is_domain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-:".contains(c))
}

/// The request that creates the machine, but for its deadline. A limit is never rounded.
pub(super) fn request(spec: &MachineSpec) -> Result<Value> {
    let mut request = json!({
        "templateID": spec.image.as_deref().unwrap_or("base"),
        "metadata": { TAG: spec.tag },
        "autoPause": true,
        "network": network(&spec.network),
    });
    // Otherwise anyone who knows its id can reach every port that it listens on.
    request["network"]["allowPublicTraffic"] = false.into();
    let (cpus, memory) = (spec.limits.cpus, spec.limits.memory);
    if cpus.is_some_and(|cpus| cpus.fract() != 0.0) || memory.is_some_and(|bytes| bytes % MEMORY_STEP != 0) {
        return Err(Error::new(ErrorKind::Unsupported, "the service has no machine of that size").with_hint(
            "a machine has whole CPUs, and memory in steps of 128M, within its template's range",
        ));
    }
    if let Some(cpus) = cpus {
        request["cpuCount"] = (cpus as u64).into();
    }
    if let Some(bytes) = memory {
        request["memoryMB"] = (bytes >> 20).into();
    }
    Ok(request)
}

/// What is allowed wins over what is denied.
pub(super) fn network(network: &Egress) -> Value {
    match network {
        Egress::Open => json!({}),
        Egress::Only(hosts) => json!({ "allowOut": hosts, "denyOut": ["0.0.0.0/0"] }),
    }
}
