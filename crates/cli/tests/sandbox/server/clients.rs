//! Other people's programs against the server: two products' own clients, unmodified, and schemathesis.

use std::path::{Path, PathBuf};

use sandmount_testkit::{Bucket, tool};
use serde_json::{Map, Value, json};

use super::{KEY, Server};
use crate::common::{Host, Ran};

fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sandbox/server").join(name)
}

/// The interpreter of a tool's virtual environment, which must be named by its own path to find its packages.
fn python_with(name: &str) -> Option<PathBuf> {
    Some(tool(name)?.with_file_name("python"))
}

#[test]
fn opencomputers_client_mounts_a_bucket_hibernates_and_wakes() {
    let (Some(node), Some(client), Some(bucket)) = (tool("node"), tool("opencomputer"), Bucket::minio())
    else {
        return;
    };
    bucket.put("reports/q1.txt", "total 42");
    let host = Host::new();
    let creds: Map<_, _> =
        bucket.mount_keys().into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let server =
        Server::start(&host, &["--allow-endpoint", &creds["endpoint"].as_str().unwrap()["http://".len()..]]);
    let mut node = host.program(node);
    node.env("OPENCOMPUTER_API_URL", &server.url).env("OPENCOMPUTER_API_KEY", KEY);
    node.arg(script("opencomputer.mjs")).arg(client).arg(&bucket.url()["s3://".len()..]);
    Ran::of(node.arg(Value::from(creds).to_string())).ok();
    assert_eq!(bucket.text("out/copy.txt").unwrap(), "total 42");
    assert_eq!(host.sandbox_folders(), [""; 0]);
}

#[test]
fn microsandboxs_client_runs_code_and_commands_and_reads_metrics() {
    let Some(python) = python_with("microsandbox") else { return };
    let host = Host::new();
    let server = Server::start(&host, &[]);
    let mut python = host.program(python);
    Ran::of(python.env("MSB_SERVER_URL", &server.url).env("MSB_API_KEY", KEY).arg(script("msb_client.py")))
        .ok();
    // The one that had a name of its own is kept.
    assert_eq!(host.sandbox_folders(), ["team.calc"]);
    assert_eq!(host.status("team.calc"), "hibernated");
}

#[test]
fn a_microsandbox_volume_leaves_its_files_on_the_host() {
    let host = Host::ordinary();
    let [first, second] = ["shared/first", "shared/second"].map(|folder| host.mkdir(folder));
    host.write("config.toml", "[profiles.\"microsandbox/python\"]\nenv = { FROM = \"profile\" }");
    let server = Server::start(&host, &["--allow-path=shared", "--config=config.toml"]);
    let call = |method: &str, mut params: Value| {
        (params["namespace"], params["sandbox"]) = (json!("default"), json!("job"));
        let reply = server.rpc(method, params).is(200);
        assert_eq!(reply["id"], 7);
        reply["result"].clone()
    };
    let volume = json!({ "host": first, "mount": "/data" });
    let config =
        json!({ "image": "microsandbox/python", "volumes": [volume], "envs": ["A=b=c"], "workdir": "/data" });
    assert!(call("sandbox.start", json!({ "config": config })).is_string());
    call("sandbox.command.run", json!({ "command": "sh", "args": ["-c", "echo $A $FROM > file"] }));
    assert_eq!(host.read("shared/first/file"), "b=c profile\n");
    call("sandbox.stop", json!({}));

    call("sandbox.start", json!({ "config": { "volumes": [format!("{}:/data", second.display())] } }));
    call("sandbox.repl.run", json!({ "language": "python", "code": "open('file', 'w').write('again')" }));
    assert_eq!(host.read("shared/second/file"), "again");
    call("sandbox.start", json!({ "config": { "volumes": [] } }));
    assert_eq!(server.get("@job/mounts").is(200), json!([]));

    // An ordinary user may have no cgroups, and the client always asks for these limits.
    let config = json!({ "image": "microsandbox/node", "memory": 512, "cpus": 1 });
    server.rpc("sandbox.start", json!({ "namespace": "n", "sandbox": "s", "config": config })).is(200);
    let all =
        server.rpc("sandbox.metrics.get", json!({ "namespace": "*" })).is(200)["result"]["sandboxes"].clone();
    assert_eq!((&all[0]["name"], &all[1]["namespace"]), (&json!("job"), &json!("n")));
    assert_eq!(server.rpc("sandbox.dance", json!({})).is(404)["error"]["code"], -32601);
    assert_eq!(server.rpc("sandbox.stop", json!({})).is(400)["error"]["code"], -32602);
}

/// The server and its client get a network of their own, with only a loopback, so that no generated
/// address leads anywhere. The server has no `--allow-` flag, so no generated path does either.
#[test]
fn schemathesis_finds_no_500_and_no_reply_outside_the_schema() {
    let (Some(schemathesis), Some(_), Some(host)) = (tool("schemathesis"), tool("ip"), Host::root()) else {
        return;
    };
    let mut isolated = host.program("unshare");
    isolated.args(["--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]).arg(host.executable());
    let server =
        Server::of(&host, isolated.args(["serve", "--listen=127.0.0.1:0"]).env("SANDMOUNT_API_KEY", KEY));
    host.create(&["--name", "fuzzed", "-v", "volume://v:/v"]);
    host.sandmount(&["exec", "-d", "fuzzed", "--", "echo", "ended"]).ok();

    let mut client = host.program("nsenter");
    client.env("SCHEMATHESIS_HOOKS", script("schemathesis_hooks.py")).env("PYTHONDONTWRITEBYTECODE", "1");
    client.env("PYTHONHASHSEED", "0");
    client.arg(format!("--net=/proc/{}/ns/net", server.child.id())).arg(schemathesis);
    client
        .arg("--config-file")
        .arg(script("schemathesis.toml"))
        .args(["run", &format!("{}/openapi.json", server.url)]);
    let report = Ran::of(client.args(["--header", &format!("X-API-Key: {KEY}")])).ok();
    let log = server.log();
    assert!(!log.contains(r#""level":"ERROR""#), "{log}");
    let reached_a_sandbox = |line: &&str| line.contains(r#""sandbox":"fuzzed","status":20"#);
    assert!(log.lines().filter(reached_a_sandbox).count() > 50, "{report}");
}
