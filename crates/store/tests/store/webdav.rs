//! What is particular to WebDAV: its conditions, its statuses, and the ways to name a server.

use std::fs;

use sandmount_testkit::{Answer, Fault, Mock, Proxy};

use crate::*;

fn proxied(server: FileServer) -> Option<(Served, Proxy)> {
    let server = Arc::new(Share::uncached(server)?);
    let proxy = Proxy::to_port(server.port);
    Some((Served { store: open_at(&Backend::of(server.clone()), proxy.port(), &[]), server }, proxy))
}

#[tokio::test]
async fn a_write_that_slips_in_after_our_look_survives_where_the_server_can_tell() {
    for (server, method, replaces) in [
        (FileServer::Apache, "PUT", false),
        (FileServer::Apache, "PUT", true),
        (FileServer::RcloneDav, "MOVE", false),
    ] {
        let Some((store, proxy)) = proxied(server) else { continue };
        let (path, mut write) = (store.server.root().join("f"), absent());
        store.list(&List::default()).await.unwrap();
        if replaces {
            // Old enough for a strong tag.
            fs::File::create(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            write = over(&store.stat("f").await.unwrap().0);
        }
        let theirs = path.clone();
        proxy.once(
            move |request| request.method == method,
            move || fs::write(theirs, "theirs").map(|()| None).unwrap(),
        );
        assert_eq!(kind(store.write("f", bytes("ours"), &write).await), ErrorKind::Changed, "{server:?}");
        assert_eq!(fs::read(path).unwrap(), b"theirs");
        assert_eq!(fs::read_dir(store.server.root()).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn a_small_file_costs_two_requests_to_write_and_one_to_read() {
    let Some((store, proxy)) = proxied(FileServer::Apache) else { return };
    store.list(&List::default()).await.unwrap();
    let version = store.write("f", bytes("data"), &absent()).await.unwrap();
    store.read("f", &version, 0..4).await.map(drop).unwrap();
    let methods: Vec<_> = proxy.take_requests().into_iter().map(|request| request.method).collect();
    assert_eq!(methods, ["PROPFIND", "PUT", "PROPFIND", "GET"]);
}

#[tokio::test]
async fn each_status_means_what_rfc_4918_says() {
    let Some((store, proxy)) = proxied(FileServer::Apache) else { return };
    store.list(&List::default()).await.unwrap();
    for status in [408, 423, 429, 502, 503, 504] {
        proxy.once(|request| request.method == "PUT", move || Some(Fault::Reply(status, String::new())));
        put(&*store, &status.to_string(), "retried", absent()).await;
    }
    for (status, expected) in [
        (301, ErrorKind::Misconfigured),
        (401, ErrorKind::Unauthorized),
        (403, ErrorKind::Denied),
        (413, ErrorKind::TooLarge),
        (507, ErrorKind::Full),
    ] {
        proxy.set_rule(move |request| (request.method == "PUT").then(|| Fault::Reply(status, String::new())));
        assert_eq!(kind(store.write("f", bytes("data"), &absent()).await), expected);
    }
    for (status, page) in [(200, "<html>Please log in</html>"), (405, "")] {
        proxy.set_rule(move |_| Some(Fault::Reply(status, page.into())));
        assert!(
            store.list(&List::default()).await.unwrap_err().message.contains("does not answer as WebDAV")
        );
    }
}

#[tokio::test]
async fn retry_after_holds_back_every_call() {
    let busy = Mock::start(|_| Answer::new(503, "").with("retry-after", 300));
    let store =
        open(&Source::parse("dav:///folder").unwrap(), &Keys::from_iter([("url", busy.url())])).unwrap();
    assert_eq!(kind(store.list(&List::default()).await), ErrorKind::Unavailable);
    assert!(store.stat("key").await.unwrap_err().message.contains("asked for a pause"));
    assert_eq!(store.traffic().requests, 1);
}

#[tokio::test]
async fn a_folder_may_be_named_under_a_url() {
    let Some(share) = Share::start(FileServer::Apache) else { return };
    fs::create_dir_all(share.root().join("a b/c%d")).unwrap();
    let try_open = |source: &str, more: &[(&'static str, &str)]| {
        let keys =
            share.keys().into_iter().chain(more.iter().map(|(name, value)| (*name, value.to_string())));
        open(&Source::parse(source).unwrap(), &keys.collect())
    };
    let url = format!("http://127.0.0.1:{}/root/a%20b/", share.port);
    put(&*try_open("dav:///c%d", &[("url", &url), ("vendor", "Apache")]).unwrap(), "f", "data", absent())
        .await;
    assert!(share.root().join("a b/c%d/f").exists());
    for (source, keys, cause) in [
        ("dav:///x", &[][..], "names no server"),
        ("davs:///x", &[("url", &*url)], "not https"),
        ("dav://localhost/x", &[("url", &url)], "different servers"),
        ("dav://localhost", &[("vendor", "nxtcloud")], "unknown vendor"),
    ] {
        assert!(try_open(source, keys).err().unwrap().message().contains(cause), "{source}");
    }
}

#[tokio::test]
async fn a_folder_is_spared_where_listings_leave_out_dot_names() {
    let Some((store, proxy)) = proxied(FileServer::RcloneDav) else { return };
    store.list(&List::default()).await.unwrap();
    put(&*store, "d/.env", "data", absent()).await;
    let nothing = || Fault::Reply(207, r#"<multistatus xmlns="DAV:"/>"#.into());
    proxy.set_rule(move |request| {
        request.headers.get("depth").is_some_and(|depth| depth == "1").then(nothing)
    });
    assert_eq!(kind(store.delete("d/", &Version::directory()).await), ErrorKind::Changed);
    assert_eq!(fs::read_dir(store.server.root().join("d")).unwrap().count(), 1);
    assert_eq!(content(&*store, "d/.env").await, b"data");
}

#[tokio::test]
async fn on_nextcloud_a_large_file_is_one_conditional_put() {
    let Some(share) = Share::start(FileServer::Apache).map(Arc::new) else { return };
    let proxy = Proxy::to_port(share.port);
    let store = open_at(&Backend::of(share.clone()), proxy.port(), &[("vendor", "nextcloud".into())]);
    let data = sandmount_testkit::noise(1, 2 << 20);
    store.write("f", Body::Bytes(data.clone().into()), &absent()).await.unwrap();
    let changes = proxy.take_requests().into_iter().filter(|request| request.method != "PROPFIND");
    let changes = Vec::from_iter(changes.map(|it| (it.method, it.headers.get("if-none-match").cloned())));
    assert_eq!(changes, [("PUT".to_owned(), Some("*".to_owned()))]);
    assert!(fs::read(share.root().join("f")).unwrap() == data);
}

#[tokio::test]
async fn a_bearer_token_is_the_login() {
    const FOLDER: &str = r#"<multistatus xmlns="DAV:"><response><href>/d/</href><propstat>
        <prop><resourcetype><collection/></resourcetype></prop><status>HTTP/1.1 200 OK</status>
        </propstat></response></multistatus>"#;
    let server = Mock::start(|question| match question.header("authorization") {
        "Bearer right" => Answer::new(207, FOLDER),
        _ => Answer::new(401, "").with("www-authenticate", "Bearer"),
    });
    let with_token = |token| {
        let keys = Keys::from_iter([("url", &*server.url()), ("bearer_token", token)]);
        open(&Source::parse("dav:///d").unwrap(), &keys).unwrap()
    };
    with_token("right").list(&List::default()).await.unwrap();
    assert_eq!(kind(with_token("wrong").list(&List::default()).await), ErrorKind::Unauthorized);
}
