//! UDP: one connected socket for each pair of ends, so only the address that was judged can reply.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Instant;

use rustix::net::SendFlags;
use sandmount_spec::Result;
use tokio::net::UdpSocket;
use tokio::task::coop::cooperative;
use tokio_util::task::AbortOnDropHandle;

use super::packet::datagram;
use super::{Ends, MAX_PACKET_LEN, Router};

/// Past this, the flow that has sent nothing for longest is closed.
const MAX_FLOWS: usize = 256;

#[derive(Default)]
pub(super) struct Flows(HashMap<Ends, Flow>);

struct Flow {
    socket: Arc<UdpSocket>,
    last_sent: Instant,
    _replies: AbortOnDropHandle<()>,
}

impl Flows {
    /// Sends a datagram from the sandbox, or drops it. No name is looked up, so it never waits.
    pub(super) async fn take(&mut self, router: &Arc<Router>, ends: Ends, payload: &[u8]) {
        if router.names().at(ends.to.ip()).is_some() {
            return;
        }
        if !self.0.contains_key(&ends) {
            let Ok(flow) = Flow::open(router.clone(), ends).await else { return };
            if self.0.len() == MAX_FLOWS {
                let stalest = self.0.iter().min_by_key(|(_, flow)| flow.last_sent).map(|(ends, _)| *ends);
                self.0.retain(|ends, _| Some(*ends) != stalest);
            }
            self.0.insert(ends, flow);
        }
        if let Some(flow) = self.0.get_mut(&ends) {
            flow.last_sent = Instant::now();
            // tokio would not send until it has seen that a new socket is writable.
            let _ = rustix::net::send(&flow.socket, payload, SendFlags::empty());
        }
    }
}

impl Flow {
    async fn open(router: Arc<Router>, ends: Ends) -> Result<Self> {
        let server = router.real_addresses(ends.to).await?[0];
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = Arc::new(UdpSocket::bind((any, 0)).await?);
        socket.connect(server).await?;
        let replies = socket.clone();
        let replies = tokio::spawn(async move {
            // A server that never pauses must not starve the supervisor's other work.
            while cooperative(replies.readable()).await.is_ok() {
                let mut payload = Vec::with_capacity(MAX_PACKET_LEN);
                if replies.try_recv_buf(&mut payload).is_ok() {
                    router.deliver(&datagram(ends, &payload));
                }
            }
        });
        Ok(Self { socket, last_sent: Instant::now(), _replies: AbortOnDropHandle::new(replies) })
    }
}
