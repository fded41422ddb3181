//! `ls` and `inspect`.

use std::fmt::Display;
use std::time::Duration;

use clap::Args;
use indicatif::HumanBytes;
use sandmount::{Client, Result, SandboxInfo};

use super::mounts;
use crate::report::{self, Format};

#[derive(Args)]
pub(crate) struct Ls {
    /// Print only the names
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    format: Format,
}

impl Ls {
    pub(super) async fn execute(self, client: &Client) -> Result<()> {
        self.format.print(client.list().await?, |all| {
            if self.quiet {
                return all.iter().try_for_each(|info| report::line(&info.name));
            }
            let row = |info: SandboxInfo| {
                let mounts = joined(info.mounts.iter().map(|mount| &mount.path));
                [
                    info.name.to_string(),
                    info.status.to_string(),
                    info.image,
                    report::age(info.created_at),
                    mounts,
                ]
            };
            report::table(["NAME", "STATUS", "IMAGE", "CREATED", "MOUNTS"], all.into_iter().map(row))
        })
    }
}

#[derive(Args)]
pub(crate) struct Inspect {
    /// The sandbox
    name: String,
    #[command(flatten)]
    format: Format,
}

impl Inspect {
    pub(super) async fn execute(self, client: &Client) -> Result<()> {
        self.format.print(client.get(&self.name)?.info().await?, |info| {
            for (field, value) in fields(&info).into_iter().filter(|(_, value)| !value.is_empty()) {
                report::line(format!("{:15}{value}", format!("{field}:")))?;
            }
            if info.mounts.is_empty() {
                Ok(())
            } else {
                report::line("").and_then(|()| mounts::print(info.mounts))
            }
        })
    }
}

fn fields(info: &SandboxInfo) -> Vec<(&'static str, String)> {
    let (usage, limits) = (info.usage.unwrap_or_default(), info.limits);
    let time = |seconds: Option<f64>| {
        joined(seconds.map(|seconds| humantime::format_duration(Duration::from_secs_f64(seconds))))
    };
    let used = |used: Option<String>, limit: Option<String>| {
        joined(used.into_iter().chain(limit.map(|limit| format!("limit {limit}"))))
    };
    let bytes = |bytes: Option<u64>| bytes.map(|bytes| HumanBytes(bytes).to_string());
    vec![
        ("name", info.name.to_string()),
        ("status", info.status.to_string()),
        ("reason", joined(&info.reason)),
        ("provider", info.provider.clone()),
        ("image", info.image.clone()),
        ("repository", joined(info.git.iter().map(|git| format!("{} ({})", git.repo, git.strategy)))),
        ("branch", joined(info.git.iter().flat_map(|git| &git.branch))),
        ("created", report::age(info.created_at)),
        ("labels", joined(info.labels.iter().map(|(key, value)| format!("{key}={value}")))),
        ("idle timeout", time(info.idle_timeout_seconds)),
        ("ttl", time(info.ttl_seconds)),
        ("memory", used(bytes(usage.memory_bytes), bytes(limits.memory))),
        ("out of memory", joined((usage.oom_kills > 0).then(|| format!("{} killed", usage.oom_kills)))),
        (
            "cpu",
            used(
                usage.cpu_seconds.map(|seconds| format!("{seconds:.2} s")),
                limits.cpus.map(|cpus| format!("{cpus} cores")),
            ),
        ),
        (
            "processes",
            used(usage.pids.map(|pids| pids.to_string()), limits.pids.map(|pids| pids.to_string())),
        ),
        ("processes kept", joined(info.processes_kept.then_some("yes"))),
        ("processes lost", joined(&info.processes_lost)),
        ("network", info.network.to_string()),
        ("allowed hosts", joined(&info.allow_hosts)),
        ("refused hosts", joined(&info.refused_hosts)),
        ("ports", joined(&info.ports)),
        ("supervisor", joined(info.supervisor_pid.map(|pid| format!("pid {pid}")))),
    ]
}

pub(super) fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
