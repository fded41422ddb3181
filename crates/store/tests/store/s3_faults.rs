//! The S3 store on a bad network: right data or an error, no hang, and no conflict with itself.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use sandmount_testkit::{Fault, Proxy, Request, noise, wait_for};

use crate::*;

fn proxied(tuning: Tuning) -> Option<(Bucket, Proxy, Arc<dyn Store>)> {
    let bucket = Bucket::minio()?;
    let proxy = Proxy::to(&bucket);
    let store = s3(&bucket.through(&proxy), "", tuning);
    Some((bucket, proxy, store))
}

fn impatient() -> Tuning {
    Tuning { stall: Duration::from_millis(500), first_contact: Duration::from_secs(60), ..small_parts() }
}

/// Spoils the first attempt at each different request.
fn spoil_first_attempts(proxy: &Proxy, fault: Fault) {
    let seen = Mutex::new(HashSet::new());
    proxy.set_rule(move |request| {
        let Request { method, key, query, .. } = request.clone();
        seen.lock().unwrap().insert((method, key, query)).then(|| fault.clone())
    });
}

fn completes(request: &Request) -> bool {
    request.method == "POST" && request.query.starts_with("uploadId")
}

async fn every_call_outlasts(fault: Fault, size: usize) {
    let mut tuning = impatient();
    if !matches!(fault, Fault::Stall | Fault::StallReply) {
        tuning.stall = Tuning::default().stall;
    }
    let Some((bucket, proxy, store)) = proxied(tuning) else { return };
    spoil_first_attempts(&proxy, fault);
    let data = noise(4, size);
    let object = put(&*store, "from", &data, absent()).await;
    store.copy(&object, "to", &absent()).await.unwrap();
    store.delete("from", &object.version).await.unwrap();
    assert_eq!(store.list(&List::default()).await.unwrap().objects.len(), 1);
    assert!(content(&*store, "to").await == data);
    assert_eq!(bucket.list(), ["to"]);
}

#[tokio::test]
async fn calls_outlast_errors_and_broken_connections() {
    for fault in [
        Fault::Drop,
        Fault::LoseReply,
        Fault::CutReply,
        Fault::error(500, "InternalError"),
        Fault::error(503, "SlowDown"),
        Fault::error(409, "OperationAborted"),
        Fault::Reply(502, "<html>Bad gateway".into()),
    ] {
        every_call_outlasts(fault.clone(), 10_000).await;
        every_call_outlasts(fault, LARGE).await;
    }
}

#[tokio::test]
async fn calls_outlast_silence() {
    tokio::join!(every_call_outlasts(Fault::Stall, 10_000), every_call_outlasts(Fault::StallReply, 10_000));
}

#[tokio::test]
async fn a_broken_download_resumes_and_never_mixes_versions() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    let data = noise(5, MIB);
    let object = put(&*store, "key", &data, absent()).await;
    proxy.once(|_| true, || Some(Fault::CutReply));
    assert!(read_range(&*store, &object, 0..object.size).await.unwrap() == data);
    assert!(!proxy.take_requests().pop().unwrap().headers["range"].starts_with("bytes=0-"));

    proxy.set_rule(move |request| {
        if !request.headers["range"].starts_with("bytes=0-") {
            bucket.put("key", noise(6, MIB));
        }
        Some(Fault::CutReply).filter(|_| request.headers["range"].starts_with("bytes=0-"))
    });
    assert_eq!(kind(read_range(&*store, &object, 0..object.size).await), ErrorKind::Changed);
}

#[tokio::test]
async fn an_error_inside_a_200_is_an_error() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    proxy.once(completes, || Some(Fault::error(200, "InternalError")));
    put(&*store, "large", noise(7, LARGE), absent()).await;
    let object = put(&*store, "small", "data", absent()).await;
    for (to, fault) in [("a", Fault::error(200, "SlowDown")), ("b", Fault::Reply(200, "  \n".into()))] {
        proxy.once(|request| request.method == "PUT", || Some(fault));
        store.copy(&object, to, &absent()).await.unwrap();
    }
    proxy.once(|request| request.method == "PUT", || Some(Fault::error(200, "AccessDenied")));
    assert_eq!(kind(store.copy(&object, "c", &absent()).await), ErrorKind::Denied);
    assert_eq!(bucket.list(), ["a", "b", "large", "small"]);
}

#[tokio::test]
async fn a_409_on_completion_starts_a_new_upload() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    proxy.once(completes, || Some(Fault::error(409, "ConditionalRequestConflict")));
    let tokens = Arc::new(Mutex::new(HashSet::new()));
    let heard = tokens.clone();
    let parts_started: PartsStarted =
        Arc::new(move |token| _ = heard.lock().unwrap().insert(token.to_owned()));
    put(&*store, "key", noise(8, LARGE), Write { parts_started: Some(parts_started), ..absent() }).await;
    let tokens = tokens.lock().unwrap().clone();
    assert_eq!((tokens.len(), bucket.open_uploads("key")), (2, 0));
    for token in tokens {
        store.abort_parts("key", &token).await.unwrap();
    }
}

#[tokio::test]
async fn a_writer_who_comes_during_a_large_upload_is_not_overwritten() {
    for bucket in Bucket::on_each_server() {
        let (proxy, other) = (Proxy::to(&bucket), bucket.clone());
        let store = s3(&bucket.through(&proxy), "", small_parts());
        proxy.once(completes, move || {
            other.put("key", "theirs");
            None
        });
        assert_eq!(kind(store.write("key", bytes(noise(9, LARGE)), &absent()).await), ErrorKind::Changed);
        assert_eq!((bucket.text("key").unwrap().as_str(), bucket.open_uploads("key")), ("theirs", 0));
    }
}

#[tokio::test]
async fn a_refused_upload_is_aborted_only_after_its_other_parts_have_ended() {
    const DELAYS: u64 = 4;
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    let is_part = |request: &Request, number| request.query.starts_with(&format!("partNumber={number}&"));
    let attempts = AtomicU64::new(0);
    proxy.set_rule(move |request| {
        if is_part(request, 1) {
            return Some(Fault::error(403, "AccessDenied"));
        }
        let is_late = is_part(request, 3) && attempts.fetch_add(1, Ordering::SeqCst) < DELAYS;
        is_late.then(|| Fault::error(503, "SlowDown"))
    });
    assert_eq!(kind(store.write("key", bytes(vec![0; LARGE]), &absent()).await), ErrorKind::Denied);
    let requests = proxy.take_requests();
    assert!(requests.iter().filter(|request| is_part(request, 3)).count() as u64 > DELAYS);
    assert_eq!((requests.last().unwrap().method.as_str(), bucket.open_uploads("key")), ("DELETE", 0));
}

#[tokio::test]
async fn a_refused_part_ends_the_write_of_a_file_that_is_still_growing() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    proxy.set_rule(|request| (request.method == "PUT").then(|| Fault::error(403, "AccessDenied")));
    let (file, size) = (Arc::new(tempfile::tempfile().unwrap()), small_parts().write_part);
    file.set_len(size).unwrap();
    let (_writer, growth) = tokio::sync::watch::channel(Growth::To(size));
    let growing =
        Growing { file, growth, attributes: Attributes::default(), parts_started: Arc::new(|_| {}) };
    assert_eq!(kind(store.write_growing("key", growing).await), ErrorKind::Denied);
    assert_eq!(bucket.open_uploads("key"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancelled_upload_is_aborted() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    proxy.set_rule(|request| (request.method == "PUT").then_some(Fault::Stall));
    let upload = tokio::spawn(async move { store.write("key", bytes(vec![0; LARGE]), &absent()).await });
    wait_for("a part", || proxy.take_requests().into_iter().find(|request| request.method == "PUT"));
    assert_eq!(bucket.open_uploads("key"), 1);
    upload.abort();
    wait_for("the abort", || (bucket.open_uploads("key") == 0).then_some(()));
}

#[tokio::test]
async fn a_store_that_stays_down_is_unavailable() {
    let brief = Duration::from_millis(200);
    for fault in [Fault::Drop, Fault::Stall, Fault::error(503, "SlowDown")] {
        let Some((_, proxy, store)) =
            proxied(Tuning { retry_for: brief, first_contact: brief, ..impatient() })
        else {
            return;
        };
        proxy.set_rule(move |_| Some(fault.clone()));
        assert_eq!(kind(store.list(&List::default()).await), ErrorKind::Unavailable);
        assert_eq!(kind(store.write("key", bytes("data"), &absent()).await), ErrorKind::Unavailable);
    }
}

#[tokio::test]
async fn a_new_file_on_minio_costs_one_request() {
    let Some((_, proxy, store)) = proxied(small_parts()) else { return };
    store.list(&List::default()).await.unwrap();
    proxy.take_requests();
    store.write("key", bytes("data"), &absent()).await.unwrap();
    assert_eq!(proxy.take_requests().len(), 1);
}

#[tokio::test]
async fn an_endpoint_that_refuses_conditions_gets_a_check_instead() {
    let Some((bucket, proxy, store)) = proxied(small_parts()) else { return };
    proxy.set_rule(|request| {
        request.headers.contains_key("if-none-match").then(|| Fault::error(501, "NotImplemented"))
    });
    put(&*store, "key", "first", absent()).await;
    assert_eq!(kind(store.write("key", bytes("second"), &absent()).await), ErrorKind::Changed);
    assert_eq!(bucket.text("key").unwrap(), "first");
}
