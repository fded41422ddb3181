//! Calls for a caller that keeps nothing between its requests, as a server of E2B's API does.
//!
//! The agent holds the commands and the watches, so they outlast the caller, and any other can take them up.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandmount_spec::{Command, FileInfo, FileKind, TerminalSize, os_text};
use serde::{Deserialize, Serialize};

use crate::protocol::FileCall;

/// Each is answered by a `Result` of the type named.
#[derive(Debug, Serialize, Deserialize)]
pub enum GuestCall {
    /// `Option<User>`, for this name or the default user. It also starts the clocks again.
    Enter(Option<String>),
    /// Keeps the timeouts of held commands from running down, ahead of a pause.
    StopClocks,

    /// `Held`. Data frames follow, and then an `Exit` message. The command goes on if the caller leaves.
    Start(Start),
    /// As `Start`, with what a held command writes from now on.
    Attach(Selector),
    /// `Vec<Held>`, of those that are running.
    Commands,
    /// Data frames come after the call, and then a `()` message.
    Write(Selector),
    Act(Selector, Action),

    /// As `Call::File`. What it makes belongs to this user, and no permission bit stops it.
    File(String, #[serde(with = "os_text")] PathBuf, FileCall),
    /// `Vec<Entry>`, again and again up to an empty one: the path itself at depth 0, or else what is below it.
    Inspect(#[serde(with = "os_text")] PathBuf, usize),
    /// Replaces a file's extended attributes below `user.` that start with this prefix.
    Annotate(#[serde(with = "os_text")] PathBuf, String, BTreeMap<String, String>),

    /// `()` once it is watching, and then `Vec<Change>` for as long as the caller stays.
    Watch(Watch),
    /// The id of a watch that gathers changes until they are taken.
    Gather(Watch),
    /// `Vec<Change>`.
    TakeChanges(u64),
    StopGathering(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub command: Command,
    pub tag: Option<String>,
    /// Otherwise its input is at its end from the start.
    pub takes_input: bool,
}

/// A command that the agent holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub pid: u32,
    pub tag: Option<String>,
    pub command: Command,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Action {
    CloseInput,
    /// To its process group. After SIGKILL, the answer waits for its end.
    Signal(i32),
    Resize(TerminalSize),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub info: FileInfo,
    /// What a link leads to, if anything.
    pub target_kind: Option<FileKind>,
    pub owner: String,
    pub group: String,
    /// Its extended attributes below `user.`, without that prefix.
    pub notes: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Watch {
    #[serde(with = "os_text")]
    pub folder: PathBuf,
    pub recursive: bool,
    /// Describes the file with each change, if it is still there.
    pub with_entries: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    /// Below the watched folder.
    pub path: String,
    pub kind: ChangeKind,
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ChangeKind {
    /// Also the new name after a rename.
    Created,
    Written,
    Removed,
    /// The old name.
    Renamed,
    Attributes,
}
