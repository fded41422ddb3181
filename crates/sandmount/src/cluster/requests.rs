//! Gets a request to a sandbox's pod, and starts one if need be.

use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use sandmount_agent::{Call, Channel, Frame, gone};
use sandmount_spec::{Error, ErrorKind, Result, SandboxPath};

use super::Remote;
use super::connection::{Answer, Connection};
use super::entry::Known;
use super::observe::Found;
use super::protocol::{Ask, Work};
use crate::Sandbox;
use crate::background::Chunk;
use crate::supervisor::protocol::{Accepted, ProcessRequest, Request};

const MAX_STARTS: usize = 8;

pub(super) enum Reached {
    Pod(Arc<Connection>, Channel, Accepted),
    Resting(Box<Known>, Work),
}

impl Remote<'_> {
    /// Waits out any transition, and has the sandbox's pod accept, if it has one.
    pub(super) async fn reach(&self, ask: &Ask<&Request>) -> Result<Reached> {
        // A link can break after the pod has accepted, and before we hear so. The agent's calls are sent
        // only afterwards, and most else can be done twice.
        let is_once_only = matches!(
            ask,
            Ask::Request(Request::Start { .. } | Request::Process(_, ProcessRequest::Signal(_)))
        );
        let mut losses = 0;
        loop {
            let connection = match self.look().await? {
                Found::Online(connection) => connection,
                Found::Resting(known, work) => return Ok(Reached::Resting(known, work)),
                busy => {
                    self.wait_out(&busy).await?;
                    continue;
                }
            };
            let answer = if is_once_only && matches!(connection.ask(&Ask::Ping).await?, Answer::Lost) {
                Answer::Declined
            } else {
                connection.ask(ask).await?
            };
            match answer {
                Answer::Accepted(channel, accepted) => {
                    return Ok(Reached::Pod(connection, channel, accepted));
                }
                Answer::Declined => self.retire(&connection).await?,
                Answer::Lost => {
                    self.cluster.connections.forget(self.name(), &connection);
                    losses += 1;
                    if is_once_only || losses > MAX_STARTS {
                        return Err(gone());
                    }
                }
            }
        }
    }

    /// For a request that needs the sandbox to run.
    pub(crate) async fn call(&self, request: &Request, call: Option<&Call>) -> Result<(Channel, Accepted)> {
        let (since, mut starts, mut _awake) = (SystemTime::now(), 0, None);
        while starts <= MAX_STARTS {
            match self.reach(&Ask::Request(request)).await? {
                Reached::Pod(_, mut channel, accepted) => {
                    if let Some(call) = call {
                        channel.writer.send(call).await?;
                    }
                    return Ok((channel, accepted));
                }
                Reached::Resting(..) if !self.sandbox.may_wake => return Err(self.sandbox.asleep()),
                Reached::Resting(known, work) => {
                    if self.sandbox.guest.is_some() {
                        known.record()?.check_in_term()?;
                    }
                    _awake = self.wake(*known, work, since).await?;
                    starts += usize::from(_awake.is_some());
                }
            }
        }
        Err(self.restless())
    }

    /// For a request that does not. If the sandbox is not running, a sidecar alone answers.
    pub(crate) async fn route(&self, request: &Request) -> Result<(Channel, Accepted)> {
        self.open(&Ask::Request(request)).await.map(|(_, channel, accepted)| (channel, accepted))
    }

    /// It starts no pod for a sandbox that has nothing to send.
    pub(crate) async fn flush(&self, path: Option<&SandboxPath>) -> Result<()> {
        let request = Request::Flush(path.cloned());
        let mut channel = match self.reach(&Ask::Request(&request)).await? {
            Reached::Pod(_, channel, _) => channel,
            Reached::Resting(known, work) => {
                if !known.record()?.mounts_at(path)?.iter().any(|mount| work.needs_flush(mount)) {
                    return Ok(());
                }
                self.route(&request).await?.0
            }
        };
        channel.reader.reply().await
    }

    pub(super) fn open<'s>(
        &'s self,
        ask: &'s Ask<&'s Request>,
    ) -> BoxFuture<'s, Result<(Arc<Connection>, Channel, Accepted)>> {
        Box::pin(async move {
            for _ in 0..=MAX_STARTS {
                match self.reach(ask).await? {
                    Reached::Pod(connection, channel, accepted) => {
                        return Ok((connection, channel, accepted));
                    }
                    Reached::Resting(known, _) => self.visit(*known).await?,
                }
            }
            Err(self.restless())
        })
    }

    fn restless(&self) -> Error {
        Error::new(
            ErrorKind::Unavailable,
            format!("the pod of {} stops as soon as it has started", self.name()),
        )
    }
}

/// A background command's output, from its sandbox's claim.
pub(crate) struct RemoteLogs {
    sandbox: Sandbox,
    ask: Ask<&'static Request>,
    channel: Option<Channel>,
    has_ended: bool,
}

impl RemoteLogs {
    pub(crate) fn new(sandbox: &Sandbox, id: u32, follow: bool) -> Self {
        Self { sandbox: sandbox.clone(), ask: Ask::Logs { id, follow }, channel: None, has_ended: false }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Chunk>> {
        let Some(remote) = self.sandbox.remote().filter(|_| !self.has_ended) else { return Ok(None) };
        let channel = match &mut self.channel {
            Some(channel) => channel,
            None => self.channel.insert(remote.open(&self.ask).await?.1),
        };
        match channel.reader.next::<Result<()>>().await?.ok_or_else(gone)? {
            Frame::Data(tag, bytes) => Chunk::parse(tag, bytes).ok_or_else(gone).map(Some),
            Frame::Message(end) => {
                self.has_ended = true;
                end.map(|()| None)
            }
        }
    }
}
