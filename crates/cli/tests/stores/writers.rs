//! More than one writer: no version is ever lost.

use std::collections::BTreeSet;

use sandmount_testkit::{Request, wait_for};

use crate::rig::Rig;

/// The text of every file in the bucket, whatever its name.
fn texts(rig: &Rig) -> BTreeSet<String> {
    rig.files().iter().map(|key| rig.bucket.text(key).unwrap()).collect()
}

#[test]
fn an_overwrite_between_our_open_and_close_loses_neither_version() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("f", "base ");
        let mut shell = rig.shell();
        shell.run("exec 3>>f; printf ours >&3");
        rig.bucket.put("f", "theirs");
        shell.run("exec 3>&-");
        let ended = shell.finish();
        let files = rig.files();
        assert!(files.len() == 2 && files[1].starts_with("f.conflict-"), "{files:?}");
        assert_eq!([&files[0], &files[1]].map(|key| rig.bucket.text(key).unwrap()), ["theirs", "base ours"]);
        assert!(ended.code == 125 && ended.stderr.contains(&files[1]), "{ended:?}");
    }
}

#[test]
fn two_sandboxes_that_write_one_key_lose_neither_version() {
    for rig in Rig::on_each_server().map(|rig| rig.fields("refresh=1h")) {
        rig.bucket.put("old", "base");
        let mut shells = [("one", rig.shell()), ("two", rig.shell())];
        // Each sees the same versions before either stores anything.
        for (name, shell) in &mut shells {
            shell.run("exec 3<>old; cat old >/dev/null; test ! -e new");
            shell.run(&format!("NAME={name}"));
        }
        for (_, shell) in &mut shells {
            shell.run("printf 'old %s' $NAME >&3; printf 'new %s' $NAME > new; exec 3>&-");
        }
        let codes = shells.map(|(_, shell)| shell.finish().code);
        assert!(codes.contains(&125), "{codes:?}");
        assert_eq!(texts(&rig), ["new one", "new two", "old one", "old two"].map(String::from).into());
        assert_eq!(rig.files().len(), 4);
    }
}

/// Runs a script on `d/a` and `d/b`. Just as it first asks to change anything, another client changes `d/b`
/// and adds `d/new`.
fn race(script: &str, check: impl Fn(&Rig)) {
    for (rig, proxy) in Rig::on_each_server().map(|rig| rig.fields("refresh=1h").proxied()) {
        rig.bucket.put("d/a", "a");
        rig.bucket.put("d/b", "b");
        let other = rig.bucket.clone();
        let once = std::sync::Once::new();
        proxy.set_rule(move |Request { key, .. }| {
            if !key.is_empty() {
                once.call_once(|| ["d/b", "d/new"].into_iter().for_each(|key| other.put(key, "theirs")));
            }
            None
        });
        rig.run(script);
        assert_eq!(["d/b", "d/new"].map(|key| rig.bucket.text(key).unwrap()), ["theirs"; 2]);
        assert_eq!(rig.bucket.get("d/a"), None);
        check(&rig);
    }
}

#[test]
fn what_another_client_writes_during_our_rm_survives() {
    race("rm -r d", |rig| assert_eq!(rig.files(), ["d/b", "d/new"]));
}

#[test]
fn what_another_client_writes_during_our_mv_survives() {
    race("mv d e", |rig| assert_eq!(rig.bucket.text("e/a").unwrap(), "a"));
}

#[test]
fn another_clients_changes_appear() {
    for rig in Rig::on_each_server().map(|rig| rig.fields("refresh=100ms")) {
        for rig in [rig.clone().read_only(), rig] {
            rig.bucket.put("changed", "old");
            rig.bucket.put("gone", "old");
            rig.bucket.delete("d/new");
            let mut shell = rig.shell();
            assert_eq!(shell.run("grep -r . . | sort"), "./changed:old\n./gone:old\n");
            rig.bucket.put("changed", "new");
            rig.bucket.put("d/new", "new");
            rig.bucket.delete("gone");
            let expected = "./changed:new\n./d/new:new\n";
            wait_for("the changes", || (shell.run("grep -rs . . | sort || true") == expected).then_some(()));
            assert_eq!(shell.finish().code, 0);
        }
    }
}
