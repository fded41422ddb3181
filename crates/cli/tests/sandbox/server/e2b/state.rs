//! The server holds no state: any server with the key takes over, and timeouts need none.

use std::thread;

use rustix::process::Signal;
use sandmount_testkit::wait_for;
use serde_json::json;

use super::{Created, output, serve};
use crate::common::{Host, signal};

#[test]
fn another_server_takes_over_metadata_tokens_commands_and_watchers() {
    let host = Host::new();
    let (first, second) = (serve(&host, &[]), serve(&host, &[]));
    let sandbox = Created::by(&first, json!({ "metadata": { "job": "7" }, "timeout": 1000 }));
    let envd = sandbox.envd(&first);
    let script = "read line; echo $line | tee answer";
    let mut stream = envd.start(script);
    let pid = stream.next().unwrap()["event"]["start"]["pid"].clone();
    let watcher = envd.call("/filesystem.Filesystem/CreateWatcher", json!({})).is(200);
    first.post(&sandbox.route("/timeout"), json!({ "timeout": 2000 })).is(204);
    let described = first.get(&sandbox.route("")).is(200);
    signal(first.child.id(), Signal::KILL);
    assert_eq!(stream.next(), None);

    assert_eq!(second.get(&sandbox.route("")).is(200), described);
    assert_eq!(second.get("/v2/sandboxes?metadata=job%3D7").is(200)[0]["sandboxID"], sandbox.id);
    let envd = sandbox.envd(&second);
    assert_eq!(envd.call("/process.Process/List", json!({})).is(200)["processes"][0]["pid"], pid);
    let mut stream = envd.stream("/process.Process/Connect", json!({ "process": { "tag": script } }));
    stream.next().unwrap();
    envd.call(
        "/process.Process/SendInput",
        json!({ "process": { "pid": pid }, "input": { "stdin": "aGkK" } }),
    )
    .is(200);
    assert_eq!(output(stream), "hi\n");
    assert_eq!(
        envd.call("/filesystem.Filesystem/GetWatcherEvents", watcher).is(200)["events"][0]["name"],
        "answer"
    );
}

#[test]
fn timeouts_kill_and_pause_with_no_server_running() {
    let host = Host::new();
    let mut server = serve(&host, &[]);
    let [killed, paused, hibernated, dropped] = [
        json!({}),
        json!({ "autoPause": true }),
        json!({ "autoPause": true, "autoPauseMemory": false }),
        json!({ "autoPause": true, "pausedRetentionSeconds": 1 }),
    ]
    .map(|options| Created::by(&server, options));
    for sandbox in [&killed, &paused, &hibernated, &dropped] {
        server.post(&sandbox.route("/timeout"), json!({ "timeout": 2 })).is(204);
    }
    server.stop();
    wait_for("two to be removed", || (host.sandbox_folders().len() == 2).then_some(()));
    for (sandbox, status) in [(&paused, "paused"), (&hibernated, "hibernated")] {
        wait_for("the pause", || (host.status(&sandbox.id) == status).then_some(()));
    }

    let server = serve(&host, &[]);
    for sandbox in [&paused, &hibernated] {
        sandbox.envd(&server).0.get("/health").is(502);
        server.post(&sandbox.route("/timeout"), json!({ "timeout": 2 })).is(409);
        server.post(&sandbox.route("/connect"), json!({})).is(201);
        sandbox.envd(&server).0.get("/health").is(204);
    }
}

#[test]
fn a_commands_timeout_does_not_run_during_a_pause() {
    let host = Host::new();
    let server = serve(&host, &[]);
    let [paused, running] = [(); 2].map(|()| Created::by(&server, json!({})));
    let with_timeout =
        |sandbox: &Created| super::Envd(sandbox.envd(&server).0.with("connect-timeout-ms", "6000"));
    let pid = with_timeout(&paused).leave("sleep 1000");
    server.post(&paused.route("/pause"), json!({})).is(204);
    let last = with_timeout(&running).start("sleep 1000").last().unwrap();
    assert_eq!(last["error"]["code"], "deadline_exceeded");

    server.post(&paused.route("/connect"), json!({})).is(201);
    let mut stream =
        paused.envd(&server).stream("/process.Process/Connect", json!({ "process": { "pid": pid } }));
    assert_eq!(stream.next().unwrap()["event"]["start"]["pid"], pid);
    assert_eq!(stream.last().unwrap()["error"]["code"], "deadline_exceeded");
}

#[test]
fn a_create_that_is_sent_again_to_any_server_makes_one_sandbox() {
    let host = Host::new();
    let servers = [serve(&host, &[]), serve(&host, &[])];
    let create =
        |index: usize| Created::by(&servers[index % 2].with("idempotency-key", "once"), json!({})).id;
    let mut ids: Vec<_> = thread::scope(|scope| {
        let attempts: Vec<_> = (0..6).map(|index| scope.spawn(move || create(index))).collect();
        attempts.into_iter().map(|attempt| attempt.join().unwrap()).collect()
    });
    ids.push(create(0));
    ids.dedup();
    assert_eq!(ids, host.sandbox_folders());
}

#[test]
fn a_sandbox_whose_supervisor_died_comes_back_with_its_files_and_its_timeout() {
    let host = Host::new();
    let server = serve(&host, &[]);
    let sandbox = Created::by(&server, json!({}));
    sandbox.envd(&server).run("echo kept > file");
    host.kill_supervisor(&sandbox.id);
    assert_eq!(sandbox.envd(&server).run("cat file"), "kept\n");
    host.kill_supervisor(&sandbox.id);
    server.post(&sandbox.route("/timeout"), json!({ "timeout": 1 })).is(204);
    wait_for("the server to remove it", || host.sandbox_folders().is_empty().then_some(()));
}

#[test]
fn a_kill_keeps_staged_changes_for_review_and_a_profiles_ttl_is_a_ceiling() {
    let host = Host::ordinary();
    host.write("project/file", "old\n");
    let config = "[profiles.base]\nmounts = [\"./project:/project:staged\"]\n[profiles.brief]\nttl = \"8s\"";
    host.write("config.toml", config);
    let server = serve(&host, &["--config=config.toml"]);
    let sandbox = Created::by(&server, json!({}));
    sandbox.envd(&server).run("echo new > /project/file");
    server.delete(&sandbox.route("")).is(204);
    server.get(&sandbox.route("")).is(404);
    sandbox.envd(&server).0.get("/health").is(502);
    host.sandmount(&["apply", &sandbox.id]).ok();
    assert_eq!(host.read("project/file"), "new\n");

    server.post("/sandboxes", json!({ "templateID": "brief", "timeout": 1000 })).is(201);
    wait_for("both to go", || host.sandbox_folders().is_empty().then_some(()));
}
