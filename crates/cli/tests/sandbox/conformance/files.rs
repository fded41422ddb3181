use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use sandmount::{ErrorKind, FileKind, MountSpec, SandboxSpec};
use sandmount_testkit::{Bucket, noise};
use tokio::io::AsyncReadExt;

use super::{Feature, Storage, create, hosts, lacks, provider, sandbox};
use crate::common::Host;

fn mode_of(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

#[tokio::test]
async fn any_bytes_and_names_make_the_round_trip() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let (files, bytes) = (sandbox.files(), (0..=255).collect::<Vec<u8>>());
    let names = ["-rf", "a b\n$(x)", "🦀.txt"];
    for name in names {
        files.write(format!("new/folder/{name}"), &bytes).await.unwrap();
        assert_eq!(files.read(format!("/workspace/new/folder/{name}")).await.unwrap(), bytes);
    }
    let listed = files.list("new/folder").await.unwrap();
    assert_eq!(listed.iter().map(|file| file.name.to_str().unwrap()).collect::<Vec<_>>(), names);
    assert!(listed.iter().all(|file| file.kind == FileKind::File && file.size == 256 && file.mode == 0o644));
}

#[tokio::test]
async fn file_calls_and_commands_see_the_same_tree() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let files = sandbox.files();
    sandbox.exec().run("printf 0123 > f; ln -s f link; mkfifo pipe").await.unwrap();
    files.append("link", "456789").await.unwrap();
    assert_eq!(sandbox.exec().run("cat f").await.unwrap().stdout.text(), "0123456789");
    let mut range = Vec::new();
    files.read_to("f", 3, Some(4), &mut range).await.unwrap();
    assert_eq!(range, b"3456");
    assert_eq!(files.stat("link").await.unwrap().target(), Some(Path::new("f")));

    files.mkdir("d/e").await.unwrap();
    assert_eq!(files.delete("d").await.unwrap_err().kind(), ErrorKind::Conflict);
    files.delete_all("d").await.unwrap();
    assert!(!files.exists("d").await.unwrap() && files.exists("f").await.unwrap());
    for (path, kind) in
        [("missing", ErrorKind::NotFound), (".", ErrorKind::Invalid), ("pipe", ErrorKind::Invalid)]
    {
        assert_eq!(files.read(path).await.unwrap_err().kind(), kind, "{path}");
    }
    assert_eq!(files.delete_all("/").await.unwrap_err().kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn file_calls_have_only_the_users_rights() {
    if lacks(Feature::Users) {
        return;
    }
    let host = Host::new();
    let mut spec = SandboxSpec::new();
    spec.user = Some("1234".into());
    let sandbox = sandbox(&host, spec).await;
    sandbox.files().write("mine", "x").await.unwrap();
    assert_eq!(sandbox.exec().run("stat -c %u mine; chmod 400 mine").await.unwrap().stdout.text(), "1234\n");
    assert_eq!(sandbox.files().write("mine", "y").await.unwrap_err().kind(), ErrorKind::Permission);
}

#[tokio::test]
async fn trees_are_copied_and_moved_across_mounts() {
    let (host, Some(bucket)) = (Host::new(), Bucket::minio()) else { return };
    let store = MountSpec::parse_long(bucket.mount("", "path=/store,mode=rw")).unwrap();
    let Some(out) = Storage::new(&host, "out") else { return };
    let sandbox =
        sandbox(&host, SandboxSpec::new().with_mount(store).with_mount(out.spec("/out", "rw"))).await;
    let files = sandbox.files();
    sandbox
        .exec()
        .run("mkdir -p t/sub; echo x > t/sub/run; chmod 755 t/sub/run; ln -s sub/run t/link")
        .await
        .unwrap();
    files.copy("t", "/store/t").await.unwrap();
    sandbox.mounts().flush(None).await.unwrap();
    assert_eq!(bucket.text("t/sub/run").as_deref(), Some("x\n"));
    files.rename("/store/t", "/out/moved").await.unwrap();
    sandbox.mounts().flush(None).await.unwrap();
    assert_eq!(out.read("moved/sub/run").as_deref(), Some("x\n"));
    let moved = sandbox.exec().run("cat /out/moved/link; stat -c %a /out/moved/sub/run").await.unwrap();
    assert_eq!(moved.stdout.text(), "x\n755\n");
    assert!(!files.exists("/store/t").await.unwrap());

    for to in ["t/sub/inside", "t"] {
        assert_eq!(files.copy("t", to).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(files.copy("t/sub/run", "t/link").await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(files.read("t/sub/run").await.unwrap(), b"x\n");
}

#[tokio::test]
async fn a_move_from_a_read_only_mount_is_refused_before_anything_is_copied() {
    let host = Host::new();
    let Some((input, out)) = Storage::new(&host, "in").zip(Storage::new(&host, "out")) else { return };
    input.write("d/f", "x");
    let spec = SandboxSpec::new().with_mount(input.spec("/in", "ro")).with_mount(out.spec("/out", "rw"));
    let sandbox = sandbox(&host, spec).await;
    for from in ["/in/d", "/in/d/f", "/in"] {
        assert!(sandbox.files().rename(from, "/out/new/x").await.is_err());
    }
    assert_eq!(sandbox.files().rename("/in/d", "/out/x").await.unwrap_err().kind(), ErrorKind::Permission);
    assert!(sandbox.files().list("/out").await.unwrap().is_empty());
    assert_eq!(
        sandbox.files().write("/in/d/f", noise(1, 4 << 20)).await.unwrap_err().kind(),
        ErrorKind::Permission
    );
}

#[tokio::test]
async fn gigabytes_stream_both_ways_in_constant_memory() {
    // Elsewhere it is enough that both are more than the memory allowed, and `size` more than `read` takes.
    let (size, written) = if provider() == "native" { (3 << 30, 300 << 20) } else { (260 << 20, 130 << 20) };
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    sandbox.exec().run(format!("truncate -s {size} sparse").as_str()).await.unwrap();
    assert_eq!(sandbox.files().read_to("sparse", 0, None, tokio::io::sink()).await.unwrap(), size);
    assert_eq!(sandbox.files().read("sparse").await.unwrap_err().kind(), ErrorKind::Limit);
    sandbox
        .files()
        .write_from("sparse", tokio::fs::File::open("/dev/zero").await.unwrap().take(written))
        .await
        .unwrap();
    assert_eq!(sandbox.files().stat("sparse").await.unwrap().size, written);

    let supervisor = host.supervisor(sandbox.name().as_str());
    let status = fs::read_to_string(format!("/proc/{supervisor}/status")).unwrap();
    let peak_kib: u64 =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib < 100_000, "{peak_kib} KiB");
    sandbox.files().delete("sparse").await.unwrap();
}

#[tokio::test]
async fn an_upload_that_breaks_off_leaves_what_was_there() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    sandbox.files().write("f", "old").await.unwrap();
    let unreadable = tokio::fs::File::open("/").await.unwrap();
    sandbox.files().write_from("f", tokio::io::repeat(1).take(1 << 20).chain(unreadable)).await.unwrap_err();
    let settled =
        sandbox.exec().run("while [ $(ls -A | wc -l) != 1 ]; do sleep 0.02; done; cat f").await.unwrap();
    assert_eq!(settled.stdout.text(), "old");
}

#[tokio::test]
async fn a_download_that_fails_or_is_interrupted_leaves_the_destination_untouched() {
    let host = Host::new();
    let sandbox = sandbox(&host, SandboxSpec::new()).await;
    let destination = host.write("to/f", "old");
    sandbox.files().copy_out("missing", &destination).await.unwrap_err();

    sandbox.exec().run("truncate -s 100G endless").await.unwrap();
    let (files, (started, is_started)) = (sandbox.files(), tokio::sync::watch::channel(false));
    let kill_midway = async {
        is_started.clone().wait_for(|started| *started).await.unwrap();
        sandbox.force_remove().await.unwrap();
    };
    let (copied, ()) = tokio::join!(
        files.copy_out_with_progress("endless", &destination, |_| _ = started.send(true)),
        kill_midway
    );
    assert_eq!(copied.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!((host.read("to/f"), fs::read_dir(host.path("to")).unwrap().count()), ("old".into(), 1));
}

#[test]
fn cp_carries_folders_both_ways_with_modes_and_links() {
    for host in hosts() {
        let name = create(&host, &[]);
        let cp = |from: &str, to: &str| {
            host.sandmount(&["cp", &from.replace('@', &name), &to.replace('@', &name)])
        };
        fs::set_permissions(host.write("src/bin/run", "echo ran"), Permissions::from_mode(0o755)).unwrap();
        host.write("src/big", noise(2, 3 << 20));
        host.mkdir("src/empty");
        symlink("/etc/hostname", host.path("src/link")).unwrap();

        cp("src", "@:/workspace").ok();
        cp("src/.", "@:/tmp").ok();
        cp("src/big", "@:new/").ok();
        let script = "src/bin/run; /tmp/bin/run; readlink src/link; stat -c %a /tmp; cmp src/big new/big; chmod 555 src/bin";
        assert_eq!(host.exec(&name, script).ok(), "ran\nran\n/etc/hostname\n1777\n");

        cp("@:src", "back").ok();
        assert!(
            fs::read(host.path("back/big")).unwrap() == noise(2, 3 << 20) && host.path("back/empty").is_dir()
        );
        assert_eq!((mode_of(host.path("back/bin/run")), mode_of(host.path("back/bin"))), (0o755, 0o555));
        assert_eq!(fs::read_link(host.path("back/link")).unwrap(), Path::new("/etc/hostname"));
        fs::set_permissions(host.path("back/bin"), Permissions::from_mode(0o755)).unwrap();

        host.write("merge/src/bin/kept", "kept");
        cp("@:src", "merge").ok();
        assert_eq!(
            (host.read("merge/src/bin/kept"), host.read("merge/src/bin/run")),
            ("kept".into(), "echo ran".into())
        );
        cp("a", "b").fails(2, "exactly one side");
        cp("missing", "@:x").fails(1, "No such file");
    }
}

#[test]
fn cp_follows_no_link_that_the_sandbox_made() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        let secret = host.write("private/secret", "secret");
        host.mkdir("shared");
        let (name, private) = (create(&host, &["-v", "shared:/shared"]), secret.parent().unwrap().display());
        host.exec(&name, &format!("ln -s {private} /shared/d; mkdir -p t/d; echo evil > t/d/secret")).ok();
        host.sandmount(&["cp", &format!("{name}:t/."), "shared"]).fails(1, "another kind of file");
        host.sandmount(&["cp", &format!("{name}:t/d/secret"), "shared/d"])
            .fails(1, "a link that a sandbox can change");
        host.sandmount(&["cp", "shared/d", &format!("{name}:stolen")])
            .fails(1, "a link that a sandbox can change");
        host.sandmount(&["cp", "shared", &format!("{name}:copy")]).ok();
        assert_eq!(host.exec(&name, "cat copy/d/secret").code, 1);
        assert_eq!(host.read("private/secret"), "secret");
    }
}
