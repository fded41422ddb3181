//! E2B's API: its own clients, unmodified, and then what they cannot show.

mod guards;
mod state;

use std::path::{Path, PathBuf};
use std::process::Command;

use sandmount_testkit::{Answer, Bucket, Mock, tool, wait_for};
use serde_json::{Value, json};

use super::{Api, Server, decode};
use crate::common::{Host, Ran};

/// Older clients refuse a key of any other form.
const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

fn serve(host: &Host, options: &[&str]) -> Server {
    let mut server = Server::of(host, Server::command(host, options).env("SANDMOUNT_API_KEY", KEY));
    server.api = server.without_key().with("x-api-key", KEY);
    server
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sandbox/server/e2b")
}

/// A program whose E2B client knows no address but the server's.
fn client(program: PathBuf, server: &Server) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("E2B_API_KEY", KEY).env("E2B_DOMAIN", "localhost");
    command.envs(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"].map(|name| (name, &server.url)));
    command.env("PYTHONDONTWRITEBYTECODE", "1").current_dir(folder());
    command
}

/// The interpreter must be named by its path in the virtual environment to find its packages.
fn python(name: &str) -> Option<PathBuf> {
    Some(tool(name)?.with_file_name("python"))
}

fn assert_nothing_is_left(host: &Host, server: &Server) {
    wait_for("every sandbox to be gone", || host.sandbox_folders().is_empty().then_some(()));
    assert!(!server.log().contains(r#""level":"ERROR""#), "{}", server.log());
}

fn python_suite(name: &str, host: &Host) {
    let Some(python) = python(name) else { return };
    let server = serve(host, &[]);
    let ran =
        Ran::of(client(python, &server).env("SERVER_UID", host.uid.to_string()).args(["-m", "unittest"]));
    assert!(ran.code == 0 && ran.stderr.contains("\nRan 27 tests"), "{}", ran.stderr);
    assert_nothing_is_left(host, &server);
}

#[test]
fn the_python_client_passes_its_suite() {
    python_suite("e2b-python", &Host::new());
}

#[test]
fn an_older_python_client_passes_it_on_an_ordinary_users_server() {
    python_suite("e2b-python-old", &Host::ordinary());
}

#[test]
fn the_javascript_client_passes_its_suite() {
    let (Some(node), Some(library)) = (tool("node"), tool("e2b-js")) else { return };
    let host = Host::new();
    let server = serve(&host, &[]);
    let report = Ran::of(client(node, &server).args(["--test-reporter=tap", "sdk.mjs"]).arg(library)).ok();
    assert!(report.contains("\n# pass 9\n"), "{report}");
    assert_nothing_is_left(&host, &server);
}

#[test]
fn a_profile_gives_an_unchanged_program_a_bucket() {
    let (Some(python), Some(bucket)) = (python("e2b-python"), Bucket::minio()) else { return };
    bucket.put("reports/q1.txt", "total 42");
    let host = Host::new();
    let keys: String =
        bucket.mount_keys().iter().map(|(name, value)| format!(", {name} = {value:?}")).collect();
    let mount = |prefix: &str, mode: &str| {
        format!(
            "{{ source = \"{}/{prefix}\", path = \"/home/user/{prefix}\", mode = \"{mode}\"{keys} }}",
            bucket.url()
        )
    };
    let mounts = [mount("reports", "ro"), mount("out", "rw")].join(", ");
    host.write(
        "config.toml",
        format!("[profiles.analyst]\nenv = {{ TEAM = \"blue\" }}\nmounts = [{mounts}]"),
    );
    let server = serve(&host, &["--config=config.toml"]);
    let program = r#"
from common import Sandbox
sandbox = Sandbox.create("analyst")
watcher = sandbox.files.watch_dir("out")
sandbox.files.write("out/copy.txt", sandbox.files.read("reports/q1.txt"))
assert watcher.get_new_events()[0].name == "copy.txt"
assert sandbox.commands.run("echo $TEAM > out/team; rm reports/q1.txt || echo kept", user="root", cwd="/home/user").stdout == "kept\n"
sandbox.kill()"#;
    Ran::of(client(python, &server).args(["-c", program])).ok();
    assert_eq!(bucket.text("out/copy.txt").unwrap() + &bucket.text("out/team").unwrap(), "total 42blue\n");
    assert_nothing_is_left(&host, &server);
}

#[test]
fn network_rules_hold_for_every_program_and_can_be_replaced() {
    let Some(python) = python("e2b-python") else { return };
    let (host, site) = (Host::new(), Mock::start(|_| Answer::new(200, "hello")));
    let server = serve(&host, &["--allow-endpoint=127.0.0.1"]);
    let program = r#"
import sys
from common import Sandbox
from e2b import SandboxException
sandbox = Sandbox.create(network={"deny_out": ["0.0.0.0/0"]})
def visit():
    return sandbox.commands.run(f"curl -s --noproxy '*' host.sandmount.internal:{sys.argv[1]} || true").stdout
assert visit() == ""
sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["host.sandmount.internal"]})
assert visit() == "hello"
try:
    sandbox.update_network({"allow_out": ["10.0.0.0/8"]})
    sys.exit("a private range was allowed")
except SandboxException as error:
    assert "--allow-endpoint" in str(error)
sandbox.pause(keep_memory=False)
sandbox.connect()
assert visit() == "hello"
sandbox.update_network({"allow_internet_access": False})
assert visit() == ""
sandbox.kill()"#;
    Ran::of(client(python, &server).args(["-c", program, &site.port.to_string()])).ok();
    assert_nothing_is_left(&host, &server);
}

/// A sandbox, for tests that speak the protocol themselves.
struct Created {
    id: String,
    reply: Value,
}

impl Created {
    #[track_caller]
    fn by(api: &Api, mut options: Value) -> Self {
        options.as_object_mut().unwrap().entry("templateID").or_insert(json!("base"));
        let reply = api.post("/v2/sandboxes", options).is(201);
        Self { id: reply["sandboxID"].as_str().unwrap().to_owned(), reply }
    }

    fn token(&self, name: &str) -> &str {
        self.reply[name].as_str().unwrap()
    }

    fn route(&self, rest: &str) -> String {
        format!("/sandboxes/{}{rest}", self.id)
    }

    /// Its `envd`, by its access token alone.
    fn envd(&self, api: &Api) -> Envd {
        Envd(
            api.without_key()
                .with("e2b-sandbox-id", &self.id)
                .with("x-access-token", self.token("envdAccessToken")),
        )
    }
}

struct Envd(Api);

impl Envd {
    fn call(&self, method: &str, message: Value) -> super::Reply {
        self.0.with("content-type", "application/json").post(method, message)
    }

    /// A stream's messages, the last included. Dropping it closes the connection.
    fn stream(&self, method: &str, message: Value) -> impl Iterator<Item = Value> + use<> {
        let json = message.to_string();
        self.raw_stream(method, &[&[0][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat())
    }

    fn raw_stream(&self, method: &str, body: &[u8]) -> impl Iterator<Item = Value> + use<> {
        use std::io::Read;
        let (status, mut reader) =
            self.0.with("content-type", "application/connect+json").open("POST", method, body);
        assert_eq!(status, 200);
        let messages = std::iter::from_fn(move || {
            let mut head = [0; 5];
            reader.read_exact(&mut head).ok()?;
            let mut json = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize];
            reader.read_exact(&mut json).unwrap();
            Some(serde_json::from_slice::<Value>(&json).unwrap())
        });
        messages.filter(|message| message["event"].get("keepalive").is_none())
    }

    fn start(&self, script: &str) -> impl Iterator<Item = Value> + use<> {
        self.stream(
            "/process.Process/Start",
            json!({ "process": { "cmd": "sh", "args": ["-c", script] }, "tag": script }),
        )
    }

    /// Starts a script, leaves it running, and returns its pid.
    fn leave(&self, script: &str) -> Value {
        self.start(script).next().unwrap()["event"]["start"]["pid"].clone()
    }

    fn run(&self, script: &str) -> String {
        output(self.start(script))
    }
}

/// All that a command printed. It must succeed.
fn output(messages: impl Iterator<Item = Value>) -> String {
    let messages: Vec<_> = messages.collect();
    let chunks = messages.iter().filter_map(|message| message["event"]["data"].as_object()?.values().next());
    let text = String::from_utf8(chunks.flat_map(decode).collect()).unwrap();
    assert!(
        messages.iter().any(|message| message["event"]["end"]["exitCode"] == 0),
        "{text} {:?}",
        messages.last()
    );
    text
}
