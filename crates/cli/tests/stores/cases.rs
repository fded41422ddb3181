//! Small inputs that have broken other mounts, each on both servers.

use sandmount_testkit::{Bucket, Fault, Server, noise};

use crate::rig::Rig;

#[test]
fn a_written_file_is_one_plain_object_when_run_exits() {
    for rig in Rig::on_each_server() {
        let data = noise(1, 20 << 20);
        std::fs::write(rig.host.mkdir("in").join("large"), &data).unwrap();
        let folder = format!("{}:/in:ro", rig.host.mkdir("in").display());
        let rig = rig.options(["-v", &folder]);
        rig.bucket.put("d/old", "");
        rig.sh("cp /in/large .; echo '{}' > 'd/-é 😀.json'; : > empty");
        assert_eq!(rig.bucket.list(), ["d/-é 😀.json", "d/old", "empty", "large"]);
        assert!(rig.bucket.get("large").unwrap() == data);
        assert_eq!(rig.bucket.text("d/-é 😀.json").unwrap(), "{}\n");
        assert_eq!(rig.bucket.header("d/-é 😀.json", "content-type").unwrap(), "application/json");
        rig.sh("cmp /in/large large");
    }
}

#[test]
fn a_file_that_is_still_open_at_the_end_is_stored() {
    for rig in Rig::on_each_server() {
        rig.sh("mkfifo /tmp/written; (echo open; echo >/tmp/written; exec sleep 600) >file 2>&1 & read </tmp/written");
        assert_eq!(rig.bucket.text("file").unwrap(), "open\n");
    }
}

#[test]
fn a_prefix_reaches_only_its_own_keys() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("ab/x", "theirs");
        let rig = rig.prefix("a");
        assert_eq!(rig.sh("echo ours > x; find .; test ! -e ../ab -a ! -e b/x"), ".\n./x\n");
        assert_eq!(rig.bucket.list(), ["a/x", "ab/x"]);
    }
}

#[test]
fn keys_that_may_read_only_one_prefix_mount_it() {
    for rig in Server::ALL.into_iter().filter_map(Bucket::with_limited_keys).map(Rig::new) {
        rig.bucket.put("allowed/d/f", "data");
        assert_eq!(rig.prefix("allowed").read_only().sh("grep -r . .; test ! -e none"), "./d/f:data\n");
    }
}

#[test]
fn a_directory_needs_no_marker_and_takes_any() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("implied/f", "data");
        rig.bucket.put_with("typed/", "", &[("content-type", "text/plain")]);
        rig.bucket.put_with("usual/", "", &[("content-type", "application/x-directory")]);
        assert_eq!(
            rig.sh("test -d typed -a -d implied; ls -p; ls typed; rmdir usual; mkdir new"),
            "implied/\ntyped/\nusual/\n"
        );
        assert_eq!(rig.sh("ls -p; rm implied/f"), "implied/\nnew/\ntyped/\n");
        assert_eq!(rig.sh("ls -p; rmdir *"), "implied/\nnew/\ntyped/\n");
        assert_eq!(rig.sh("ls -A"), "");
    }
}

#[test]
fn a_directory_can_become_a_file_and_a_file_a_directory() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("a/sub/f", "old");
        rig.bucket.put("b", "old");
        rig.sh("rm -r a b; echo new > a; mkdir b; echo new > b/f");
        assert_eq!(rig.files(), ["a", "b/f"]);
        assert_eq!(rig.sh("cat a b/f"), "new\nnew\n");
    }
}

/// A listing as AWS might give it. Neither test server can hold these keys.
fn listing(keys: &[&str], prefixes: &[&str], next: Option<&str>) -> Option<Fault> {
    let objects =
        keys.iter().map(|key| format!("<Contents><Key>{key}</Key><Size>0</Size><ETag>v</ETag></Contents>"));
    let prefixes =
        prefixes.iter().map(|prefix| format!("<CommonPrefixes><Prefix>{prefix}</Prefix></CommonPrefixes>"));
    let next = next.map(|token| {
        format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>")
    });
    Some(Fault::Reply(
        200,
        format!(
            "<ListBucketResult>{}</ListBucketResult>",
            objects.chain(prefixes).chain(next).collect::<String>()
        ),
    ))
}

#[test]
fn keys_that_cannot_be_paths_are_hidden_and_reported() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    proxy.set_rule(|request| {
        let has = |part| request.query.split('&').any(|given| given == part);
        match (has("delimiter=%2F"), has("prefix=")) {
            (false, true) => listing(&["../x", "a//b", "a/c", "x", "x/y"], &[], None),
            (true, true) => listing(&["x"], &["../", "a/", "x/"], None),
            (true, _) if has("prefix=a%2F") => listing(&["a/c"], &["a//"], None),
            (false, _) if has("prefix=a%2F") => listing(&["a//b", "a/c"], &[], None),
            _ if has("prefix=x%2F") => listing(&["x/y"], &[], None),
            _ => None,
        }
    });
    let ended = rig.read_only().run("find . | sort");
    assert_eq!((ended.code, &*ended.stdout), (0, ".\n./a\n./a/c\n./x\n./x/y\n"), "{}", ended.stderr);
    assert!(ended.stderr.contains("hidden"), "{}", ended.stderr);
}

#[test]
fn whatever_odd_keys_a_server_takes_leave_the_listing_working() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("good", "data");
        for key in ["x/y", "x", "a//b", "./z"] {
            rig.bucket.try_put(key, "odd");
        }
        assert!(rig.sh("grep -r . .").contains("./good:data\n"));
    }
}

#[test]
fn keys_that_differ_by_a_space_are_two_files() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("a", "1");
        rig.bucket.put("a ", "2");
        assert_eq!(rig.sh("cat a 'a '; printf 3 >> 'a '; mv a ' a'"), "12");
        assert_eq!(rig.bucket.list(), [" a", "a "]);
        assert_eq!(rig.bucket.text("a ").unwrap(), "23");
    }
}

#[test]
fn a_listing_of_several_pages_is_complete() {
    for rig in Rig::on_each_server() {
        // In byte order `d-N` comes before `d/N`, and in SeaweedFS's it comes after.
        for number in 0..1100 {
            rig.bucket.put(&format!("d{}{number}", if number < 50 { '/' } else { '-' }), "");
        }
        assert_eq!(rig.sh("ls | wc -l; find . -type f | wc -l"), "1051\n1100\n");
    }
}

#[test]
fn a_listing_that_is_unsorted_and_has_an_empty_page_is_complete() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    proxy.set_rule(|request| match request.query.split('&').next() {
        Some("continuation-token=2") => listing(&[], &[], Some("3")),
        Some("continuation-token=3") => listing(&["b", "a"], &[], None),
        _ if request.query.ends_with("prefix=") => listing(&["z", "m"], &[], Some("2")),
        _ => None,
    });
    assert_eq!(rig.sh("ls"), "a\nb\nm\nz\n");
}

#[test]
fn appending_keeps_what_was_there() {
    for rig in Rig::on_each_server() {
        rig.bucket.put("f", "a\n");
        rig.sh("echo b >> f; echo c >> f");
        assert_eq!(rig.bucket.text("f").unwrap(), "a\nb\nc\n");
    }
}

#[test]
fn an_edit_or_a_rename_keeps_the_content_type() {
    for rig in Rig::on_each_server() {
        for key in ["appended", "replaced", "renamed", "d/moved", "both"] {
            rig.bucket.put_with(key, "data", &[("content-type", "text/x-odd")]);
        }
        rig.sh("echo >> appended; echo > replaced; mv renamed renamed.png; mv d e; echo >> both; mv both both.png");
        for key in ["appended", "replaced", "renamed.png", "e/moved", "both.png"] {
            assert_eq!(rig.bucket.header(key, "content-type").unwrap(), "text/x-odd", "{key}");
        }
    }
}

#[test]
fn a_key_past_the_limit_is_refused_at_once() {
    let Some(rig) = Rig::minio() else { return };
    let script = "part=$(printf %0200d 0); deep=$part/$part/$part/$part/$part; mkdir -p $deep
        touch $deep/$(printf %019d 0); fails touch $deep/$(printf %020d 0) 2>/tmp/error; grep -o 'name too long' /tmp/error";
    assert_eq!(rig.sh(script), "name too long\n");
    assert_eq!(Vec::from_iter(rig.files().iter().map(String::len)), [1024]);
}

#[test]
fn nothing_that_is_staged_reaches_the_bucket() {
    for (rig, proxy) in Rig::on_each_server().map(Rig::proxied) {
        rig.bucket.put("old", "old");
        let rig = rig.staged().options(["--name", "kept"]);
        rig.sh("echo new > new; mv old moved; sync new .");
        rig.host.exec("kept", "echo more >> /data/new; sync /data/new").ok();
        rig.host.sandmount(&["hibernate", "kept"]).ok();
        rig.host.sandmount(&["rm", "--force", "kept"]).ok();
        assert!(proxy.take_requests().iter().all(|request| matches!(&*request.method, "GET" | "HEAD")));
        assert_eq!(rig.bucket.list(), ["old"]);
    }
}
