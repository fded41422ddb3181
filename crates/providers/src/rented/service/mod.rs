//! What the clients of the services share: requests, retries and settings.

mod fault;
mod reply;
mod settings;

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use sandmount_spec::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::RemoteInput;
use crate::https::{Https, patiently, unreachable};
pub(super) use fault::{Fault, Retries, Rules};
pub(super) use reply::Reply;
pub(super) use settings::{LEASE, endpoint, lease, secret, variable};

/// How long a service may take to answer, besides the time that the request takes to send.
const PATIENCE: Duration = Duration::from_secs(120);
/// In bytes a second.
const SLOWEST_UPLOAD: usize = 16 << 10;

/// Text as one part of a URL.
pub(super) fn escaped(text: &str) -> PercentEncode<'_> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    utf8_percent_encode(text, RESERVED)
}

/// Waits until `data` has some input, and adds what else is ready, since each request is a round trip. It
/// stays within 512 KiB. At its end, `input` becomes `None`.
pub(super) async fn gather(input: &mut Option<RemoteInput>, data: &mut Vec<u8>) {
    while let Some(open) = input.as_mut().filter(|_| data.len() <= RemoteInput::MAX_LEN) {
        let next = if data.is_empty() { Some(open.next().await) } else { open.next().now_or_never() };
        match next {
            Some(Some(piece)) => data.extend(piece),
            Some(None) => *input = None,
            None => break,
        }
    }
}

/// A request. Unless it says otherwise, it may be sent twice.
pub(super) struct Call {
    method: Method,
    url: String,
    headers: Vec<(&'static str, String)>,
    body: Bytes,
    is_repeatable: bool,
    patience: Option<Duration>,
}

impl Call {
    pub(super) fn new(method: Method, url: String) -> Self {
        Self { method, url, headers: Vec::new(), body: Bytes::new(), is_repeatable: true, patience: None }
    }

    pub(super) fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub(super) fn body(self, kind: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }.header(CONTENT_TYPE.as_str(), kind)
    }

    pub(super) fn json(self, body: &Value) -> Self {
        self.body("application/json", body.to_string())
    }

    /// If it is not, it is sent again only where the service cannot have acted on it.
    pub(super) fn repeatable(self, is_repeatable: bool) -> Self {
        Self { is_repeatable, ..self }
    }

    /// Its answer waits for a command, and so has no deadline.
    pub(super) fn unhurried(self) -> Self {
        Self { patience: Some(Duration::MAX), ..self }
    }

    fn request(&self) -> Result<Request<Full<Bytes>>> {
        let malformed =
            || Error::new(ErrorKind::Internal, "the service gave a name that no request can carry");
        let mut request = Request::builder().method(&self.method).uri(&self.url);
        for (name, value) in &self.headers {
            let mut value = HeaderValue::try_from(value).map_err(|_| malformed())?;
            value.set_sensitive(true);
            request = request.header(*name, value);
        }
        request.body(Full::new(self.body.clone())).map_err(|_| malformed())
    }
}

/// Sends one machine's calls. It follows no redirect, so keys go nowhere else.
pub(super) struct Client {
    rules: &'static Rules,
    plain: OnceCell<Https>,
    secure: OnceCell<Https>,
}

impl Client {
    pub(super) fn new(rules: &'static Rules) -> Self {
        Self { rules, plain: OnceCell::new(), secure: OnceCell::new() }
    }

    /// Sends a call until the head of a good reply has come.
    pub(super) async fn open(&self, call: &Call) -> Result<Reply, Fault> {
        self.retrying(call, || self.once(call)).await
    }

    /// Sends a call until a whole good reply has come.
    pub(super) async fn bytes(&self, call: &Call, max_len: usize) -> Result<Vec<u8>, Fault> {
        self.retrying(call, || async { self.once(call).await?.whole(max_len).await }).await
    }

    pub(super) async fn json<T: DeserializeOwned + Send>(&self, call: &Call) -> Result<T, Fault> {
        self.retrying(call, || async { self.once(call).await?.json().await }).await
    }

    /// For a call whose reply says nothing more than that it worked.
    pub(super) async fn done(&self, call: &Call) -> Result<(), Fault> {
        self.bytes(call, Reply::MAX_RECORD_LEN).await.map(drop)
    }

    pub(super) async fn retrying<T: Send, F>(&self, call: &Call, attempt: impl Fn() -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let mut retries = Retries::new(self.rules);
        loop {
            match attempt().await {
                Err(fault) if call.is_repeatable || fault.had_no_effect() => retries.pause(fault).await?,
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn once(&self, call: &Call) -> Result<Reply, Fault> {
        let request = call.request()?;
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let https = match request.uri().scheme_str() {
            Some("https") => self.secure.get_or_try_init(read_certificates).await?,
            _ => self.plain.get_or_try_init(|| async { Https::plain() }).await?,
        };
        let sending = Duration::from_secs((call.body.len() / SLOWEST_UPLOAD) as u64);
        let mut was_sent = true;
        let exchange =
            async { https.send(request, None).await.inspect_err(|error| was_sent = !error.is_connect()) };
        let response = patiently(call.patience.unwrap_or(PATIENCE + sending), exchange).await;
        let hint = "check that this machine can reach the service";
        let response =
            response.map_err(|error| Fault::network(unreachable(&server, error, hint), was_sent))?;
        let mut reply = Reply::new(response);
        if reply.status().is_success() {
            return Ok(reply);
        }
        let said = reply.json().await.unwrap_or(Value::Null);
        Err(Fault::refusal(self.rules, &reply, said, call))
    }
}

async fn read_certificates() -> Result<Https> {
    let stopped = |error| Error::new(ErrorKind::Internal, "cannot set up TLS").with_cause(error);
    tokio::task::spawn_blocking(Https::new).await.map_err(stopped)?
}
