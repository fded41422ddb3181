//! HTTP to other machines: TLS, the host's own proxy, and deadlines.

use std::error::Error as StdError;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use hyper::header::{HeaderValue, USER_AGENT};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connect, HttpConnector};
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use sandmount_spec::{Error, ErrorKind, Result};
use tokio::time::timeout;

use crate::images::{Judged, is_loopback};

/// A stream may be silent for hours, so only the kernel can tell that its connection has died.
const PROBE_AFTER: Duration = Duration::from_secs(30);

type Pool<C> = Client<HttpsConnector<C>, Full<Bytes>>;

pub(crate) struct Https {
    tls: Arc<ClientConfig>,
    direct: Pool<HttpConnector>,
    proxies: Matcher,
    proxied: OnceLock<Pool<Tunnel<HttpConnector>>>,
}

impl Https {
    /// Blocks while it reads the trusted certificates.
    pub(crate) fn new() -> Result<Self> {
        let mut trusted = RootCertStore::empty();
        trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::trusting(trusted)
    }

    /// For servers that have no TLS.
    pub(crate) fn plain() -> Result<Self> {
        Self::trusting(RootCertStore::empty())
    }

    fn trusting(trusted: RootCertStore) -> Result<Self> {
        #[allow(deprecated, reason = "ring builds in a fraction of the time that the alternative takes")]
        let ring = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(ring).with_safe_default_protocol_versions();
        let tls =
            tls.map_err(|error| Error::new(ErrorKind::Internal, "cannot set up TLS").with_cause(error))?;
        let tls = Arc::new(tls.with_root_certificates(trusted).with_no_client_auth());
        let direct = pool((tuned(HttpConnector::new()), tls.clone()).into());
        Ok(Self { tls, direct, proxies: Matcher::from_env(), proxied: OnceLock::new() })
    }

    /// Unless a proxy looks the server up, `judged` has the only addresses to try.
    pub(crate) fn send(&self, mut request: Request<Full<Bytes>>, judged: Option<Judged>) -> ResponseFuture {
        let agent = concat!("sandmount/", env!("CARGO_PKG_VERSION"));
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(agent));
        let uri = request.uri();
        let is_local = uri.authority().is_some_and(|server| is_loopback(server.as_str()));
        let proxy = self.proxies.intercept(uri).filter(|_| uri.scheme_str() == Some("https") && !is_local);
        match (proxy, judged) {
            (Some(proxy), _) => {
                let through_proxy = || {
                    let tunnel = Tunnel::new(proxy.uri().clone(), tuned(HttpConnector::new()));
                    let tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                    pool((tunnel, self.tls.clone()).into())
                };
                self.proxied.get_or_init(through_proxy).request(request)
            }
            (None, Some(judged)) => {
                let tcp = tuned(HttpConnector::new_with_resolver(judged));
                pool(HttpsConnector::from((tcp, self.tls.clone()))).request(request)
            }
            (None, None) => self.direct.request(request),
        }
    }
}

fn pool<C>(connector: HttpsConnector<C>) -> Pool<C>
where
    HttpsConnector<C>: Connect + Clone,
{
    Client::builder(TokioExecutor::new()).build(connector)
}

fn tuned<R>(mut tcp: HttpConnector<R>) -> HttpConnector<R> {
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(PROBE_AFTER));
    tcp.set_keepalive_interval(Some(PROBE_AFTER / 3));
    tcp
}

/// Gives up on a server that stays silent for `patience`.
pub(crate) async fn patiently<T, E: StdError>(
    patience: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let silent = |_| Error::new(ErrorKind::Timeout, format!("no answer for {} seconds", patience.as_secs()));
    timeout(patience, work).await.map_err(silent)?.map_err(|error| {
        // The outer causes only name the library's own layers.
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        let failure = Error::new(ErrorKind::Unavailable, "the connection failed");
        failure.with_cause(root.map_or_else(|| error.to_string(), ToString::to_string))
    })
}

/// Says which server could not be reached. `hint` is for any cause but its certificate.
pub(crate) fn unreachable(server: &str, error: Error, hint: &str) -> Error {
    let untrusted = error.causes().any(|cause| cause.to_string().contains("invalid peer certificate"));
    let hint = if untrusted { "to trust a private authority, name it in SSL_CERT_FILE" } else { hint };
    error.context(format!("cannot reach {server}")).with_hint(hint)
}
