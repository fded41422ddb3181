//! Other products' protocols, for their unmodified clients. They pass the same key check and the same policy.

mod e2b;
mod microsandbox;
mod opencomputer;

use std::sync::Arc;

use axum::Router;
use axum::routing::post;
use serde_json::Value;

pub(crate) use self::e2b::Traffic;
use crate::server::Server;
use crate::web::Failure;

pub(crate) fn add_routes(router: Router<Arc<Server>>) -> Router<Arc<Server>> {
    e2b::add(opencomputer::add(router)).route(microsandbox::ROUTE, post(microsandbox::answer))
}

/// Whether a route takes a token in place of the API key, and checks that itself.
pub(crate) fn checks_its_own_token(route: &str) -> bool {
    e2b::checks_its_own_token(route)
}

/// An error in the form of the protocol that `path` belongs to, if that is not our own.
pub(crate) fn error_body(path: &str, failure: &Failure) -> Option<Value> {
    match path {
        microsandbox::ROUTE => Some(microsandbox::error_body(failure)),
        _ if e2b::has_route(path) => Some(e2b::error_body(failure)),
        _ => path.starts_with("/api/").then(|| opencomputer::error_body(failure)),
    }
}

/// Whether the value of a field that we lack asks for anything.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// These clients show only a message, so the hint joins it.
fn sentence(failure: &Failure) -> String {
    let error = &failure.error;
    error.hint().map_or_else(|| format!("{error:#}"), |hint| format!("{error:#} (hint: {hint})"))
}
