//! Host folders that the mount server serves: staged and scratch ones, and those that hide paths.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use super::{Feature, create, hosts, lacks, run};
use crate::common::{Host, Ran};

/// Every name below a folder, with all that a write could change about it.
fn fingerprint(folder: &Path) -> String {
    let mut find = std::process::Command::new("find");
    Ran::of(find.arg(folder).args(["-printf", "%p %y %m %s %i %T@ %C@\n"])).ok()
}

fn staged_changes(host: &Host, name: &str) -> u64 {
    let mounts = host.json(&["mounts", "list", name]);
    mounts.as_array().unwrap().iter().map(|mount| mount["stagedChanges"].as_u64().unwrap()).sum()
}

#[test]
fn real_programs_work_on_a_staged_folder_and_survive_hibernation_and_a_crash() {
    if lacks(Feature::HostFolders) {
        return;
    }
    const WORK: &str = r#"set -e; cd /workspace
        git init -q .; git add .; git -c user.name=n -c user.email=e@x commit -qm first; git gc -q
        git clone -q . clone
        python3 -c "import sqlite3; c = sqlite3.connect('db'); c.execute('create table t (x)'); c.execute('insert into t values (42)'); c.commit()"
        python3 -c 'import sys; sys.path[0] = "src"; import os; open("src/late.py", "w").write("x = 1"); import late'
        tar -cf all.tar src; mv src lib; tar -xf all.tar; ln lib/a.py hard; ln -s lib link; chmod 755 run"#;
    const CHECK: &str = r#"set -e; cd /workspace; git fsck; git -C clone fsck; diff -r src link/; ./run
        python3 -c "import sqlite3; print(*sqlite3.connect('db').execute('select x from t').fetchone())"
        stat -c %h hard"#;
    for host in hosts() {
        host.write("project/src/a.py", "a = 1\n");
        host.write("project/run", "#!/bin/sh\necho ran\n");
        let before = fingerprint(&host.path("project"));
        let name = create(&host, &["-v", "project:/workspace:staged"]);
        host.exec(&name, WORK).ok();
        host.sandmount(&["mounts", "flush", &name]).ok();
        host.sandmount(&["hibernate", &name]).ok();
        assert!(staged_changes(&host, &name) > 20);
        assert_eq!(host.exec(&name, CHECK).ok(), "ran\n42\n2\n");
        host.exec(&name, "echo closed > last").ok();
        host.kill_supervisor(&name);
        assert_eq!(host.exec(&name, &format!("{CHECK}; cat last")).ok(), "ran\n42\n2\nclosed\n");
        host.sandmount(&["mounts", "rm", &name, "/workspace"]).fails(3, "has staged changes");
        host.sandmount(&["rm", "--force", &name]).ok();
        assert_eq!(fingerprint(&host.path("project")), before);
    }
}

#[test]
fn a_scratch_mount_is_writable_and_goes_with_its_sandbox() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.write("data/f", "kept\n");
        host.write("one.conf", "one\n");
        let before = fingerprint(&host.path(""));
        let mounts =
            ["-v", "data:/d:scratch", "-v", "one.conf:/etc/its.conf:scratch", "-v", "volume://v:/v:scratch"];
        let script = "set -e; ls -A /v; echo more >> /d/f; echo two >> /etc/its.conf; touch /v/f
            cat /d/f /etc/its.conf; echo three > /etc/its.conf; cat /etc/its.conf; rm /d/f";
        for _ in 0..2 {
            let ran = run(&host, &mounts, script);
            assert_eq!(ran.ok(), "kept\nmore\none\ntwo\nthree\n");
        }
        assert_eq!((fingerprint(&host.path("")), host.sandbox_folders()), (before, vec![]));
    }
}

#[test]
fn hidden_paths_stay_out_of_reach_in_every_mode() {
    if lacks(Feature::HostFolders) {
        return;
    }
    const TRIES: &str = r#"cd /w; cat open
        for try in 'cat .env' 'cat alias' 'cat app/.env' 'cat conf/key' 'echo x > .env' 'echo x >> conf/key' 'rm .env' \
            'mv .env seen' 'ln .env seen' 'cp open .env' 'mv open conf/key' 'ln open app/.env' 'ln -s open .env' \
            'mv -T conf moved' 'mv -T app moved' 'rmdir app' 'chmod 777 .env' 'mkdir .env' 'grep -r secret .'; do
            sh -c "$try" >/dev/null 2>&1 && echo "could $try"
        done; ls -A app conf"#;
    for host in hosts() {
        for mode in ["ro", "rw", "staged", "scratch"] {
            let secrets = [".env", "app/.env", "conf/key"].map(|path| format!("{mode}/{path}"));
            secrets.iter().for_each(|path| _ = host.write(path, "secret"));
            host.write(format!("{mode}/open"), "open\n");
            symlink(".env", host.path(format!("{mode}/alias"))).unwrap();
            let name = create(
                &host,
                &["--mount", &format!("source={mode},path=/w,mode={mode},hide=.env,hide=conf/key")],
            );
            assert_eq!(host.exec(&name, TRIES).ok(), "open\napp:\n\nconf:\n", "{mode}");
            fs::rename(host.write("saved", "secret"), host.path(&secrets[0])).unwrap();
            assert_eq!(host.exec(&name, TRIES).ok(), "open\napp:\n\nconf:\n", "{mode}");
            host.sandmount(&["rm", &name]).ok();
            assert!(secrets.iter().all(|path| host.read(path) == "secret"));
        }
    }
}

#[test]
fn a_writable_folder_that_hides_paths_is_otherwise_the_hosts_own() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        let inode = fs::metadata(host.write("w/d/f", "old\n")).unwrap().ino();
        let name = create(&host, &["--mount", "source=w,path=/w,hide=.env"]);
        host.exec(&name, "set -e; cd /w; cat d/f; test ! -e late; mv d e; mkdir -m 700 p; echo x > p/run; chmod +x p/run; ln -s e l").ok();
        host.sandmount(&["mounts", "flush", &name]).ok();
        let status = |path: &str| fs::symlink_metadata(host.path(path)).unwrap();
        assert_eq!(["w/p", "w/p/run"].map(|path| status(path).permissions().mode() & 0o7777), [0o700, 0o755]);
        assert_eq!(["w/p", "w/p/run", "w/l"].map(|path| status(path).uid()), [host.uid; 3]);
        assert_eq!((status("w/e/f").ino(), host.read("w/l/f")), (inode, "old\n".into()));

        host.write("w/e/f", "the host's\n");
        host.write("w/late", "too\n");
        assert_eq!(host.exec(&name, "cat /w/e/f /w/late").ok(), "the host's\ntoo\n");
        for round in 0..5 {
            host.write("w/e/f", format!("edit {round}"));
            assert_eq!(host.exec(&name, "cat /w/e/f").ok(), format!("edit {round}"));
        }
    }
}

#[test]
fn a_served_folder_never_shows_sandmounts_own_state() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        for fields in ["mode=staged", "mode=rw,hide=.env"] {
            let name =
                create(&host, &["--mount", &format!("source={},path=/h,{fields}", host.home().display())]);
            let script = "cd /h; ls -A state; mkdir state/sandmount; mv state elsewhere; mkdir -p .config/sandmount; ls -A state";
            assert_eq!(host.exec(&name, &format!("{script}; ls -A .config")).stdout, "");
            assert_eq!(host.sandbox_folders(), [name.as_str()]);
            host.sandmount(&["rm", "--force", &name]).ok();
        }
    }
}

#[test]
fn mounts_nest_in_a_staged_folder_without_being_changes_to_it() {
    if lacks(Feature::HostFolders) {
        return;
    }
    for host in hosts() {
        host.write("outer/old/f", "outer\n");
        host.write("inner/f", "inner\n");
        host.write("one.conf", "one\n");
        let mounts =
            ["outer:/w:staged", "inner:/w/new/deep", "inner:/w/old:scratch", "one.conf:/w/etc/its.conf:ro"];
        let name = create(&host, &mounts.map(|mount| ["-v", mount]).concat());
        let script =
            "cd /w; cat new/deep/f old/f etc/its.conf; ls; sleep 1.1; ls >/dev/null; touch new/deep/through";
        for _ in 0..2 {
            assert_eq!(host.exec(&name, script).ok(), "inner\ninner\none\netc\nnew\nold\n");
            host.sandmount(&["hibernate", &name]).ok();
        }
        assert_eq!(staged_changes(&host, &name), 0);
        assert!(host.path("inner/through").exists() && !host.path("outer/new").exists());
    }
}
