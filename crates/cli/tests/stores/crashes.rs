//! `kill -9` of the supervisor at random moments. After `mounts flush`, the bucket holds exactly what the
//! workload had been told was done, with or without the one step that was under way.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::time::Duration;

use fastrand::Rng;
use sandmount_testkit::{Fault, tool, wait_for};

use crate::rig::Rig;

const STEPS: usize = 24;
const FOLDERS: [&str; 3] = ["p", "q", "r"];
const NAMES: [&str; 3] = ["a", "b", "c"];

/// It notes each finished step in a host folder, since its output would die with the supervisor.
const WORKLOAD: &str = r#"exec python3 -IS -c '
import os, sys, time
log = os.open("/log/done", os.O_WRONLY | os.O_APPEND)
for line in sys.stdin:
    verb, path, word, count = line.split()
    if verb in ("write", "append", "sync"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_APPEND if verb == "append" else os.O_TRUNC))
        for _ in range(2):
            os.write(file, word.encode() * int(count))
        if verb == "sync":
            os.fsync(file)
        os.close(file)
    elif verb == "rename":
        os.rename(path, word)
    elif verb == "delete":
        os.unlink(path)
    else:
        time.sleep(int(count) / 1000)
    os.write(log, b".")
'"#;

/// The text of each file.
type State = BTreeMap<String, String>;

/// Picks a step that can succeed, applies it to the state, and gives its line for the workload.
fn step(state: &mut State, folders: &mut Vec<&'static str>, chance: &mut Rng) -> String {
    let existing = chance.choice(Vec::from_iter(state.keys().cloned()));
    let unused = FOLDERS.into_iter().find(|folder| !folders.contains(folder));
    let folder = chance.choice(folders.clone()).unwrap_or(FOLDERS[0]);
    let path = format!("{folder}/{}", chance.choice(NAMES).unwrap());
    match (chance.u8(..12), existing, unused) {
        (0..2, Some(from), _) if from != path => {
            let text = state.remove(&from).unwrap();
            state.insert(path.clone(), text);
            format!("rename {from} {path} 0")
        }
        (2, Some(path), _) => {
            state.remove(&path);
            format!("delete {path} - 0")
        }
        (3..5, Some(_), Some(to)) => {
            let moved = std::mem::take(state).into_iter();
            *state = moved
                .map(|(path, text)| (path.replace(&format!("{folder}/"), &format!("{to}/")), text))
                .collect();
            folders.iter_mut().filter(|name| **name == folder).for_each(|name| *name = to);
            format!("rename {folder} {to} 0")
        }
        // Time for the uploads to catch up, so that kills land among them too.
        (5, ..) => format!("pause - - {}", chance.u8(..40)),
        (verb, ..) => {
            let verb = ["write", "append", "write", "sync"][usize::from(verb) % 4];
            let word = format!("<{}>", chance.u32(..));
            let count = [1, 10, 1000, 30_000][chance.usize(..4)];
            let text = state.entry(path.clone()).or_default();
            if verb != "append" {
                text.clear();
            }
            text.push_str(&word.repeat(2 * count));
            format!("{verb} {path} {word} {count}")
        }
    }
}

/// Enough of each text to tell them apart in a failure.
fn summary(state: &State) -> Vec<String> {
    state.iter().map(|(path, text)| format!("{path}: {:.12} ({} bytes)", text, text.len())).collect()
}

/// Returns whether the signal came before `run` had ended by itself.
fn kill_once(rig: &Rig, seed: u64) -> bool {
    let mut chance = Rng::with_seed(seed);
    let prefix = format!("round{seed}/");
    let mut state =
        State::from_iter(["p/a", "p/b", "q/a"].map(|path| (path.to_owned(), format!("old {path}"))));
    state.iter().for_each(|(path, text)| rig.bucket.put(&format!("{prefix}{path}"), text));
    let mut folders = vec!["p", "q"];
    let mut states = vec![state.clone()];
    let mut lines = Vec::new();
    for _ in 0..STEPS {
        lines.push(step(&mut state, &mut folders, &mut chance));
        states.push(state.clone());
    }

    let log = rig.host.mkdir("log").join("done");
    fs::write(&log, "").unwrap();
    let count_done = || fs::metadata(&log).unwrap().len() as usize;
    let mount = format!("{}:/log", rig.host.mkdir("log").display());
    let mut supervisor =
        rig.clone().prefix(&prefix).options(["--name", "killed", "-v", &mount]).spawn(WORKLOAD);
    let mut input = supervisor.stdin.take().unwrap();
    // Past the last step, the kill lands in the flush at the end of `run`.
    let moment = chance.usize(1..STEPS + 6);
    let (before, after) = lines.split_at(moment.min(STEPS));
    writeln!(input, "{}", before.join("\n")).unwrap();
    wait_for("the workload", || {
        assert!(
            supervisor.try_wait().unwrap().is_none(),
            "seed {seed}: step {} failed in {lines:#?}",
            count_done()
        );
        (count_done() == before.len()).then_some(())
    });
    input.write_all(String::from_iter(after.iter().map(|line| format!("{line}\n"))).as_bytes()).unwrap();
    let input = (moment <= STEPS).then_some(input);
    std::thread::sleep(Duration::from_micros(chance.u64(..if input.is_some() { 4000 } else { 40_000 })));
    supervisor.kill().unwrap();
    let was_killed = supervisor.wait().unwrap().code().is_none();

    // The recovery itself is killed now and then.
    if chance.u8(..4) == 0 {
        let mut recovery = rig.host.command(&["mounts", "flush", "killed"]).spawn().unwrap();
        std::thread::sleep(Duration::from_micros(chance.u64(..40_000)));
        recovery.kill().unwrap();
        recovery.wait().unwrap();
    }
    // A `run` that had stored everything may have removed its sandbox already.
    if input.is_some() || rig.host.sandmount(&["inspect", "killed"]).code == 0 {
        let flushed = rig.host.sandmount(&["mounts", "flush", "killed"]);
        assert_eq!(flushed.code, 0, "seed {seed}: {flushed:?} after step {} of {lines:#?}", count_done());
        rig.host.sandmount(&["rm", "killed"]).ok();
    }

    let done = count_done();
    let paths = rig.files().into_iter().filter_map(|key| Some(key.strip_prefix(&prefix)?.to_owned()));
    let mut stored: State =
        paths.map(|path| (path.clone(), rig.bucket.text(&format!("{prefix}{path}")).unwrap())).collect();
    // A file that was being created may be there with nothing in it.
    let under_way = lines.get(done).and_then(|line| line.split(' ').nth(1));
    stored.retain(|path, text| {
        !(text.is_empty() && under_way == Some(path) && !states[done].contains_key(path))
    });
    assert!(
        states[done..].iter().take(2).any(|state| *state == stored),
        "seed {seed}: after {done} steps of {lines:#?}\nexpected {:#?}\nbut found {:#?}",
        summary(&states[done]),
        summary(&stored),
    );
    was_killed
}

#[test]
fn nothing_acknowledged_is_lost_or_torn_in_200_kills() {
    let (Some(_), Some(_)) = (tool("python3"), Rig::minio()) else { return };
    std::thread::scope(|scope| {
        for first in [0, 100, 200, 300] {
            let kills = (first..first + 100).filter(|&seed| kill_once(&Rig::minio().unwrap(), seed));
            scope.spawn(move || assert_eq!(kills.take(50).count(), 50));
        }
    });
}

#[test]
fn an_upload_in_parts_that_a_crash_cut_short_is_aborted_and_made_again() {
    let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
    proxy.set_rule(|request| request.query.contains("partNumber=2").then_some(Fault::Stall));
    let mut supervisor = rig.clone().options(["--name", "killed"]).spawn("seq 3000000 > large; sync large");
    wait_for("a part", || {
        proxy.take_requests().into_iter().find(|request| request.query.contains("partNumber=2"))
    });
    // MinIO lists an upload again, and for good, if a part that was on its way lands after the abort.
    wait_for("the other two parts", || (rig.bucket.parts_stored("large") == 2).then_some(()));
    supervisor.kill().unwrap();
    supervisor.wait().unwrap();
    assert_eq!(rig.bucket.open_uploads("large"), 1);

    proxy.set_rule(|_| None);
    rig.host.sandmount(&["mounts", "flush", "killed"]).ok();
    rig.host.sandmount(&["rm", "killed"]).ok();
    assert_eq!(rig.bucket.open_uploads("large"), 0);
    rig.sh("seq 3000000 | cmp - large");
}

#[test]
fn a_directory_rename_copies_all_before_it_deletes_and_resumes_after_a_crash() {
    for stalled in ["PUT", "DELETE"] {
        let Some((rig, proxy)) = Rig::minio().map(Rig::proxied) else { return };
        let names = || (10..40).map(|number| number.to_string());
        names().for_each(|name| rig.bucket.put(&format!("old/{name}"), &name));
        proxy.set_rule(move |request| {
            (request.method == stalled && request.key.ends_with("/25")).then_some(Fault::Stall)
        });
        let mut supervisor = rig.clone().options(["--name", "killed"]).spawn("mv old new");
        let count = |folder| rig.files().iter().filter(|key| key.starts_with(folder)).count();
        let is_half_done = || if stalled == "PUT" { count("new/") == 29 } else { count("old/") == 1 };
        wait_for("all but one of the requests", || is_half_done().then_some(()));
        supervisor.kill().unwrap();
        supervisor.wait().unwrap();
        let whole = if stalled == "PUT" { "old" } else { "new" };
        assert!(names().all(|name| rig.bucket.text(&format!("{whole}/{name}")) == Some(name)));

        proxy.set_rule(|_| None);
        rig.host.sandmount(&["mounts", "flush", "killed"]).ok();
        assert_eq!(rig.files(), Vec::from_iter(names().map(|name| format!("new/{name}"))));
        assert!(names().all(|name| rig.bucket.text(&format!("new/{name}")) == Some(name)));
    }
}
