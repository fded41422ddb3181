//! What the host and the agent say to each other. A channel starts with one [`Call`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use sandmount_spec::{Command, Error, Exit, FileInfo, OutputStream, TerminalSize, os_text};
use sandmount_store::{Condition, List, Object, Posix, Version};
use serde::{Deserialize, Serialize};

use crate::guest::GuestCall;

/// The tag of file contents and of standard input. Output is tagged with its [`OutputStream`].
pub const BYTES: u8 = 3;
/// Chunks of standard input that may be on their way. With so few, a signal never waits behind them.
pub const INPUT_WINDOW: usize = 4;

/// What the agent is told when it starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    /// The image's environment and the sandbox's.
    pub env: BTreeMap<String, String>,
    #[serde(with = "os_text")]
    pub workdir: PathBuf,
    /// Point pip and npm at the home folder, because `/usr` is read-only.
    pub install_in_home: bool,
    /// Where to listen for connections to the host's proxy.
    pub proxy_port: Option<u16>,
}

/// A user of the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    #[serde(with = "os_text")]
    pub home: PathBuf,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Answered by `Result<()>` once it has started. [`Input`] and [`Output`] follow, between data frames.
    Exec(Command),
    /// As `Exec`, for a command whose caller can send [`Input::Leave`].
    Lasting(Command),
    /// Goes on with the command that was left under this key. Answered by `Result<usize>`: how many chunks
    /// of input it has yet to take.
    Rejoin(u32),
    /// Answered by [`FileReply`] messages and data frames, up to a `Done` or an error.
    File(#[serde(with = "os_text")] PathBuf, FileCall),
    /// Answered by `Result<Vec<Found>>` messages, up to an empty one or an error.
    Search(Search),
    /// A call to the folder at this path, as a store. It ends with the store's `Result<()>` in a `Result`.
    Store(#[serde(with = "os_text")] PathBuf, StoreCall),
    /// Answered by `Result<()>`, after which the channel is a connection to that port.
    Connect(u16),
    /// Stops every process with a signal, where there is no freezer. Answered by `Result<()>`.
    Pause,
    Resume,
    /// Asks every process to end, and gives them a moment to. Answered by `Result<()>`.
    Terminate,
    Guest(Box<GuestCall>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    EndOfInput,
    /// To the command's process group, as a terminal would.
    Signal(i32),
    /// To every process that descends from the command.
    SignalAll(i32),
    Resize(TerminalSize),
    /// Nobody is reading this stream any more, so writing to it is to fail.
    CloseOutput(OutputStream),
    /// Ends the call but not the command, which waits under this key. Only for [`Call::Lasting`].
    Leave(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    /// One more chunk of standard input may be sent.
    InputTaken,
    Exit(Exit),
    /// Its end is not known, because the way to it broke.
    Failed(Error),
}

/// Something to do to a path. A relative path starts from the working folder.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileCall {
    Stat {
        follow: bool,
    },
    List,
    Read {
        offset: u64,
        length: Option<u64>,
    },
    /// The contents follow as data frames, and then a `()` message.
    Write {
        how: WriteMode,
        attributes: Attributes,
    },
    /// With its parents.
    Mkdir,
    SetAttributes(Attributes),
    Symlink {
        #[serde(with = "os_text")]
        target: PathBuf,
    },
    Delete {
        recursive: bool,
    },
    Copy {
        #[serde(with = "os_text")]
        to: PathBuf,
    },
    Move {
        #[serde(with = "os_text")]
        to: PathBuf,
    },
    /// Makes the place for a mount, as root.
    MountPoint {
        is_dir: bool,
        must_be_empty: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteMode {
    /// Like `>` in a shell.
    Truncate,
    Append,
    /// The old contents stay until all the new ones have arrived.
    Replace,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: Option<u32>,
    pub modified_ms: Option<i64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FileReply {
    Entries(Vec<FileInfo>),
    Done,
}

/// A walk of a tree in the order of its names, which follows no link below its top.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Search {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// As a line of `.gitignore` would, it chooses paths. With `!` in front, it leaves them out.
    pub glob: Option<String>,
    pub depth: Option<usize>,
    /// Also enters `.git`, and what git ignores.
    pub include_ignored: bool,
    /// Without one, it finds entries rather than lines.
    pub pattern: Option<Pattern>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pattern {
    pub text: String,
    pub literal: bool,
    pub ignore_case: bool,
    /// Lines to give before and after each match.
    pub context: usize,
    /// Goes on to the next file after a match.
    pub first_only: bool,
}

/// Each path is below the search's own, and is empty for that one itself.
#[derive(Debug, Serialize, Deserialize)]
pub enum Found {
    Entry { path: String, info: FileInfo },
    Line { path: String, number: u64, text: String, is_match: bool },
    Unreadable(String),
}

/// One of a store's calls. Its result, in JSON, or the bytes that it reads, come as data frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StoreCall {
    List(List),
    Stat(String),
    Read {
        key: String,
        version: Version,
        range: Range<u64>,
    },
    /// The contents follow as data frames, and then a `()` message.
    Write {
        key: String,
        condition: Condition,
        posix: Option<Posix>,
    },
    Copy {
        from: Object,
        key: String,
        condition: Condition,
        posix: Option<Posix>,
    },
    Delete {
        key: String,
        version: Version,
    },
    Rename {
        from: String,
        version: Version,
        key: String,
        condition: Condition,
    },
    SetPosix {
        key: String,
        version: Version,
        posix: Posix,
    },
    Symlink {
        key: String,
        #[serde(with = "os_text")]
        target: OsString,
        condition: Condition,
    },
}
