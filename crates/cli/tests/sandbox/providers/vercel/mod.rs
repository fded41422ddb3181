//! What the `vercel` provider does about the service's faults and rules, and the stand-in that has them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::*;
use sandmount_testkit::{noise, python_of, skip, tool, wait_for};
use serde_json::{Value, json};

use super::services;
use crate::common::{Host, Ran};

/// A project of its own on the stand-in, which has only the faults that its test asks for.
struct Project {
    host: Host,
    id: String,
    url: String,
    token: String,
}

impl Project {
    fn new() -> Option<Self> {
        let host = super::host("vercel")?;
        let Ok(url) = env::var("VERCEL_API_URL") else {
            skip("faults of the vercel provider", "only the stand-in injects them");
            return None;
        };
        Some(Self {
            host,
            id: format!("prj_{}", fastrand::u64(..)),
            url,
            token: env::var("VERCEL_TOKEN").unwrap(),
        })
    }

    fn with_id(&self, mut command: Command) -> Command {
        command.env("VERCEL_PROJECT_ID", &self.id).env("VERCEL_TELEMETRY_DISABLED", "1");
        command
    }

    fn creating(&self, options: &[&str]) -> Command {
        self.with_id(self.host.command(&[&["create", "--provider=vercel", "--name=job"], options].concat()))
    }

    #[track_caller]
    fn create(&self, options: &[&str]) {
        Ran::of(&mut self.creating(options)).ok();
    }

    fn control(&self, action: &str, body: Value) -> Value {
        let url = format!("{}/_stand-in/{}{action}", self.url, self.id);
        let bearer = format!("Bearer {}", self.token);
        services::request("POST", &url, ("authorization", &bearer), body)
    }

    /// For each route, what happens to its next requests.
    fn plan(&self, faults: Value) {
        self.control("/faults", faults);
    }

    fn report(&self) -> Value {
        self.control("", json!({}))
    }

    fn sandbox(&self) -> Value {
        let [sandbox] = self.report()["sandboxes"].as_array().unwrap().clone().try_into().unwrap();
        sandbox
    }

    #[track_caller]
    fn assert_faults_were_met(&self) {
        assert_eq!(self.report()["faultsLeft"], json!({}));
    }
}

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sandbox/providers/vercel").join(name)
}

#[test]
fn the_official_javascript_client_works_on_the_stand_in() {
    let Some(project) = Project::new() else { return };
    let (Some(node), Some(client)) = (tool("node"), tool("vercel-js")) else { return };
    Ran::of(project.with_id(project.host.program(node)).arg(script("client.mjs")).arg(client)).ok();
}

#[test]
fn the_official_python_client_works_on_the_stand_in() {
    let Some(project) = Project::new() else { return };
    let Some(python) = python_of("vercel-python") else { return };
    Ran::of(project.with_id(project.host.program(python)).arg(script("client.py"))).ok();
}

#[test]
fn a_command_runs_once_and_leaves_no_copy_though_its_start_is_sent_again() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    let wait_for_copies_to_end = || {
        let look = "cat /proc/[0-9]*/cmdline 2>/dev/null | grep -q 'ech[o] ran'";
        wait_for("its copies to end", || (project.host.exec("job", look).code == 1).then_some(()));
    };
    // Ending the copies meets the faults of the input. The first plan makes no copy, so its go-ahead does.
    let plans = [
        ["429", "429"],
        ["lost", "late"],
        ["503", "lost"],
        ["429", "late"],
        ["torn", "torn"],
        ["500", "stop"],
    ];
    for plan in plans {
        project.plan(json!({ "run": plan, "stdin": ["429", "lost"] }));
        project.host.exec("job", "echo ran >> log").ok();
        project.assert_faults_were_met();
        wait_for_copies_to_end();
    }
    project.plan(json!({ "run": ["lost", "torn", "late"] }));
    project.host.exec("job", "echo ran >> log").fails(125, "answered 502");
    wait_for_copies_to_end();
    assert_eq!(project.host.exec("job", "cat log").ok(), "ran\n".repeat(plans.len()));
}

#[test]
fn broken_streams_and_lost_input_lose_and_repeat_no_byte() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    let logs = json!(["410", "closed", "503", "429", null]);
    let stdin = json!(["late", "lost", "429", "502", "late", null, "lost", null, "late"]);
    project.plan(json!({ "run": ["cut"], "logs": logs, "stdin": stdin }));
    let input = BASE64_STANDARD.encode(noise(1, 2 << 20));
    let mut tee = project.host.command(&["exec", "job", "--", "sh", "-c", "cat; seq 50000 >&2; exit 7"]);
    let ran = Ran::with_input(&mut tee, input.as_bytes());
    let numbers: String = (1..=50_000).map(|number| format!("{number}\n")).collect();
    assert_eq!(
        (ran.code, ran.stdout == input, ran.stderr == numbers),
        (7, true, true),
        "{:.300}",
        ran.stderr
    );
    project.assert_faults_were_met();
}

#[test]
fn a_services_last_words_are_logged_though_they_come_late() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    let host = &project.host;
    project.plan(json!({ "run": ["slow"] }));
    let service = "trap 'echo stopped; exit' TERM; touch up; while :; do sleep 0.05; done";
    host.sandmount(&["exec", "--service", "job", "--", "sh", "-c", service]).ok();
    host.exec("job", "until [ -e up ]; do sleep 0.05; done").ok();
    host.sandmount(&["hibernate", "job"]).ok();
    assert_eq!(host.sandmount(&["logs", "job", "1"]).ok(), "stopped\n");
    project.assert_faults_were_met();
}

#[test]
fn files_survive_lost_and_broken_replies() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    project.host.write("in", noise(2, 3 << 20));
    project.plan(json!({ "write": ["lost", "500"], "read": ["cut", "429"] }));
    project.host.sandmount(&["cp", "in", "job:/workspace/file"]).ok();
    project.host.sandmount(&["cp", "job:/workspace/file", "out"]).ok();
    assert!(std::fs::read(project.host.path("out")).unwrap() == noise(2, 3 << 20));
    project.assert_faults_were_met();
}

#[test]
fn a_create_that_is_sent_again_makes_one_tagged_machine_and_removal_leaves_none() {
    let Some(project) = Project::new() else { return };
    project.plan(json!({ "create": ["lost", "429"], "delete": ["late"] }));
    project.create(&[]);
    let sandbox = project.sandbox();
    assert_eq!(
        (&sandbox["tags"]["sandmount"], &sandbox["snapshotExpiration"]),
        (&sandbox["name"], &json!(0))
    );
    project.host.sandmount(&["rm", "job"]).ok();
    assert_eq!(project.report()["sandboxes"], json!([]));
    project.assert_faults_were_met();
}

#[test]
fn it_gives_up_after_two_retries_and_leaves_nothing() {
    let Some(project) = Project::new() else { return };
    project.plan(json!({ "create": ["429", "late", "503"] }));
    Ran::of(&mut project.creating(&[])).fails(1, "vercel: the service answered 503");
    let report = project.report();
    assert_eq!((&report["requests"]["create"], &report["sandboxes"]), (&json!(3), &json!([])));
    assert_eq!(project.host.sandbox_folders(), [""; 0]);
}

#[test]
fn a_running_sandbox_puts_off_its_deadline_and_a_hibernated_one_is_stopped() {
    let Some(project) = Project::new() else { return };
    project.create(&["--provider-option=lease=1m"]);
    wait_for("an extension", || {
        (project.sandbox()["session"]["timeout"].as_u64() > Some(60_000)).then_some(())
    });
    project.host.sandmount(&["hibernate", "job"]).ok();
    let stopped = project.sandbox();
    assert_eq!((&stopped["status"], &stopped["timeout"]), (&json!("stopped"), &json!(60_000)));
    let before = project.report()["requests"]["get"].clone();
    project.host.sandmount(&["rm", "job"]).ok();
    assert_eq!(project.report()["requests"]["get"], before, "it was resumed only to be deleted");
}

#[test]
fn an_extension_that_is_sent_again_is_not_taken_for_the_last() {
    let Some(project) = Project::new() else { return };
    project.plan(json!({ "extend": [null, "lost", "late", null, null] }));
    project.create(&["--provider-option=lease=30s"]);
    wait_for("a later extension", || (project.report()["faultsLeft"] == json!({})).then_some(()));
    assert_eq!(project.host.status("job"), "running");
}

#[test]
fn a_machine_that_the_service_stopped_keeps_its_files_and_one_that_expired_is_not_replaced() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    project.host.exec("job", "echo kept > file").ok();
    project.control("/deadline", json!({}));
    assert_eq!(project.host.exec("job", "cat file").ok(), "kept\n");

    project.control("/expire", json!({}));
    for _ in 0..2 {
        project.host.exec("job", "true").fails(125, "has expired");
    }
    assert_eq!(project.report()["requests"]["create"], 1);
    project.host.sandmount(&["rm", "--force", "job"]).ok();
    assert_eq!(project.report()["sandboxes"], json!([]));
}

#[test]
fn a_command_whose_machine_stops_fails_and_is_not_run_again() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    std::thread::scope(|scope| {
        let running = scope.spawn(|| project.host.exec("job", "echo ran >> log; sleep 600"));
        wait_for("the command", || (project.host.exec("job", "test -s log").code == 0).then_some(()));
        project.control("/deadline", json!({}));
        running.join().unwrap().fails(125, "vercel: the service stopped the machine");
    });
    assert_eq!(project.host.exec("job", "cat log").ok(), "ran\n");
}

#[test]
fn sizes_regions_and_network_rules_reach_the_service_or_are_refused() {
    let Some(project) = Project::new() else { return };
    for (option, complaint) in [
        ("--cpus=3", "no machine of that size"),
        ("--memory=512M", "2G of memory for each"),
        ("--allow-host=example.com:443", "leave out the port"),
        ("--provider-option=lease=1s", "from 10s to 24h"),
    ] {
        Ran::of(&mut project.creating(&[option])).fails(1, complaint);
    }
    assert_eq!(project.report()["requests"]["create"], Value::Null);
    Ran::of(&mut project.creating(&["--image=missing"])).fails(1, "vercel: the service answered 404: Image");

    let rules = ["--allow-host=*.example.com", "--allow-host=192.0.2.1", "--allow-host=10.0.0.0/8"];
    project.create(&[&["--memory=8G", "--provider-option=region=fra1"], &rules[..]].concat());
    let sandbox = project.sandbox();
    assert_eq!((&sandbox["vcpus"], &sandbox["region"]), (&json!(4), &json!("fra1")));
    let subnets = ["192.0.2.1/32", "10.0.0.0/8"];
    let policy = json!({ "mode": "custom", "allowedDomains": ["*.example.com"], "allowedCIDRs": subnets });
    assert_eq!(sandbox["networkPolicy"], policy);
}

#[test]
fn an_oidc_token_comes_first_and_names_its_team_and_project() {
    let Some(project) = Project::new() else { return };
    let claims = json!({ "owner_id": env::var("VERCEL_TEAM_ID").unwrap(), "project_id": project.id });
    let token = format!("e30.{}.{}", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()), project.token);
    let mut create = project.creating(&[]);
    create.env_remove("VERCEL_TEAM_ID").env_remove("VERCEL_PROJECT_ID");
    Ran::of(create.env("VERCEL_TOKEN", "stale").env("VERCEL_OIDC_TOKEN", token)).ok();
    assert_eq!(project.sandbox()["status"], "running");
}

#[test]
fn a_token_that_ran_out_is_replaced_only_by_one_for_the_same_project() {
    let Some(project) = Project::new() else { return };
    project.create(&[]);
    let host = &project.host;
    host.sandmount(&["hibernate", "job"]).ok();
    let rental = host.state().join("sandboxes/job/rental.json");
    let saved = std::fs::read_to_string(&rental).unwrap();
    std::fs::write(rental, saved.replace(&project.token, "stale")).unwrap();
    // The host's own project has no such machine, and would say that it is gone.
    host.sandmount(&["rm", "--force", "job"]).fails(1, "answered 403");
    Ran::of(&mut project.with_id(host.command(&["rm", "--force", "job"]))).ok();
    assert_eq!(project.report()["sandboxes"], json!([]));
}

#[test]
fn its_token_is_asked_for_by_name_and_never_shown() {
    let Some(host) = super::host("vercel") else { return };
    services::check_key(&host, "VERCEL_TOKEN");
}

#[test]
fn the_network_is_closed_but_for_what_is_allowed() {
    let Some(project) = Project::new() else { return };
    services::check_network(&project.host, "127.0.0.1");
}

#[test]
fn the_sdks_run_a_job_on_it() {
    let Some(host) = super::host("vercel") else { return };
    services::check_sdks(&host);
}
