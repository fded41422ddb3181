//! Keeps a pull that is made for someone else within their reach.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::vec;

use hyper::Uri;
use hyper_util::client::legacy::connect::dns;
use sandmount_spec::{Error, ErrorKind, Host, Reach, Result};
use tokio::net::lookup_host;

use crate::egress::own_addresses;

/// A server's addresses that are within reach. As a resolver it gives these, so the name is not looked up twice.
#[derive(Clone)]
pub(crate) struct Judged(Vec<SocketAddr>);

impl Judged {
    /// It is empty if the name cannot be looked up, which only a proxy can still make something of.
    pub(super) async fn look_up(uri: &Uri, reach: &Reach) -> Result<Self> {
        let host: Host = uri.host().unwrap_or_default().parse()?;
        let port = uri.port_u16().unwrap_or(if uri.scheme_str() == Some("https") { 443 } else { 80 });
        let mut found: Vec<_> = match &host {
            Host::Address(address) => vec![SocketAddr::new(*address, port)],
            Host::Name(name) => lookup_host((&**name, port)).await.into_iter().flatten().collect(),
        };
        let (own, mut refusal) = (own_addresses()?, None);
        found.retain(|to| reach.judge(&host, *to, &own).map_err(|closed| refusal = Some(closed)).is_ok());
        match refusal.filter(|_| found.is_empty()) {
            None => Ok(Self(found)),
            Some(closed) => Err(Error::new(
                ErrorKind::Permission,
                format!("this pull may not reach {host}:{port}, which is {closed}"),
            )
            .with_hint(format!("whoever runs the server can allow it with --allow-endpoint {host}:{port}"))),
        }
    }
}

impl tower_service::Service<dns::Name> for Judged {
    type Response = vec::IntoIter<SocketAddr>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: dns::Name) -> Self::Future {
        ready(Ok(self.0.clone().into_iter()))
    }
}
