//! Writes: a small object in one request, and a large one in a session that resumes where it was cut.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hyper::{Method, Uri};

use super::checksum::crc32c;
use super::resource::{Description, Resource};
use super::{Gcs, MAX_OBJECT_SIZE, generation};
use crate::attributes::Content;
use crate::http::headers::missing;
use crate::http::{Call, Payload, ascii_json, header};
use crate::parts::{check_size, restarting};
use crate::tree::names::random;
use crate::{Body, Error, ErrorKind, Result, Store, Version, Write};

/// Every piece but the last is a multiple of this.
const GRAIN: u64 = 256 << 10;
/// Pieces go one after another, so each is the size of several parts that would go at once.
const PARTS_IN_A_PIECE: u64 = 8;
const UNKNOWN: u64 = u64::MAX;

struct Session<'a> {
    /// Its path and query. Whoever knows them can write, so they appear in no message.
    target: String,
    key: &'a str,
    body: &'a Body,
    /// How much the store has. After a failure, only the store knows.
    stored: AtomicU64,
}

fn content_type(write: &Write) -> &str {
    let given = write.attributes.content_type.as_deref();
    given.filter(|text| !text.contains(char::is_control)).unwrap_or("application/octet-stream")
}

impl Gcs {
    /// The request that begins an upload, and the object's description.
    fn begin<'a>(&self, kind: &str, key: &str, write: &Write) -> (Call<'a>, serde_json::Value) {
        let Description { mut body, kms_key } = Description::new(&write.attributes, Content::New);
        body["name"] = format!("{}{key}", self.client.prefix).into();
        body["contentType"] = content_type(write).into();
        let call = Call::new(Method::POST, self.client.objects_path("/upload"))
            .query("uploadType", kind)
            .query("name", format!("{}{key}", self.client.prefix))
            .query("ifGenerationMatch", generation(&write.condition))
            .query_if("kmsKeyName", kms_key);
        (call, body)
    }

    pub(super) async fn upload_at_once(&self, key: &str, body: Body, write: &Write) -> Result<Version> {
        let (call, mut description) = self.begin("multipart", key, write);
        description["crc32c"] = crc32c(&body).await?.into();
        let boundary = random();
        let head = format!(
            "--{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{}\r\n\
             --{boundary}\r\nContent-Type: {}\r\n\r\n",
            ascii_json(&description),
            content_type(write)
        );
        let call = call
            .header("content-type", format!("multipart/related; boundary={boundary}"))
            .payload(Payload::whole(body).between(head.into(), format!("\r\n--{boundary}--").into()));
        let send = || async { Ok(self.client.json::<Resource>(&call, None).await?.version()) };
        self.guard(key, || self.client.stat(key)).write(write, send).await
    }

    pub(super) async fn upload_resumably(&self, key: &str, body: &Body, write: &Write) -> Result<Version> {
        check_size(body.size(), MAX_OBJECT_SIZE, "Cloud Storage")?;
        let (call, description) = self.begin("resumable", key, write);
        let begin = call
            .header("x-upload-content-type", content_type(write))
            .header("x-upload-content-length", body.size())
            .json(&description);
        restarting(key, || async {
            // A conflict, or our own earlier success, is best found before the data is sent.
            if let Some(done) = self.guard(key, || self.client.stat(key)).preview(write).await? {
                return Ok(done);
            }
            let reply = self.client.retry.run(|| self.client.send(&begin, None)).await;
            let reply =
                reply.map_err(
                    |error| if error.kind == ErrorKind::Changed { Error::changed(key) } else { error },
                )?;
            // Only the path is taken, so that the data and the token go to no other host.
            let location = header(reply.headers(), "location").and_then(|url| url.parse::<Uri>().ok());
            let target = location.as_ref().and_then(Uri::path_and_query).map(ToString::to_string);
            let target = target.filter(|target| target.starts_with('/')).ok_or_else(|| missing("session"))?;
            if let Some(started) = &write.parts_started {
                started(&target);
            }
            let session = Session { target, key, body, stored: AtomicU64::new(0) };
            let finished = self.finish(&session, write).await;
            if finished.as_ref().is_err_and(|error| error.kind != ErrorKind::Unavailable) {
                // If this fails too, the caller has the token.
                let _ = self.abort_parts(key, &session.target).await;
            }
            finished
        })
        .await
    }

    async fn finish(&self, session: &Session<'_>, write: &Write) -> Result<Version> {
        let size = session.body.size();
        let piece = (self.tuning.write_part * PARTS_IN_A_PIECE).next_multiple_of(GRAIN);
        // The last piece makes the object. It is small, so that little can happen after the check before it.
        let last = (size - 1) / GRAIN * GRAIN;
        while session.stored.load(Relaxed) < last {
            let end = last.min(session.stored.load(Relaxed) / GRAIN * GRAIN + piece);
            self.client.retry.run(|| self.send_up_to(session, end)).await?;
        }
        let send = || async { self.send_up_to(session, size).await?.ok_or_else(fell_short) };
        self.guard(session.key, || self.client.stat(session.key)).write(write, send).await
    }

    /// Makes one attempt to have the store hold more of the bytes before `end`. It may keep only some.
    async fn send_up_to(&self, session: &Session<'_>, end: u64) -> Result<Option<Version>> {
        let size = session.body.size();
        let put =
            |range: String| Call::new(Method::PUT, session.target.clone()).header("content-range", range);
        if session.stored.load(Relaxed) == UNKNOWN
            && let Some(done) = self.put(session, &put(format!("bytes */{size}"))).await?
        {
            return Ok(Some(done));
        }
        let start = session.stored.load(Relaxed);
        if start >= end {
            return Ok(None);
        }
        let call = put(format!("bytes {start}-{}/{size}", end - 1));
        let done = self.put(session, &call.payload(Payload::part(session.body.clone(), start..end))).await?;
        if done.is_none() && session.stored.load(Relaxed) <= start {
            return Err(fell_short());
        }
        Ok(done)
    }

    async fn put(&self, session: &Session<'_>, call: &Call<'_>) -> Result<Option<Version>> {
        session.stored.store(UNKNOWN, Relaxed);
        let reply = self.client.send(call, Some(session.key)).await?;
        if reply.status().is_success() {
            return Ok(Some(self.client.parse::<Resource>(reply).await?.version()));
        }
        let stored = match header(reply.headers(), "range") {
            // An emulator says the second when it has nothing. The service ignores bytes that it has already.
            None | Some("bytes=0-0") => Some(0),
            Some(range) => {
                range.strip_prefix("bytes=0-").and_then(|last| last.parse::<u64>().ok()?.checked_add(1))
            }
        };
        session.stored.store(
            stored.filter(|stored| *stored <= session.body.size()).ok_or_else(|| missing("range"))?,
            Relaxed,
        );
        Ok(None)
    }
}

fn fell_short() -> Error {
    Error::new(ErrorKind::Unavailable, "the store did not keep what it was sent")
}
