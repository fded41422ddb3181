//! The open network: the sandbox's IP packets, turned into the supervisor's own sockets.
//!
//! No packet is passed on to the host. Each TCP connection and UDP flow is judged like a request to the
//! proxy, and then made anew. Everything else, ICMP included, is dropped.

mod names;
mod packet;
mod tcp;
mod udp;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sandmount_spec::{Host, Network, Result};
use tokio::net::TcpListener;
use tokio::net::unix::pipe::Receiver;
use tokio::task::coop::cooperative;

use super::{Egress, HOST_NAME};
use names::Names;
use packet::Packet;
pub(crate) use tcp::listen;

/// The sandbox's own addresses. These and the next come from ranges that no real network should use.
pub(crate) const SANDBOX_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 0, 2));
pub(crate) const SANDBOX_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd53, 0x6d6e, 0x7400, 0, 0, 0, 0, 2));
/// Stands for the host's loopback.
pub(crate) const HOST: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 19, 0, 1));
/// Stand for the host's name servers, of which a resolver uses three at most.
const NAME_SERVERS: [Ipv4Addr; 3] =
    [Ipv4Addr::new(198, 19, 0, 53), Ipv4Addr::new(198, 19, 0, 54), Ipv4Addr::new(198, 19, 0, 55)];
const DNS_PORT: u16 = 53;
const MAX_PACKET_LEN: usize = 1 << 16;

/// The two ends of a flow, as the sandbox sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Ends {
    from: SocketAddr,
    to: SocketAddr,
}

/// What every flow needs: the rules, and the way back into the sandbox.
struct Router {
    egress: Arc<Egress>,
    /// It polls like a pipe, and each read or write is one packet.
    device: Receiver,
    names: Mutex<Names>,
}

/// Routes until the device fails, as it does when the sandbox ends. `listener` is from [`listen`].
pub(crate) async fn route(egress: Arc<Egress>, device: OwnedFd, listener: OwnedFd) -> io::Result<()> {
    let device = Receiver::from_owned_fd_unchecked(device)?;
    let router = Arc::new(Router { egress, device, names: Mutex::default() });
    let listener = TcpListener::from_std(listener.into())?;
    let (mut connections, mut flows) = (tcp::Connections::default(), udp::Flows::default());
    let mut buffer = vec![0; MAX_PACKET_LEN];
    loop {
        tokio::select! {
            ready = cooperative(router.device.readable()) => {
                let bytes = match ready.and_then(|()| router.device.try_read(&mut buffer)) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    length => &mut buffer[..length?],
                };
                match packet::parse(bytes) {
                    Some((ends, _)) if ![SANDBOX_V4, SANDBOX_V6].contains(&ends.from.ip()) => {}
                    Some((ends, Packet::Tcp(segment))) => connections.take(&router, ends, segment, bytes),
                    Some((ends, Packet::Udp(query))) if router.answers_itself(ends.to) => {
                        let answer = router.names().answer(&bytes[query]);
                        answer.inspect(|answer| router.deliver(&packet::datagram(ends, answer)));
                    }
                    Some((ends, Packet::Udp(payload))) => flows.take(&router, ends, &bytes[payload]).await,
                    None => {}
                }
            }
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => connections.accept(stream, peer),
                // Out of descriptors or memory, for now.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            },
        }
    }
}

impl Router {
    /// A packet that the sandbox cannot take is lost, as on any network.
    fn deliver(&self, packet: &[u8]) {
        let _ = rustix::io::write(&self.device, packet);
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unless the network is open, no query may leave the sandbox.
    fn answers_itself(&self, to: SocketAddr) -> bool {
        name_server_slot(to).is_some() && self.egress.policy().network != Network::Open
    }

    /// The real addresses for one that the sandbox used, if the rules allow it.
    async fn real_addresses(&self, to: SocketAddr) -> Result<Vec<SocketAddr>> {
        // The host's file is read each time, since a laptop changes networks.
        let slot = name_server_slot(to).filter(|_| !self.answers_itself(to));
        if let Some(server) = slot.and_then(|slot| name_servers(&host_resolv_conf()).get(slot).copied()) {
            return Ok(vec![(server, DNS_PORT).into()]);
        }
        let host = match to.ip().to_canonical() {
            HOST => Host::Name(HOST_NAME.into()),
            address => self.names().at(address).unwrap_or(Host::Address(address)),
        };
        self.egress.open_addresses(&host, to.port()).await
    }
}

fn name_server_slot(to: SocketAddr) -> Option<usize> {
    NAME_SERVERS.iter().position(|server| to == (*server, DNS_PORT).into())
}

/// The sandbox's `/etc/resolv.conf`.
pub(crate) fn resolv_conf() -> String {
    translate_resolv_conf(&host_resolv_conf())
}

fn host_resolv_conf() -> String {
    std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default()
}

fn translate_resolv_conf(host: &str) -> String {
    let servers = NAME_SERVERS.iter().zip(name_servers(host)).map(|(ours, _)| format!("nameserver {ours}\n"));
    let is_kept =
        |line: &&str| matches!(line.split_whitespace().next(), Some("search" | "domain" | "options"));
    servers.chain(host.lines().filter(is_kept).map(|line| format!("{line}\n"))).collect()
}

fn name_servers(resolv_conf: &str) -> Vec<IpAddr> {
    let address = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let listed: Vec<_> = resolv_conf.lines().filter_map(address).collect();
    // This is what a resolver does when none is listed.
    if listed.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { listed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_the_hosts_name_servers_has_a_stand_in() {
        let host =
            "# nameserver 192.0.2.1\nnameserver 127.0.0.53\nnameserver\t2001:db8::1 # x\nsearch a.example\n";
        let expected = "nameserver 198.19.0.53\nnameserver 198.19.0.54\nsearch a.example\n";
        assert_eq!(translate_resolv_conf(host), expected);
        assert_eq!(translate_resolv_conf(""), "nameserver 198.19.0.53\n");
    }
}
