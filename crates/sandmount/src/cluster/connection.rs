//! A link to one pod's sidecar. A client keeps it while it is in use, so that a call asks the cluster nothing.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandmount_agent::{Channel, Incoming, Link};
use sandmount_providers::kubernetes::tunnel::Tunnel;
use sandmount_providers::kubernetes::{Api, Pod};
use sandmount_spec::{ErrorKind, Name, Result};
use tokio::time::{sleep, timeout};

use super::entry::Known;
use super::protocol::{self, Ask, Legacy};
use crate::lock;
use crate::supervisor::protocol::{Accepted, Request};

const PING_INTERVAL: Duration = Duration::from_secs(30);
/// A node that has died closes nothing, so its silence ends the link.
const PING_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub(super) struct Connections(Arc<Mutex<HashMap<Name, Arc<Connection>>>>);

pub(super) struct Connection {
    link: Link,
    pub(super) pod: Pod,
    /// What its sandbox's entry gives as the key, for as long as this is its pod.
    pub(super) key: Vec<u8>,
    was_used: AtomicBool,
    /// Its sandbox stops when it closes.
    pub(super) is_owner: AtomicBool,
}

pub(super) enum Answer {
    Accepted(Channel, Accepted),
    /// The pod cannot do it, and has done nothing.
    Declined,
    /// The link broke before any answer.
    Lost,
}

impl Connections {
    pub(super) fn get(&self, name: &Name) -> Option<Arc<Connection>> {
        lock(&self.0).get(name).cloned()
    }

    pub(super) fn share(&self, name: &Name, connection: Arc<Connection>) {
        lock(&self.0).insert(name.clone(), connection);
    }

    /// Its open channels go on.
    pub(super) fn forget(&self, name: &Name, connection: &Arc<Connection>) {
        let mut all = lock(&self.0);
        if all.get(name).is_some_and(|shared| Arc::ptr_eq(shared, connection)) {
            all.remove(name);
        }
    }

    /// Also returns the channels that the sidecar opens.
    pub(super) async fn open(
        &self,
        api: &Api,
        known: &Known,
        pod: Pod,
    ) -> Result<(Arc<Connection>, Incoming)> {
        let (name, key) = (known.record()?.name.clone(), known.entry.key());
        let (stream, tunnel) = api.dial(&pod, &key).await?;
        let (link, incoming) = Link::to_agent(stream);
        let connection =
            Arc::new(Connection { link, pod, key, was_used: true.into(), is_owner: false.into() });
        tokio::spawn(self.clone().keep(name, connection.clone(), tunnel));
        Ok((connection, incoming))
    }

    async fn keep(self, name: Name, connection: Arc<Connection>, _tunnel: Tunnel) {
        let is_wanted = || {
            connection.was_used.swap(false, Ordering::Relaxed)
                || connection.is_owner.load(Ordering::Relaxed)
                || connection.link.has_open_channels()
        };
        let tend = async {
            loop {
                sleep(PING_INTERVAL).await;
                if !is_wanted() || timeout(PING_PATIENCE, connection.send(&Ask::Ping)).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            () = connection.link.closed() => {}
            () = tend => {}
        }
        self.forget(&name, &connection);
    }
}

impl Connection {
    pub(super) async fn ask(&self, ask: &Ask<&Request>) -> Result<Answer> {
        self.was_used.store(true, Ordering::Relaxed);
        match self.send(ask).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(Answer::Lost),
            answer => answer,
        }
    }

    async fn send(&self, ask: &Ask<&Request>) -> Result<Answer> {
        let mut channel = self.link.open().await?;
        let accepted = protocol::send(&mut channel, ask).await?;
        Ok(accepted.map_or(Answer::Declined, |accepted| Answer::Accepted(channel, accepted)))
    }

    /// Ends the pod's work, unless its machine is running or it has gone.
    pub(super) async fn leave(&self) -> Result<Option<Legacy>> {
        let Answer::Accepted(mut channel, _) = self.ask(&Ask::Leave).await? else { return Ok(None) };
        Ok(channel.reader.reply().await.ok())
    }
}
