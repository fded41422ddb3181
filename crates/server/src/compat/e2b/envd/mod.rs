//! The API of `envd`, the daemon in an E2B sandbox. Here the server answers it, and our agent does the work.

mod connect;
mod filesystem;
mod process;
mod transfer;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use sandmount::internal::Guest;
use sandmount::{Error, Name, Result};

use self::connect::{BASE64, Rpc};
use super::tokens::{self, ACCESS_HEADER};
use super::{traffic, unsupported};
use crate::api_key;
use crate::server::Server;
use crate::web::{Answer, Done, Failure, HEALTH};

pub(super) const FILES: &str = "/files";
const PROCESS: &str = "/process.Process/";
const FILESYSTEM: &str = "/filesystem.Filesystem/";

pub(super) fn route(path: &str) -> &'static str {
    let known = [(FILES, FILES), (PROCESS, PROCESS), (FILESYSTEM, FILESYSTEM), (HEALTH, "sandbox health")];
    known.into_iter().find(|(start, _)| path.starts_with(start)).map_or("other", |(_, route)| route)
}

/// One request's way into its sandbox.
#[derive(Clone)]
struct Visit {
    server: Arc<Server>,
    sandbox: Name,
    guest: Guest,
}

impl Visit {
    async fn begin(server: &Arc<Server>, sandbox: Name, user: Option<&str>) -> Answer<Self> {
        let guest = traffic::enter(server, &sandbox, user.filter(|user| !user.is_empty())).await?;
        Ok(Self { server: server.clone(), sandbox, guest })
    }

    async fn explain(&self, failure: Failure) -> Failure {
        traffic::explain(&self.server, &self.sandbox, failure).await
    }
}

pub(super) async fn answer(
    server: &Arc<Server>,
    sandbox: Option<Name>,
    request: Request,
) -> Answer<Response> {
    let (uri, headers) = (request.uri().clone(), request.headers());
    let has_token = |sandbox: &Name| {
        tokens::is_in(headers, ACCESS_HEADER, &tokens::access(server, sandbox))
            || api_key::is_in(headers, &server.key)
    };
    let admitted = sandbox.clone().filter(has_token);
    if uri.path() == FILES {
        return transfer::answer(server, sandbox, admitted.is_some(), request).await;
    }
    let user = user_of(headers);
    let visit = async { Visit::begin(server, admitted.ok_or_else(no_token)?, user?.as_deref()).await };
    let is_call = request.method() == Method::POST;
    let method = |service: &str| uri.path().strip_prefix(service).filter(|_| is_call);
    match (method(PROCESS), method(FILESYSTEM)) {
        (Some(method), _) => Rpc::serve(visit.await, request, |rpc| process::answer(method, rpc)).await,
        (_, Some(method)) => Rpc::serve(visit.await, request, |rpc| filesystem::answer(method, rpc)).await,
        _ if uri.path() == HEALTH => visit.await.map(|_| Done.into_response()),
        _ => Err(no_such_call()),
    }
}

fn no_token() -> Failure {
    tokens::refusal("the sandbox's access token is missing or wrong")
}

fn no_such_call() -> Failure {
    Failure::with_status(unsupported("call of that name"), StatusCode::NOT_IMPLEMENTED)
}

/// The SDKs name the Unix user as HTTP's basic scheme does, with no password.
fn user_of(headers: &HeaderMap) -> Result<Option<String>> {
    let basic = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, encoded)) = basic.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic")) else {
        return Ok(None);
    };
    let decoded = BASE64.decode(encoded.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let decoded =
        decoded.ok_or_else(|| Error::invalid("the user in `Authorization` is not base64 of UTF-8"))?;
    Ok(decoded.split(':').next().map(str::to_owned))
}
