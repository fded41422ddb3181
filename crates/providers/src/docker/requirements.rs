//! What this provider needs of the engine and the machine, and the fix for each thing that is missing.

use rustix::fs::{Access, access};
use sandmount_spec::text::printable;
use sandmount_spec::{Error, ErrorKind, Result};
use serde_json::Value;

use super::engine::Engine;
use crate::{Check, container};

const ENGINE: &str = "docker engine";
/// Those that give a container a kernel of its own, where nothing on the host can reach its mounts.
const OTHER_KERNELS: &[&str] = &["runsc", "kata"];

pub(super) async fn checks(is_asked: bool) -> Vec<Check> {
    if !is_asked {
        return vec![Check::new(ENGINE, true, Engine::chosen().and_then(|engine| look_for(&engine)))];
    }
    let info = async { Engine::chosen()?.answering().await?.get("/info").await }.await;
    let mut checks = vec![Check::new(ENGINE, true, info.clone().and_then(|info| judge(&info)))];
    checks.extend(container::checks());
    let Ok(info) = info else { return checks };
    let limits = [("memory", "MemoryLimit"), ("CPU", "CpuCfsQuota"), ("process", "PidsLimit")];
    checks.extend(limits.map(|(name, field)| {
        let missing = Error::new(ErrorKind::Unsupported, "the engine has no cgroup controller for them")
            .with_hint("enable the controller in the kernel; `docker info` warns of what is missing");
        let found = (info[field] == true).then(|| "by the engine".to_owned());
        Check::new(&format!("{name} limits"), false, found.ok_or(missing))
    }));
    checks
}

/// It does not connect, which would start an engine that waits for its first caller.
fn look_for(engine: &Engine) -> Result<String> {
    access(engine.socket(), Access::WRITE_OK).map_err(|errno| engine.unreachable(errno.into()))?;
    Ok(format!("you may use {}; `sandmount doctor --provider docker` tries it", engine.socket().display()))
}

/// The supervisor works in the container's namespaces, so the two must share a kernel and its user ids.
fn judge(info: &Value) -> Result<String> {
    let text = |field: &str| format!("{:.80}", printable(info[field].as_str().unwrap_or_default()));
    let unfit = |what: String, fix: &str| Err(Error::new(ErrorKind::Unsupported, what).with_hint(fix));
    if text("KernelVersion") != rustix::system::uname().release().to_string_lossy() {
        return unfit(
            format!("the engine runs on another machine or in a VM ({})", text("OperatingSystem")),
            "use an engine on this machine's own kernel, or run sandmount where the engine is",
        );
    }
    if info["SecurityOptions"].as_array().is_some_and(|all| all.contains(&"name=rootless".into())) {
        return unfit(
            "the engine is rootless, and so has other user ids than sandmount".to_owned(),
            "point DOCKER_HOST at the system's engine, or use the provider native, which needs no root either",
        );
    }
    let runtime = text("DefaultRuntime");
    if OTHER_KERNELS.iter().any(|name| runtime.contains(name)) {
        return unfit(
            format!("the engine's default runtime is {runtime}, whose containers cannot be given mounts"),
            "make runc its default; for a kernel of the sandbox's own, use the provider microvm",
        );
    }
    Ok(format!("version {}, with {runtime}", text("ServerVersion")))
}

/// Replaces a failure to start with its reason, if the kind of engine accounts for it.
pub(super) async fn explain(engine: &Engine, error: Error) -> Error {
    match engine.get("/info").await.map(|info| judge(&info)) {
        Ok(Err(reason)) => reason,
        Ok(Ok(_)) if format!("{error:#}").contains("bind source path does not exist") => error.with_hint(
            "the engine must see sandmount's executable and SANDMOUNT_HOME at the same paths as sandmount does",
        ),
        _ => error,
    }
}
