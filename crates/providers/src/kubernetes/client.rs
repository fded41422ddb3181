//! Finds the API server and the keys to it: in the kubeconfig, or else in the pod's own service account.

use std::env;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::ErrInto;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Config;
use kube::client::{Body, ClientBuilder, ConfigExt};
use kube::config::KubeConfigOptions;
use sandmount_spec::{Error, Result};
use tower_service::Service;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Also returns whether this process is in the cluster.
pub(super) async fn new(context: Option<String>) -> Result<(kube::Client, bool)> {
    let has_kubeconfig = env::var_os("KUBECONFIG").is_some_and(|paths| !paths.is_empty())
        || env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    let is_in_cluster = !has_kubeconfig && env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    let unusable = |what: &str| Error::invalid(format!("cannot use {what}"));
    let config = if is_in_cluster {
        Config::incluster().map_err(|error| unusable("the pod's service account").with_cause(error))?
    } else {
        let options = KubeConfigOptions { context, ..Default::default() };
        // The parser's own message may quote the file, which holds keys.
        Config::from_kubeconfig(&options).await.map_err(|error| {
            let reason = match error {
                kube::config::KubeconfigError::Parse(_) => "it is not valid".to_owned(),
                error => error.to_string(),
            };
            unusable("the kubeconfig").with_cause(reason).with_hint("check that `kubectl get pods` works")
        })?
    };
    let client = stack(&config).map_err(|error| unusable("the cluster's keys").with_cause(error))?;
    Ok((client, is_in_cluster))
}

/// The library's own stack leaves Nagle's algorithm on, which holds up every command in a tunnel.
fn stack(config: &Config) -> kube::Result<kube::Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(config.rustls_https_connector_with_connector(tcp)?);
    let builder = ClientBuilder::new(BoxedErrors(http), &config.default_namespace)
        .with_layer(&config.extra_headers_layer()?)
        .with_layer(&config.base_uri_layer());
    Ok(match config.auth_layer()? {
        Some(auth) => builder.with_layer(&auth).build(),
        None => builder.build(),
    })
}

/// The layer that authenticates wants this of the service below it.
#[derive(Clone)]
struct BoxedErrors<S>(S);

type BoxError = Box<dyn std::error::Error + Send + Sync>;

impl<R, S: Service<R, Error: Into<BoxError>>> Service<R> for BoxedErrors<S> {
    type Response = S::Response;
    type Error = BoxError;
    type Future = ErrInto<S::Future, BoxError>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: R) -> Self::Future {
        self.0.call(request).err_into()
    }
}
