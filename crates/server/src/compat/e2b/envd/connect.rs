//! The Connect protocol with its JSON codec. In a stream, each message follows a flag byte and its length in
//! four bytes, and the last one says how the call ended.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::alphabet;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use sandmount::{Error, ErrorKind, Result};
use sandmount_spec::text::within_limit;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Visit;
use crate::compat::e2b::unsupported;
use crate::compat::sentence;
use crate::web::{Answer, Failure, Json, MAX_JSON_LEN, Upload, from_bytes};

pub(super) const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

const UNARY: &str = "application/json";
const STREAM: &str = "application/connect+json";
const LAST: u8 = 2;
/// How long a stream stays quiet, unless its client asks for less.
const QUIET: Duration = Duration::from_secs(15);

pub(super) struct Rpc {
    pub(super) visit: Visit,
    /// How long the client gives the call.
    pub(super) timeout: Option<Duration>,
    is_stream: bool,
    body: Box<dyn AsyncRead + Send + Unpin>,
}

pub(super) enum Reply {
    One(Value),
    Many { messages: BoxStream<'static, Result<Value>>, keepalive: Value },
}

impl Reply {
    pub(super) fn many(
        messages: impl Stream<Item = Result<Value>> + Send + 'static,
        keepalive: Value,
    ) -> Self {
        Self::Many { messages: messages.boxed(), keepalive }
    }
}

impl Rpc {
    /// A sandbox that is not running is the failure of a gateway, and is left to the caller. Any other goes
    /// out in the protocol's own form.
    pub(super) async fn serve<F>(
        visit: Answer<Visit>,
        request: Request,
        handle: impl FnOnce(Self) -> F,
    ) -> Answer<Response>
    where
        F: Future<Output = Answer<Reply>>,
    {
        let headers = request.headers();
        let kind = text(headers, CONTENT_TYPE.as_str()).and_then(|kind| kind.split(';').next());
        let is_stream = kind == Some(STREAM);
        if !is_stream && kind != Some(UNARY) && visit.is_ok() {
            return Err(Failure::with_status(
                unsupported("codecs other than JSON"),
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
            ));
        }
        let number = |name| {
            text(headers, name).and_then(|number| number.parse::<u64>().ok()).filter(|number| *number > 0)
        };
        let quiet = number("keepalive-ping-interval")
            .map_or(QUIET, |seconds| QUIET.min(Duration::from_secs(seconds)));
        let timeout = number("connect-timeout-ms").map(Duration::from_millis);
        let body = Box::new(Upload::of(request).into_reader());
        let failure = match visit {
            Err(failure) => failure,
            Ok(visit) => match handle(Self { visit: visit.clone(), timeout, is_stream, body }).await {
                Ok(Reply::One(message)) if is_stream => {
                    return Ok(streamed([frame(0, &message), end(None)].concat()));
                }
                Ok(Reply::One(message)) => return Ok(Json(message).into_response()),
                Ok(Reply::Many { messages, keepalive }) => {
                    return Ok(streamed(frames(visit, messages, frame(0, &keepalive), quiet)));
                }
                Err(failure) => visit.explain(failure).await,
            },
        };
        match failure.status {
            StatusCode::BAD_GATEWAY => Err(failure),
            _ if is_stream => Ok(failure.noted_in(streamed(end(Some(&failure))))),
            _ => Ok(failure.with_body(Json(error_json(&failure)))),
        }
    }

    pub(super) async fn request<T: DeserializeOwned>(&mut self) -> Result<T> {
        if self.is_stream {
            return self.next().await?.ok_or_else(|| Error::invalid("the request has no message"));
        }
        let mut bytes = Vec::new();
        (&mut self.body).take(MAX_JSON_LEN as u64 + 1).read_to_end(&mut bytes).await?;
        within_limit("bytes in a message", bytes.len(), MAX_JSON_LEN)?;
        from_bytes(&bytes)
    }

    /// The next message of a stream.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let cut_short = || Error::invalid("a message was cut short");
        let mut head = Vec::new();
        (&mut self.body).take(5).read_to_end(&mut head).await?;
        let length = match head[..] {
            [] => return Ok(None),
            [0, a, b, c, d] => u32::from_be_bytes([a, b, c, d]) as usize,
            [_, _, _, _, _] => return Err(unsupported("compressed messages")),
            _ => return Err(cut_short()),
        };
        within_limit("bytes in a message", length, MAX_JSON_LEN)?;
        let mut bytes = Vec::new();
        if (&mut self.body).take(length as u64).read_to_end(&mut bytes).await? < length {
            return Err(cut_short());
        }
        from_bytes(&bytes).map(Some)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn frames(
    visit: Visit,
    messages: BoxStream<'static, Result<Value>>,
    keepalive: Vec<u8>,
    quiet: Duration,
) -> Body {
    Body::from_stream(stream::unfold(Some((visit, messages, keepalive)), move |state| async move {
        let (visit, mut messages, keepalive) = state?;
        let bytes = match tokio::time::timeout(quiet, messages.next()).await {
            Ok(Some(Ok(message))) => frame(0, &message),
            Err(_) => keepalive.clone(),
            Ok(None) => return Some((Ok::<_, Infallible>(end(None)), None)),
            Ok(Some(Err(error))) => return Some((Ok(end(Some(&visit.explain(error.into()).await))), None)),
        };
        Some((Ok(bytes), Some((visit, messages, keepalive))))
    }))
}

fn streamed(body: impl Into<Body>) -> Response {
    // The last asks nginx not to hold the messages back.
    let headers =
        [(CONTENT_TYPE.as_str(), STREAM), (CACHE_CONTROL.as_str(), "no-store"), ("x-accel-buffering", "no")];
    (headers, body.into()).into_response()
}

fn frame(flags: u8, message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

fn end(failure: Option<&Failure>) -> Vec<u8> {
    frame(LAST, &failure.map_or(json!({}), |failure| json!({ "error": error_json(failure) })))
}

fn error_json(failure: &Failure) -> Value {
    let code = match failure.error.kind() {
        ErrorKind::Invalid => "invalid_argument",
        ErrorKind::Unauthorized => "unauthenticated",
        ErrorKind::Permission => "permission_denied",
        ErrorKind::NotFound => "not_found",
        ErrorKind::AlreadyExists => "already_exists",
        ErrorKind::Conflict | ErrorKind::NotReady => "failed_precondition",
        ErrorKind::Unsupported => "unimplemented",
        ErrorKind::Limit => "resource_exhausted",
        ErrorKind::Timeout => "deadline_exceeded",
        ErrorKind::Unavailable => "unavailable",
        _ => "internal",
    };
    json!({ "code": code, "message": sentence(failure) })
}
