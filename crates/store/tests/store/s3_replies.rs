//! What the S3 store makes of wrong settings, and of replies that the test servers never give.

use std::io::Read;
use std::io::Write as _;
use std::net::TcpListener;

use sandmount_testkit::{Fault, Proxy, Server, free_port};

use crate::*;

/// The message and hint with which a listing fails, once one key has another value.
async fn refusal(bucket: &Bucket, name: &str, value: &str, expected: ErrorKind) -> String {
    let mut keys = keys_of(bucket);
    keys.set(name, value);
    let store = open(&Source::parse(bucket.url()).unwrap(), &keys).unwrap();
    let error = store.list(&List::default()).await.unwrap_err();
    let text = format!("{}; {}", error.message, error.hint.unwrap());
    assert_eq!(error.kind, expected, "{text}");
    assert!(!text.contains(&bucket.credentials.secret_access_key));
    text
}

#[tokio::test]
async fn wrong_keys_and_a_missing_bucket_are_named() {
    for mut bucket in Bucket::on_each_server() {
        assert!(
            refusal(&bucket, "access_key_id", "x", ErrorKind::Unauthorized)
                .await
                .contains("check access_key_id")
        );
        assert!(
            refusal(&bucket, "secret_access_key", "x", ErrorKind::Unauthorized)
                .await
                .contains("secret key is wrong")
        );
        assert!(refusal(&bucket, "anonymous", "true", ErrorKind::Denied).await.contains("without keys"));
        bucket.name = "missing".into();
        assert!(
            refusal(&bucket, "provider", "other", ErrorKind::Misconfigured)
                .await
                .contains("no bucket `missing`")
        );
    }
}

#[tokio::test]
async fn a_wrong_region_is_answered_with_the_right_one() {
    let Some(bucket) = Bucket::minio() else { return };
    let text = refusal(&bucket, "region", "eu-west-1", ErrorKind::Misconfigured).await;
    assert_eq!(text, "the bucket is in us-east-1, not eu-west-1; add region=us-east-1 to the mount");
}

#[tokio::test]
async fn an_endpoint_that_is_not_the_store_is_named() {
    let Some(bucket) = Bucket::minio() else { return };
    let dead = format!("http://127.0.0.1:{}", free_port());
    let text = refusal(&bucket, "endpoint", &dead, ErrorKind::Unavailable).await;
    assert!(text.starts_with(&format!("no answer from {dead}: Connection refused")), "{text}");

    let proxy = Proxy::to(&bucket);
    for (status, page) in
        [(200, "<html><body>Sign in</body></html>"), (200, "{}"), (200, "<a/>"), (404, "Not found")]
    {
        proxy.set_rule(move |_| Some(Fault::Reply(status, page.into())));
        assert!(
            refusal(&bucket, "endpoint", &proxy.endpoint(), ErrorKind::Misconfigured)
                .await
                .contains("S3 address")
        );
    }

    let plain = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = plain.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        let (mut client, _) = plain.accept().unwrap();
        client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
        client.read_to_end(&mut Vec::new())
    });
    assert!(refusal(&bucket, "endpoint", &address, ErrorKind::Misconfigured).await.contains("with http://"));
}

#[tokio::test]
async fn keys_for_one_prefix_list_and_read_it() {
    for bucket in Server::ALL.into_iter().filter_map(Bucket::with_limited_keys) {
        bucket.put("allowed/file", "data");
        let store = s3(&bucket, "allowed", small_parts());
        assert_eq!(store.list(&List::default()).await.unwrap().objects[0].key, "file");
        assert_eq!(content(&*store, "file").await, b"data");
        assert_eq!(kind(store.stat("none").await), ErrorKind::NotFound);
        assert_eq!(kind(store.write("new", bytes(""), &absent()).await), ErrorKind::Denied);
        assert_eq!(kind(s3(&bucket, "", small_parts()).list(&List::default()).await), ErrorKind::Denied);
    }
}

#[tokio::test]
async fn a_missing_key_that_aws_denies_is_not_found() {
    let Some(bucket) = Bucket::minio() else { return };
    let proxy = Proxy::to(&bucket);
    proxy.set_rule(|request| (request.method == "HEAD").then(|| Fault::Reply(403, String::new())));
    bucket.put("there", "data");
    let store = s3(&bucket.through(&proxy), "", small_parts());
    assert_eq!(kind(store.stat("the").await), ErrorKind::NotFound);
    assert_eq!(kind(store.stat("there").await), ErrorKind::Denied);
}

#[tokio::test]
async fn a_prefix_reaches_only_its_own_keys() {
    for bucket in Bucket::on_each_server() {
        bucket.put("ab/x", "theirs");
        let store = s3(&bucket, "a", small_parts());
        put(&*store, "x", "ours", absent()).await;
        assert_eq!(store.list(&List { recursive: true, ..List::default() }).await.unwrap().objects.len(), 1);
        assert_eq!(bucket.list(), ["a/x", "ab/x"]);
    }
}

#[tokio::test]
async fn encryption_and_metadata_last_through_a_copy_and_an_edit() {
    let Some(bucket) = Bucket::minio() else { return };
    let kept =
        [("content-type", "text/x-odd"), ("x-amz-server-side-encryption", "AES256"), ("x-amz-meta-by", "al")];
    let about_content = [("x-amz-meta-md5chksum", "of data"), ("content-encoding", "br")];
    bucket.put_with("old", "data", &[&kept[..], &about_content].concat());
    let store = s3(&bucket, "", small_parts());
    let (object, attributes) = store.stat("old").await.unwrap();
    store.copy(&object, "new", &Write { attributes: attributes.clone(), ..absent() }).await.unwrap();
    put(&*store, "old", "edited", Write { attributes, ..over(&object) }).await;
    for (name, value) in kept {
        assert_eq!([bucket.header("old", name).unwrap(), bucket.header("new", name).unwrap()], [value; 2]);
    }
    for (name, value) in about_content {
        assert_eq!([bucket.header("new", name), bucket.header("old", name)], [Some(value.to_owned()), None]);
    }
}

#[tokio::test]
async fn listings_in_the_forms_of_other_servers_are_read_exactly() {
    let Some(bucket) = Bucket::minio() else { return };
    let proxy = Proxy::to(&bucket);
    let store = s3(&bucket.through(&proxy), "p", small_parts());
    let list = async |keys: &[&str], rest: &str| {
        let entry = |key| {
            format!("<Contents><Key>{key}</Key><Size>1</Size><StorageClass>GLACIER</StorageClass></Contents>")
        };
        let page = format!(
            "<ListBucketResult>{}{rest}</ListBucketResult>",
            keys.iter().map(entry).collect::<String>()
        );
        proxy.set_rule(move |_| Some(Fault::Reply(200, page.clone())));
        let page = store.list(&List { token: Some("this".into()), ..List::default() }).await?;
        assert!(page.objects.iter().all(|object| object.cold));
        Ok((Vec::from_iter(page.objects.into_iter().map(|object| object.key)).join("|"), page.next))
    };
    let plain = list(&["p/ a+%20&amp; ", "p/a//b", "p/../x", "outside"], "").await.unwrap();
    assert_eq!(plain, (" a+%20& |a//b|../x".into(), None));
    assert_eq!(list(&["p%2Fa+b%2B"], "<EncodingType>url</EncodingType>").await.unwrap().0, "a b+");
    let more = |token| {
        format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>")
    };
    assert_eq!(list(&[], &more("a+b=")).await.unwrap(), (String::new(), Some("a+b=".into())));
    assert_eq!(kind(list(&[], &more("")).await), ErrorKind::Other);
    assert_eq!(kind(list(&[], &more("this")).await), ErrorKind::Other);
}

#[tokio::test]
async fn refusals_have_the_kind_that_a_filesystem_acts_on() {
    let Some(bucket) = Bucket::minio() else { return };
    let proxy = Proxy::to(&bucket);
    let store = s3(&bucket.through(&proxy), "", small_parts());
    for (status, code, expected) in [
        (400, "ExpiredToken", ErrorKind::Unauthorized),
        (403, "RequestTimeTooSkewed", ErrorKind::Misconfigured),
        (403, "InvalidObjectState", ErrorKind::Archived),
        (507, "XMinioStorageFull", ErrorKind::Full),
        (400, "EntityTooLarge", ErrorKind::TooLarge),
        (400, "Unheard", ErrorKind::Other),
    ] {
        proxy.set_rule(move |_| Some(Fault::error(status, code)));
        assert_eq!(kind(store.read("key", &Version("v".into()), 0..1).await), expected);
        assert_eq!(proxy.take_requests().len(), 1, "{code} is not worth a retry");
    }
}

/// The conformance suite has to allow other protocols more.
#[tokio::test]
async fn reads_and_copies_carry_every_attribute_and_only_contents_count_as_written() {
    let owned_by = |owner: &str| {
        let mut write = absent();
        write.attributes.content_type = Some("text/csv".into());
        write.attributes.kept =
            vec![("cache-control".into(), "max-age=60".into()), ("x-amz-meta-owner".into(), owner.into())];
        write
    };
    for bucket in Bucket::on_each_server() {
        let store = s3(&bucket, "", Tuning::default());
        let (first, second) = (owned_by("two  words"), owned_by("bo"));
        let object = put(&*store, "key", "a,b", first.clone()).await;
        assert_eq!(store.traffic().bytes_written, object.size);
        assert_eq!(store.read("key", &object.version, 1..2).await.unwrap().attributes, first.attributes);
        store.copy(&object, "copy", &second).await.unwrap();
        assert_eq!(store.stat("copy").await.unwrap().1, second.attributes);
    }
}

#[tokio::test]
async fn a_public_bucket_is_read_without_keys() {
    let Some(bucket) = Bucket::minio() else { return };
    bucket.put("key", "data");
    bucket.make_public();
    let keys = Keys::from_iter([("endpoint", &*bucket.endpoint), ("anonymous", "true")]);
    let store = open(&Source::parse(bucket.url()).unwrap(), &keys).unwrap();
    store.list(&List::default()).await.unwrap();
    assert_eq!(content(&*store, "key").await, b"data");
    assert_eq!(kind(store.write("new", bytes(""), &absent()).await), ErrorKind::Denied);
}
