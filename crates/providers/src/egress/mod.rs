//! The only way out of a sandbox: the supervisor makes each connection on its behalf.
//!
//! A name is looked up once, and the connection goes to the very address that was judged.

mod policy;
mod proxy;
pub(crate) mod router;

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::future::select_ok;
use sandmount_spec::{Context, Error, ErrorKind, Host, HostRule, Network, Result};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};

pub use policy::HOST_NAME;
use policy::{LOOPBACK, Policy, means_loopback};

/// Each direction of a connection has one.
const BUFFER: usize = 64 << 10;
/// How many of the latest refused hosts are remembered.
const MAX_REFUSED: usize = 100;
/// How many of a name's addresses are tried.
const MAX_ADDRESSES: usize = 8;
/// An address's head start over the next one, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// One sandbox's rules, and what they have refused.
pub(crate) struct Egress {
    policy: Mutex<Arc<Policy>>,
    refused: Mutex<VecDeque<String>>,
}

impl Egress {
    pub(crate) fn new(network: Network, rules: &[HostRule]) -> Self {
        let policy = Arc::new(Policy { network, rules: rules.to_vec() });
        Self { policy: Mutex::new(policy), refused: Mutex::default() }
    }

    /// Connections that are open go on.
    pub(crate) fn replace_rules(&self, network: Network, rules: &[HostRule]) {
        let policy = Arc::new(Policy { network, rules: rules.to_vec() });
        *self.policy.lock().unwrap_or_else(PoisonError::into_inner) = policy;
    }

    fn policy(&self) -> Arc<Policy> {
        self.policy.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The latest destinations that were refused, as `HOST:PORT`, oldest first and each once.
    pub(crate) fn refused(&self) -> Vec<String> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    /// The variables that send programs to a proxy on this port of the sandbox's loopback.
    pub(crate) fn environment(&self, proxy_port: u16) -> Vec<(String, String)> {
        let proxy = format!("http://127.0.0.1:{proxy_port}");
        let direct = self.policy().kept_inside().collect::<Vec<_>>().join(",");
        [("http_proxy", &proxy), ("https_proxy", &proxy), ("no_proxy", &direct)]
            .into_iter()
            .flat_map(|(name, value)| [(name.into(), value.clone()), (name.to_uppercase(), value.clone())])
            .chain([("NODE_USE_ENV_PROXY".into(), "1".into())])
            .collect()
    }

    /// Connects if the rules allow it. A refusal has the kind `Permission`.
    async fn connect(&self, host: &Host, port: u16) -> Result<TcpStream> {
        dial(self.open_addresses(host, port).await?).await.map_err(|error| cannot_reach(host, port, error))
    }

    /// The addresses of `host` that the rules leave open: at least one.
    async fn open_addresses(&self, host: &Host, port: u16) -> Result<Vec<SocketAddr>> {
        let policy = self.policy();
        if !policy.allows(host, port) {
            return Err(self.refuse(host, port, "it is not an allowed host", host));
        }
        let found = match host {
            Host::Address(address) => vec![*address],
            Host::Name(_) if means_loopback(host) => LOOPBACK.to_vec(),
            Host::Name(name) => {
                let found = lookup_host((&**name, port)).await;
                found.map_err(|error| cannot_reach(host, port, error))?.map(|address| address.ip()).collect()
            }
        };
        let own = own_addresses()?;
        let verdicts = found.into_iter().map(|address| {
            let address = SocketAddr::new(address.to_canonical(), port);
            (address, policy.judge(address, &own))
        });
        let open = verdicts.clone().filter_map(|(address, verdict)| verdict.ok().map(|()| address));
        let open: Vec<_> = open.take(MAX_ADDRESSES).collect();
        if !open.is_empty() {
            return Ok(open);
        }
        Err(match verdicts.clone().next() {
            Some((address, Err(closed))) => {
                let address = Host::Address(address.ip());
                self.refuse(host, port, &format!("{address} is {closed}"), &address)
            }
            _ => cannot_reach(host, port, io::Error::other("the name has no address")),
        })
    }

    fn refuse(&self, host: &Host, port: u16, reason: &str, to_allow: &Host) -> Error {
        let target = format!("{host}:{port}");
        let message = format!("this sandbox may not reach {target}: {reason}");
        let mut refused = self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        refused.retain(|earlier| *earlier != target);
        if refused.len() == MAX_REFUSED {
            refused.pop_front();
        }
        refused.push_back(target);
        Error::new(ErrorKind::Permission, message)
            .with_hint(format!("whoever starts the sandbox can allow it with --allow-host {to_allow}:{port}"))
    }
}

/// Connects to the first of `addresses` that answers. There must be one at least.
async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempts = addresses.into_iter().zip(0..).map(|(address, turn)| {
        Box::pin(async move {
            if turn > 0 {
                sleep(HEAD_START * turn).await;
            }
            TcpStream::connect(address).await
        })
    });
    let (stream, _) = timeout(CONNECT_TIMEOUT, select_ok(attempts)).await??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Read for every connection, since a host gains addresses while a sandbox runs.
pub(crate) fn own_addresses() -> Result<Vec<IpAddr>> {
    let interfaces = if_addrs::get_if_addrs().context("cannot list the host's addresses")?;
    Ok(interfaces.iter().map(if_addrs::Interface::ip).collect())
}

fn cannot_reach(host: &Host, port: u16, cause: io::Error) -> Error {
    let late = cause.kind() == io::ErrorKind::TimedOut;
    let kind = if late { ErrorKind::Timeout } else { ErrorKind::Unavailable };
    Error::new(kind, format!("cannot reach {host}:{port}")).with_cause(cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_latest_refusals_are_kept() {
        let egress = Egress::new(Network::None, &[]);
        for port in (1..=500).chain([450]) {
            egress.open_addresses(&"a.invalid".parse().unwrap(), port).await.unwrap_err();
        }
        let refused = egress.refused();
        assert_eq!(refused.len(), MAX_REFUSED);
        assert_eq!((&*refused[0], &*refused[99]), ("a.invalid:401", "a.invalid:450"));
    }
}
