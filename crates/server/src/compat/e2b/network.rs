//! What an E2B sandbox can reach, and who can reach its ports.

use sandmount::{Network, Result, SandboxSpec};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{refuse_others, unsupported};

const EVERYTHING: &str = "0.0.0.0/0";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct NetworkRequest {
    pub(super) allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl NetworkRequest {
    /// Puts what the caller asked for among its options, which are still to be admitted.
    pub(super) fn ask(&self, has_internet: Option<bool>, spec: &mut SandboxSpec) -> Result<()> {
        refuse_others(&self.others, &[])?;
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("`exposeLocalhostPorts: false`"));
        }
        let denied = self.deny_out.as_deref().unwrap_or_default();
        let denies_all = has_internet == Some(false) || denied.iter().any(|range| range == EVERYTHING);
        if denies_all {
            spec.network = Some(Network::None);
        } else if !denied.is_empty() {
            return Err(unsupported("`denyOut` for single ranges")
                .with_hint(format!("deny {EVERYTHING}, and name what may be reached in `allowOut`")));
        }
        spec.allow_hosts = self.allow_out.iter().flatten().map(|rule| rule.parse()).collect::<Result<_>>()?;
        Ok(())
    }
}

/// As on E2B the network is open, unless the profile or the caller says otherwise. A caller who closes it
/// gets none of the profile's hosts.
pub(super) fn settle(asked: &SandboxSpec, spec: &mut SandboxSpec) {
    if asked.network == Some(Network::None) {
        spec.allow_hosts.clone_from(&asked.allow_hosts);
    } else if spec.allow_hosts == asked.allow_hosts {
        spec.network.get_or_insert(Network::Open);
    }
}
