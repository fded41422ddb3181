//! The programs in `examples/`, and the README's first command.

use std::fs;
use std::path::{Path, PathBuf};

use sandmount_testkit::skip;

use crate::common::{EXECUTABLE, Host, Ran};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

#[track_caller]
fn example_prints(name: &str, expected: &str) {
    example_prints_in(&Host::new(), &repository(), name, expected);
}

#[track_caller]
fn example_prints_in(host: &Host, folder: &Path, name: &str, expected: &str) {
    let program = Path::new(EXECUTABLE).with_file_name("examples").join(name);
    if !program.exists() {
        return skip("the examples", "`cargo test --test NAME` does not build them");
    }
    assert_eq!(Ran::of(host.program(program).current_dir(folder)).ok(), expected);
    assert!(host.sandbox_folders().is_empty());
}

const TOTALS: &str = "/data/2026/q1.csv:total,2150\n/data/2026/q2.csv:total,2435\n";

#[test]
fn the_readmes_first_command_works() {
    let readme = fs::read_to_string(repository().join("README.md")).unwrap();
    let arguments = readme.lines().find_map(|line| line.strip_prefix("cargo run --release -- ")).unwrap();
    let script = format!(r#""$SANDMOUNT_BIN" {arguments} | sort"#);
    assert_eq!(
        Ran::of(Host::new().program("sh").args(["-c", &script]).current_dir(repository())).ok(),
        TOTALS
    );
}

#[test]
fn first_sandbox() {
    let refusal = "exit 1: rm: cannot remove '/data/2026/q1.csv': Read-only file system\n";
    example_prints("first_sandbox", &format!("{TOTALS}{refusal}"));
}

#[test]
fn hibernate_and_fork() {
    let expected = "rewrite: shared start\nrewrite: then rewrite\npatch: shared start\npatch: then patch\nbase: shared start\n";
    example_prints("hibernate_and_fork", expected);
}

#[test]
fn one_per_tenant() {
    example_prints("one_per_tenant", "acme: visit 1\nglobex: visit 1\nacme: visit 2\n");
}

#[test]
fn own_provider() {
    let host = Host::new();
    let script =
        "git init -q && git -c user.name=T -c user.email=t@example.com commit -qm Begin --allow-empty";
    Ran::of(host.program("sh").args(["-c", script])).ok();
    example_prints_in(&host, &host.path(""), "own_provider", "/tmp/project\ncame home: Say hello\n");
    if Path::new(EXECUTABLE).with_file_name("examples/own_provider").exists() {
        assert_eq!(host.read("greeting"), "hello\n");
    }
}

#[test]
fn review() {
    let stat = "D /site/about.html | +0 -1\nM /site/index.html | +1 -1\n2 changes, +1 -2\n";
    example_prints("review", &format!("{stat}index.html: <h1>Hello</h1>\nabout.html: <h1>About</h1>\n"));
}
