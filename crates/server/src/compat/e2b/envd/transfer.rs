//! `/files`: reads and writes files, for a request that has the access token or a URL signed with it.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Request;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use sandmount::internal::Guest;
use sandmount::{Error, ErrorKind, Name, Result};
use sandmount_spec::text::within_limit;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::StreamReader;

use super::Visit;
use super::filesystem::METADATA_PREFIX;
use crate::compat::e2b::tokens::{self, Signed};
use crate::compat::e2b::unsupported;
use crate::server::Server;
use crate::web::{Answer, Download, Failure, Json, Upload, from_query};

const MAX_FILES: usize = 10_000;
const MAX_METADATA_LEN: usize = 4 << 10;

type Chunks = BoxStream<'static, Result<Bytes>>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Place {
    path: String,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

pub(super) async fn answer(
    server: &Arc<Server>,
    sandbox: Option<Name>,
    has_token: bool,
    request: Request,
) -> Answer<Response> {
    let place: Place = from_query(request.uri().query().unwrap_or_default())?;
    let operation = match *request.method() {
        Method::GET | Method::HEAD => "read",
        Method::POST => "write",
        _ => return Err(super::no_such_call()),
    };
    let sandbox = match sandbox {
        Some(sandbox) if has_token => sandbox,
        named => signer(server, named, &place, operation).await?,
    };
    let visit = Visit::begin(server, sandbox, Some(&place.username)).await?;
    let guest = visit.guest.clone();
    let done = match operation {
        "read" => download(guest, &place.path).await.map(IntoResponse::into_response),
        _ => upload(&guest, &place.path, request).await.map(|files| Json(files).into_response()),
    };
    match done {
        Err(failure) => Err(visit.explain(failure).await),
        done => done,
    }
}

/// The sandbox whose token signed the URL. A URL need not name it, so then each is tried.
async fn signer(server: &Server, named: Option<Name>, place: &Place, operation: &str) -> Answer<Name> {
    let Place { path, username: user, signature, signature_expiration: expiration } = place;
    let signature = signature.as_deref().ok_or_else(super::no_token)?;
    let signed = Signed { path, operation, user, expiration: *expiration, signature };
    if signed.has_expired() {
        return Err(tokens::refusal("the signature has expired"));
    }
    // Anyone can ask, and each sandbox costs a hash of these.
    within_limit("bytes in a path and a user", path.len() + user.len(), 8 << 10)?;
    let candidates = match named {
        Some(name) => vec![name],
        None => server.client.names().await?,
    };
    let signer = candidates.into_iter().find(|name| signed.is_for(server, name));
    signer.ok_or_else(|| tokens::refusal("the signature is wrong, or its sandbox is gone"))
}

async fn download(guest: Guest, path: &str) -> Answer<Download> {
    let path = guest.locate(path)?;
    Ok(Download::of(|to| async move { guest.files().read_to(path, 0, None, to).await }).await?)
}

async fn upload(guest: &Guest, path: &str, request: Request) -> Answer<Vec<Value>> {
    let headers = request.headers().clone();
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let metadata = metadata(&headers)?;
    let chunks = match (text(CONTENT_ENCODING), Upload::of(request).into_chunks()) {
        (None | Some("identity"), chunks) => chunks,
        (Some("gzip"), chunks) => gunzip(chunks),
        _ => return Err(unsupported("encodings other than gzip").into()),
    };
    let Some(form) = text(CONTENT_TYPE).filter(|kind| kind.starts_with("multipart/")) else {
        return Ok(vec![write(guest, path, chunks, &metadata).await?]);
    };

    // The parser keeps all that it has not handed over, so a form with no end to its headers must be cut off.
    const MAX_HELD: usize = 64 << 20;
    let held = Arc::new(AtomicUsize::new(0));
    let counter = held.clone();
    let chunks = chunks.map(move |chunk| {
        let length = chunk.as_ref().map_or(0, Bytes::len);
        within_limit("bytes between two files", counter.fetch_add(length, Ordering::Relaxed), MAX_HELD)
            .and(chunk)
    });
    let mut form = multer::Multipart::new(paced(chunks), multer::parse_boundary(form).map_err(bad_form)?);
    let mut written = Vec::new();
    while let Some(field) = form.next_field().await.map_err(bad_form)? {
        if field.name() != Some("file") {
            continue;
        }
        // A signature is for the one path that it names.
        within_limit("files in this upload", written.len() + 1, if path.is_empty() { MAX_FILES } else { 1 })?;
        let own_name = || field.file_name().unwrap_or_default().replace(r"\\", r"\");
        let path = if path.is_empty() { own_name() } else { path.to_owned() };
        let contents = field.map_err(bad_form).inspect(|_| held.store(0, Ordering::Relaxed));
        written.push(write(guest, &path, contents, &metadata).await?);
    }
    if written.is_empty() {
        return Err(Error::invalid("the form has no field named `file`").into());
    }
    Ok(written)
}

/// The parser reads for as long as there is something to read, and may fail if the end comes in one go with
/// the first boundary. So it gets a pause after each chunk.
fn paced(chunks: impl Stream<Item = Result<Bytes>>) -> impl Stream<Item = Result<Bytes>> {
    let pause = || stream::once(tokio::task::yield_now()).filter_map(|()| std::future::ready(None));
    chunks.flat_map(move |chunk| stream::iter([chunk]).chain(pause()))
}

fn bad_form(error: multer::Error) -> Error {
    let ours = match &error {
        multer::Error::StreamReadFailed(cause) => cause.downcast_ref::<Error>().cloned(),
        _ => None,
    };
    ours.unwrap_or_else(|| Error::invalid("the body is not a valid form").with_cause(error))
}

async fn write(
    guest: &Guest,
    path: &str,
    contents: impl Stream<Item = Result<Bytes>> + Unpin,
    metadata: &BTreeMap<String, String>,
) -> Answer<Value> {
    if path.is_empty() {
        return Err(Error::invalid("the file has no `path`").into());
    }
    let path = guest.locate(path)?;
    let written = guest.overwrite(&path, StreamReader::new(contents.map_err(io::Error::other))).await;
    written.map_err(|error| match error.kind() {
        ErrorKind::Limit => Failure::with_status(error, StatusCode::INSUFFICIENT_STORAGE),
        _ => error.into(),
    })?;
    guest.annotate(&path, METADATA_PREFIX, metadata.clone()).await?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(json!({ "name": name, "path": path.to_string_lossy(), "type": "file", "metadata": metadata }))
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-metadata-")?.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into_owned(),
        ))
    });
    let metadata: BTreeMap<_, _> = pairs.collect();
    let length = metadata.iter().map(|(name, value)| name.len() + value.len()).sum();
    within_limit("bytes of a file's metadata", length, MAX_METADATA_LEN).map(|()| metadata)
}

/// It inflates a little at a time, since a byte can stand for a thousand.
fn gunzip(chunks: Chunks) -> Chunks {
    const STEP: usize = 4 << 10;
    let invalid = |cause: io::Error| Error::invalid("the body is not valid gzip").with_cause(cause);
    let state = (chunks, Bytes::new(), MultiGzDecoder::new(Vec::new()));
    let inflated = stream::try_unfold(Some(state), move |state| async move {
        let Some((mut chunks, mut rest, mut decoder)) = state else { return Ok(None) };
        if rest.is_empty() {
            let Some(chunk) = chunks.try_next().await? else {
                return Ok(Some((decoder.finish().map_err(invalid)?.into(), None)));
            };
            rest = chunk;
        }
        decoder.write_all(&rest.split_to(rest.len().min(STEP))).map_err(invalid)?;
        Ok(Some((Bytes::from(std::mem::take(decoder.get_mut())), Some((chunks, rest, decoder)))))
    });
    inflated.boxed()
}
