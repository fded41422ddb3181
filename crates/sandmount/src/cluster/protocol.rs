//! What callers say to a sidecar, one [`Ask`] to a channel of its link.
//!
//! A pod outlives an upgrade of its callers, so each ask carries a version.

use std::time::Duration;

use sandmount_agent::Channel;
use sandmount_agent::protocol::User;
use sandmount_spec::{Error, ErrorKind, MountActivity, MountSpec, Result, SandboxPath};
use serde::{Deserialize, Serialize};

use crate::state::Failure;
use crate::supervisor::protocol::{Accepted, Request};

const VERSION: u32 = 1;

/// Each is answered by a `Result<Option<Accepted>>` first. `None` says that this pod is of no use for it.
#[derive(Serialize, Deserialize)]
pub(super) enum Ask<R = Request> {
    /// It goes on as the supervisor's protocol does.
    Request(R),
    /// It is accepted at once, even during a long start. Nothing follows.
    Ping,
    /// It is accepted if the machine runs. Nothing follows.
    IsRunning,
    /// Data frames follow, and then a `Result<()>`.
    Logs { id: u32, follow: bool },
    /// Starts the machine, and answers `Result<Started>`. It is not idle until the channel closes.
    ///
    /// To get a repository, the sidecar opens a channel to the agent for the caller, and waits for its
    /// `Result<()>` on this one.
    Start {
        /// For a first start, how long the pod took. That time is not the sandbox's.
        first_after: Option<Duration>,
        /// The machine stops when this link ends.
        is_owned: bool,
    },
    /// It is accepted unless the machine runs. `Result<Legacy>` follows, and the pod does nothing more.
    Leave,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Started {
    pub(super) user: Option<User>,
    pub(super) workdir: Option<String>,
}

/// How a pod left its sandbox. It is also the pod's termination message, for when nobody was asking.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Legacy {
    Removed,
    Kept { work: Work, may_have_commits: bool, disposable: bool, failure: Option<Failure> },
}

/// What only the claim holds, for the mounts that have any. `None` is for a pod that did not say.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Work(pub(super) Option<Vec<(SandboxPath, MountActivity)>>);

impl Work {
    pub(super) fn is_known(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn of(&self, mount: &MountSpec) -> MountActivity {
        let found = self.0.iter().flatten().find(|(path, _)| *path == mount.path);
        found.map(|(_, activity)| activity.clone()).unwrap_or_default()
    }

    /// Whether dropping the mount could lose something.
    pub(super) fn may_be_in(&self, mount: &MountSpec) -> bool {
        match self.0 {
            Some(_) => is_work(&self.of(mount)),
            None => !mount.read_only(),
        }
    }

    /// Whether a flush would have something to send or to tell.
    pub(super) fn needs_flush(&self, mount: &MountSpec) -> bool {
        let mut activity = self.of(mount);
        activity.staged_changes = 0;
        activity != MountActivity::default() || (!self.is_known() && !mount.read_only())
    }
}

fn is_work(activity: &MountActivity) -> bool {
    activity.pending_uploads > 0 || activity.staged_changes > 0 || activity.error.is_some()
}

pub(super) async fn send(channel: &mut Channel, ask: &Ask<&Request>) -> Result<Option<Accepted>> {
    channel.writer.send(&(VERSION, ask)).await?;
    channel.reader.reply().await
}

pub(super) async fn receive(channel: &mut Channel) -> Result<Ask> {
    let (version, ask): (u32, serde_json::Value) = channel.reader.message().await?;
    serde_json::from_value(ask).ok().filter(|_| version == VERSION).ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            "the sandbox's pod runs another version of sandmount, which cannot do that",
        )
        .with_hint("set SANDMOUNT_KUBE_SIDECAR_IMAGE to this version, and delete the pod; its files are kept")
    })
}
