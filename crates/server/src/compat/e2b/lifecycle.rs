//! Timeouts, pausing, resuming and killing. Each is one change to the sandbox's term.

use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use sandmount::internal::{Outcome, TermChange};
use sandmount::{Error, ErrorKind, Result, Sandbox};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::refuse_others;
use super::view::View;
use crate::web::{Answer, App, Done, Failure, Json, Target};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn timeout(seconds: Option<u32>) -> Result<Duration> {
    Ok(positive("timeout", seconds)?.unwrap_or(DEFAULT_TIMEOUT))
}

pub(super) fn retention(seconds: Option<u32>) -> Result<Option<Duration>> {
    positive("pausedRetentionSeconds", seconds)
}

fn positive(field: &str, seconds: Option<u32>) -> Result<Option<Duration>> {
    if seconds == Some(0) {
        return Err(Error::invalid(format!("`{field}` must be at least one second")));
    }
    Ok(seconds.map(|seconds| Duration::from_secs(seconds.into())))
}

#[derive(Deserialize)]
pub(super) struct ConnectRequest {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

pub(super) async fn connect(
    State(server): App,
    Target(sandbox): Target,
    Json(request): Json<ConnectRequest>,
) -> Answer<(StatusCode, Json<Value>)> {
    refuse_others(&request.others, &[])?;
    let length = timeout(request.timeout)?;
    if request.memory == Some(false) && sandbox.term().await?.1.is_paused() {
        sandbox.hibernate().await?;
    }
    let was_paused = sandbox.change_term(TermChange::Resume(length)).await?;
    // Entering lets the timeouts of its commands run again.
    sandbox.enter(None).await?;
    let status = if was_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(View::of(&sandbox).await?.connection(&server))))
}

#[derive(Deserialize)]
pub(super) struct TimeoutRequest {
    timeout: u32,
}

pub(super) async fn set_timeout(
    Target(sandbox): Target,
    Json(request): Json<TimeoutRequest>,
) -> Answer<Done> {
    sandbox.change_term(TermChange::EndIn(Duration::from_secs(request.timeout.into()))).await?;
    Ok(Done)
}

#[derive(Deserialize)]
pub(super) struct PauseRequest {
    memory: Option<bool>,
}

pub(super) async fn pause(Target(sandbox): Target, Json(request): Json<PauseRequest>) -> Answer<Done> {
    let outcome = Outcome::Pause { keeps_processes: request.memory != Some(false) };
    end(&sandbox, outcome).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RetentionRequest {
    paused_retention_seconds: Option<u32>,
}

pub(super) async fn retain(Target(sandbox): Target, Json(request): Json<RetentionRequest>) -> Answer<Done> {
    sandbox.change_term(TermChange::Retain(retention(request.paused_retention_seconds)?)).await?;
    Ok(Done)
}

pub(super) async fn kill(Target(sandbox): Target) -> Answer<Done> {
    end(&sandbox, Outcome::Remove).await
}

/// The SDKs take a 404 or a 409 to mean that it had ended already, and a retry would get one of those. So
/// writes that could not be sent need a status that they neither retry nor excuse.
async fn end(sandbox: &Sandbox, outcome: Outcome) -> Answer<Done> {
    let ended = sandbox.change_term(TermChange::End(outcome)).await;
    ended.map(|_| Done).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotReady | ErrorKind::Internal => error.into(),
        _ => Failure::with_status(error, StatusCode::UNPROCESSABLE_ENTITY),
    })
}
