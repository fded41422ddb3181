//! Finds what `scripts/tools.py` installed, and reports the tests that this machine cannot run.

use std::env;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::PathBuf;

/// The path of a tool. If it is missing, the tests that need it are reported as skipped.
pub fn tool(name: &str) -> Option<PathBuf> {
    let path = folder().and_then(|folder| folder.join("bin").join(name).canonicalize().ok());
    if path.is_none() {
        skip(&format!("tests that need {name}"), &format!("install it with `scripts/tools.py {name}`"));
    }
    path
}

/// The interpreter of a Python tool's virtual environment, by the path from which it finds its packages.
pub fn python_of(name: &str) -> Option<PathBuf> {
    tool(name)?;
    Some(folder()?.join(name).join("bin/python"))
}

/// Whether a tool that the product itself runs is on the PATH. If not, its tests are reported as skipped.
pub fn on_path(name: &str) -> bool {
    let is_there =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(name).exists());
    if !is_there {
        skip(&format!("tests that need {name} on the PATH"), "run them with `scripts/test`");
    }
    is_there
}

/// Whether sandboxes can reach this machine's servers. A live service's cannot, which is reported as a skip.
pub fn can_reach_servers() -> bool {
    let is_far = env::var_os("SANDMOUNT_TEST_FAR").is_some();
    if is_far {
        skip("tests that need a server on this machine", "the sandboxes are at a live service");
    }
    !is_far
}

fn folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("SANDMOUNT_TOOLS").or_else(|| Some(cache()?.join("sandmount-dev")))
}

/// Says that a group of tests cannot run here, and why. `scripts/test` lists these at its end.
///
/// With `CI=true` it fails the test instead.
#[track_caller]
pub fn skip(group: &str, reason: &str) {
    let line = format!("{group}: {reason}\n");
    match env::var_os("SANDMOUNT_SKIPPED") {
        Some(list) => {
            OpenOptions::new().append(true).open(list).and_then(|mut list| list.write_all(line.as_bytes()))
        }
        // The test runner would hide `eprintln!`.
        None => io::stderr().write_all(format!("SKIPPED {line}").as_bytes()),
    }
    .unwrap();
    assert!(env::var("CI").as_deref() != Ok("true"), "CI must run every test, but cannot run {line}");
}
