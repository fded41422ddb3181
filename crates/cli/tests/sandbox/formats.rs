//! What each release stored can still be opened, and what a later one stored is left alone.
//!
//! `scripts/record-formats` makes the recordings in `tests/formats`, and says what is in them.

use std::fs;
use std::path::{Path, PathBuf};

use sandmount_testkit::{Bucket, tool, wait_for};

use crate::common::{Host, Ran};

fn recordings() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats");
    let recordings: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!recordings.is_empty());
    recordings
}

/// Sorted, and below the folder that commands run in.
fn find(host: &Host, arguments: &str) -> Vec<String> {
    let found = Ran::of(host.program("sh").args(["-c", &format!("find {arguments} | sort")])).ok();
    found.lines().map(str::to_owned).collect()
}

fn edit_journal(host: &Host, journal: &str, sql: &str) {
    let script =
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript(sys.argv[2]); c.close()";
    Ran::of(host.program("python3").args(["-I", "-c", script, journal, sql])).ok();
}

/// Unpacks a recording as the user, and points it at the test's own folder and bucket.
fn restore(recording: &Path, host: &Host) -> Option<Bucket> {
    let (bucket, _) = Bucket::minio().zip(tool("python3"))?;
    let unpack = "tar -xz --no-same-owner --xattrs --xattrs-include='user.*'; mkdir ../home/state; mv state $SANDMOUNT_HOME";
    let archive = fs::read(recording.join("state.tar.gz")).unwrap();
    Ran::with_input(host.program("sh").args(["-ec", unpack]), &archive).ok();
    for key in find(host, r"bucket -type f -printf '%P\n'") {
        bucket.put(&key, host.read(format!("bucket/{key}")));
    }
    bucket.put("described/.sandmount", fs::read(recording.join("directory-metadata.json")).unwrap());

    let real = |path: PathBuf| path.canonicalize().unwrap().display().to_string();
    let places = [
        ("/mnt/recorded", real(host.path(""))),
        ("http://127.0.0.1:9000", bucket.endpoint.clone()),
        ("recorded-bucket", bucket.name.clone()),
        ("recorded-key", bucket.credentials.access_key_id.clone()),
        ("recorded-secret", bucket.credentials.secret_access_key.clone()),
    ];
    for record in find(host, "$SANDMOUNT_HOME -name record.json") {
        let text = places.iter().fold(host.read(&record), |text, (old, new)| text.replace(old, new));
        fs::write(record, text).unwrap();
    }
    let moves = places.map(|(old, new)| format!("UPDATE target SET name = replace(name, '{old}', '{new}');"));
    for journal in find(host, "$SANDMOUNT_HOME -name journal") {
        edit_journal(host, &journal, &moves.concat());
    }
    Some(bucket)
}

/// Each path below a folder, with its mode and its bytes or target.
const SHOW: &str = r#"show() (cd $1; find . -mindepth 1 -name .git -prune -o -printf '%P %M %l' \
    \( -type f -exec cat {} \; -o -true \) -printf '\n' | sed 's/ $//' | sort); show"#;

fn changed(prefix: &str, more: &str) -> String {
    format!(
        "added -rwxr-xr-x added\narrived -rw-r--r-- old {prefix}/moved\n{more}edited -rw-r--r-- new\n\
         empty drwxr-xr-x\nlink lrwxrwxrwx added\n"
    )
}

#[test]
fn a_recorded_sandbox_wakes_whole_and_its_work_goes_where_it_should() {
    for recording in recordings() {
        for host in Host::both() {
            let Some(bucket) = restore(&recording, &host) else { return };
            is_seen_asleep(&host);
            wakes_whole(&host);
            delivers_its_work(&host, &bucket);
        }
    }
}

fn is_seen_asleep(host: &Host) {
    let old = host.json(&["inspect", "old"]);
    assert_eq!([&old["status"], &old["image"], &old["labels"]["team"]], ["hibernated", "recorded:1", "a"]);
    let mounts = old["mounts"].as_array().unwrap();
    assert!(
        mounts.iter().find(|mount| mount["path"] == "/live").unwrap()["pendingUploads"].as_u64() > Some(4)
    );
    let logs = host.sandmount(&["logs", "old", "1"]);
    assert_eq!((&*logs.stdout, &*logs.stderr), ("out\n", "err\n"));
    assert_eq!(host.json(&["ps", "old"])[0]["exitCode"], 3);
    let diff = host.json(&["diff", "old"]);
    let changes = diff["changes"].as_array().unwrap().iter();
    let changes = changes.map(|it| format!("{} {}\n", it["kind"], it["path"]).replace('"', ""));
    assert_eq!(
        changes.collect::<String>(),
        "added /folder/added\nadded /staged/added\nadded /staged/arrived\nmodified /staged/edited\n\
         added /staged/empty\nadded /staged/link\ndeleted /staged/moved\ndeleted /staged/removed\n"
    );
    assert_eq!(host.json(&["volumes", "list"])[0]["usedBy"][0], "old");
    assert_eq!(host.status("old"), "hibernated");
}

fn wakes_whole(host: &Host) {
    let described = "dated -rw-r--r-- dated\nlink lrwxrwxrwx tool\nprivate drwx------\n\
        private/inner -rw-r--r-- inner\ntool -rwxr-x--- tool\n";
    for (folder, expected) in [
        ("/app", "kept -rw-r--r-- image\nreplaced drwxr-xr-x\nreplaced/new -rw-r--r-- own\n"),
        ("/workspace", "committed -rw-r--r-- committed\ndraft -rw-r--r-- draft\n"),
        ("/shared", "file -rw-r--r-- volume\n"),
        ("/folder", "added -rw-r--r-- new folder/added\nkept -rw-r--r-- old folder/kept\n"),
        ("/staged", &changed("staged", "build drwxr-xr-x\nbuild/out -rw-r--r-- ignored\n")),
        ("/live", &changed("live", "")),
        ("/described", described),
    ] {
        assert_eq!(host.exec("old", &format!("{SHOW} {folder}")).ok(), expected, "{folder}");
    }
    // An ordinary user's sandbox has only one owner.
    let owner = if host.uid == 0 { "7:8" } else { "0:0" };
    assert_eq!(
        host.exec("old", "echo $GREETING; stat -c %.1Y /described/dated; stat -c %u:%g /described/tool").ok(),
        format!("hello\n1000000000.5\n{owner}\n")
    );
    wait_for("the service", || {
        (host.exec("old", "cat /tmp/service").ok() == "started\nstarted\n").then_some(())
    });
    assert_eq!(host.run(&["--image", "recorded:1"], "cat /app/kept /app/replaced/old").ok(), "image");
    assert_eq!(host.exec(&host.create(&["--key", "tenant"]), "cat file").ok(), "keyed");
}

fn delivers_its_work(host: &Host, bucket: &Bucket) {
    host.sandmount(&["mounts", "flush", "old"]).ok();
    host.sandmount(&["apply", "old"]).ok();
    assert_eq!(host.json(&["sync", "old"])["commits"][0]["subject"], "second");
    assert_eq!([host.read("repo/committed"), host.read("folder/added")], ["committed", "new folder/added"]);
    for prefix in ["live", "staged"] {
        let seen = host.run(&["--mount", &bucket.mount(prefix, "path=/data")], &format!("{SHOW} /data"));
        assert_eq!(seen.ok(), changed(prefix, ""));
    }
}

#[test]
fn every_stored_file_has_a_version_and_a_newer_one_is_refused_untouched() {
    // What is left out is the workload's, or is covered by the version of the file beside it.
    let ours = r"$SANDMOUNT_HOME \( -name files -o -name root -o -name volumes -o -name spool \) -prune -o \
        -type f ! -name lock ! -name '*.log' ! -name journal-wal -print";
    let recording = recordings().into_iter().max().unwrap();
    for index in 0.. {
        let host = Host::new();
        let Some(_bucket) = restore(&recording, &host) else { return };
        let Some(file) = find(&host, ours).into_iter().nth(index) else { return assert!(index >= 9) };
        if file.ends_with("/journal") {
            edit_journal(&host, &file, "PRAGMA user_version = 1000");
        } else {
            let text = host.read(&file);
            let rest = text.strip_prefix(r#"{"version":"#).unwrap_or_else(|| panic!("{file} has no version"));
            fs::write(&file, format!(r#"{{"version":1000{rest}"#)).unwrap();
        }
        let (newer, layers) = (fs::read(&file).unwrap(), find(&host, "$SANDMOUNT_HOME/images/layers"));

        let name = file.split_once("/sandboxes/").map(|(_, below)| below.split('/').next().unwrap());
        let commands = match name {
            Some(name) => format!("rm {name}; ps {name}; wake {name}; mounts list {name} --json; prune"),
            None => "run --image recorded:1 -- true; prune".to_owned(),
        };
        let run = |command: &str| host.sandmount(&command.split(' ').collect::<Vec<_>>());
        let said = format!("{:?}", commands.split("; ").map(run).collect::<Vec<_>>());
        assert!(said.contains("a newer sandmount wrote"), "{file}: {said}");
        assert_eq!(fs::read(&file).unwrap(), newer, "{file}");
        assert_eq!(find(&host, "$SANDMOUNT_HOME/images/layers"), layers, "{file}");
    }
}
