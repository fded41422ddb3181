//! The `microvm` provider: the same sandbox, under a kernel of its own in QEMU.
//!
//! ```text
//! supervisor ── jail: a native sandbox's pid 1, with the root's overlay and the mounts
//!                ├─ virtiofsd, for the root     ├─ virtiofsd, for the mounts
//!                └─ QEMU ── guest: pid 1, which takes orders ── agent ── workload
//! ```
//!
//! Nothing in the [`jail`] can do more than a native workload, so neither the guest's kernel nor a fault in
//! QEMU gets past a read-only mount or the network rules. All files stay on the host, as plain files.
//!
//! A guest is booted once, and saved as a [`template`]. Each start is a restore, of that or of the sandbox's
//! own saved machine.

mod console;
mod guest;
mod initramfs;
mod jail;
mod kernel;
mod machine;
mod mounts;
mod orders;
mod programs;
mod qmp;
mod saved;
mod shape;
mod snapshot;
mod template;
mod tools;
mod vm;

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandmount_spec::{Limits, Result};

use self::shape::Shape;
use self::template::Template;
use self::tools::Choices;
pub use self::tools::GUESTS;
use crate::{Boot, Check, Executable, Feature, Machine, Provider, native};

/// The first argument with which the executable becomes one of this provider's programs.
const JAIL: &str = "__vm_jail";
const GUEST_BOOT: &str = "__vm_boot";
const GUEST: &str = "__vm_init";
const GUEST_AGENT: &str = "__vm_agent";

/// The program that the executable is to be, if its first argument names one.
pub fn program(argument: &str) -> Option<fn() -> Result<()>> {
    match argument {
        JAIL => Some(jail::main),
        GUEST_BOOT => Some(guest::boot::main),
        GUEST => Some(guest::main),
        GUEST_AGENT => Some(guest::agent::main),
        _ => None,
    }
}

/// Boots and saves the guest for sandboxes with these limits, unless that is done. Returns its folder.
pub async fn prepare(executable: &Executable, cache: &Path, limits: &Limits) -> Result<PathBuf> {
    let tools = Choices::from_env().tools()?;
    let template = Template::new(executable, Shape::new(limits, tools.accel), tools, cache)?;
    template.provide().await?;
    Ok(template.folder().to_owned())
}

pub(crate) struct MicroVm;

#[async_trait]
impl Provider for MicroVm {
    fn name(&self) -> &'static str {
        "microvm"
    }

    fn features(&self) -> &'static [Feature] {
        Feature::ALL
    }

    fn variables(&self) -> &'static [&'static str] {
        tools::VARIABLES
    }

    async fn checks(&self, is_asked: bool) -> Vec<Check> {
        Choices::from_env().checks(is_asked).await
    }

    fn relays_mounts(&self) -> bool {
        true
    }

    async fn start(&self, boot: Boot<'_>) -> Result<Box<dyn Machine>> {
        Ok(Box::new(machine::VmMachine::start(boot).await?))
    }

    /// The jail dies with its supervisor, and takes everything with it.
    fn release(&self, _: &Path) -> Result<()> {
        Ok(())
    }

    fn own_files(&self, dir: &Path) -> PathBuf {
        dir.join(native::root::UPPER)
    }
}
