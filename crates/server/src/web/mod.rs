//! What every route shares: the key check, errors, bodies, streams, logs, and the OpenAPI description.

mod failure;
mod json;
mod openapi;
mod reply;
mod request;
mod routes;

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use sandmount::{Error, ErrorKind};

pub(crate) use self::failure::{Answer, ErrorInfo, Failure};
pub(crate) use self::json::{
    Amount, MAX_LEN as MAX_JSON_LEN, Scalar, TextOr, Texts, flag, from_bytes, from_query, from_value,
};
pub(crate) use self::openapi::{Describe, Operation};
pub(crate) use self::reply::{Created, Done, Download, Either, Emitter, Events, Json};
pub(crate) use self::request::{App, Params, Query, Target, Upload};
pub(crate) use self::routes::Routes;
use crate::server::Server;
use crate::{api_key, compat, rest};

pub(crate) const HEALTH: &str = "/health";

pub(crate) fn router(server: &Arc<Server>) -> Router {
    let no_route = async || {
        let error = Error::new(ErrorKind::NotFound, "there is no such route");
        Failure::from(error.with_hint("/openapi.json lists them"))
    };
    let wrong_method = async || {
        Failure::with_status(Error::invalid("this route has no such method"), StatusCode::METHOD_NOT_ALLOWED)
    };
    compat::add_routes(rest::routes().into_router())
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(server.clone(), attend))
        .with_state(server.clone())
}

/// Every request passes here, routed or not.
async fn attend(State(server): App, request: Request, next: Next) -> Response {
    let (began, method, uri) = (Instant::now(), request.method().clone(), request.uri().clone());
    let route = request.extensions().get::<MatchedPath>().cloned();
    let request = request.map(|body| request::watch(body, server.stall));
    let route = route.as_ref().map_or("other", MatchedPath::as_str);
    let traffic = compat::Traffic::of(&request);
    let addressee = traffic.as_ref().map(|traffic| (traffic.route(&request), traffic.sandbox()));
    let needs_no_key = uri.path() == HEALTH || compat::checks_its_own_token(route);
    let mut response = match traffic {
        Some(traffic) => traffic.answer(&server, request).await,
        None if needs_no_key || api_key::is_in(request.headers(), &server.key) => next.run(request).await,
        None => Failure::no_key().into_response(),
    };
    let (status, took) = (response.status(), began.elapsed());
    let failure = response.extensions_mut().remove::<Failure>();
    if let (Some(failure), None) = (&failure, &addressee)
        && let Some(body) = compat::error_body(uri.path(), failure)
    {
        *response.body_mut() = body.to_string().into();
    }
    if server.stopping.is_cancelled() && status != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }

    // Paths, queries and messages may hold whatever a caller typed, so only the route is told.
    let (route, addressee) = addressee.unwrap_or((route, None));
    let known = ["GET", "HEAD", "POST", "PUT", "DELETE"];
    let method = known.into_iter().find(|known| method == *known).unwrap_or("other");
    server.metrics.count(method, route, status, took);
    if route != HEALTH {
        let mut parts = route.split('/').zip(uri.path().split('/'));
        let sandbox = parts.find(|(part, _)| *part == "{name}").map(|(_, name)| name);
        let sandbox = sandbox.filter(|name| name.parse::<sandmount::Name>().is_ok());
        let sandbox = sandbox.or(addressee.as_ref().map(sandmount::Name::as_str));
        let (status, ms) = (status.as_u16(), took.as_micros() as f64 / 1000.0);
        match failure.filter(|failure| failure.error.kind() == ErrorKind::Internal) {
            Some(Failure { error, .. }) => {
                tracing::error!(method, route, sandbox, status, ms, error = format!("{error:#}"), "request");
            }
            None => tracing::info!(method, route, sandbox, status, ms, "request"),
        }
    }
    response
}
