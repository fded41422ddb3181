//! Starting and stopping the server, shared or private.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use rustix::process::Signal;
use sandmount_testkit::wait_for;
use serde_json::{Value, json};

use super::{Api, Server};
use crate::common::{Host, signal};

#[test]
fn a_restart_disturbs_no_sandbox() {
    let host = Host::new();
    let mut server = Server::start(&host, &[]);
    let created = server.create(json!({}));
    let name = created["name"].as_str().unwrap();
    server.post(&format!("@{name}/processes"), json!({ "command": "cat" })).is(201);
    assert!(server.stop().success());
    // Dropping a server kills it outright.
    Server::start(&host, &[]).send("POST", &format!("@{name}/processes/1/input"), b"still ").is(204);

    let server = Server::start(&host, &[]);
    assert_eq!(server.get(&format!("@{name}")).is(200)["supervisorPid"], created["supervisorPid"]);
    server.send("POST", &format!("@{name}/processes/1/input?close=true"), b"here").is(204);
    server.post(&format!("@{name}/processes/1/wait"), json!({})).is(200);
    assert_eq!(host.sandmount(&["logs", name, "1"]).ok(), "still here");
}

#[test]
fn a_shutdown_lets_requests_finish_and_takes_no_new_ones() {
    let host = Host::new();
    let mut server = Server::start(&host, &["--grace=1h"]);
    server.create(json!({ "name": "a" }));
    server.post("@a/processes", json!({ "command": "sleep 600" })).is(201);
    let script = "until [ -e go ]; do sleep 0.05; done; exit 5";
    let running = server.events("POST", "@a/exec", json!({ "command": script, "stream": true }));
    let following = server.events("GET", "@a/processes/1/output?follow=true", Value::Null);
    let _idle = server.connect();

    signal(server.child.id(), Signal::TERM);
    assert_eq!(following.last().unwrap()["error"]["message"], "the server is shutting down");
    assert!(TcpStream::connect(server.url.trim_start_matches("http://")).is_err());
    host.exec("a", "touch go").ok();
    assert_eq!(running.last().unwrap()["exitCode"], 5);
    assert!(server.child.wait().unwrap().success());

    let mut server = Server::start(&host, &["--grace=0"]);
    let endless = server.events("POST", "@a/exec", json!({ "command": "sleep 600", "stream": true }));
    assert!(server.stop().success());
    assert_eq!(endless.last().unwrap()["type"], "start");
}

#[test]
fn a_request_that_crosses_a_shutdown_is_answered_and_told_to_hang_up() {
    let host = Host::new();
    // A busy machine may make the request late.
    let reply = wait_for("a reply", || {
        let server = Server::start(&host, &[]);
        let mut kept = server.connect();
        // Connections are accepted in order, so after this reply the server has the first.
        server.get("/health").is(200);
        signal(server.child.id(), Signal::TERM);
        wait_for("the shutdown", || server.log().contains("stopping").then_some(()));
        // Long enough for a server that hangs up at once to have done so.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let mut reply = String::new();
        kept.write_all(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n").ok()?;
        kept.read_to_string(&mut reply).ok().filter(|len| *len > 0).map(|_| reply)
    });
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("\r\nconnection: close\r\n"), "{reply}");
}

#[test]
fn a_hibernated_sandbox_expires_with_nobody_asking() {
    let host = Host::new();
    let server = Server::start(&host, &[]);
    for (name, ttl) in [("kept", "1h"), ("brief", "1h")] {
        server.create(json!({ "name": name, "ttl": ttl }));
        server.post(&format!("@{name}/hibernate"), json!({})).is(200);
    }
    // A short TTL might pass before the sandbox has hibernated, so it is aged instead.
    let file = host.state().join("sandboxes/brief/record.json");
    let record = std::fs::read_to_string(&file).unwrap();
    std::fs::write(host.path("record"), record.replace(r#""secs":3600"#, r#""secs":1"#)).unwrap();
    std::fs::rename(host.path("record"), file).unwrap();
    wait_for("the expiry", || {
        server.log().contains(r#""message":"expired","sandbox":"brief""#).then_some(())
    });
    assert_eq!(host.sandbox_folders(), ["kept"]);
}

#[test]
fn a_private_server_has_full_authority_and_ends_with_its_parent() {
    let host = Host::new();
    host.write("anywhere/file", "mine");
    let mut command = host.command(&["serve", "--private"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let greeting: Value = serde_json::from_str(&greeting).unwrap();
    let api = Api::new(greeting["url"].as_str().unwrap(), greeting["apiKey"].as_str().unwrap());
    api.without_key().get("/v1/sandboxes").is(401);

    api.create(json!({ "name": "named", "volumes": ["./anywhere:/m"] }));
    let [unnamed, hibernated] = [(); 2].map(|()| api.create(json!({}))["name"].as_str().unwrap().to_owned());
    api.post(&format!("@{hibernated}/hibernate"), json!({})).is(200);
    api.post(&format!("@{unnamed}/fork"), json!({})).is(201);
    let _running =
        api.events("POST", &format!("@{unnamed}/exec"), json!({ "command": "sleep 600", "stream": true }));

    let ended = child.wait_with_output().unwrap();
    assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
    let mut left = host.sandbox_folders();
    left.sort();
    assert_eq!(left, ["named", &hibernated]);
    assert_eq!(
        (host.status("named"), host.exec("named", "cat /m/file").ok()),
        ("running".into(), "mine".into())
    );
}
