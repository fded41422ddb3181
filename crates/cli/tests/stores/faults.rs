//! A bad network, and a store that refuses: right data or an error, no hang, and no conflict with ourselves.

use std::collections::HashSet;
use std::iter::{once, repeat_with};
use std::sync::Mutex;

use sandmount_testkit::{Fault, Proxy, noise};

use crate::rig::Rig;

/// Spoils about one request in five, but for the first: a store that has never answered gets little patience.
fn spoil_some(proxy: &Proxy, seed: u64) {
    let faults = [
        Fault::Drop,
        Fault::LoseReply,
        Fault::CutReply,
        Fault::error(500, "InternalError"),
        Fault::error(503, "SlowDown"),
    ];
    let mut chance = fastrand::Rng::with_seed(seed);
    let draws = repeat_with(move || faults.get(chance.usize(..5 * faults.len())).cloned());
    let draws = Mutex::new(once(None).chain(draws));
    proxy.set_rule(move |_| draws.lock().unwrap().next().flatten());
}

#[test]
fn work_on_a_bad_network_ends_as_it_does_on_a_local_disk() {
    const STEPS: [&str; 3] = [
        "mkdir -p a/b; for i in {1..30}; do seq $((i * 200)) > a/b/$i; done; seq 2600000 > large; ln -s a link",
        "for i in {1..10}; do echo more >> a/b/$i; sync a/b/$i; rm a/b/$((i + 10)); done; mv a/b c; mv large c/",
        "mv c/1 c/2; chmod 600 c/3; truncate -s 100 c/4; rmdir a",
    ];
    const DESCRIBE: &str =
        r"find . -mindepth 1 -printf '%p %y %m %l\n' | sort; find . -type f -exec cksum {} + | sort";
    for (rig, proxy) in Rig::on_each_server().map(Rig::proxied) {
        let expected = rig.sh(&format!("cd $(mktemp -d); {}; {DESCRIBE}", STEPS.join("; ")));
        for (seed, step) in (1..).zip(STEPS) {
            spoil_some(&proxy, seed);
            rig.sh(step);
        }
        spoil_some(&proxy, 0);
        assert_eq!(rig.sh(DESCRIBE), expected);
    }
}

#[test]
fn a_write_whose_reply_is_lost_is_no_conflict() {
    for (rig, proxy) in Rig::on_each_server().map(Rig::proxied) {
        rig.bucket.put("edited", "a");
        rig.bucket.put("moved", "m");
        proxy.set_rule(|request| matches!(&*request.method, "PUT" | "DELETE").then_some(Fault::LoseReply));
        rig.sh("printf b >> edited; sync edited; printf c >> edited; printf n > new; chmod +x new; mv moved to; mkdir d");
        assert_eq!(rig.files(), ["edited", "new", "to"]);
        assert_eq!(rig.sh("cat edited new to; test -x new -a -d d"), "abcnm");
    }
}

#[test]
fn stalled_requests_are_made_again() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    rig.bucket.put("old", noise(1, 100_000));
    let stalls = Mutex::new(vec![("old", Fault::StallReply), ("new", Fault::Stall)]);
    proxy.set_rule(move |request| {
        stalls.lock().unwrap().extract_if(.., |(key, _)| *key == request.key).next().map(|(_, fault)| fault)
    });
    rig.sh("echo data > new; sync new & cp old copy; wait $!");
    assert_eq!(rig.bucket.text("new").unwrap(), "data\n");
    assert!(rig.bucket.get("copy") == rig.bucket.get("old"));
}

#[test]
fn a_store_that_goes_away_gives_errors_and_never_an_empty_folder() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    rig.bucket.put("d/f", "data");
    let rig = rig.read_only().fields("refresh=0s");
    let mut shell = rig.shell();
    proxy.set_rule(|_| Some(Fault::Drop));
    assert!(shell.run("fails ls d 2>&1").contains("Input/output error"));
    proxy.set_rule(|_| None);
    assert_eq!(shell.run("cat d/f"), "data");
    assert_eq!(shell.finish().code, 0);
}

#[test]
fn writes_that_the_store_refuses_fail_loudly_and_are_sent_later() {
    let refusals = [
        (Fault::error(400, "ExpiredToken"), "the session token has expired"),
        (Fault::error(403, "AccessDenied"), "access was denied"),
    ];
    let on_each =
        |refusal: (Fault, _)| Rig::on_each_server().map(move |rig| (rig.proxied(), refusal.clone()));
    for ((rig, proxy), (fault, cause)) in refusals.into_iter().flat_map(on_each) {
        let rig = rig.options(["--name", "kept"]);
        proxy.set_rule(move |request| (request.method == "PUT").then(|| fault.clone()));
        let ended = rig.run("echo data > f; fails sync f && cat f");
        assert_eq!((ended.code, &*ended.stdout), (125, "data\n"), "{ended:?}");
        assert!(
            ended.stderr.contains(cause) && ended.stderr.contains("sandmount mounts flush kept"),
            "{ended:?}"
        );
        assert_ne!(rig.host.sandmount(&["mounts", "flush", "kept"]).code, 0);
        assert_ne!(rig.host.sandmount(&["rm", "kept"]).code, 0);

        proxy.set_rule(|_| None);
        rig.host.sandmount(&["mounts", "flush", "kept"]).ok();
        assert_eq!(rig.bucket.text("f").unwrap(), "data\n");
        rig.host.sandmount(&["rm", "kept"]).ok();
    }
}

#[test]
fn an_outage_at_the_end_of_run_fails_loudly_and_loses_nothing() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    let rig = rig.options(["--name", "kept"]);
    // Many times as many files as go at once, so that giving up on each in turn would be as good as a hang.
    proxy.set_rule(|request| (!request.key.is_empty()).then(|| Fault::error(503, "SlowDown")));
    rig.run("for i in {1..500}; do echo $i > $i; done").fails(125, "500 changes are not in the store yet");
    let tried: HashSet<_> = proxy.take_requests().into_iter().map(|request| request.key).collect();
    assert!(tried.len() < 500, "it waited for every file");

    proxy.set_rule(|_| None);
    rig.host.sandmount(&["mounts", "flush", "kept"]).ok();
    assert_eq!((rig.files().len(), rig.bucket.text("500").unwrap()), (500, "500\n".into()));
}

#[test]
fn new_keys_take_over_from_an_expired_token_while_a_file_is_open() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    let mut temporary = rig.clone().options(["--name", "box"]);
    temporary.bucket = rig.bucket.with_temporary_keys();
    let mut shell = temporary.shell();
    shell.run("exec 3>f; echo one >&3; sync f");
    proxy.set_rule(|request| {
        request.headers.get("x-amz-security-token").map(|_| Fault::error(400, "ExpiredToken"))
    });
    shell.run("echo two >&3; fails sync f");
    assert!(rig.host.sandmount(&["mounts", "list", "box"]).ok().contains("the session token has expired"));

    rig.host
        .sandmount(&["mounts", "add", "box", "--mount", &rig.bucket.mount("", "path=/data,mode=rw")])
        .ok();
    shell.run("echo three >&3");
    shell.finish().ok();
    assert_eq!(rig.bucket.text("f").unwrap(), "one\ntwo\nthree\n");
}
