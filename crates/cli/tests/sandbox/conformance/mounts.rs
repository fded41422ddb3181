use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use sandmount_testkit::{Bucket, Fault, Proxy, wait_for};

use super::{Feature, Storage, create, hosts, lacks, run, ttl, wait_for_status};
use crate::common::Host;

#[test]
fn files_made_in_a_folder_are_the_users_with_the_same_mode() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.mkdir("a:b c,d");
        host.write("one.conf", "old\n");
        let name = create(
            &host,
            &[
                "-v",
                "a:b c,d:/short",
                "--mount",
                r#""source=a:b c,d",target=/long"#,
                "-v",
                "one.conf:/etc/one.conf",
            ],
        );
        host.exec(&name, "echo x > /short/f; chmod +x /long/f; echo new >> /etc/one.conf").ok();
        let made = fs::metadata(host.path("a:b c,d/f")).unwrap();
        assert_eq!((made.uid(), made.permissions().mode() & 0o7777), (host.uid, 0o755));
        assert_eq!(host.read("one.conf"), "old\nnew\n");
    }
}

#[test]
fn it_mounts_a_native_sandbox_and_is_mounted_by_one() {
    if lacks(Feature::OtherSandboxes) {
        return;
    }
    let host = Host::new();
    let mount = |name: &str| format!("source=sandbox://{name}/workspace,path=/other,mode=rw");
    let native = host.create(&[]);
    host.exec(&native, "echo one > f").ok();
    let name = create(&host, &["--mount", &mount(&native)]);
    host.exec(&name, "cp /other/f own && echo two >> /other/f && sync /other/f").ok();
    assert_eq!(host.exec(&native, "cat f").ok(), "one\ntwo\n");
    host.run(&["--mount", &mount(&name)], "echo three >> /other/own").ok();
    assert_eq!(host.exec(&name, "cat own").ok(), "one\nthree\n");
}

#[test]
fn mounts_come_and_go_while_it_runs() {
    for host in hosts() {
        let Some(storage) = Storage::new(&host, "a") else { return };
        storage.write("f", "from a");
        storage.mkdir("inner");
        let name = create(&host, &[]);
        let add =
            |path, mode| host.sandmount(&["mounts", "add", &name, "--mount", &storage.mount(path, mode)]);
        add("/mnt/a", "ro").ok();
        add("/mnt/a", "ro").ok();
        add("/mnt/a", "rw").fails(1, "is already mounted at /mnt/a");
        add("/mnt/a/inner", "rw").ok();
        assert_eq!(host.exec(&name, "cat /mnt/a/f; touch /mnt/a/inner/g && ! touch /mnt/a/h").ok(), "from a");
        let listed = host.json(&["mounts", "list", &name]);
        assert!(
            listed[0]["status"] == "mounted" && listed[0]["readOnly"] == true && listed[1]["mode"] == "rw",
            "{listed}"
        );

        host.sandmount(&["mounts", "rm", &name, "/mnt/a"]).fails(3, "is inside /mnt/a");
        // It is the mount that goes, wherever the workload has moved it.
        let parent = if super::runs_as_root() { "/moved" } else { "/mnt" };
        host.exec(&name, &format!("[ -e {parent} ] || mv /mnt {parent}")).ok();
        for path in ["/mnt/a/inner", "/mnt/a"] {
            host.sandmount(&["mounts", "rm", &name, path]).ok();
        }
        assert_eq!(host.exec(&name, &format!("ls -A {parent}/a")).ok(), "");
        host.sandmount(&["mounts", "rm", &name, "/mnt/a"]).fails(1, "has no mount at /mnt/a");
    }
}

#[test]
fn a_mount_over_content_is_refused() {
    let host = Host::new();
    let Some(storage) = Storage::new(&host, "a") else { return };
    let (name, mount) = (create(&host, &[]), storage.mount("/workspace", "rw"));
    host.exec(&name, "echo work > f").ok();
    host.sandmount(&["mounts", "add", &name, "--mount", &mount]).fails(3, "it is not empty");
    host.sandmount(&["hibernate", &name]).ok();
    assert_eq!(host.json(&["mounts", "list", &name]), serde_json::json!([]));
    assert_eq!(host.json(&["mounts", "add", &name, "--mount", &mount])["status"], "pending");
    assert_eq!(host.exec(&name, "cat f").ok(), "work\n");
    assert_eq!(host.json(&["mounts", "list", &name])[0]["status"], "error");
}

#[test]
fn a_bucket_is_added_read_hibernated_woken_and_removed() {
    for host in hosts() {
        let Some(bucket) = Bucket::minio() else { return };
        bucket.put("f", "stored");
        let name = create(&host, &[]);
        let added = host.json(&["mounts", "add", &name, "--mount", &bucket.mount("", "path=/data,mode=rw")]);
        assert_eq!(added["status"], "mounted");
        assert_eq!(host.exec(&name, "cat /data/f; echo 1 > /data/flushed").ok(), "stored");
        host.sandmount(&["mounts", "flush", &name, "/data"]).ok();
        assert_eq!(bucket.text("flushed").as_deref(), Some("1\n"));

        let keep_open = "exec 3> /data/open; echo 2 >&3; touch wrote; exec sleep 600";
        host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", keep_open]).ok();
        host.exec(&name, "while [ ! -e wrote ]; do sleep 0.02; done").ok();
        host.sandmount(&["hibernate", &name]).ok();
        assert_eq!(bucket.text("open").as_deref(), Some("2\n"));

        assert_eq!(
            host.json(&["mounts", "add", &name, "--mount", &bucket.mount("", "path=/later")])["status"],
            "pending"
        );
        assert_eq!(host.status(&name), "hibernated");
        assert_eq!(host.exec(&name, "cat /data/f /later/f; echo 3 > /data/last").ok(), "storedstored");
        host.sandmount(&["mounts", "rm", &name, "/data"]).ok();
        assert_eq!(
            (bucket.text("last").as_deref(), &*host.exec(&name, "ls -A /data").ok()),
            (Some("3\n"), "")
        );

        let secret = bucket.mount_keys().into_iter().find(|(key, _)| *key == "secret_access_key").unwrap().1;
        assert!(!host.json(&["inspect", &name]).to_string().contains(&secret));
        host.sandmount(&["rm", &name]).ok();
    }
}

#[test]
fn after_its_supervisor_is_killed_the_next_command_recovers_it() {
    for host in hosts() {
        let Some(bucket) = Bucket::minio() else { return };
        let proxy = Proxy::to(&bucket);
        let Some(out) = Storage::new(&host, "out") else { return };
        let name = create(
            &host,
            &[
                "--mount",
                &out.mount("/out", "rw"),
                "--mount",
                &bucket.through(&proxy).mount("", "path=/data,mode=rw"),
            ],
        );
        proxy.set_rule(|request| (request.method == "PUT").then_some(Fault::Drop));
        host.exec(&name, "echo own > f; echo folder > /out/f; echo unsent > /data/f").ok();
        host.kill_supervisor(&name);
        assert_eq!(host.json(&["mounts", "list", &name])[0]["status"], "pending");
        proxy.set_rule(|_| None);
        assert_eq!(host.exec(&name, "cat f /out/f /data/f").ok(), "own\nfolder\nunsent\n");
        wait_for("the upload", || bucket.get("f"));
    }
}

#[test]
fn a_mount_that_fails_on_wake_refuses_writes_until_it_is_retried() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.write("a/f", "a");
        host.write("b/f", "b");
        let name = create(&host, &["-v", "a:/a", "-v", "b:/b"]);
        host.sandmount(&["hibernate", &name]).ok();
        fs::rename(host.path("a"), host.path("away")).unwrap();
        assert!(host.sandmount(&["wake", &name]).stderr.contains("cannot mount"));
        let listed = host.json(&["mounts", "list", &name]);
        assert!(
            listed[0]["status"] == "error"
                && listed[0]["error"].is_string()
                && listed[1]["status"] == "mounted"
        );
        host.exec(&name, "cat /b/f; touch /a/x").fails(1, "Read-only file system");

        fs::rename(host.path("away"), host.path("a")).unwrap();
        assert_eq!(host.json(&["mounts", "add", &name, "-v", "a:/a"])["status"], "mounted");
        assert_eq!(host.exec(&name, "cat /a/f; touch /a/x").ok(), "a");
    }
}

#[test]
fn a_source_that_became_a_link_is_not_followed() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        let private = host.write("private/secret", "secret").parent().unwrap().to_owned();
        host.mkdir("project/sub");
        let name = create(&host, &["-v", "project:/project", "-v", "project/sub:/sub"]);
        host.exec(&name, &format!("mv /project/sub /project/old; ln -s {} /project/sub", private.display()))
            .ok();
        host.sandmount(&["mounts", "add", &name, "-v", "project/sub:/again"])
            .fails(1, "a link that a sandbox can change");
        symlink("project/sub", host.path("chained")).unwrap();
        for args in [&["create", "-v", "chained:/x"][..], &["fork", "-v", "project/sub:/x", &name, "copy"]] {
            host.sandmount(args).fails(1, "project/sub is a link that a sandbox can change");
        }
        host.sandmount(&["hibernate", &name]).ok();
        host.exec(&name, "cat /sub/secret").fails(1, "No such file");

        symlink(private, host.path("own-link")).unwrap();
        host.sandmount(&["mounts", "add", &name, "-v", "own-link:/wanted"]).ok();
        host.sandmount(&["rm", &name]).ok();
        run(&host, &["-v", "project:/project", "-v", "project/sub:/sub"], "true")
            .fails(125, "a sandbox can change");
    }
}

#[test]
fn unsent_writes_keep_a_sandbox_from_rm_and_its_ttl_but_not_from_force() {
    let (host, Some(bucket)) = (Host::new(), Bucket::minio()) else { return };
    let proxy = Proxy::to(&bucket);
    let mount = bucket.through(&proxy).mount("", "path=/data,mode=rw");
    proxy.set_rule(|request| (request.method == "PUT").then(|| Fault::error(403, "AccessDenied")));
    let forced = create(&host, &["--mount", &mount]);
    host.exec(&forced, "echo dropped > /data/dropped").ok();
    for refused in [&["rm", &forced][..], &["hibernate", &forced], &["mounts", "rm", &forced, "/data"]] {
        host.sandmount(refused).fails(1, "cannot send the writes under /data");
        assert_eq!(host.status(&forced), "running");
    }
    host.sandmount(&["rm", "--force", &forced]).ok();

    run(&host, &["--name", "old", &ttl(5), "--mount", &mount], "echo kept > /data/kept; sleep 600")
        .fails(125, "TTL has passed");
    wait_for_status(&host, "old", "hibernated");
    assert_eq!(host.sandmount(&["prune"]).ok(), "");
    proxy.set_rule(|_| None);
    host.sandmount(&["mounts", "flush", "old"]).ok();
    assert_eq!((host.sandmount(&["prune"]).ok(), bucket.list()), ("old\n".into(), vec!["kept".into()]));
}

#[test]
fn a_volume_is_shared_and_outlives_its_sandboxes() {
    if lacks(Feature::Volumes) {
        return;
    }
    for host in hosts() {
        let (a, b) = (
            create(&host, &["-v", "volume://v:/v"]),
            create(&host, &["-v", "volume://v:/v:ro", "-u", "1234"]),
        );
        host.exec(&a, "echo shared > /v/f").ok();
        assert_eq!(host.exec(&b, "cat /v/f; ! touch /v/g").ok(), "shared\n");
        assert_eq!(host.json(&["volumes", "list"])[0]["usedBy"].as_array().unwrap().len(), 2);
        host.sandmount(&["volumes", "rm", "v"]).fails(3, "mounts volume v");
        host.sandmount(&["rm", &a, &b]).ok();
        assert_eq!(run(&host, &["-v", "volume://v:/v"], "cat /v/f").ok(), "shared\n");
        host.sandmount(&["volumes", "rm", "v"]).ok();
        host.sandmount(&["volumes", "rm", "v"]).fails(1, "there is no volume named v");
    }
}

#[test]
fn the_mounts_inside_a_failed_one_come_back_with_it() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let host = Host::new();
    host.mkdir("outer");
    host.write("inner/f", "inner");
    let name = create(&host, &["-v", "outer:/o", "-v", "inner:/o/i"]);
    host.sandmount(&["hibernate", &name]).ok();
    fs::rename(host.path("outer"), host.path("away")).unwrap();
    host.exec(&name, "mkdir -p /o/i && touch /o/i/x").fails(1, "Read-only file system");
    host.sandmount(&["mounts", "add", &name, "-v", "inner:/o/i"])
        .fails(1, "it is inside /o, whose mount has failed");
    fs::rename(host.path("away"), host.path("outer")).unwrap();
    host.sandmount(&["mounts", "add", &name, "-v", "outer:/o"]).ok();
    assert_eq!(host.exec(&name, "cat /o/i/f").ok(), "inner");
}

#[test]
fn a_conflict_found_while_nobody_was_asking_is_told_to_the_next_who_does() {
    for wakes_first in [false, true] {
        let (host, Some(bucket)) = (Host::new(), Bucket::minio()) else { return };
        let name =
            create(&host, &["--idle-timeout", "1s", "--mount", &bucket.mount("", "path=/data,mode=rw")]);
        let writer = "exec 3> /data/f; echo ours >&3; touch opened; while [ ! -e go ]; do sleep 0.02; done";
        host.sandmount(&["exec", "-d", &name, "--", "sh", "-c", writer]).ok();
        host.exec(&name, "while [ ! -e opened ]; do sleep 0.02; done").ok();
        bucket.put("f", "theirs");
        host.exec(&name, "touch go").ok();
        wait_for_status(&host, &name, "hibernated");
        if wakes_first {
            host.sandmount(&["exec", "-d", &name, "--", "sleep", "600"]).ok();
        }
        assert_eq!(host.json(&["mounts", "list", &name])[0]["conflicts"][0]["path"], "/data/f");
        host.sandmount(&["mounts", "flush", &name]).fails(3, "/data/f.conflict-");
        host.sandmount(&["hibernate", &name]).ok();
        host.sandmount(&["mounts", "flush", &name]).ok();
    }
}
