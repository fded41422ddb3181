//! The variables and options that both services have.

use std::time::Duration;

use hyper::Uri;
use sandmount_spec::units::parse_duration;
use sandmount_spec::{Context, Error, Result};

use crate::rented::MachineSpec;

/// The option for how long a machine goes on after its supervisor was last heard from.
pub(in crate::rented) const LEASE: &str = "lease";

pub(in crate::rented) fn lease(spec: &MachineSpec) -> Result<Duration> {
    const DEFAULT: Duration = Duration::from_secs(5 * 60);
    let Some(lease) = spec.options.get(LEASE) else { return Ok(DEFAULT) };
    let seconds = parse_duration(lease).context("the option lease is not valid")?.as_secs();
    if !(10..=24 * 60 * 60).contains(&seconds) {
        return Err(Error::invalid("the option lease must be from 10s to 24h"));
    }
    Ok(Duration::from_secs(seconds))
}

/// An empty one counts as unset.
pub(in crate::rented) fn variable<'a>(spec: &'a MachineSpec, name: &str) -> Option<&'a str> {
    spec.variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// A variable that goes in a header.
pub(in crate::rented) fn secret<'a>(spec: &'a MachineSpec, name: &str) -> Result<Option<&'a str>> {
    match variable(spec, name) {
        Some(key) if !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(Error::invalid(format!("{name} has a character that no key has")))
        }
        key => Ok(key),
    }
}

/// A variable that holds a URL to put paths after.
pub(in crate::rented) fn endpoint(spec: &MachineSpec, name: &str) -> Result<Option<String>> {
    let Some(url) = variable(spec, name) else { return Ok(None) };
    let is_http = url.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    if !is_http || url.contains(['@', '?', '#']) {
        return Err(Error::invalid(format!("{name} is not a URL such as https://HOST[:PORT][/PATH]")));
    }
    Ok(Some(url.trim_end_matches('/').to_owned()))
}
