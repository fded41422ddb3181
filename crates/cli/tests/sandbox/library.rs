//! What programs rely on in the Rust API, beyond its signatures.

use std::fmt::Debug;
use std::time::Duration;

use sandmount::*;

use crate::common::Host;

/// Whether a future is `Send` follows from its body, so a change far from any signature can break callers.
#[expect(dead_code, reason = "it only has to compile")]
fn every_call_can_be_spawned(
    (client, sandbox, keyed): (&Client, &Sandbox, &Keyed),
    (process, logs, control): (&Process, &mut Logs, &Control),
    child: fn() -> Child,
    code: fn() -> RunningCode,
    (mount, size): (MountSpec, TerminalSize),
) {
    macro_rules! send {
        ($on:expr => $($call:ident($($argument:expr),*)),*) => {{
            fn check(_: impl Future + Send) {}
            $(check($on.$call($($argument),*));)*
        }};
    }
    let (spec, python, attributes) = (SandboxSpec::new, || Code::python(""), FileAttributes::new());
    let (reader, writer, stream) = (tokio::io::empty, tokio::io::sink, OutputStream::Stdout);
    send!(client => create(spec()), create_owned(spec()), list(), prune(), doctor(), doctor_for(""));
    send!(client.volumes() => create(""), get(""), list(), remove(""));
    send!(client.images() => pull(""), import("", None), import_from(std::io::empty(), None), list(), remove(""));
    send!(keyed => get(""), destroy(""));
    send!(sandbox => info(), wake(), pause(), hibernate(), fork(spec()), commit(""), sync(), context());
    send!(sandbox => close(), remove(), force_remove());
    send!(sandbox.exec() => run(""), spawn(""), start(""), start_service(""), list());
    send!(child() => next(), output(), output_by_line(|_, _| {}));
    send!(control => write(b""), close_input(), close_output(stream), signal(1), resize(size));
    send!(process => info(), wait(), kill(), signal(1), write(b""), close_input(), logs(), follow_logs());
    send!(logs => next());
    send!(sandbox.code() => run(python()), spawn(python()), reset(Language::Node));
    send!(code() => next(), finish());
    send!(sandbox.tools() => list(), call("", serde_json::Value::Null));
    send!(sandbox.files() => read(""), read_to("", 0, None, writer()), write("", ""), write_from("", reader()));
    send!(sandbox.files() => append("", ""), list(""), stat(""), stat_target(""), exists(""), mkdir(""));
    send!(sandbox.files() => delete(""), delete_all(""), copy("", ""), rename("", ""), symlink("", ""));
    send!(sandbox.files() => write_with("", reader(), attributes), append_with("", reader(), attributes));
    send!(sandbox.files() => set_attributes("", attributes), copy_in("", ""), copy_out("", ""));
    send!(sandbox.files() => copy_in_with_progress("", "", |_| {}), copy_out_with_progress("", "", |_| {}));
    send!(sandbox.mounts() => add(mount.clone()), list(), remove(&mount.path), force_remove(&mount.path), flush(None));
    send!(sandbox.changes() => list(None), diff(None), apply(ApplyOptions::new()), discard(None));
}

#[expect(dead_code, reason = "it only has to compile")]
fn handles_can_be_shared_and_printed() {
    fn shared<T: Debug + Send + Sync + Unpin + 'static>() {}
    fn moved<T: Debug + Send + Unpin + 'static>() {}
    shared::<(Client, Sandbox, Keyed, Process, Control, Error, SandboxSpec, Command, Code, RemoteCommand)>();
    moved::<(Child, Logs, RunningCode, RemoteStreams)>();
}

#[test]
fn printing_options_shows_no_secret() {
    let mount = MountSpec::parse_short("s3://b:/b").unwrap().with_key("secret_access_key", "hunter2");
    let spec = SandboxSpec::new().with_mount(mount).with_env("TOKEN", "hunter2");
    let printed = format!("{:?}", spec.with_provider_option("api_key", "hunter2"));
    assert!(["secret_access_key", "TOKEN", "api_key"].iter().all(|name| printed.contains(name)), "{printed}");
    assert!(!printed.contains("hunter2"), "{printed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_choice_of_no_paths_neither_applies_nor_discards() {
    let host = Host::new();
    let (source, file) = (Source::Host(host.mkdir("site")), host.write("page", "new"));
    let mount = MountSpec::new(source, "/site".parse().unwrap()).with_mode(Mode::Staged);
    let spec = SandboxSpec::new().with_mount(mount).with_label("job", "7").with_ttl(Duration::from_secs(600));
    let sandbox = host.client().create(spec).await.unwrap();
    let info = sandbox.info().await.unwrap();
    assert_eq!((info.labels["job"].as_str(), info.ttl_seconds), ("7", Some(600.0)));
    let copier = sandbox.clone();
    tokio::spawn(async move { copier.files().copy_in(file, "/site/page").await }).await.unwrap().unwrap();

    let changes = sandbox.changes();
    assert_eq!(changes.discard(Some(&[])).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(
        changes.apply(ApplyOptions::new().with_paths([])).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert!(!host.path("site/page").exists());
    assert_eq!(changes.apply(ApplyOptions::new()).await.unwrap().changes.len(), 1);
    assert_eq!(host.read("site/page"), "new");
}

#[tokio::test]
async fn options_that_no_text_could_spell_are_refused() {
    let host = Host::new();
    let mut endless = MountSpec::parse_long("source=s3://b,path=/b,endpoint=http://127.0.0.1:1").unwrap();
    endless.refresh = Duration::MAX;
    for (spec, said) in [
        (SandboxSpec::new().with_mount(endless), "a duration can be ten years at most"),
        (SandboxSpec::new().with_port(0), "a port is a number from 1 to 65535"),
    ] {
        assert_eq!(host.client().create(spec).await.unwrap_err().message(), said);
    }
}

#[tokio::test]
async fn a_damaged_sandbox_hides_no_volume_but_keeps_each_from_being_removed() {
    let host = Host::new();
    let (name, client) = (host.create(&[]), host.client());
    client.get(&name).unwrap().hibernate().await.unwrap();
    std::fs::write(host.state().join("sandboxes").join(name).join("record.json"), "{").unwrap();

    let volume = client.volumes().create("data").await.unwrap();
    assert_eq!(client.volumes().get("data").await.unwrap(), volume);
    assert_eq!(client.volumes().list().await.unwrap(), [volume]);
    let refusal = client.volumes().remove("data").await.unwrap_err();
    assert_eq!(refusal.message(), "cannot tell whether a sandbox mounts volume data");
}

#[test]
fn each_builder_sets_its_field_and_keeps_the_others() {
    let limits = Limits::new().with_memory(1 << 30).with_cpus(0.5).with_pids(64);
    let rule: HostRule = "example.test".parse().unwrap();
    let spec = SandboxSpec::new().with_user("me").with_limits(limits).with_network(Network::Open);
    let spec = spec.with_allowed_host(rule.clone());
    assert_eq!(
        (spec.limits.memory, spec.limits.cpus, spec.limits.pids),
        (Some(1 << 30), Some(0.5), Some(64))
    );
    assert_eq!(
        (spec.user, spec.network, spec.allow_hosts),
        (Some("me".into()), Some(Network::Open), vec![rule])
    );

    let git = GitSpec::new(".").with_branch("named").with_new_branch();
    assert_eq!((git.strategy(), git.branch()), (Strategy::Branch, None));
    let attributes = FileAttributes::new().with_mode(0o600).with_modified_ms(1000);
    assert_eq!((attributes.mode, attributes.modified_ms), (Some(0o600), Some(1000)));
}
