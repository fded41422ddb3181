//! Images: pulled from a real registry, imported, committed, and used as folders.
//!
//! A name that is not stored would be looked for on Docker Hub, so every name here has a registry of the
//! test's own in it.

pub(crate) mod registry;

use std::fs;
use std::process::Stdio;

use sandmount_testkit::free_port;

use crate::common::{Host, Ran};
use registry::{Registry, busybox_root};

fn loopback() -> String {
    format!("127.0.0.1:{}", free_port())
}

fn layer_count(host: &Host) -> usize {
    fs::read_dir(host.state().join("images/layers")).unwrap().count()
}

#[test]
fn a_pulled_image_brings_its_files_deletions_and_settings() {
    for host in Host::both() {
        let Some(registry) = Registry::start(&host, loopback(), None) else { return };
        let image = format!("{}/app:1", registry.address);
        host.run(&["--image", &image], "true").fails(125, "docker login");
        registry.log_in(&host);
        host.sandmount(&["images", "pull", &format!("{image}x")]).fails(1, "manifest unknown");

        let args = [
            "run",
            "--image",
            &image,
            "--",
            "sh",
            "-c",
            "echo $GREETING $(id -un) $PWD * emptied/* fresh/*; touch mine",
        ];
        let runs: Vec<_> =
            (0..4).map(|_| host.command(&args).stdout(Stdio::piped()).spawn().unwrap()).collect();
        for run in runs {
            assert_eq!(
                Ran::from(run.wait_with_output().unwrap()).ok(),
                "hello app /srv emptied fresh kept emptied/new fresh/*\n"
            );
        }
        let digest = host.json(&["images", "list"])[0]["digest"].as_str().unwrap().to_owned();
        host.sandmount(&["images", "pull", &format!("{}/app@{digest}", registry.address)]).ok();
        assert_eq!(layer_count(&host), 2);

        drop(registry);
        let options = ["--image", &image, "-u", "root", "-w", "/", "-e", "GREETING=bye"];
        let owner = if host.uid == 0 { "1234" } else { "0" };
        let script = "echo $GREETING $(id -un) $PWD $(stat -c %u /srv/emptied/new); rm /srv/kept";
        assert_eq!(host.run(&options, script).ok(), format!("bye root / {owner}\n"));
    }
}

#[test]
fn a_folder_with_no_libc_or_shell_is_an_image_and_is_never_changed() {
    for host in Host::both() {
        let Some(()) = busybox_root(&host, "bare") else { return };
        fs::remove_file(host.path("bare/bin/sh")).unwrap();
        host.sandmount(&["run", "--image", "./bare", "--", "/bin/rm", "/bin/ls"]).ok();
        assert_eq!(host.sandmount(&["run", "--image", "./bare", "--", "ls", "/bin/ls"]).ok(), "/bin/ls\n");
        host.run(&["--image", "./bare"], "true").fails(127, "sh: command not found");
        assert_eq!(fs::read_dir(host.path("bare")).unwrap().count(), 1);
    }
}

#[test]
fn a_bad_image_is_refused_with_the_cause() {
    let host = Host::new();
    host.write("file", "not an archive");
    for (image, cause) in [
        ("./missing", "No such file"),
        ("./file", "images import"),
        ("/", "own state"),
        ("Bad Name", "not an image's name"),
        (&format!("{}/app", loopback()), "Connection refused"),
    ] {
        host.run(&["--image", image], "true").fails(125, cause);
    }
    host.sandmount(&["images", "import", "file", "name"]).fails(1, "not a whole tar");
    host.sandmount(&["images", "rm", "name"]).fails(1, "no image named name:latest");
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn a_removed_images_layers_stay_as_long_as_a_sandbox_needs_them() {
    for host in Host::both() {
        let Some(()) = busybox_root(&host, "root") else { return };
        let archive = host.program("tar").args(["-cC", "root", "."]).output().unwrap().stdout;
        let image = format!("{}/tools:1", loopback());
        let imported = Ran::with_input(&mut host.command(&["images", "import", "-", &image]), &archive);
        assert_eq!(imported.ok().trim(), image);
        let name = host.create(&["--image", &image]);
        host.sandmount(&["hibernate", &name]).ok();

        host.sandmount(&["images", "rm", &image]).ok();
        host.sandmount(&["prune"]).ok();
        assert_eq!(host.sandmount(&["images", "list", "--json"]).ok(), "[]\n");
        assert_eq!(host.exec(&name, "id -u").ok(), "0\n");
        host.sandmount(&["rm", &name]).ok();
        host.sandmount(&["prune"]).ok();
        assert_eq!(layer_count(&host), 0);
    }
}

#[test]
fn a_sandbox_keeps_its_image_when_the_home_is_moved() {
    for host in Host::both() {
        let Some(()) = busybox_root(&host, "root") else { return };
        let image = format!("{}/tools:1", loopback());
        let in_old_home =
            |args: &[&str]| Ran::of(host.command(args).env("SANDMOUNT_HOME", host.path("old"))).ok();
        in_old_home(&["images", "import", "./root", &image]);
        let sandboxes = [("stored", image.as_str()), ("folder", "./root")];
        for (name, image) in sandboxes {
            in_old_home(&["create", "--name", name, "--image", image]);
            in_old_home(&["exec", name, "--", "touch", "/own"]);
            in_old_home(&["hibernate", name]);
        }
        let script = r#"mkdir -p "$SANDMOUNT_HOME"; mv old/images old/sandboxes "$SANDMOUNT_HOME""#;
        Ran::of(host.program("sh").args(["-ec", script])).ok();

        host.sandmount(&["images", "rm", &image]).ok();
        for (name, _) in sandboxes {
            assert_eq!(host.exec(name, "ls /bin/cat /own").ok(), "/bin/cat\n/own\n");
        }
    }
}

#[test]
fn a_commit_keeps_files_and_deletions_but_no_mount_or_variable() {
    for host in Host::both() {
        let [first, second] = ["first", "second"].map(|name| format!("{}/{name}", loopback()));
        host.write("data/mounted", "");
        let name = host.create(&["-v", "./data:/data", "-e", "TOKEN=secret"]);
        host.exec(&name, "mkdir -p d/old && touch gone locked ~/kept && chmod 0 locked").ok();
        host.sandmount(&["images", "commit", &name, &first]).ok();
        host.exec(&name, "touch later").ok();

        let name = host.create(&["--image", &first]);
        host.exec(&name, "rm -r gone d && mkdir -p d/new").ok();
        host.sandmount(&["hibernate", &name]).ok();
        assert_eq!(host.json(&["images", "commit", &name, &second])["layers"], 2);
        assert_eq!(host.status(&name), "hibernated");

        let listing = "echo * d/* $(ls ~ /data | tr -d : | grep -v /) $TOKEN";
        assert_eq!(host.run(&["--image", &first], listing).ok(), "d gone locked d/old kept\n");
        assert_eq!(host.run(&["--image", &second], listing).ok(), "d locked d/new kept\n");
    }
}
