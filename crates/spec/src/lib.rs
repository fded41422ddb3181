//! What a sandbox and a mount are: types, parsing, validation and errors. Nothing here does I/O.
//!
//! Internal to sandmount: use the `sandmount` crate instead.

pub mod assignments;
mod backends;
mod change;
mod command;
mod error;
mod file_info;
mod git;
mod glob;
mod keys;
mod limits;
mod mount;
mod mount_info;
mod mount_syntax;
mod name;
mod network;
pub mod os_text;
mod path;
pub mod reach;
mod remote;
mod sandbox;
mod sandbox_info;
mod source;
pub mod text;
pub mod units;

pub use change::{Applied, ApplyOptions, Change, ChangeKind, Diff, FileState, Side};
pub use command::{Command, Exit, OutputStream, TerminalSize};
pub use error::{Context, Error, ErrorKind, Result};
pub use file_info::{FileInfo, FileKind};
pub use git::{Docker, GitInfo, GitSpec, MicroVm, Native, SharesDisk, Strategy};
pub use glob::{Glob, Globs};
pub use keys::{Keys, Secret};
pub use limits::{Limits, Usage};
pub use mount::{Metadata, Mode, MountSpec, SyncMode};
pub use mount_info::{Conflict, MountActivity, MountInfo, MountStatus};
pub use name::Name;
pub use network::{Host, HostRule, Network, Port};
pub use path::SandboxPath;
pub use reach::Reach;
pub use sandbox::{SandboxSpec, WORKTREE, check_env};
pub use sandbox_info::{ProcessInfo, SandboxInfo, Status};
pub use source::Source;
