//! What only `kubernetes` does, on a real cluster. `deploy/` has the tests of the shipped manifests.

mod failures;
mod pods;
mod records;

use serde_json::Value;

use crate::common::Host;

fn host() -> Option<Host> {
    super::host("kubernetes")
}

/// The one object of this kind that the host has.
#[track_caller]
fn only(host: &Host, kind: &str) -> Value {
    let [object] = <[Value; 1]>::try_from(host.objects(kind)).unwrap();
    object
}

/// Where pods reach a server that a test has started on 127.0.0.1.
fn from_pods(port: u16) -> String {
    format!("{}:{port}", std::env::var("SANDMOUNT_TEST_SERVER_ADDRESS").unwrap())
}
