//! Requests that are for a sandbox rather than about one: to E2B's `envd`, or to a port of the workload's.
//!
//! They are told from others before routing, since a workload's paths can be any, and they take the
//! sandbox's own tokens.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::response::Response;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use sandmount::internal::{Guest, TermChange};
use sandmount::{Error, ErrorKind, Name, Result};

use super::create::USER;
use super::view::View;
use super::{envd, ports, tokens};
use crate::server::Server;
use crate::web::{Answer, Failure, Json};

pub(super) const ID_HEADER: &str = "e2b-sandbox-id";
pub(super) const PORT_HEADER: &str = "e2b-sandbox-port";
const ENVD_PORT: u16 = 49983;

pub(crate) struct Traffic {
    /// A signed URL may name none.
    address: Option<Result<(Name, u16)>>,
}

impl Traffic {
    pub(crate) fn of(request: &Request) -> Option<Self> {
        let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let by_host = || {
            let (port, id) = text(HOST.as_str())?.split(['.', ':']).next()?.split_once('-')?;
            (tokens::is_sandbox_id(id) && port.parse::<u16>().is_ok()).then_some((id, Some(port)))
        };
        // A host name wins, so that no header takes a request from the origin that it was sent to.
        let address = by_host().or_else(|| Some((text(ID_HEADER)?, text(PORT_HEADER)))).map(|(id, port)| {
            let port =
                port.map_or(Ok(ENVD_PORT), str::parse).map_err(|_| Error::invalid("that is not a port"))?;
            Ok((id.to_ascii_lowercase().try_into()?, port))
        });
        (address.is_some() || request.uri().path() == envd::FILES).then_some(Self { address })
    }

    /// What logs and metrics call it. The rest of a path may be anything.
    pub(crate) fn route(&self, request: &Request) -> &'static str {
        match self.address {
            Some(Ok((_, port))) if port != ENVD_PORT => "sandbox port",
            _ => envd::route(request.uri().path()),
        }
    }

    pub(crate) fn sandbox(&self) -> Option<Name> {
        Some(self.address.as_ref()?.as_ref().ok()?.0.clone())
    }

    /// It is boxed so that other requests do not carry its size.
    pub(crate) fn answer(self, server: &Arc<Server>, request: Request) -> BoxFuture<'_, Response> {
        let answer = async move {
            match self.address.transpose()? {
                Some((sandbox, port)) if port != ENVD_PORT => {
                    ports::forward(server, &sandbox, port, request).await
                }
                address => envd::answer(server, address.map(|(sandbox, _)| sandbox), request).await,
            }
        };
        answer.unwrap_or_else(|failure| failure.with_body(Json(super::error_body(&failure)))).boxed()
    }
}

/// The SDKs know a sandbox that is not running by this status and these words.
pub(super) fn not_found(reason: &str) -> Failure {
    let error = Error::new(ErrorKind::Unavailable, format!("the sandbox was not found: {reason}"));
    Failure::with_status(error, StatusCode::BAD_GATEWAY)
}

pub(super) fn ended() -> Failure {
    not_found("it was killed, or it timed out")
}

/// Enters a running sandbox as a user, and first resumes one that traffic may resume.
pub(super) async fn enter(server: &Server, name: &Name, user: Option<&str>) -> Answer<Guest> {
    let find = async {
        let sandbox = server.client.get(name.as_str())?;
        let found = match sandbox.enter(user).await {
            Err(error) if error.kind() == ErrorKind::NotReady => {
                let length = View::of(&sandbox).await?.notes.resumes_for.ok_or(error)?;
                sandbox.change_term(TermChange::Resume(length)).await?;
                sandbox.enter(user).await?
            }
            found => found?,
        };
        // To an E2B program this name means the default user, whatever the image calls it.
        if found.is_none() && user == Some(USER) { sandbox.enter(None).await } else { Ok(found) }
    };
    match find.await {
        Ok(Some(guest)) => Ok(guest),
        Ok(None) => {
            Err(tokens::refusal(&format!("the sandbox has no user named `{:.80}`", user.unwrap_or(USER))))
        }
        Err(error) if error.kind() == ErrorKind::NotReady => Err(not_found("it is paused")),
        Err(error) => Err(explain(server, name, error.into()).await),
    }
}

/// A call fails in many ways as its sandbox ends, and the SDKs are to hear only of that.
pub(super) async fn explain(server: &Server, name: &Name, failure: Failure) -> Failure {
    if !matches!(failure.error.kind(), ErrorKind::NotFound | ErrorKind::NotReady | ErrorKind::Unavailable) {
        return failure;
    }
    match async { server.client.get(name.as_str())?.term().await }.await {
        Err(error) if error.kind() == ErrorKind::NotFound => ended(),
        Ok((_, term)) if term.is_paused() => not_found("it is paused"),
        _ => failure,
    }
}
