//! Passes HTTP, WebSockets included, to a port of the workload's: what the SDKs' `get_host` names.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::Response;
use hyper::client::conn::http1;
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use sandmount::{Error, ErrorKind, Name};

use super::tokens::{self, ACCESS_HEADER, TRAFFIC_HEADER};
use super::traffic::{self, ID_HEADER, PORT_HEADER};
use super::view::View;
use crate::api_key;
use crate::capacity::Slot;
use crate::server::Server;
use crate::web::{Answer, Failure};

pub(super) async fn forward(
    server: &Arc<Server>,
    name: &Name,
    port: u16,
    mut request: Request,
) -> Answer<Response> {
    admit(server, name, request.headers()).await?;
    withhold_keys(server, request.headers_mut());
    let guest = traffic::enter(server, name, None).await?;
    let stream = guest.connect(port).await.map_err(|error| match error.kind() {
        ErrorKind::Limit => Failure::of_start(error),
        // The SDKs look for these words.
        _ => bad_gateway(error.context("the sandbox is running, but the port is not open")),
    })?;
    let garbled = |cause| {
        bad_gateway(
            Error::new(ErrorKind::Unavailable, format!("port {port} gave no HTTP reply")).with_cause(cause),
        )
    };
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(garbled)?;
    tokio::spawn(connection.with_upgrades());

    let caller = upgrade::on(&mut request);
    let mut response = sender.send_request(request).await.map_err(garbled)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        // The connection gives up its own place as it stops speaking HTTP.
        let slot = server.capacity.connection()?;
        tokio::spawn(server.stopping.clone().run_until_cancelled_owned(join(
            caller,
            upgrade::on(&mut response),
            slot,
        )));
    }
    Ok(response.map(Body::new))
}

async fn admit(server: &Server, name: &Name, headers: &HeaderMap) -> Answer<()> {
    let is_public = async {
        let sandbox = server.client.get(name.as_str()).ok()?;
        Some(View::of(&sandbox).await.ok()?.is_public(server))
    };
    if tokens::is_in(headers, TRAFFIC_HEADER, &tokens::traffic(server, name))
        || tokens::is_in(headers, ACCESS_HEADER, &tokens::access(server, name))
        || api_key::is_in(headers, &server.key)
        || (server.policy.allows_public_ports() && is_public.await.ok_or_else(traffic::ended)?)
    {
        return Ok(());
    }
    let error = Error::new(ErrorKind::Permission, "the sandbox's traffic access token is missing or wrong");
    Err(error.with_hint(format!("send it as `{TRAFFIC_HEADER}`, or see --allow-public-ports")).into())
}

/// The workload is to learn none of them. A header of its own that has the same name stays.
fn withhold_keys(server: &Server, headers: &mut HeaderMap) {
    for name in [TRAFFIC_HEADER, ACCESS_HEADER, ID_HEADER, PORT_HEADER] {
        headers.remove(name);
    }
    for name in ["authorization", "x-api-key"] {
        let alone = |value| HeaderMap::from_iter([(HeaderName::from_static(name), value)]);
        if headers.get_all(name).iter().any(|value| api_key::is_in(&alone(value.clone()), &server.key)) {
            headers.remove(name);
        }
    }
}

fn bad_gateway(error: Error) -> Failure {
    Failure::with_status(error, StatusCode::BAD_GATEWAY)
}

async fn join(caller: OnUpgrade, workload: OnUpgrade, _slot: Slot) {
    // Whichever end fails, the other is closed, which is all that it can be told.
    if let Ok((caller, workload)) = tokio::try_join!(caller, workload) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(workload)).await;
    }
}
