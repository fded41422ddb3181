//! Sandboxes for AI agents, with any storage mounted as a real filesystem.
//!
//! ```no_run
//! use sandmount::{Client, MountSpec, SandboxSpec};
//!
//! # async fn example() -> sandmount::Result<()> {
//! let spec = SandboxSpec::new().with_mount(MountSpec::parse_short("s3://reports/2026:/data")?);
//! let sandbox = Client::new()?.create(spec).await?;
//! let output = sandbox.exec().run("grep -r total /data").await?;
//! println!("{}", output.stdout.text());
//! sandbox.close().await?;
//! # Ok(())
//! # }
//! ```
//!
//! The library holds no state: each running sandbox has a supervisor process of its own, and everything
//! else is on disk. It needs a Tokio runtime, and the `sandmount` executable in `SANDMOUNT_BIN` or on `PATH`.

mod background;
mod changes;
mod client;
mod cluster;
mod code;
mod context;
mod doctor;
mod ending;
mod exec;
mod files;
mod git;
mod guest;
mod host_path;
mod images;
mod keyed;
mod mounts;
mod network;
mod output;
mod prepare;
mod profiles;
mod sandbox;
mod sandbox_source;
mod serving;
mod start;
mod state;
mod stopped;
mod stores;
mod supervisor;
mod term;
mod tools;
mod volumes;

/// For implementations of [`IsolatedMachine`].
pub use async_trait::async_trait;
pub use sandmount_agent::Event;
pub use sandmount_providers::Check;
pub use sandmount_providers::images::{ImageInfo, Progress as PullProgress};
pub use sandmount_providers::rented::{
    IsolatedMachine, IsolatedProvider, MachineSpec, RemoteCommand, RemoteInput, RemoteOutput, RemoteStreams,
    add_provider,
};
pub use sandmount_spec::{
    ChangeKind, Command, Conflict, Docker, Error, ErrorKind, Exit, FileInfo, FileKind, GitInfo, GitSpec,
    Host, HostRule, Keys, Limits, Metadata, MicroVm, Mode, MountActivity, MountInfo, MountSpec, MountStatus,
    Name, Native, Network, OutputStream, Port, ProcessInfo, Reach, Result, SandboxInfo, SandboxPath,
    SandboxSpec, SharesDisk, Source, Status, Strategy, SyncMode, TerminalSize, Usage,
};

pub use crate::background::{Logs, Process};
pub use crate::changes::{Applied, ApplyOptions, Change, Changes, Diff, Discarded, Summary};
pub use crate::client::Client;
pub use crate::code::{Cell, Code, CodeError, CodeResult, Execution, Interpreters, Language};
pub use crate::context::{MountContext, SandboxContext};
pub use crate::ending::{Closed, Hibernated};
pub use crate::exec::{Child, Control, Exec};
pub use crate::files::{CopyProgress, FileAttributes, Files};
pub use crate::git::{Commit, Saved, Synced};
pub use crate::images::Images;
pub use crate::keyed::{KeyContext, Keyed};
pub use crate::mounts::Mounts;
pub use crate::output::{Captured, Output};
pub use crate::sandbox::Sandbox;
pub use crate::tools::{Content, Tool, ToolHints, ToolResult, Tools};
pub use crate::volumes::{VolumeInfo, Volumes};

/// What the `sandmount` executable needs beyond the public interface.
#[doc(hidden)]
pub mod internal {
    pub use sandmount_agent::guest;
    pub use sandmount_providers::egress::HOST_NAME;
    pub use sandmount_providers::images::is_folder_image;
    pub use sandmount_providers::kubernetes;
    pub use sandmount_providers::native::{ROUTED, is_in_host_image};
    pub use sandmount_providers::{Feature, PROVIDERS, provider};

    pub use crate::guest::{Attached, Guest, Watching};
    pub use crate::prepare::{default_provider, read_small_file};
    pub use crate::sandbox_source::open as sandbox_store;
    pub use crate::serving::{Asleep, PROVIDERS_WITHOUT_ACCOUNTS, check_provider};
    pub use crate::term::{Outcome, Term, TermChange};
    pub use crate::volumes::contents::{Contents, Ownership, VolumeEntry};

    /// Gives the sandbox that this process is about to supervise a head start. Keep the result until the end.
    pub fn warm_up() -> Option<impl Sized> {
        let executable =
            sandmount_providers::Executable { path: std::env::current_exe().ok()?, is_own: true };
        Some(sandmount_providers::native::WarmUp::new(&executable))
    }

    /// The program that the executable is to be, if its first argument names one.
    pub fn program(argument: &str) -> Option<fn() -> crate::Result<()>> {
        let named = sandmount_providers::container::Kit::past_the_loader(argument);
        let argument = named.as_deref().unwrap_or(argument);
        match argument {
            crate::supervisor::daemon::ARGUMENT => Some(crate::supervisor::daemon::main),
            kubernetes::inside::SIDECAR => Some(crate::cluster::sidecar::main),
            kubernetes::inside::INSTALL => Some(kubernetes::inside::install),
            crate::stores::rented::daemon::SERVER => Some(crate::stores::rented::daemon::main),
            crate::stores::rented::daemon::MESSENGER => Some(crate::stores::rented::daemon::messenger),
            _ => sandmount_providers::native::program(argument)
                .or_else(|| sandmount_providers::microvm::program(argument))
                .or_else(|| sandmount_providers::rented::program(argument)),
        }
    }
}

/// Locks a mutex. A panic elsewhere leaves the plain data that we guard usable.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Runs slow disk work off the runtime.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}
