//! What is particular to Cloud Storage.

use std::sync::Mutex;

use sandmount_testkit::{Fault, Proxy, Tokens, noise};

use crate::clouds::{Cloud, refusal};
use crate::*;

const NO_ACCOUNT: (&str, &str) = ("service_account_credentials", "");

#[tokio::test]
async fn each_kind_of_key_gets_in() {
    let Some(cloud) = Cloud::gcs() else { return };
    put(&*cloud.open(&[]), "key", "data", absent()).await;
    let url = format!("{}/token", cloud.keys.get("endpoint").unwrap());
    let (token, refresh) = (cloud.tokens.access_token(), cloud.tokens.refresh_token());
    let [id, secret] = Tokens::CLIENT;
    let user = format!(
        r#"{{"type": "authorized_user", "refresh_token": "{refresh}", "client_id": "{}", "client_secret": "{}"}}"#,
        id.1, secret.1
    );
    let from_rclone = format!(
        r#"{{"access_token": "old", "refresh_token": "{refresh}", "expiry": "2020-01-01T00:00:00.5+01:00"}}"#
    );
    for keys in [
        &[NO_ACCOUNT, ("token", &*token)][..],
        &[NO_ACCOUNT, ("token", &from_rclone), ("token_url", &url), id, secret],
        &[("service_account_credentials", &user), ("token_url", &url)],
    ] {
        assert_eq!(content(&*cloud.open(keys), "key").await, b"data");
    }
}

#[tokio::test]
async fn wrong_keys_and_a_missing_bucket_are_named_and_a_public_bucket_needs_none() {
    let Some(mut cloud) = Cloud::gcs() else { return };
    let anonymous = [("anonymous", "true")];
    let text = refusal(&*cloud.open(&[NO_ACCOUNT, ("token", "hunter2")]), ErrorKind::Unauthorized).await;
    assert!(text.starts_with("the access token is wrong or has expired"), "{text}");
    assert!(refusal(&*cloud.open(&anonymous), ErrorKind::Denied).await.contains("without keys"));
    cloud.source = "gs://missing".into();
    assert!(refusal(&*cloud.open(&[]), ErrorKind::Misconfigured).await.contains("no bucket `missing`"));
    cloud.source = "gs://public".into();
    put(&*cloud.open(&[]), "key", "data", absent()).await;
    assert_eq!(content(&*cloud.open(&anonymous), "key").await, b"data");
    assert_eq!(kind(cloud.open(&anonymous).write("new", bytes(""), &absent()).await), ErrorKind::Denied);
}

#[tokio::test]
async fn a_change_is_one_request_that_names_its_generation() {
    let Some(cloud) = Cloud::gcs() else { return };
    let (proxy, store) = cloud.proxied();
    let old = put(&*store, "key", "old", absent()).await;
    proxy.take_requests();
    let new = store.write("key", bytes("new"), &over(&old)).await.unwrap();
    store.delete("key", &new).await.unwrap();
    let conditions =
        proxy.take_requests().into_iter().map(|request| request.query.rsplit('&').next().unwrap().to_owned());
    assert_eq!(
        Vec::from_iter(conditions),
        [old.version, new].map(|version| format!("ifGenerationMatch={}", version.0))
    );
}

#[tokio::test]
async fn a_cut_upload_goes_on_from_what_the_store_has() {
    let Some(cloud) = Cloud::gcs() else { return };
    let (proxy, store) = cloud.proxied();
    proxy.once(|request| request.method == "PUT", || Some(Fault::LoseReply));
    let data = noise(1, LARGE);
    put(&*store, "key", &data, absent()).await;
    let ranges =
        proxy.take_requests().into_iter().filter_map(|request| request.headers.get("content-range").cloned());
    let expected = ["0-10485759", "*", "4194304-10485759", "8388608-10485759", "10485760-10485766"];
    assert_eq!(Vec::from_iter(ranges), expected.map(|span| format!("bytes {span}/{LARGE}")));
    assert!(content(&*store, "key").await == data);
}

#[tokio::test]
async fn an_upload_of_which_nothing_arrived_goes_on_from_its_start() {
    for cloud in [Cloud::gcs(), Cloud::gcs_emulator()].into_iter().flatten() {
        let (proxy, store) = cloud.proxied();
        proxy.once(|request| request.method == "PUT", || Some(Fault::Drop));
        let data = noise(1, LARGE);
        put(&*store, "key", &data, absent()).await;
        assert!(content(&*store, "key").await == data);
    }
}

#[tokio::test]
async fn an_upload_that_fails_is_cancelled_and_its_session_is_in_no_message() {
    let Some(cloud) = Cloud::gcs() else { return };
    let (proxy, store) = cloud.proxied();
    proxy.once(|request| request.method == "PUT", || Some(Fault::Reply(403, String::new())));
    let session = Arc::new(Mutex::new(String::new()));
    let heard = session.clone();
    let write = Write {
        parts_started: Some(Arc::new(move |token| *heard.lock().unwrap() = token.into())),
        ..absent()
    };
    let error = store.write("key", bytes(vec![0; LARGE]), &write).await.unwrap_err();
    let (last, session) = (proxy.take_requests().pop().unwrap(), session.lock().unwrap().clone());
    assert!(
        last.method == "DELETE" && session.ends_with(&last.query) && !error.message.contains("upload_id")
    );
    store.abort_parts("key", &session).await.unwrap();
}

#[tokio::test]
async fn what_describes_an_object_lasts_through_a_copy_and_an_edit() {
    let Some(cloud) = Cloud::gcs() else { return };
    let store = cloud.open(&[]);
    let kept = [
        ("x-goog-encryption-kms-key-name", "projects/p/cryptoKeys/k/cryptoKeyVersions/1"),
        ("x-goog-meta-By Whom", "é"),
        ("x-goog-storage-class", "NEARLINE"),
    ];
    let mut write = absent();
    let all = [("content-encoding", "gzip")].into_iter().chain(kept);
    write.attributes.kept = all.map(|(name, value)| (name.into(), value.into())).collect();
    let plain = put(&*store, "plain", "packed", absent()).await;
    store.copy(&plain, "key", &write).await.unwrap();
    let (object, attributes) = store.stat("key").await.unwrap();
    assert!(object.cold && attributes == write.attributes, "{attributes:?}");
    assert_eq!(read_range(&*store, &object, 1..4).await.unwrap(), b"ack");
    put(&*store, "key", "edited", Write { attributes, ..over(&object) }).await;
    assert_eq!(store.stat("key").await.unwrap().1.kept, write.attributes.kept[1..]);
}

#[tokio::test]
async fn refusals_have_the_kind_that_a_filesystem_acts_on() {
    let Some(cloud) = Cloud::gcs() else { return };
    let (proxy, store) = cloud.proxied();
    for (status, reason, message, expected) in [
        (403, "rateLimitExceeded", "", None),
        (400, "corrupt", "Provided CRC32C does not match", None),
        (408, "requestTimeout", "", None),
        (409, "conflict", "", None),
        (502, "badGateway", "", None),
        (403, "retentionPolicyNotMet", "", Some(ErrorKind::Denied)),
        (400, "required", "Bucket is a requester pays bucket", Some(ErrorKind::Misconfigured)),
        (404, "notFound", "The specified bucket does not exist.", Some(ErrorKind::Misconfigured)),
        (413, "uploadTooLarge", "", Some(ErrorKind::TooLarge)),
        (400, "invalid", "", Some(ErrorKind::Other)),
    ] {
        let body =
            format!(r#"{{"error": {{"message": "{message}", "errors": [{{"reason": "{reason}"}}]}}}}"#);
        proxy.once(|_| true, move || Some(Fault::Reply(status, body)));
        assert_eq!(
            store.write(reason, bytes(""), &absent()).await.err().map(|error| error.kind),
            expected,
            "{reason}"
        );
    }
}

/// MinIO plays the S3 endpoint: given no condition, it too overwrites whatever is there.
#[tokio::test]
async fn hmac_keys_use_the_s3_endpoint_and_do_not_rely_on_its_conditions() {
    let Some(bucket) = Bucket::minio() else { return };
    let proxy = Proxy::to(&bucket);
    let source = Source::parse(format!("gs://{}", bucket.name)).unwrap();
    let store = open_tuned(&source, &keys_of(&bucket.through(&proxy)), small_parts()).unwrap();
    let old = put(&*store, "key", "old", absent()).await;
    bucket.put("key", "theirs");
    for write in [absent(), over(&old)] {
        assert_eq!(kind(store.write("key", bytes("ours"), &write).await), ErrorKind::Changed);
    }
    assert_eq!(kind(store.delete("key", &old.version).await), ErrorKind::Changed);
    let large = put(&*store, "large", vec![0; LARGE], absent()).await;
    store.copy(&large, "copy", &absent()).await.unwrap();
    for request in proxy.take_requests() {
        let unsupported = ["if-match", "if-none-match", "x-amz-copy-source-range"];
        assert!(unsupported.iter().all(|name| !request.headers.contains_key(*name)), "{request:?}");
    }
    assert_eq!(content(&*store, "key").await, b"theirs");
}
