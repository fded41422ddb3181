//! E2B's API, as its Python and JavaScript SDKs use it.
//!
//! The server remembers nothing. A sandbox's timeout is its term, its metadata are its labels, its commands
//! and watchers are held by its agent, and every token is derived from the API key.

mod create;
mod envd;
mod lifecycle;
mod listing;
mod network;
mod ports;
mod tokens;
mod traffic;
mod view;
mod volumes;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{any, get, post, put};
use sandmount::{Error, ErrorKind};
use serde_json::{Map, Value, json};

pub(crate) use self::traffic::Traffic;
use super::is_set;
use crate::server::Server;
use crate::web::Failure;

/// The SDKs switch their features on by it.
const ENVD_VERSION: &str = "0.6.13";
const VOLUME_CONTENTS: &str = "/volumecontent/";

/// Parts of the API that are refused by name. A 404 would read as a missing sandbox.
const UNSUPPORTED: [(&str, &str); 9] = [
    ("/sandboxes/{name}/fork", "forks"),
    ("/sandboxes/{name}/snapshots", "snapshots"),
    ("/sandboxes/{name}/logs", "logs"),
    ("/snapshots", "snapshots"),
    ("/secrets", "secrets"),
    ("/secrets/{*rest}", "secrets"),
    ("/templates/{*rest}", "template builds"),
    ("/v2/templates/{*rest}", "template builds"),
    ("/v3/templates", "template builds"),
];

pub(super) fn add(router: Router<Arc<Server>>) -> Router<Arc<Server>> {
    let router = router
        .route("/sandboxes", post(create::create).get(listing::running))
        .route("/v2/sandboxes", post(create::create).get(listing::page))
        .route("/sandboxes/{name}", get(view::describe).delete(lifecycle::kill))
        .route("/sandboxes/{name}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{name}/connect", post(lifecycle::connect))
        .route("/sandboxes/{name}/resume", post(lifecycle::connect))
        .route("/sandboxes/{name}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{name}/pause", post(lifecycle::pause))
        .route("/sandboxes/{name}/paused-retention", put(lifecycle::retain))
        .route("/sandboxes/{name}/network", put(network::replace))
        .route("/sandboxes/{name}/metrics", get(view::metrics))
        .route("/volumes", post(volumes::create).get(volumes::list))
        .route("/volumes/{volume}", get(volumes::describe).delete(volumes::remove))
        .route("/volumecontent/{volume}/file", get(volumes::read).put(volumes::write))
        .route("/volumecontent/{volume}/dir", get(volumes::list_folder).post(volumes::make_folder))
        .route(
            "/volumecontent/{volume}/path",
            get(volumes::stat).patch(volumes::change).delete(volumes::delete),
        );
    UNSUPPORTED.into_iter().fold(router, |router, (path, what)| {
        router.route(
            path,
            any(async move || Failure::with_status(unsupported(what), StatusCode::NOT_IMPLEMENTED)),
        )
    })
}

pub(super) fn has_route(path: &str) -> bool {
    const FIRST_PARTS: [&str; 6] =
        ["sandboxes", "volumes", "volumecontent", "snapshots", "secrets", "templates"];
    let first = path.split('/').skip(1).find(|part| !matches!(*part, "v2" | "v3"));
    first.is_some_and(|first| FIRST_PARTS.contains(&first))
}

/// Whether the route takes a volume's token in place of the API key, and checks that itself.
pub(super) fn checks_its_own_token(route: &str) -> bool {
    route.starts_with(VOLUME_CONTENTS)
}

pub(super) fn error_body(failure: &Failure) -> Value {
    json!({ "code": failure.status.as_u16(), "message": super::sentence(failure) })
}

fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("sandmount does not support E2B's {what}"))
}

/// Refuses the fields of a request that ask for something that we lack.
fn refuse_others(others: &Map<String, Value>, harmless: &[&str]) -> sandmount::Result<()> {
    match others.iter().find(|(name, value)| is_set(value) && !harmless.contains(&name.as_str())) {
        Some((name, _)) => Err(unsupported(&format!("`{name:.40}`"))),
        None => Ok(()),
    }
}
