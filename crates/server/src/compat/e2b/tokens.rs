//! Tokens, ids and signatures. Each is derived from the API key, so every server with that key agrees on it.

use std::time::{Duration, SystemTime};

use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ring::{digest, hmac};
use sandmount::{Error, ErrorKind, Name, Result};
use sandmount_spec::Secret;
use subtle::ConstantTimeEq;

use crate::api_key;
use crate::server::Server;
use crate::web::Failure;

/// An id has only hex digits, so that it can follow a port and a dash in a host name.
const ID_LEN: usize = 20;

pub(super) const ACCESS_HEADER: &str = "x-access-token";
pub(super) const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

fn derive(server: &Server, purpose: &str, subject: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, server.key.expose().as_bytes());
    let tag = hmac::sign(&key, format!("e2b {purpose} {subject}").as_bytes());
    tag.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Opens one sandbox's commands, files and ports.
pub(super) fn access(server: &Server, sandbox: &Name) -> Secret {
    Secret::new(derive(server, "access", sandbox.as_str()))
}

/// Opens one sandbox's ports.
pub(super) fn traffic(server: &Server, sandbox: &Name) -> Secret {
    Secret::new(derive(server, "traffic", sandbox.as_str()))
}

pub(super) fn volume(server: &Server, name: &Name, created_at: Option<SystemTime>) -> Secret {
    let born = created_at.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    Secret::new(derive(server, "volume", &format!("{name} {}", born.unwrap_or_default().as_nanos())))
}

/// A request that is sent again gets the same id, and so the same sandbox.
pub(super) fn sandbox_id(server: &Server, repeatable_request: Option<&str>) -> Result<Name> {
    match repeatable_request {
        Some(request) => derive(server, "id", request)[..ID_LEN].parse(),
        None => api_key::random_hex::<{ ID_LEN / 2 }>()?.try_into(),
    }
}

pub(super) fn is_sandbox_id(text: &str) -> bool {
    text.len() == ID_LEN && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) fn is_in(headers: &HeaderMap, header: &str, token: &Secret) -> bool {
    headers.get(header).is_some_and(|given| given.as_bytes().ct_eq(token.expose().as_bytes()).into())
}

pub(super) fn refusal(message: &str) -> Failure {
    Failure::with_status(Error::new(ErrorKind::Unauthorized, message), StatusCode::UNAUTHORIZED)
}

/// What a file's URL says of itself. The SDK signs it with the access token.
pub(super) struct Signed<'a> {
    pub(super) path: &'a str,
    /// `read` or `write`.
    pub(super) operation: &'a str,
    pub(super) user: &'a str,
    /// In seconds since 1970.
    pub(super) expiration: Option<i64>,
    pub(super) signature: &'a str,
}

impl Signed<'_> {
    pub(super) fn is_for(&self, server: &Server, sandbox: &Name) -> bool {
        let (Self { path, operation, user, .. }, token) = (self, access(server, sandbox));
        let expiration = self.expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let text = format!("{path}:{operation}:{user}:{}{expiration}", token.expose());
        let expected = STANDARD_NO_PAD.encode(digest::digest(&digest::SHA256, text.as_bytes()));
        // With a colon in the user, the same text would stand for another path or operation.
        !user.contains(':')
            && bool::from(format!("v1_{expected}").as_bytes().ct_eq(self.signature.as_bytes()))
    }

    pub(super) fn has_expired(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::MAX).as_secs();
        self.expiration.is_some_and(|time| i128::from(time) < i128::from(now))
    }
}
