//! A machine with a kernel of its own: it can be saved whole, and it has caches that the host cannot see.

use async_trait::async_trait;
use sandmount_spec::{Result, SandboxPath};

#[async_trait]
pub trait Keeper: Send + Sync {
    /// Saves the frozen machine in its sandbox's folder, for a start with [`crate::Boot::restore`].
    /// Whatever the result, the machine can then only be killed.
    async fn save(&self) -> Result<()>;

    /// Until a saved machine is restored, the paths at which it had mounts. Its agent does not answer
    /// meanwhile, and those are the only mounts that can be attached.
    fn saved_mounts(&self) -> Option<Vec<SandboxPath>>;

    /// Brings the saved machine back, frozen. It loses the mounts that were not attached again.
    async fn restore(&self) -> Result<()>;

    /// Makes it see what the host has changed in its mounts, and brings
    /// [`crate::Machine::oom_kills`] up to date. It gives up soon.
    async fn catch_up(&self);

    /// Sends its mounts what was written through mappings.
    async fn write_back(&self) -> Result<()>;
}
