//! Lists the sandboxes that were created through this API, by their metadata and in pages.

use std::time::{Duration, SystemTime};

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use sandmount::{Error, Name, Result};
use serde::Deserialize;
use serde_json::Value;

use super::view::{Machine, View};
use crate::server::Server;
use crate::web::{Answer, App, Json, Query};

const MAX_PAGE_LEN: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    metadata: Option<String>,
    /// Each may be a list with commas.
    #[serde(default)]
    state: Vec<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<Order>,
    limit: Option<usize>,
    next_token: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// A place in the list, which stays valid as sandboxes come and go.
type Position = (u128, Name);

fn position(view: &View) -> Position {
    let began = view.term.began_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (began.as_nanos(), view.info.name.clone())
}

impl Filter {
    async fn apply(&self, server: &Server) -> Result<Vec<View>> {
        let metadata = pairs(self.metadata.as_deref().unwrap_or_default())?;
        let started_after = self.started_after.as_deref().map(parse_time).transpose()?;
        let states: Vec<_> = self.state.iter().flat_map(|states| states.split(',')).collect();
        if !states.iter().all(|state| matches!(*state, "running" | "paused")) {
            return Err(Error::invalid("a `state` is `running` or `paused`"));
        }
        let is_wanted = |view: &View| {
            metadata.iter().all(|(key, value)| view.info.labels.get(key) == Some(value))
                && (states.is_empty() || states.contains(&view.state()))
                && self.template.as_ref().is_none_or(|template| *template == view.notes.template)
                && started_after.is_none_or(|time| view.term.began_at >= time)
        };
        let mut views: Vec<_> =
            server.client.terms().await?.into_iter().map(View::from).filter(is_wanted).collect();
        views.sort_by_cached_key(position);
        if self.order != Some(Order::Asc) {
            views.reverse();
        }
        Ok(views)
    }
}

/// The older form: those that are running, all at once.
pub(super) async fn running(State(server): App, Query(filter): Query<Filter>) -> Answer<Json<Vec<Value>>> {
    let views = Filter { state: vec!["running".into()], ..filter }.apply(&server).await?;
    Ok(Json(summaries(&server, &views)))
}

pub(super) async fn page(State(server): App, Query(filter): Query<Filter>) -> Answer<Response> {
    let limit = filter.limit.unwrap_or(MAX_PAGE_LEN).clamp(1, MAX_PAGE_LEN);
    let mut views = filter.apply(&server).await?;
    if let Some(token) = &filter.next_token {
        let parse = |(time, name): (&str, &str)| time.parse().ok().zip(name.parse().ok());
        let last: Position = token
            .split_once('-')
            .and_then(parse)
            .ok_or_else(|| Error::invalid("`nextToken` is not one of ours"))?;
        views.retain(|view| {
            if filter.order == Some(Order::Asc) { position(view) > last } else { position(view) < last }
        });
    }
    let next = (views.len() > limit).then(|| position(&views[limit - 1]));
    views.truncate(limit);
    let header = next.map(|(time, name)| [("x-next-token", format!("{time}-{name}"))]);
    Ok((header, Json(summaries(&server, &views))).into_response())
}

fn summaries(server: &Server, views: &[View]) -> Vec<Value> {
    let machine = Machine::of(server);
    views.iter().map(|view| view.summary(&machine)).collect()
}

/// A query within the query. The SDKs escape each of its keys and values once more.
fn pairs(metadata: &str) -> Result<Vec<(String, String)>> {
    let invalid = || Error::invalid("`metadata` is KEY=VALUE, joined by `&` and escaped as in a URL");
    let unescape =
        |text: &str| percent_decode_str(text).decode_utf8().map(String::from).map_err(|_| invalid());
    let decode = |text: &str| unescape(&unescape(&text.replace('+', " "))?);
    let pairs = metadata.split('&').filter(|pair| !pair.is_empty());
    pairs
        .map(|pair| pair.split_once('=').ok_or_else(invalid))
        .map(|pair| pair.and_then(|(key, value)| Ok((decode(key)?, decode(value)?))))
        .collect()
}

/// RFC 3339, of which `humantime` reads only UTC.
fn parse_time(text: &str) -> Result<SystemTime> {
    let parse = || {
        if text.ends_with('Z') {
            return humantime::parse_rfc3339(text).ok();
        }
        let (local, offset) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
        let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
        let (hours, minutes) = offset.get(1..)?.split_once(':')?;
        let shift = Duration::from_mins(hours.parse::<u64>().ok()? * 60 + minutes.parse::<u64>().ok()?);
        match offset.get(..1)? {
            "+" => local.checked_sub(shift),
            "-" => local.checked_add(shift),
            _ => None,
        }
    };
    parse().ok_or_else(|| Error::invalid("`startedAfter` is a time such as 2030-01-31T12:00:00Z"))
}
