//! What only one provider does. `scripts/providers/NAME` starts what that provider needs, and chooses it.

mod docker;
mod e2b;
mod kubernetes;
mod microvm;
mod rented;
mod services;
mod vercel;

use sandmount_testkit::skip;

use crate::common::Host;
use crate::conformance::provider;

/// `None`, and reported as skipped, unless this is the provider under test.
fn host(name: &str) -> Option<Host> {
    if provider() != name {
        skip(&format!("the {name} provider"), &format!("run its tests with `scripts/test {name}`"));
        return None;
    }
    Some(Host::new())
}
