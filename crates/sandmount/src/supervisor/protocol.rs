//! What callers say to a supervisor, one request to a connection.
//!
//! The supervisor first answers `Result<Accepted>`, and only then acts. A connection that closes before that
//! answer has had no effect. Supervisors outlive upgrades, so this version covers the agent's calls too.

use sandmount_agent::{Call, Channel, Frame};
use sandmount_spec::{Command, Error, ErrorKind, HostRule, MountSpec, Name, Network, Result, SandboxPath};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;

use crate::changes::review::Ask;
use crate::state::{Folder, Home, Record};
use crate::stores::Stores;
use crate::term::TermChange;

const VERSION: u32 = 1;

/// Each is answered by a `Result` of the type named.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// `SandboxInfo`.
    Info,
    /// The rest of the connection is a call to the agent.
    Agent,
    /// As `Agent`, but refused while the sandbox's term has it paused, and once that is over.
    AgentInTerm,
    /// Whether it was paused, and whether it is still to be hibernated.
    ChangeTerm(TermChange),
    SetNetwork(Network, Vec<HostRule>),
    Wake,
    Pause,
    /// `Record`. The sandbox is flushed, and stays frozen until the connection closes.
    Hold(Option<Heir>),
    /// Whether the supervisor is ending, and a `Result<Closed>`. A caller that has a sandbox removed has
    /// seen to its repository first.
    End(Ending),
    /// `MountInfo`.
    AddMount(Box<MountSpec>),
    RemoveMount {
        path: SandboxPath,
        force: bool,
    },
    Flush(Option<SandboxPath>),
    /// A diff's digest and length. Each change follows in a message of its own.
    Review(Vec<SandboxPath>, Ask),
    /// The new command's id.
    Start {
        command: Command,
        service: bool,
    },
    /// `Vec<ProcessInfo>`.
    Processes,
    /// `ProcessInfo`.
    Process(u32, ProcessRequest),
}

/// A fork, which gets a copy of the staged changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Heir {
    pub(crate) name: Name,
    /// The mounts that the fork has options of its own for.
    pub(crate) own_mounts: Vec<MountSpec>,
}

impl Heir {
    pub(crate) async fn inherit(&self, home: &Home, stores: &Stores, record: &Record) -> Result<()> {
        let is_replaced = |mount: &MountSpec| {
            self.own_mounts
                .iter()
                .any(|own| own.path == mount.path && !(own.same_place(mount) && own.mode == mount.mode))
        };
        let mut mounts = record.spec.mounts.clone();
        mounts.retain(|mount| !is_replaced(mount));
        stores.copy_staged(&mounts, &Folder::new(home, self.name.clone()).mounts()).await
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ProcessRequest {
    Info,
    Wait,
    Kill,
    Signal(i32),
    /// Data frames follow, and then a `()` message.
    Write,
    CloseInput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ending {
    /// Unless writes cannot be sent.
    Hibernate,
    /// Unless writes cannot be sent, or by force.
    Remove { force: bool },
    /// Remove it if nobody named it. If writes cannot be sent, hibernate with them.
    Close,
    /// Its TTL has passed: as `Close`, named or not.
    Expire,
    /// Hibernate, with any writes that cannot be sent.
    Shutdown,
}

impl Ending {
    /// Whether the sandbox goes, if its writes have been sent.
    pub(crate) fn removes(self, record: &Record) -> bool {
        match self {
            Self::Hibernate | Self::Shutdown => false,
            Self::Remove { .. } | Self::Expire => true,
            Self::Close => record.disposable || !record.named,
        }
    }

    /// Whether it is called off, and the sandbox left running, when writes cannot be sent.
    pub(crate) fn can_be_refused(self) -> bool {
        matches!(self, Self::Hibernate | Self::Remove { force: false })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Accepted {
    /// Under a memory limit, how many processes it has claimed so far.
    pub(crate) oom_kills: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Hello<R> {
    version: u32,
    request: R,
}

/// Sends a request, with the agent's call behind it to save a round trip. `None` if it was not accepted.
pub(crate) async fn offer(
    connection: UnixStream,
    request: &Request,
    call: Option<&Call>,
) -> Result<Option<(Channel, Accepted)>> {
    let mut channel = Channel::new(connection);
    channel.writer.queue(&Hello { version: VERSION, request })?;
    call.map_or(Ok(()), |call| channel.writer.queue(call))?;
    // If the supervisor has refused already, its reply says why.
    let _ = channel.writer.flush().await;
    match channel.reader.next::<Result<Accepted>>().await {
        Ok(Some(Frame::Message(accepted))) => Ok(Some((channel, accepted?))),
        Err(error) if error.kind() != ErrorKind::Unavailable => Err(error),
        _ => Ok(None),
    }
}

pub(crate) async fn receive(channel: &mut Channel) -> Result<Request> {
    let hello: Hello<serde_json::Value> = channel.reader.message().await?;
    serde_json::from_value(hello.request).ok().filter(|_| hello.version == VERSION).ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "the sandbox is run by another version of sandmount, which cannot do that",
        )
        .with_hint("hibernate it, or send SIGTERM to its supervisor; it wakes with this version")
    })
}
