//! `sandbox://`: one sandbox's files mounted in another.

use std::process::Stdio;

use sandmount_testkit::wait_for;

use crate::backends::everyday_work;
use crate::common::{Host, Ran};

/// A sandbox named `heavy`, with a folder /workspace/tree.
fn heavy(host: &Host) {
    host.create(&["--name", "heavy"]);
    host.exec("heavy", "mkdir tree; echo one > tree/file; echo secret > outside").ok();
}

const TREE: &str = "source=sandbox://heavy/workspace/tree,path=/data,mode=rw,refresh=0s";

mod conformance {
    use std::ops::Deref;
    use std::sync::Arc;

    use sandmount::SandboxPath;
    use sandmount_store::{List, Store};

    use crate::common::Host;
    use crate::store_suite::*;

    const BEYOND: [(&str, &str); 0] = [];

    fn cannot_hold(_: &str) -> &'static [&'static str] {
        &[]
    }

    struct Workspace {
        store: Arc<dyn Store>,
        _host: Host,
    }

    impl Workspace {
        fn new() -> Self {
            let host = Host::new();
            let (name, path) = (host.create(&[]).parse().unwrap(), SandboxPath::new("/workspace").unwrap());
            Self { store: sandmount::internal::sandbox_store(&host.client(), &name, &path), _host: host }
        }
    }

    impl Deref for Workspace {
        type Target = dyn Store;

        fn deref(&self) -> &Self::Target {
            &*self.store
        }
    }

    suites! {
        sandbox: Some(Workspace::new()),
    }

    #[tokio::test]
    async fn the_table_has_what_it_declares() {
        check_row("Another sandbox", &*Workspace::new());
    }
}

#[test]
fn everyday_work_is_there_on_a_fresh_mount() {
    for host in Host::both() {
        host.create(&["--name", "heavy"]);
        everyday_work(|script| {
            let mount = "sandbox://heavy/workspace:/data:rw";
            let run =
                ["run", "-v", mount, "-w", "/data", "-e", "LC_ALL=C", "--", "bash", "-euo", "pipefail", "-c"];
            host.sandmount(&[&run[..], &[script]].concat()).ok()
        });
        assert_eq!(
            host.exec("heavy", "cd clone; git status --short; git log -1 --format=%s").ok(),
            "second\n"
        );
    }
}

#[test]
fn changes_show_on_both_sides_and_the_default_is_read_only() {
    let host = Host::new();
    heavy(&host);
    host.create(&["--name", "light", "--mount", TREE]);
    assert_eq!(host.exec("light", "cat /data/file; echo two >> /data/file; sync /data/file").ok(), "one\n");
    assert_eq!(
        host.exec("heavy", "cat tree/file; echo three > tree/file; touch -d 1960-01-01 tree/old").ok(),
        "one\ntwo\n"
    );
    assert_eq!(host.exec("light", "cat /data/file; date -r /data/old +%Y").ok(), "three\n1960\n");
    host.run(&["-v", "sandbox://heavy/workspace:/data"], "touch /data/new").fails(1, "Read-only file system");
}

#[test]
fn nothing_outside_the_folder_can_be_reached() {
    let host = Host::new();
    heavy(&host);
    host.exec(
        "heavy",
        "ln -s ../outside tree/up; ln -s /workspace tree/whole; mkdir tree/sub; ln -s tree link",
    )
    .ok();
    host.create(&["--name", "light", "--mount", TREE]);
    // A symlink is only text, which the sandbox that mounts it follows in its own tree.
    host.exec("light", "cat /data/up /data/whole/outside /data/../outside").fails(1, "No such file");
    host.exec("light", "echo mine > /data/whole/outside").ok();

    // A folder that is in use here becomes a symlink there.
    let script =
        "cd /data/sub; touch /data/ready; sync /data/ready; until [ -e /data/go ]; do sleep 0.05; done
                  cat outside; echo changed > outside; sync outside; true";
    let mut waiting = host.command(&["exec", "light", "--", "sh", "-c", script]);
    let waiting = waiting.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    host.exec(
        "heavy",
        "until [ -e tree/ready ]; do sleep 0.05; done; rmdir tree/sub; ln -s .. tree/sub; touch tree/go",
    )
    .ok();
    assert_eq!(Ran::from(waiting.wait_with_output().unwrap()).stdout, "");

    // And so does the mounted folder itself.
    host.exec("heavy", "mv tree moved; ln -s . tree").ok();
    assert_eq!(host.exec("light", "cat /data/outside").stdout, "");
    assert_eq!(host.exec("heavy", "cat outside").ok(), "secret\n");
    host.run(&["-v", "sandbox://heavy/workspace/link:/data"], "true").fails(125, "has a symlink in it");
}

#[test]
fn it_has_only_the_rights_of_the_other_sandboxs_user() {
    let Some(host) = Host::root() else { return };
    host.create(&["--name", "heavy", "-u", "1234"]);
    let as_root = "echo secret > private; chmod 600 private; mkdir closed";
    host.sandmount(&["exec", "-u", "root", "heavy", "--", "sh", "-c", as_root]).ok();
    let mount = ["-v", "sandbox://heavy/workspace:/data:rw"];
    host.run(&mount, "cat /data/private").fails(1, "Permission denied");
    host.run(&mount, "cd /data; mkdir made; echo new > made/file; chmod 750 made/file").ok();
    assert_eq!(host.exec("heavy", "stat -c '%u %a' made made/file").ok(), "1234 755\n1234 750\n");
    host.run(&mount, "mkdir /data/closed/new").fails(125, "Permission denied");
}

#[test]
fn a_missing_sandbox_or_folder_fails_the_mount() {
    let host = Host::new();
    heavy(&host);
    for (source, cause) in [
        ("sandbox://absent/workspace", "no sandbox named absent"),
        ("sandbox://heavy/absent", "/absent does not exist"),
        ("sandbox://heavy/workspace/outside", "is not a folder"),
    ] {
        host.run(&["-v", &format!("{source}:/data")], "true").fails(125, cause);
    }
    host.create(&["--name", "light", "--mount", TREE]);
    host.sandmount(&["rm", "heavy"]).ok();
    assert_ne!(host.exec("light", "ls /data").code, 0);
    assert!(host.json(&["mounts", "list", "light"])[0]["error"].as_str().unwrap().contains("heavy"));
}

#[test]
fn the_other_sandbox_sleeps_when_idle_and_wakes_when_needed() {
    let host = Host::new();
    host.create(&["--name", "heavy", "--idle-timeout", "1s"]);
    host.exec("heavy", "mkdir tree; echo one > tree/file").ok();
    host.create(&["--name", "light", "--mount", TREE]);
    wait_for("it to hibernate", || (host.status("heavy") == "hibernated").then_some(()));
    assert_eq!(host.exec("light", "cat /data/file").ok(), "one\n");
    host.sandmount(&["pause", "heavy"]).ok();
    host.exec("light", "echo two >> /data/file; sync /data/file").ok();
    assert_eq!(host.exec("heavy", "cat tree/file").ok(), "one\ntwo\n");
}

#[test]
fn a_stop_in_mid_transfer_loses_nothing() {
    let host = Host::new();
    heavy(&host);
    let sum = host.exec("heavy", "seq 6000000 | tee tree/large | cksum").ok();
    host.create(&["--name", "light", "--mount", TREE]);
    for (script, counter) in [
        ("cp /data/large /tmp; cksum < /tmp/large", "bytesRead"),
        ("cp /tmp/large /data/copy; sync /data/copy; cksum < /data/copy", "bytesWritten"),
    ] {
        let mut transfer = host.command(&["exec", "light", "--", "sh", "-ec", script]);
        let transfer = transfer.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_for("it to be under way", || {
            host.json(&["mounts", "list", "light"])[0][counter].as_u64().filter(|&bytes| bytes > 100)
        });
        host.sandmount(&["hibernate", "heavy"]).ok();
        assert_eq!(Ran::from(transfer.wait_with_output().unwrap()).ok(), sum);
    }
    assert_eq!(host.exec("heavy", "cksum < tree/copy; ls -A tree").ok(), format!("{sum}copy\nfile\nlarge\n"));
}

#[test]
fn a_cycle_is_refused() {
    let host = Host::new();
    host.create(&["--name", "a"]);
    host.exec("a", "echo far > file").ok();
    host.create(&["--name", "b", "-v", "sandbox://a/workspace:/a"]);
    host.create(&["--name", "c", "-v", "sandbox://b/a:/b"]);
    host.sandmount(&["hibernate", "b"]).ok();
    assert_eq!(host.run(&["-v", "sandbox://c/b:/c"], "cat /c/file").ok(), "far\n");

    let add = |to: &str, from: &str| {
        host.command(&["mounts", "add", to, "-v", &format!("sandbox://{from}/tmp:/loop")])
    };
    Ran::of(&mut add("a", "a")).fails(1, "cycle: a -> a");
    Ran::of(&mut add("a", "c")).fails(1, "cycle: a -> c -> b -> a");
    host.sandmount(&["hibernate", "a"]).ok();
    Ran::of(&mut add("a", "b")).fails(1, "cycle: a -> b -> a");
    host.sandmount(&["rm", "a"]).ok();
    host.sandmount(&["create", "--name", "a", "-v", "sandbox://c/tmp:/loop"])
        .fails(1, "cycle: a -> c -> b -> a");

    host.create(&["--name", "x"]);
    host.create(&["--name", "y"]);
    let halves = [add("x", "y"), add("y", "x")]
        .map(|mut add| add.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    assert_eq!(
        halves.map(|mut half| half.wait().unwrap().success()).iter().filter(|added| **added).count(),
        1
    );
}

#[test]
fn an_owned_sandbox_is_removed_with_its_owner() {
    let host = Host::new();
    let owning = |name: &str| format!("source=sandbox://{name}/workspace,path=/data,mode=rw,owned=true");
    let left = || {
        let mut names = host.sandbox_folders();
        names.sort();
        names.join(" ")
    };
    host.create(&["--name", "inner"]);
    host.create(&["--name", "middle", "--mount", &owning("inner")]);
    host.create(&["--name", "outer", "--mount", &owning("middle")]);
    // Neither a fork, nor a creation that fails, nor a mere mount takes it along.
    host.sandmount(&["fork", "outer", "fork"]).ok();
    host.sandmount(&["rm", "fork"]).ok();
    host.run(&["--mount", &owning("inner"), "-v", "sandbox://inner/absent:/absent"], "true")
        .fails(125, "absent");
    host.run(&["-v", "sandbox://inner/workspace:/data"], "true").ok();
    host.sandmount(&["hibernate", "middle"]).ok();
    assert_eq!(left(), "inner middle outer");
    host.sandmount(&["rm", "outer"]).ok();
    assert_eq!(left(), "");

    host.create(&["--name", "inner"]);
    host.run(&["--mount", &owning("inner")], "echo last > /data/file").ok();
    assert_eq!(left(), "");

    // A later sandbox of the same name is someone else's.
    host.create(&["--name", "inner"]);
    host.create(&["--name", "outer", "--mount", &owning("inner")]);
    host.sandmount(&["rm", "inner"]).ok();
    host.create(&["--name", "inner"]);
    host.sandmount(&["rm", "outer"]).ok();
    assert_eq!(left(), "inner");

    host.create(&["--name", "outer", "--ttl", "15s", "--mount", &owning("inner")]);
    host.sandmount(&["hibernate", "outer"]);
    wait_for("both to expire", || {
        host.sandmount(&["prune"]).ok();
        left().is_empty().then_some(())
    });
}
