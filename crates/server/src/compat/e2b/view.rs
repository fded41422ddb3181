//! A sandbox as E2B describes one.

use std::num::NonZero;
use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use sandmount::internal::{Outcome, Term};
use sandmount::{Name, Result, Sandbox, SandboxInfo, SandboxPath};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ENVD_VERSION, tokens};
use crate::server::Server;
use crate::web::{Answer, App, Json, Target};

/// What a sandbox's term keeps for us. The record's version covers it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Notes {
    pub(super) template: String,
    /// For how long traffic resumes it, if it does.
    pub(super) resumes_for: Option<Duration>,
    pub(super) has_internet: Option<bool>,
    /// Its ports need a token, whatever the server allows.
    pub(super) is_private: bool,
    pub(super) volume_mounts: Vec<VolumeMount>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct VolumeMount {
    pub(super) name: Name,
    pub(super) path: SandboxPath,
}

pub(super) struct View {
    pub(super) info: SandboxInfo,
    pub(super) term: Term,
    pub(super) notes: Notes,
}

/// What a sandbox with no limits has: all of the server's machine.
pub(super) struct Machine {
    cpus: usize,
    memory: u64,
    disk: u64,
}

impl Machine {
    pub(super) fn of(server: &Server) -> Self {
        let system = rustix::system::sysinfo();
        let disk = server.client.server_folder().ok().and_then(|folder| rustix::fs::statvfs(folder).ok());
        Self {
            cpus: std::thread::available_parallelism().map_or(1, NonZero::get),
            memory: system.totalram * u64::from(system.mem_unit),
            disk: disk.map_or(0, |disk| disk.f_blocks * disk.f_frsize),
        }
    }
}

/// The workload can give a file any time, and this form has only those from 1970 to 9999.
pub(super) fn time(time: SystemTime) -> String {
    const LAST: Duration = Duration::from_secs(253_402_300_799);
    let time = time.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + LAST);
    humantime::format_rfc3339_millis(time).to_string()
}

impl From<(SandboxInfo, Term)> for View {
    fn from((info, mut term): (SandboxInfo, Term)) -> Self {
        Self { info, notes: serde_json::from_value(term.notes.take()).unwrap_or_default(), term }
    }
}

impl View {
    pub(super) async fn of(sandbox: &Sandbox) -> Result<Self> {
        Ok(sandbox.term().await?.into())
    }

    pub(super) fn state(&self) -> &'static str {
        if self.term.is_paused() { "paused" } else { "running" }
    }

    pub(super) fn is_public(&self, server: &Server) -> bool {
        !self.notes.is_private && server.policy.allows_public_ports()
    }

    fn cpus(&self, machine: &Machine) -> usize {
        self.info.limits.cpus.map_or(machine.cpus, |cpus| cpus.ceil() as usize)
    }

    fn memory(&self, machine: &Machine) -> u64 {
        self.info.limits.memory.unwrap_or(machine.memory)
    }

    fn identity(&self) -> Value {
        json!({
            "sandboxID": self.info.name,
            "templateID": self.notes.template,
            "alias": self.notes.template,
            "clientID": "sandmount",
            "envdVersion": ENVD_VERSION,
        })
    }

    /// All that an SDK needs to use it.
    pub(super) fn connection(&self, server: &Server) -> Value {
        let tokens = json!({
            "envdAccessToken": tokens::access(server, &self.info.name).expose(),
            "trafficAccessToken": tokens::traffic(server, &self.info.name).expose(),
        });
        merged(self.identity(), tokens)
    }

    pub(super) fn summary(&self, machine: &Machine) -> Value {
        let term = &self.term;
        let summary = json!({
            "state": self.state(),
            "startedAt": time(term.began_at),
            "endAt": time(term.ends_at),
            "pausedRetentionSeconds": term.retention.map(|retention| retention.as_secs()),
            "expiresAt": term.expires_at().filter(|_| term.is_paused()).map(time),
            "cpuCount": self.cpus(machine),
            "memoryMB": self.memory(machine) >> 20,
            "diskSizeMB": machine.disk >> 20,
            "metadata": self.info.labels,
            "volumeMounts": self.notes.volume_mounts,
        });
        merged(self.identity(), summary)
    }
}

fn merged(mut all: Value, more: Value) -> Value {
    if let (Value::Object(all), Value::Object(more)) = (&mut all, more) {
        all.extend(more);
    }
    all
}

pub(super) async fn describe(State(server): App, Target(sandbox): Target) -> Answer<Json<Value>> {
    let view = View::of(&sandbox).await?;
    let details = json!({
        "envdAccessToken": tokens::access(&server, sandbox.name()).expose(),
        "allowInternetAccess": view.notes.has_internet,
        "network": { "allowPublicTraffic": view.is_public(&server), "allowOut": view.info.allow_hosts },
        "lifecycle": {
            "onTimeout": if view.term.on_timeout == Outcome::Remove { "kill" } else { "pause" },
            "autoResume": view.notes.resumes_for.is_some(),
        },
    });
    Ok(Json(merged(view.summary(&Machine::of(&server)), details)))
}

/// One sample, taken now. No history is kept.
pub(super) async fn metrics(State(server): App, Target(sandbox): Target) -> Answer<Json<Vec<Value>>> {
    const INTERVAL: Duration = Duration::from_millis(100);
    let (view, machine) = (View::of(&sandbox).await?, Machine::of(&server));
    let (Some(before), began) = (sandbox.info().await?.usage, Instant::now()) else {
        return Ok(Json(Vec::new()));
    };
    tokio::time::sleep(INTERVAL).await;
    let after = sandbox.info().await?.usage.unwrap_or(before);
    let used = after.cpu_seconds.zip(before.cpu_seconds).map_or(0.0, |(after, before)| after - before);
    let share = used / began.elapsed().as_secs_f64() / view.cpus(&machine) as f64;
    Ok(Json(vec![json!({
        "timestamp": time(SystemTime::now()),
        "timestampUnix": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "cpuCount": view.cpus(&machine),
        "cpuUsedPct": (share * 100.0).clamp(0.0, 100.0),
        "memUsed": after.memory_bytes.unwrap_or(0),
        "memTotal": view.memory(&machine),
        "memCache": 0,
        "diskUsed": sandbox.disk_usage().await?,
        "diskTotal": machine.disk,
    })]))
}
