//! What an E2B sandbox can reach, and who can reach its ports.

use axum::extract::State;
use sandmount::internal::{ROUTED, provider};
use sandmount::{Network, Result, SandboxSpec};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::view::View;
use super::{refuse_others, unsupported};
use crate::admission::Wanted;
use crate::web::{Answer, App, Done, Json, Target};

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
pub(super) fn settle(asked: &SandboxSpec, spec: &mut SandboxSpec) -> Result<()> {
    if asked.network == Some(Network::None) {
        spec.allow_hosts.clone_from(&asked.allow_hosts);
    } else if spec.allow_hosts == asked.allow_hosts {
        spec.network.get_or_insert(Network::Open);
    }
    // On E2B the rules hold for every program, with no proxy, and can be replaced.
    let has_rules = asked.network.is_some() || !asked.allow_hosts.is_empty();
    if has_rules && provider(spec.provider.as_deref())?.options().contains(&ROUTED) {
        spec.provider_options.insert(ROUTED.into(), true.to_string());
    }
    Ok(())
}

#[derive(Deserialize)]
pub(super) struct Replacement {
    #[serde(rename = "allow_internet_access")]
    has_internet: Option<bool>,
    #[serde(flatten)]
    network: NetworkRequest,
}

/// The sandbox gets the rules that it would have had if it had been created with these.
pub(super) async fn replace(
    State(server): App,
    Target(sandbox): Target,
    Json(request): Json<Replacement>,
) -> Answer<Done> {
    if request.network.allow_public_traffic.is_some() {
        return Err(unsupported("changes to `allowPublicTraffic`").into());
    }
    let profile = server.profile_named(&View::of(&sandbox).await?.notes.template);
    let mut asked = SandboxSpec::new();
    request.network.ask(request.has_internet, &mut asked)?;
    let mut spec = server.admit(Wanted { spec: asked.clone(), profile, key: None }).await?;
    settle(&asked, &mut spec)?;
    sandbox.set_network(spec.network.unwrap_or_default(), spec.allow_hosts).await?;
    Ok(Done)
}
