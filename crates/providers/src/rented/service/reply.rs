//! A reply, read whole or record by record. Every length is bounded.

use std::time::{Duration, SystemTime};

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::response::Parts;
use hyper::{Response, StatusCode};
use sandmount_spec::text::within_limit;
use sandmount_spec::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::{Fault, PATIENCE};
use crate::https::patiently;

pub(in crate::rented) struct Reply {
    head: Parts,
    /// `None` once it has ended or failed.
    body: Option<Incoming>,
    unread: BytesMut,
}

/// A stream is often dropped just before its end. Reading that end saves the next call a TLS handshake.
impl Drop for Reply {
    fn drop(&mut self) {
        if let (Some(mut body), Ok(runtime)) = (self.body.take(), Handle::try_current()) {
            let rest = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { timeout(Duration::from_secs(1), rest).await });
        }
    }
}

impl Reply {
    pub(in crate::rented) const MAX_RECORD_LEN: usize = 32 << 20;

    pub(super) fn new(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        Self { head, body: Some(body), unread: BytesMut::new() }
    }

    pub(super) fn status(&self) -> StatusCode {
        self.head.status
    }

    pub(in crate::rented) fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// The time by the service's clock, which is the one that its deadlines go by.
    pub(in crate::rented) fn date(&self) -> SystemTime {
        self.header("date")
            .and_then(|date| httpdate::parse_http_date(date).ok())
            .unwrap_or_else(SystemTime::now)
    }

    /// Reads on. It is false at the end.
    async fn fill(&mut self, patience: Duration) -> Result<bool, Fault> {
        let Some(body) = &mut self.body else { return Ok(false) };
        let frame = patiently(patience, async { body.frame().await.transpose() }).await;
        if !matches!(frame, Ok(Some(_))) {
            self.body = None;
        }
        let Some(frame) = frame.map_err(|error| Fault::network(error, true))? else { return Ok(false) };
        self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        Ok(true)
    }

    pub(super) async fn whole(&mut self, max_len: usize) -> Result<Vec<u8>, Fault> {
        while self.fill(PATIENCE).await? {
            within_limit("bytes in the service's reply", self.unread.len(), max_len)?;
        }
        Ok(std::mem::take(&mut self.unread).into())
    }

    pub(in crate::rented) async fn json<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        Ok(Self::parse(&self.whole(Self::MAX_RECORD_LEN).await?)?)
    }

    /// The next line, however long it takes to come. The last may lack its end, and may then be cut short.
    pub(in crate::rented) async fn line(&mut self) -> Result<Option<Bytes>, Fault> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                return Ok(Some(self.unread.split_to(searched + at + 1).freeze()));
            }
            searched = self.unread.len();
            within_limit("bytes in a line from the service", searched, Self::MAX_RECORD_LEN)?;
            if !self.fill(Duration::MAX).await? {
                return Ok((searched > 0).then(|| self.unread.split().freeze()));
            }
        }
    }

    /// The next `len` bytes, of a stream that is never silent for long.
    pub(in crate::rented) async fn exactly(&mut self, len: usize) -> Result<Bytes, Fault> {
        within_limit("bytes in a message from the service", len, Self::MAX_RECORD_LEN)?;
        while self.unread.len() < len {
            if !self.fill(PATIENCE).await? {
                return Err(Fault::broken());
            }
        }
        Ok(self.unread.split_to(len).freeze())
    }

    /// The error does not quote the text, which may hold a key.
    pub(in crate::rented) fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
        serde_json::from_slice(json).map_err(|_| Self::malformed())
    }

    pub(in crate::rented) fn malformed() -> Error {
        Error::new(ErrorKind::Internal, "the service's reply is not in the form that its API has")
    }
}
