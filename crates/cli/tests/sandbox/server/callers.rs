//! Who may call, and what a caller cannot get from the server's machine, on any protocol.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};

use sandmount_testkit::{Bucket, free_port};
use serde_json::{Value, json};

use super::{Api, KEY, Reply, Server};
use crate::common::{Host, Ran};
use crate::images::registry::{Registry, busybox_root};

/// A port of the test's own, which the server has not been allowed.
struct Tripwire(TcpListener);

impl Tripwire {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(self.0.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

/// Asks for a sandbox with this mount in each way that there is, given a running sandbox `a`.
fn every_way_to_mount(server: &Api, mount: &Value) -> Vec<Reply> {
    let options = json!({ "mounts": [mount] });
    let mut asking = server.events("POST", "/v1/groups/g/keys/asked", json!({}));
    let answer = json!({ "ticket": asking.next().unwrap()["ticket"], "options": options });
    let answered = server.post("/v1/groups/g/keys/asked/options", answer);
    let last = asking.last().unwrap();
    vec![
        server.post("/v1/sandboxes", options.clone()),
        server.post("/v1/sandboxes", json!({ "key": "k", "mounts": [mount] })),
        server.post("/v1/groups/g/keys/fixed", json!({ "options": options })),
        if answered.status == 204 { as_reply(&last) } else { answered },
        server.post("@a/fork", options),
        server.post("@a/mounts", mount.clone()),
        server.post("/api/sandboxes/a/mounts", mount.clone()),
    ]
}

fn as_reply(event: &Value) -> Reply {
    Reply {
        status: if event["error"]["kind"] == "permission" { 403 } else { 0 },
        bytes: event.to_string().into(),
    }
}

#[track_caller]
fn all_refused(replies: Vec<Reply>, text: &str) {
    for (way, reply) in replies.iter().enumerate() {
        assert!(
            reply.status == 403 && reply.text().contains(text),
            "way {way}: {} {}",
            reply.status,
            reply.text()
        );
    }
}

#[test]
fn every_route_but_health_needs_the_key() {
    let host = Host::new();
    let server = Server::start(&host, &[]);
    let document = server.get("/openapi.json").is(200);
    let mut routes = [
        "GET /nowhere",
        "GET /health/x",
        "POST /api/sandboxes",
        "GET /api/sandboxes/a/files",
        "POST /api/v1/rpc",
    ]
    .map(String::from)
    .to_vec();
    for (path, methods) in
        document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/health")
    {
        let path = path.replace(['{', '}'], "");
        routes.extend(
            methods.as_object().unwrap().keys().map(|method| format!("{} {path}", method.to_uppercase())),
        );
    }
    assert!(routes.len() > 50);
    let nobody = server.without_key();
    let strangers = [
        nobody.clone(),
        nobody.with("authorization", &format!("Bearer {KEY}x")),
        nobody.with("x-api-key", &KEY[1..]).with("authorization", "Bearer "),
    ];
    for (method, path) in routes.iter().filter_map(|route| route.split_once(' ')) {
        for stranger in &strangers {
            assert!(stranger.send(method, path, b"{}").is(401)["error"] != Value::Null, "{method} {path}");
        }
    }
    assert_eq!(nobody.get("/health").is(200)["status"], "ok");
    nobody.with("x-api-key", KEY).get("/v1/sandboxes").is(200);
    assert!(nobody.get("/api/sandboxes").is(401)["error"].is_string());
    assert_eq!(host.sandbox_folders(), [""; 0]);
}

#[test]
fn with_no_key_set_one_is_made_kept_private_and_used_again() {
    let host = Host::new();
    let home = host.home().display().to_string();
    let server =
        Server::of(&host, Server::command(&host, &["--allow-path", &home]).env("SANDMOUNT_API_KEY", ""));
    server.without_key().get("/v1/sandboxes").is(401);
    let key = host.sandmount(&["serve", "--print-key"]).ok().trim().to_owned();
    let file = host.state().join("server/api-key");
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(key.len() > 40 && !server.log().contains(&key));

    let api = Api::new(&server.url, &key);
    let mount = |path: &std::path::Path| json!({ "name": "a", "volumes": [{ "host": path, "mount": "/m" }] });
    api.post("/v1/sandboxes", mount(&file)).fails(403, "permission", "own state");
    api.create(mount(&host.home()));
    assert_eq!(api.run("a", "find /m -name api-key"), "");
    Api::new(&Server::of(&host, &mut Server::command(&host, &[])).url, &key).get("@a").is(200);
}

#[test]
fn only_paths_in_an_allowed_folder_can_be_used() {
    let host = Host::new();
    host.write("shared/inner/file", "inside");
    host.write("shared-not/secret", "outside");
    symlink("../shared-not", host.path("shared/out")).unwrap();
    symlink("../nothing", host.path("shared/dangling")).unwrap();
    symlink("inner", host.path("shared/in")).unwrap();
    let server = Server::start(&host, &["--allow-path", "shared"]);
    server.create(json!({ "name": "a" }));
    let outside = [
        "shared-not",
        "missing",
        "shared/../shared-not",
        "shared/out",
        "shared/out/secret",
        "shared/dangling",
        "",
    ];
    for path in outside.map(|path| host.path(path)) {
        let mut replies = every_way_to_mount(&server, &json!({ "source": path, "path": "/m" }));
        replies.push(server.post("/v1/sandboxes", json!({ "image": path })));
        replies.push(server.post("/v1/sandboxes", json!({ "volumes": [format!("{}:/m", path.display())] })));
        replies.push(server.post("/api/sandboxes", json!({ "templateID": path })));
        for sandbox in ["a", "new"] {
            let config = json!({ "volumes": [{ "host": path, "mount": "/m" }] });
            replies.push(server.rpc("sandbox.start", json!({ "sandbox": sandbox, "config": config })));
        }
        replies.push(server.rpc("sandbox.start", json!({ "sandbox": "new", "config": { "image": path } })));
        all_refused(replies, "--allow-path");
    }
    assert_eq!(host.sandbox_folders(), ["a"]);
    server.post("@a/mounts", json!({ "source": "shared/missing", "path": "/m" })).fails(
        404,
        "not_found",
        "no such",
    );
    server.post("@a/mounts", json!({ "source": "shared/in", "path": "/m" })).is(201);
    assert_eq!(server.run("a", "cat /m/file"), "inside");
}

#[test]
fn a_folder_that_became_a_link_is_not_followed_at_a_wake() {
    let host = Host::new();
    let Some(()) = busybox_root(&host, "shared/root") else { return };
    busybox_root(&host, "private").unwrap();
    host.write("private/secret", "outside");
    host.mkdir("shared/data");
    let server = Server::start(&host, &["--allow-path", "shared"]);
    server.create(json!({ "name": "a", "mounts": ["shared/data:/bound", "shared/data:/staged:staged"] }));
    server.create(json!({ "name": "b", "image": "./shared/root" }));
    server.run("a", "echo planted > /staged/new");
    for name in ["a", "b"] {
        server.post(&format!("@{name}/hibernate"), json!({})).is(200);
    }
    for folder in ["shared/data", "shared/root"].map(|folder| host.path(folder)) {
        fs::remove_dir_all(&folder).unwrap();
        symlink("../private", folder).unwrap();
    }
    assert!(server.post("@a/apply", json!({})).status >= 400 && !host.path("private/new").exists());
    assert_eq!(server.run("a", "cat /*/secret; true"), "");
    assert!(
        server.get("@a/mounts").is(200).as_array().unwrap().iter().all(|mount| mount["status"] == "error")
    );
    assert!(server.get("@b/files?path=/secret").text().contains("cannot wake b"));
    for reply in [server.post("@a/fork", json!({})), server.post("@b/fork", json!({}))] {
        assert!(reply.status >= 400, "{}", reply.text());
    }
}

#[test]
fn a_private_address_needs_its_flag() {
    let host = Host::new();
    let (wire, server) = (Tripwire::new(), Server::start(&host, &[]));
    server.create(json!({ "name": "a" }));
    for name in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"] {
        let address = format!("{name}:{}", wire.port());
        let creds =
            json!({ "endpoint": format!("http://{address}"), "accessKeyId": "a", "secretAccessKey": "b" });
        let mut replies =
            every_way_to_mount(&server, &json!({ "remote": "s3:bucket", "path": "/m", "creds": creds }));
        replies.push(server.post("/v1/sandboxes", json!({ "allowHosts": [address] })));
        replies.push(server.post("@a/fork", json!({ "allowHosts": [address] })));
        replies.push(server.post("/v1/sandboxes", json!({ "image": format!("{address}/app") })));
        replies.push(server.post("/v1/images", json!({ "name": format!("{address}/app") })));
        replies.push(server.post("/api/sandboxes", json!({ "templateID": format!("{address}/app") })));
        all_refused(replies, "--allow-endpoint");
    }
    wire.assert_untouched();

    let port = format!("{}:80", free_port());
    server.post("/v1/sandboxes", json!({ "ports": [port] })).fails(403, "permission", "--allow-port");
    all_refused(
        vec![server.rpc("sandbox.start", json!({ "sandbox": "b", "config": { "ports": [port] } }))],
        "--allow-port",
    );
    assert_eq!(server.create(json!({ "ports": [80] }))["ports"][0]["address"], "127.0.0.1");
}

#[test]
fn an_allowed_endpoint_cannot_redirect_to_one_that_is_not() {
    let (host, wire) = (Host::new(), Tripwire::new());
    let redirector = TcpListener::bind("127.0.0.1:0").unwrap();
    let (allowed, elsewhere) = (redirector.local_addr().unwrap().to_string(), wire.port());
    std::thread::spawn(move || {
        for mut stream in redirector.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            let location = format!("location: http://127.0.0.1:{elsewhere}/\r\nconnection: close");
            let _ = write!(stream, "HTTP/1.1 307 Moved\r\n{location}\r\ncontent-length: 0\r\n\r\n");
        }
    });
    let server = Server::start(&host, &["--allow-endpoint", &allowed]);
    let refused = format!("may not reach 127.0.0.1:{elsewhere}");
    server.post("/v1/images", json!({ "name": format!("{allowed}/app") })).fails(403, "permission", &refused);
    let mount = json!({ "source": "s3://bucket", "path": "/m", "endpoint": format!("http://{allowed}"), "anonymous": true });
    assert!(server.post("/v1/sandboxes", json!({ "mounts": [mount] })).status >= 400);
    wire.assert_untouched();
}

#[test]
fn a_caller_gets_the_servers_storage_keys_only_through_a_profile() {
    let Some(bucket) = Bucket::minio() else { return };
    bucket.put("acme/file", "for acme");
    let host = Host::new();
    let endpoint = bucket.mount_keys().into_iter().find(|(name, _)| *name == "endpoint").unwrap().1;
    let keys: String = bucket.mount_keys().iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    let file = host.write("shared/keys", keys);
    let profile = format!(
        "[profiles.tenant]\nmounts = [{{ source = \"{}/{{key}}\", path = \"/data\" }}]",
        bucket.url()
    );
    host.write("config.toml", profile);
    let options =
        ["--config=config.toml", "--allow-path=shared", "--allow-endpoint", &endpoint["http://".len()..]];
    let server = Server::of(
        &host,
        Server::command(&host, &options)
            .env("SANDMOUNT_API_KEY", KEY)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .envs(bucket.env()),
    );

    server.create(json!({ "name": "a" }));
    assert_eq!(server.run("a", "env | grep -e AWS -e SANDMOUNT_API; true"), "");
    let mount = |field: &str, value: Value| json!({ "source": bucket.url(), "path": "/m", "endpoint": endpoint, field: value });
    let without_keys = server.post("@a/mounts", mount("region", json!("us-east-1")));
    without_keys.fails(400, "invalid", "give them in the mount's `creds`");
    for (field, value) in [("creds", json!(file)), ("profile", json!("default")), ("env_auth", json!(true))] {
        all_refused(every_way_to_mount(&server, &mount(field, value)), "server");
    }
    let local = json!({ "remote": "disk:", "rcloneConfig": "[disk]\ntype = local", "path": "/m" });
    all_refused(every_way_to_mount(&server, &local), "--allow-rclone");

    for _ in 0..2 {
        assert_eq!(server.create(json!({ "profile": "tenant", "key": "acme" }))["name"], "tenant.acme");
    }
    assert_eq!(server.run("tenant.acme", "cat /data/file"), "for acme");
    server.post("/v1/sandboxes", json!({ "profile": "tenant", "key": "../x" })).fails(400, "invalid", "name");
}

#[test]
fn a_caller_gets_the_servers_registry_login_only_through_a_profile() {
    let host = Host::new();
    let Some(registry) = Registry::start(&host, format!("127.0.0.1:{}", free_port()), None) else { return };
    registry.log_in(&host);
    let image = format!("{}/app:1", registry.address);
    host.write("config.toml", format!("[profiles.app]\nimage = \"{image}\""));
    let server = Server::start(&host, &["--config=config.toml", "--allow-endpoint", &registry.address]);
    server.post("/v1/sandboxes", json!({ "image": image })).fails(
        422,
        "unauthorized",
        "whoever runs the server",
    );
    server.create(json!({ "name": "a", "profile": "app" }));
    assert_eq!(server.run("a", "echo $GREETING"), "hello\n");
}

#[test]
fn no_reply_and_no_log_holds_a_key() {
    let Some(bucket) = Bucket::minio() else { return };
    let host = Host::new();
    let creds: serde_json::Map<_, _> =
        bucket.mount_keys().into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let (secret, endpoint) =
        (creds["secret_access_key"].as_str().unwrap(), creds["endpoint"].as_str().unwrap());
    let mut server = Server::start(&host, &["--allow-endpoint", &endpoint["http://".len()..]]);
    let mount = json!({ "source": bucket.url(), "path": "/m", "creds": creds });
    let changed = |pointer: &str, value: Value| {
        let mut mount = mount.clone();
        mount["path"] = "/other".into();
        *mount.pointer_mut(pointer).unwrap() = value;
        mount
    };
    let mut replies = vec![server.post("/v1/sandboxes", json!({ "name": "a", "mounts": [mount] }))];
    replies[0].is(201);
    for flawed in [
        changed("/creds/secret_access_key", json!(format!("{secret}-wrong"))),
        changed("/creds/secret_access_key", json!([secret])),
        changed("/creds", json!([secret])),
        changed("/creds/endpoint", json!(endpoint.replace("//", &format!("//me:{secret}@")))),
        changed("/source", json!(format!("s3://me:{secret}@bucket"))),
        json!({ "path": "/other", "remote": format!(":s3,secret_access_key={secret}:bucket") }),
        json!({ "path": "/other", "source": "s3://bucket", "readOnly": secret }),
    ] {
        for route in ["@a/mounts", "/api/sandboxes/a/mounts"] {
            replies.push(server.post(route, flawed.clone()));
            assert!(
                (400..500).contains(&replies.last().unwrap().status),
                "{}",
                replies.last().unwrap().text()
            );
        }
    }
    replies.push(server.send("POST", "@a/mounts", format!("{{\"creds\": \"{secret}").as_bytes()));
    replies.push(server.post("@a/hibernate", json!({})));
    let routes =
        ["/v1/sandboxes", "@a", "@a/mounts", "@a/context", "@a/tools", "/api/sandboxes/a/mounts", "/metrics"];
    replies.extend(routes.map(|route| server.get(route)));
    replies.push(server.get(&format!("/{secret}?api_key={KEY}")));
    assert!(server.stop().success());
    for text in replies.iter().map(Reply::text).chain([server.log()]) {
        assert!(!text.contains(secret) && !text.contains(KEY), "{text}");
    }
    let lines: Vec<Value> = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let is_hibernate = |line: &&Value| line["route"] == "/v1/sandboxes/{name}/hibernate";
    let line = lines.iter().find(is_hibernate).unwrap();
    assert_eq!((&line["sandbox"], &line["status"]), (&json!("a"), &json!(200)));
}

#[test]
fn a_flag_that_cannot_work_stops_the_server_from_starting() {
    let host = Host::new();
    let start = |options: &[&str]| Ran::of(&mut Server::command(&host, options));
    start(&["--allow-path", "missing"]).fails(1, "cannot allow missing");
    start(&["--allow-endpoint", "*"]).fails(1, "wildcard");
    start(&["--allow-provider", "nativ"]).fails(1, "did you mean");
    start(&["--allow-path", ".", "--config", "later/config.toml"]).fails(1, "could write profiles");
    start(&["--config", "/usr/bin/env"]).fails(1, "in the host image");
    start(&["--private"]).fails(2, "cannot be used with");
    let taken = Tripwire::new();
    host.sandmount(&["serve", "--listen", &format!("127.0.0.1:{}", taken.port())]).fails(3, "cannot listen");
}

#[test]
fn a_server_that_sends_sandboxes_elsewhere_offers_nothing_of_its_own_machine() {
    let host = Host::new();
    let mut command = Server::command(&host, &[]);
    let server =
        Server::of(&host, command.env("SANDMOUNT_API_KEY", KEY).env("SANDMOUNT_PROVIDER", "kubernetes"));
    server.post("/v1/sandboxes", json!({ "provider": "native" })).fails(
        403,
        "permission",
        "--allow-provider native",
    );
    server.post("/v1/sandboxes", json!({ "image": "localhost/own:1" })).fails(
        403,
        "permission",
        "ALLOW_IMAGES",
    );
    server.post("/v1/volumes", json!({ "name": "v" })).fails(422, "unsupported", "run on kubernetes");
}
