//! What a sandbox can reach, beyond its own loopback: the proxy if it has rules, and the router if its
//! network is open. With neither, nothing here costs anything.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use sandmount_agent::Incoming;
use sandmount_linux::tun;
use sandmount_spec::{Context, Error, ErrorKind, HostRule, Name, Network, Result, SandboxSpec};
use tokio_util::task::AbortOnDropHandle;

use super::control::Control;
use crate::Check;
use crate::egress::{Egress, HOST_NAME, router};

/// The option that holds every program to the rules at the router, in place of the proxy.
pub const ROUTED: &str = "routed";
const PROXY_PORT: u16 = 3128;
/// Its name in `/etc`.
const NODE_PRELOAD: &str = "sandmount-proxy.cjs";

pub(crate) struct Gateway {
    egress: Arc<Egress>,
    has_proxy: bool,
    pub(crate) is_open: bool,
    /// It holds the device, and so the network namespace.
    router: Option<AbortOnDropHandle<io::Result<()>>>,
}

impl Gateway {
    pub(crate) fn new(spec: &SandboxSpec) -> Self {
        let network = spec.network.unwrap_or_default();
        let is_routed = super::flag(spec, ROUTED).unwrap_or(false);
        Self {
            egress: Arc::new(Egress::new(network, &spec.allow_hosts)),
            has_proxy: !spec.allow_hosts.is_empty() && !is_routed,
            is_open: network == Network::Open || is_routed,
            router: None,
        }
    }

    pub(crate) fn proxy_port(&self) -> Option<u16> {
        self.has_proxy.then_some(PROXY_PORT)
    }

    /// The image's variables, then the proxy's, then the user's.
    pub(super) fn environment(
        &self,
        image: &[(String, String)],
        user: &BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let proxy = self.proxy_port().into_iter().flat_map(|port| self.egress.environment(port));
        let mut env: BTreeMap<_, _> = image.iter().cloned().chain(proxy).chain(user.clone()).collect();
        if self.has_proxy {
            let options = env.entry("NODE_OPTIONS".into()).or_default();
            *options = format!("--require /etc/{NODE_PRELOAD} {options}").trim_end().into();
        }
        env
    }

    /// Files for the sandbox's `/etc`.
    pub(super) fn files(&self, hostname: &Name) -> Vec<(String, String)> {
        let mut hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {hostname}\n");
        let mut resolv_conf = String::new();
        if self.is_open {
            hosts += &format!("{} {HOST_NAME}\n", router::HOST);
            resolv_conf = router::resolv_conf();
        }
        let files = [("hosts", hosts), ("hostname", format!("{hostname}\n")), ("resolv.conf", resolv_conf)];
        let preload = self.has_proxy.then(|| (NODE_PRELOAD, include_str!("node_proxy.cjs").into()));
        files.into_iter().chain(preload).map(|(name, text)| (name.into(), text)).collect()
    }

    /// Takes over what pid 1 got from [`open`], which it sends right after its reply.
    pub(crate) fn route(&mut self, control: &Control) -> Result<()> {
        if self.is_open {
            let (device, listener) = (control.receive_descriptor()?, control.receive_descriptor()?);
            let routing = router::route(self.egress.clone(), device, listener);
            self.router = Some(AbortOnDropHandle::new(tokio::spawn(routing)));
        }
        Ok(())
    }

    /// Serves the connections that the agent passes out. Without a proxy, they are dropped.
    pub(crate) fn serve(&self, mut connections: Incoming) {
        let Some(egress) = self.has_proxy.then(|| self.egress.clone()) else { return };
        tokio::spawn(async move {
            while let Some(connection) = connections.recv().await {
                let egress = egress.clone();
                tokio::spawn(async move { egress.serve(connection.into_bytes()).await });
            }
        });
    }

    pub(crate) fn refused_hosts(&self) -> Vec<String> {
        self.egress.refused()
    }

    pub(super) fn replace_rules(&self, network: Network, rules: &[HostRule]) -> Result<()> {
        if !self.is_open {
            let message = "the sandbox was started with no network device, so its rules cannot be changed";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.egress.replace_rules(network, rules);
        Ok(())
    }
}

/// In pid 1: gives the sandbox a way out, and returns the device and the listener that serve it.
pub(super) fn open() -> Result<Vec<OwnedFd>> {
    let driver = open_driver().context("cannot open the network")?;
    let set_up = || {
        let device = tun::Device::create(&driver)?;
        device.route_from(router::SANDBOX_V4)?;
        // The kernel may have no IPv6, and then neither has the host.
        let _ = device.route_from(router::SANDBOX_V6);
        router::listen()
    };
    let listener = set_up().context("cannot set up the sandbox's network device")?;
    Ok(vec![driver, listener])
}

pub(super) fn check() -> Check {
    Check::new("open network", false, open_driver().map(|_| "/dev/net/tun can be opened".to_owned()))
}

fn open_driver() -> Result<OwnedFd> {
    tun::open().map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "run `sudo chmod 666 /dev/net/tun`, the usual default",
            _ => "run `sudo modprobe tun`, or in a container add `--device /dev/net/tun`",
        };
        let error = Error::new(ErrorKind::Unsupported, "cannot open /dev/net/tun").with_cause(error);
        error.with_hint(format!("{fix}; --allow-host works without it"))
    })
}
