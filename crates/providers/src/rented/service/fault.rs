//! How a call failed, and whether to send it again.

use std::time::Duration;

use sandmount_spec::text::printable;
use sandmount_spec::{Error, ErrorKind, Result};
use serde_json::Value;
use tokio::time::sleep;

use super::{Call, Reply};

/// A service's rules for retries, as its own clients have them.
pub(in crate::rented) struct Rules {
    pub retries: u32,
    /// It doubles each time.
    pub first_pause: Duration,
    /// A longer `Retry-After` is not waited out.
    pub longest_pause: Duration,
    pub is_transient: fn(status: u16, said: &Value) -> bool,
    /// What to do about keys that it does not accept.
    pub keys_hint: &'static str,
}

pub(in crate::rented) struct Fault(Box<Facts>);

struct Facts {
    error: Error,
    status: Option<u16>,
    said: Value,
    is_transient: bool,
    had_no_effect: bool,
    retry_after: Option<Duration>,
}

impl Fault {
    pub(in crate::rented) fn network(error: Error, was_sent: bool) -> Self {
        let Self(facts) = error.into();
        Self(Box::new(Facts { is_transient: true, had_no_effect: !was_sent, ..*facts }))
    }

    /// A stream that ended too early.
    pub(in crate::rented) fn broken() -> Self {
        Self::network(Error::new(ErrorKind::Unavailable, "the service's reply broke off"), true)
    }

    /// Its kind is never `NotFound`, which is for a machine that is known to be gone.
    pub(super) fn refusal(rules: &Rules, reply: &Reply, mut said: Value, call: &Call) -> Self {
        let status = reply.status().as_u16();
        if said["error"].is_object() {
            said = said["error"].take();
        }
        let kind = match status {
            401 | 403 => ErrorKind::Unauthorized,
            402 | 413 => ErrorKind::Limit,
            400 | 404 | 422 => ErrorKind::Invalid,
            409 => ErrorKind::Conflict,
            501 => ErrorKind::Unsupported,
            408 | 410 | 429 | 500.. => ErrorKind::Unavailable,
            _ => ErrorKind::Internal,
        };
        let reason = said["message"].as_str().or(reply.status().canonical_reason()).unwrap_or_default();
        let reason = without_keys(reason, call);
        let error = Error::new(kind, format!("the service answered {status}: {:.400}", printable(&reason)));
        let retry_after = reply.header("retry-after").and_then(|seconds| seconds.parse().ok());
        let error = match (kind, retry_after) {
            (ErrorKind::Unauthorized, _) => error.with_hint(rules.keys_hint),
            (_, Some(seconds @ 1..)) => error.with_hint(format!("try again in {seconds} seconds")),
            _ => error,
        };
        let verdict = reply.header("should-retry").map(|verdict| verdict.eq_ignore_ascii_case("true"));
        Self(Box::new(Facts {
            error,
            status: Some(status),
            is_transient: verdict.unwrap_or_else(|| (rules.is_transient)(status, &said)),
            said,
            had_no_effect: status == 429,
            retry_after: retry_after.map(Duration::from_secs),
        }))
    }

    /// `None` if the service did not refuse.
    pub(in crate::rented) fn status(&self) -> Option<u16> {
        self.0.status
    }

    /// The service's description of the error.
    pub(in crate::rented) fn said(&self) -> &Value {
        &self.0.said
    }

    pub(in crate::rented) fn had_no_effect(&self) -> bool {
        self.0.had_no_effect
    }
}

/// A service may quote the key that it refuses.
fn without_keys(reason: &str, call: &Call) -> String {
    let is_key = |name: &str| ["authorization", "x-api-key", "x-access-token"].contains(&name);
    let keys = call.headers.iter().filter(|(name, _)| is_key(name));
    keys.filter_map(|(_, value)| value.rsplit(' ').next().filter(|key| !key.is_empty()))
        .fold(reason.to_owned(), |reason, key| reason.replace(key, "***"))
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (status, said, retry_after) = (None, Value::Null, None);
        Self(Box::new(Facts { error, status, said, is_transient: false, had_no_effect: false, retry_after }))
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        fault.0.error
    }
}

/// One call's budget of retries.
pub(in crate::rented) struct Retries {
    rules: &'static Rules,
    used: u32,
}

impl Retries {
    pub(in crate::rented) fn new(rules: &'static Rules) -> Self {
        Self { rules, used: 0 }
    }

    /// Waits until the call may be sent again, or gives the fault back.
    pub(in crate::rented) async fn pause(&mut self, fault: Fault) -> Result<(), Fault> {
        let asked = fault.0.retry_after.unwrap_or_default();
        if !fault.0.is_transient || self.used == self.rules.retries || asked > self.rules.longest_pause {
            return Err(fault);
        }
        // Machines that were refused together should not come back together.
        let backoff = (self.rules.first_pause * (1 << self.used)).mul_f64(0.5 + fastrand::f64() / 2.0);
        self.used += 1;
        sleep(asked + backoff).await;
        Ok(())
    }
}
