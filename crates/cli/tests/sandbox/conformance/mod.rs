//! What every provider must do. `SANDMOUNT_TEST_PROVIDER` chooses the one under test; the default is `native`.

pub(crate) mod code;
mod commands;
mod files;
pub(crate) mod git;
mod isolation;
mod lifecycle;
mod mounts;
mod refusals;
pub(crate) mod review;
mod served_folders;
mod storage;

use std::io::Write;
use std::time::Duration;

pub(crate) use sandmount::internal::Feature;
use sandmount::{Sandbox, SandboxSpec};
use sandmount_testkit::wait_for;

pub(crate) use self::storage::Storage;
use crate::common::{Host, Ran};

pub(crate) fn provider() -> String {
    std::env::var("SANDMOUNT_TEST_PROVIDER").unwrap_or_else(|_| "native".to_owned())
}

/// How many times longer than on `native` a fixed time must be, or a heavy load lighter.
pub(crate) fn slowness() -> u32 {
    match provider().as_str() {
        "native" | "docker" => 1,
        // Its processor is emulated.
        "microvm" => 8,
        _ => 3,
    }
}

/// A time for a TTL or a timeout, which must outlast a start or a command, on a busy machine too.
fn long_enough(seconds: u64) -> Duration {
    Duration::from_secs(10).max(Duration::from_secs(seconds) * slowness())
}

fn ttl(seconds: u64) -> String {
    format!("--ttl={}s", long_enough(seconds).as_secs())
}

/// Whether the provider under test declares this. `refusals` checks that it refuses the rest.
pub(crate) fn can(feature: Feature) -> bool {
    sandmount::internal::provider(Some(&provider())).unwrap().has(feature)
}

/// For a test that makes no sense without the feature. It says that it stands aside.
pub(crate) fn lacks(feature: Feature) -> bool {
    !can(feature) && stand_aside(&format!("cannot {}", feature.action()))
}

/// For a test of sandmount's own confinement, which a service's machine does not have.
fn is_rented() -> bool {
    ["e2b", "vercel"].contains(&provider().as_str()) && stand_aside("isolates its machines itself")
}

/// Whether commands run as a root that may change the image. On a service's machine they never do by default.
fn runs_as_root() -> bool {
    can(Feature::Users) && !["e2b", "vercel"].contains(&provider().as_str())
}

fn stand_aside(reason: &str) -> bool {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    // The test runner would hide `eprintln!`.
    let line = format!("NOT APPLICABLE {test}: {} {reason}\n", provider());
    std::io::stderr().write_all(line.as_bytes()).is_ok()
}

/// Root and an ordinary user get different sandboxes from `native`. Other providers test that themselves.
pub(crate) fn hosts() -> Box<dyn Iterator<Item = Host>> {
    if provider() == "native" { Box::new(Host::both()) } else { Box::new(std::iter::once(Host::new())) }
}

/// `sandmount run OPTIONS -- sh -c SCRIPT` on the provider under test.
pub(crate) fn run(host: &Host, options: &[&str], script: &str) -> Ran {
    host.run(&[&["--provider", &provider()], options].concat(), script)
}

/// `sandmount create OPTIONS` on the provider under test. Returns the name.
#[track_caller]
pub(crate) fn create(host: &Host, options: &[&str]) -> String {
    host.create(&[&["--provider", &provider()], options].concat())
}

/// The same through the library.
pub(crate) async fn sandbox(host: &Host, mut spec: SandboxSpec) -> Sandbox {
    spec.provider = Some(provider());
    host.client().create(spec).await.unwrap()
}

pub(crate) fn wait_for_status(host: &Host, name: &str, status: &str) {
    wait_for(status, || (host.status(name) == status).then_some(()));
}

/// A script that succeeds if any process in the sandbox is `sleep 600`.
const HAS_SLEEPER: &str = r"cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' ' ' | grep -q 'slee[p] 600'";
