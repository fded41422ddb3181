//! What the host asks of the mount server on a rented machine. Each request is a line of JSON on the standard
//! input of a command that root runs, so keys are never in a file, an argument or a variable there.

use std::time::Duration;

use sandmount_spec::{ApplyOptions, Change, MountActivity, MountSpec, Result, SandboxPath, Side};
use serde::{Deserialize, Serialize};

/// A server of another version ends when it is asked anything, and one of this version takes its place.
pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The variable that names the server's folder.
pub(super) const FOLDER: &str = "SM_FOLDER";
/// The variable with the `UID:GID` that owns the mounts' files.
pub(super) const OWNER: &str = "SM_OWNER";

/// Asking any of these again is safe. Each is answered with `()`, or with the type named.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Only for the answer's `activity`.
    Look,
    /// A mount whose settings have the same hash stays mounted, and takes the new keys.
    Open(Box<MountSpec>),
    CheckSource(SandboxPath),
    Prepare {
        path: SandboxPath,
        must_be_empty: bool,
    },
    Attach(SandboxPath),
    Bar(SandboxPath),
    /// Unmounts it, and fails what still has a file open in it.
    Detach(SandboxPath),
    Flush(SandboxPath),
    /// The machine may be about to stop. Of these, those that are mounted stay so.
    Rest(Vec<SandboxPath>),
    /// Unmounts it, and drops whatever it has not sent.
    Drop(SandboxPath),
    /// Ends the server, and with it all memory of keys.
    Quit,
    /// The service will stop the machine after this long, unless the host puts that off.
    ExpectStop(Duration),
    /// `Diff`.
    Changes(Vec<SandboxPath>),
    /// Base64.
    ReadChange(Box<Change>, Side, u64, u32),
    /// Base64, or nothing.
    ReadFile(SandboxPath, u32),
    /// `Applied`.
    Apply(ApplyOptions),
    /// `Vec<Change>`.
    Discard(Vec<SandboxPath>),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Answer {
    pub(super) result: Result<serde_json::Value>,
    /// Of every mount that is open.
    pub(super) activity: Vec<(SandboxPath, MountActivity)>,
}
