//! HTTP for registries: redirects, and the reach of a pull.
//!
//! Only loopback is spoken to without TLS, and only when the registry itself is there.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, LOCATION};
use hyper::{Request, Response, Uri};
use sandmount_spec::{Error, ErrorKind, Reach, Result, text};

use super::confined::Judged;
use super::oci::MAX_DOCUMENT_LEN;
use super::reference::is_loopback;
use crate::https::{Https, patiently, unreachable};

/// How long a server may stay silent.
const STALL: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 10;

pub(super) struct Transport {
    local: bool,
    https: Https,
    reach: Reach,
}

impl Transport {
    /// Blocks while it reads the trusted certificates. `local` says that the registry is on loopback.
    pub(super) fn new(local: bool, reach: Reach) -> Result<Self> {
        Ok(Self { local, https: Https::new()?, reach })
    }

    pub(super) fn is_confined(&self) -> bool {
        self.reach != Reach::Anywhere
    }

    /// Sends a request, and follows the redirects of a GET. Credentials go to the first server only.
    pub(super) async fn send(&self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send_once(request.clone()).await?;
            let moved = reply.status().is_redirection() && request.method().is_safe();
            let Some(location) = reply.headers().get(LOCATION).filter(|_| moved) else { return Ok(reply) };
            let next = follow(request.uri(), location)
                .ok_or_else(|| Error::invalid("the registry sent a malformed redirect"))?;
            if (next.scheme(), next.authority()) != (request.uri().scheme(), request.uri().authority()) {
                request.headers_mut().remove(AUTHORIZATION);
            }
            *request.uri_mut() = next;
        }
        Err(Error::new(ErrorKind::Limit, format!("the registry redirected more than {MAX_REDIRECTS} times")))
    }

    async fn send_once(&self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        if request.uri().scheme_str() != Some("https") && !(self.local && is_loopback(&server)) {
            return Err(Error::new(
                ErrorKind::Permission,
                format!("the registry points to {server} without TLS"),
            ));
        }
        let judged = match self.is_confined() {
            true => Some(Judged::look_up(request.uri(), &self.reach).await?),
            false => None,
        };
        let hint = "check the image's name, and that this machine can reach its registry";
        let reply = patiently(STALL, self.https.send(request, judged)).await;
        reply.map_err(|error| unreachable(&server, error, hint))
    }
}

fn follow(from: &Uri, location: &HeaderValue) -> Option<Uri> {
    let (scheme, server, location) = (from.scheme()?, from.authority()?, location.to_str().ok()?);
    let whole = match location.as_bytes() {
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{server}{location}"),
        _ => location.into(),
    };
    whole.parse().ok().filter(|uri: &Uri| uri.scheme().is_some())
}

/// The next bytes of a reply, or `None` at its end.
pub(super) async fn next_chunk(body: &mut Incoming) -> Result<Option<Bytes>> {
    let frame = patiently(STALL, async { body.frame().await.transpose() }).await?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub(super) async fn document(mut body: Incoming) -> Result<Vec<u8>> {
    let mut document = Vec::new();
    while let Some(chunk) = next_chunk(&mut body).await? {
        text::within_limit("bytes in a document", document.len() + chunk.len(), MAX_DOCUMENT_LEN)?;
        document.extend(chunk);
    }
    Ok(document)
}
