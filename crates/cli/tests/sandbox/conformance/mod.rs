//! What every provider must do. `SANDMOUNT_TEST_PROVIDER` chooses the one under test; the default is `native`.

mod code;
mod commands;
mod files;
mod git;
mod isolation;
mod lifecycle;
mod mounts;
mod review;
mod served_folders;

use sandmount::internal::Feature;
use sandmount::{Sandbox, SandboxSpec};
use sandmount_testkit::wait_for;

use crate::common::Host;

fn provider() -> String {
    std::env::var("SANDMOUNT_TEST_PROVIDER").unwrap_or_else(|_| "native".to_owned())
}

/// Whether the provider under test declares this. Where it does not, a test checks that it refuses.
fn can(feature: Feature) -> bool {
    sandmount::internal::provider(Some(&provider())).unwrap().has(feature)
}

/// `sandmount create OPTIONS` on the provider under test. Returns the name.
#[track_caller]
fn create(host: &Host, options: &[&str]) -> String {
    host.create(&[&["--provider", &provider()], options].concat())
}

/// The same through the library.
async fn sandbox(host: &Host, mut spec: SandboxSpec) -> Sandbox {
    spec.provider = Some(provider());
    host.client().create(spec).await.unwrap()
}

fn wait_for_status(host: &Host, name: &str, status: &str) {
    wait_for(status, || (host.status(name) == status).then_some(()));
}

/// A script that succeeds if any process in the sandbox is `sleep 600`.
const HAS_SLEEPER: &str = r"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' | grep -q 'slee[p] 600'";
