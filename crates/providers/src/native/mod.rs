//! The `native` provider: Linux namespaces, with no daemon, as root or as an ordinary user.
//!
//! The workload lives in a user namespace that owns none of its other namespaces, so even as root it cannot
//! change a mount or the network. Whoever owns those is the host's root, or an outer user namespace.
//!
//! Two short-lived privileged programs do the set-up: [`init`], which then becomes the agent, and the
//! [`placer`], which changes mounts from outside.

pub mod container;
pub(crate) mod control;
pub(crate) mod host_image;
pub(crate) mod host_tree;
pub(crate) mod init;
pub(crate) mod kernel_files;
pub(crate) mod machine;
pub(crate) mod network;
pub(crate) mod pid1;
pub(crate) mod placer;
mod privileged;
mod processes;
pub(crate) mod requirements;
mod resources;
pub(crate) mod root;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandmount_spec::text::choose;
use sandmount_spec::{Context, Result, SandboxSpec};

pub use self::host_image::is_in_host_image;
pub use self::network::ROUTED;
pub use self::pid1::WarmUp;
pub(crate) use self::placer::fuse;
pub(crate) use self::resources::unique_name;
use crate::{Boot, Check, Feature, Machine, Provider};

/// The first argument with which the executable becomes one of this provider's programs.
const INIT: &str = "__init";
const PLACER: &str = "__placer";

/// The program that the executable is to be, if its first argument names one.
pub fn program(argument: &str) -> Option<fn() -> Result<()>> {
    match argument {
        INIT => Some(init::main),
        PLACER => Some(placer::main),
        _ => container::program(argument),
    }
}

/// One of its options, which are all `true` or `false`.
fn flag(spec: &SandboxSpec, option: &str) -> Result<bool> {
    let Some(value) = spec.provider_options.get(option) else { return Ok(false) };
    choose("value", value, &[("true", true), ("false", false)])
        .with_context(|| format!("cannot use the option {option}"))
}

pub(crate) struct Native;

#[async_trait]
impl Provider for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn features(&self) -> &'static [Feature] {
        use Feature::*;
        &[
            HostFolders,
            Volumes,
            OtherSandboxes,
            FolderImages,
            Users,
            MemoryLimit,
            CpuLimit,
            ProcessLimit,
            AllowedHosts,
            OpenNetwork,
            Ports,
            Pause,
            Fork,
            Commit,
        ]
    }

    fn options(&self) -> &'static [&'static str] {
        &[privileged::OPTION, ROUTED]
    }

    async fn checks(&self, _is_asked: bool) -> Vec<Check> {
        requirements::checks()
    }

    async fn start(&self, boot: Boot<'_>) -> Result<Box<dyn Machine>> {
        flag(boot.spec, ROUTED)?;
        Ok(Box::new(machine::NativeMachine::start(boot).await?))
    }

    fn release(&self, dir: &Path) -> Result<()> {
        resources::release(dir)
    }

    async fn sweep(&self, sandboxes: &Path, _cache: &Path) -> Result<()> {
        let sandboxes = sandboxes.to_owned();
        crate::blocking(move || resources::sweep(&sandboxes)).await
    }

    fn own_files(&self, dir: &Path) -> PathBuf {
        dir.join(root::UPPER)
    }
}
