//! What a handler takes from a request. Each refuses with one of our own errors.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, iter};

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request, State};
use axum::http::header::CONTENT_LENGTH;
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use hyper::body::Body as _;
use sandmount::{Error, ErrorKind, Result, Sandbox};
use sandmount_spec::text::within_limit;
use serde::de::DeserializeOwned;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::{Answer, Failure, Json, json};
use crate::server::Server;

pub(crate) type App = State<Arc<Server>>;

/// The values of the route's `{parameters}`.
pub(crate) struct Params(RawPathParams);

impl Params {
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(own, _)| *own == name).map_or("", |(_, value)| value)
    }
}

impl FromRequestParts<Arc<Server>> for Params {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Answer<Self> {
        let params = RawPathParams::from_request_parts(parts, server).await;
        Ok(Self(params.map_err(|_| Error::invalid("the route is not UTF-8"))?))
    }
}

/// The sandbox that the route's `{name}` names.
pub(crate) struct Target(pub(crate) Sandbox);

impl FromRequestParts<Arc<Server>> for Target {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Answer<Self> {
        let sandbox = server.client.get(Params::from_request_parts(parts, server).await?.get("name"))?;
        let may_wake = parts.headers.get("sandmount-wake").is_none_or(|value| value != "no");
        Ok(Self(if may_wake { sandbox } else { sandbox.without_waking() }))
    }
}

pub(crate) struct Query<T>(pub(crate) T);

impl<T: DeserializeOwned> FromRequestParts<Arc<Server>> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Server>) -> Answer<Self> {
        Ok(Self(json::from_query(parts.uri.query().unwrap_or_default())?))
    }
}

impl<T: DeserializeOwned> FromRequest<Arc<Server>> for Json<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Arc<Server>) -> Answer<Self> {
        Ok(Self(json::from_bytes(&Upload::of(request).collect().await?)?))
    }
}

/// A body of any length, as it arrives.
pub(crate) struct Upload {
    chunks: BoxStream<'static, Result<Bytes>>,
    announced: usize,
}

impl Upload {
    pub(crate) fn of(request: Request) -> Self {
        let length =
            request.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        // It is from `watch`, inside a layer or two of axum's.
        let ours = |error: axum::Error| {
            let mut causes = iter::successors(StdError::source(&error), |&cause| cause.source());
            let ours = causes.find_map(|cause| cause.downcast_ref::<Error>()).cloned();
            ours.unwrap_or_else(|| Error::invalid("cannot read the body"))
        };
        Self {
            chunks: request.into_body().into_data_stream().map_err(ours).boxed(),
            announced: length.unwrap_or(0),
        }
    }

    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>> {
        self.chunks.try_next().await
    }

    pub(crate) fn into_chunks(self) -> BoxStream<'static, Result<Bytes>> {
        self.chunks
    }

    pub(crate) fn into_reader(self) -> impl AsyncRead + Send + Unpin {
        StreamReader::new(self.chunks.map_err(io::Error::other))
    }

    /// All of it, up to the limit for JSON.
    pub(crate) async fn collect(mut self) -> Result<Vec<u8>> {
        let check = |length| within_limit("bytes in the body", length, json::MAX_LEN);
        check(self.announced)?;
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next().await? {
            check(bytes.len() + chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

impl FromRequest<Arc<Server>> for Upload {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Arc<Server>) -> Answer<Self> {
        Ok(Self::of(request))
    }
}

#[derive(Debug)]
pub(super) struct Stalled(Duration);

impl fmt::Display for Stalled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nothing came for {:?}", self.0)
    }
}

impl StdError for Stalled {}

/// Makes a body fail if it stalls, and linger if it is dropped unread.
pub(super) fn watch(body: Body, stall: Option<Duration>) -> Body {
    if body.is_end_stream() {
        return body;
    }
    let stall = stall.unwrap_or(Duration::MAX);
    Body::from_stream(stream::try_unfold(Lingering(body), move |mut body| async move {
        let frame = tokio::time::timeout(stall, next_frame(&mut body.0)).await;
        let error = match frame {
            Ok(Some(Ok(frame))) => return Ok(Some((frame.into_data().unwrap_or_default(), body))),
            Ok(None) => None,
            Ok(Some(Err(cause))) => Some(Error::invalid("the body was cut short").with_cause(cause)),
            Err(_) => Some(Error::new(ErrorKind::Timeout, "the body stalled").with_cause(Stalled(stall))),
        };
        drop(std::mem::take(&mut body.0));
        error.map_or(Ok(None), Err)
    }))
}

async fn next_frame(body: &mut Body) -> Option<Result<hyper::body::Frame<Bytes>, axum::Error>> {
    http_body_util::BodyExt::frame(body).await
}

/// Closing a socket with unread bytes resets it, and a client that is still sending would miss our refusal.
struct Lingering(Body);

impl Drop for Lingering {
    fn drop(&mut self) {
        const LINGER: Duration = Duration::from_secs(5);
        let mut body = std::mem::take(&mut self.0);
        if !body.is_end_stream() {
            let discard =
                async move { while next_frame(&mut body).await.is_some_and(|frame| frame.is_ok()) {} };
            tokio::spawn(tokio::time::timeout(LINGER, discard));
        }
    }
}
