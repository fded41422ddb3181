//! What `diff` shows.

use serde_json::json;

use crate::common::Ran;
use crate::conformance::review::{EDIT, Rig};
use crate::conformance::{Feature, lacks};

#[test]
fn stat_json_and_colour_tell_the_same() {
    let Some(rig) = Rig::any() else { return };
    rig.stage(&format!("{EDIT}; chmod 600 dir/c"));
    let expected = "\
M /workspace/a       | +1 -1
D /workspace/b       | +0 -1
M /workspace/dir/c   | mode 644 -> 600
A /workspace/dir/new | +1 -0
4 changes, +2 -2
";
    assert_eq!(rig.sandmount("diff --stat job").ok(), expected);
    let change = json!({
        "path": "/workspace/a", "kind": "modified", "type": "file", "size": 7, "oldSize": 2, "mode": 0o644,
        "oldMode": 0o644, "patch": "@@ -1 +1 @@\n-a\n+edited\n", "additions": 1, "deletions": 1,
    });
    assert_eq!(rig.host.json(&["diff", "job", "a"])["changes"], json!([change]));
    assert!(
        rig.sandmount("diff --color always job a")
            .ok()
            .ends_with("\x1b[31m-a\x1b[0m\n\x1b[32m+edited\x1b[0m\n")
    );
}

#[test]
fn git_can_apply_the_diff() {
    if lacks(Feature::HostFolders) {
        return;
    }
    let rig = Rig::folder();
    rig.outside("seq 100 > long; echo x > file; echo y > folder; ln -s a link");
    let edit = "sed -i '5d;50s/$/\tx/' long; printf end >> long; mv b 'dir/b b'; echo x > 'n n'; chmod +x a; rm dir/c
        rm file folder link; ln -s long file; echo real > link; mkdir folder empty; echo z > folder/z";
    let describe = "grep -r . | sort; find . -type f -perm -100; find . -type l";
    rig.start(edit);
    let (diff, expected) = (rig.sandmount("diff job").ok(), rig.host.exec("job", describe).ok());
    let mut git = rig.host.program("git");
    Ran::with_input(git.args(["apply", "-p2"]).current_dir(rig.host.path("source")), diff.as_bytes()).ok();
    assert_eq!(rig.outside(describe), expected);
}

#[test]
fn dot_git_and_what_git_ignores_take_a_line_each_until_they_are_asked_for() {
    let Some(rig) = Rig::any() else { return };
    rig.outside(r"printf 'target/\n*.log\n!keep.log\n' > .gitignore");
    rig.stage(
        "mkdir -p target/debug .git/hooks; echo built > target/debug/app; echo 1 > target/stamp; echo 1 > dir/x.log
        echo kept > keep.log; echo ref > .git/HEAD; echo planted > .git/hooks/pre-push",
    );
    let diff = rig.sandmount("diff job").ok();
    let notes: Vec<_> =
        diff.lines().filter(|line| line.starts_with(['#', '!', '+']) && !line.starts_with("+++")).collect();
    let expected = [
        "# /workspace/.git: git's own files, 1 added",
        "! /workspace/.git/hooks/pre-push is a git hook, which git would run on the host",
        "+planted",
        "# /workspace/dir/x.log: ignored by git, 1 added",
        "+kept",
        "# /workspace/target: ignored by git, 2 added",
    ];
    assert_eq!(notes, expected);
    assert_eq!(rig.changes("job").len(), 6);
    assert!(rig.sandmount("diff job target").ok().contains("+built\n"));
}

#[test]
fn the_sandboxs_own_ignore_rules_cannot_hide_an_edit_or_themselves() {
    let Some(rig) = Rig::any() else { return };
    rig.stage("echo '*' > .gitignore; echo edited > a");
    let diff = rig.sandmount("diff job").ok();
    assert!(diff.contains("\n+*\n") && diff.contains("\n+edited\n"), "{diff}");

    let Some(mut rig) = Rig::any() else { return };
    rig.mount += ",ignore=.git";
    rig.stage(
        "mkdir -p .git/info; echo a > .git/info/exclude; echo c > .gitignore; echo 1 > a; echo 2 > dir/c",
    );
    assert!(rig.sandmount("diff job").ok().contains("\n+1\n"));
    assert!(rig.sandmount("diff job dir").ok().contains("\n+2\n"));
}

#[test]
fn names_and_contents_cannot_inject_terminal_escapes_or_lines() {
    let Some(rig) = Rig::any() else { return };
    rig.stage(
        r#"evil=$(printf 'x\033[2J\302\233\r\n+forged'); mkdir -p .git/hooks
        echo "$evil" > ".git/hooks/$evil"; ln -s "$evil" link; mv a "$evil"; printf 'y\033]0;t\007\377\n' > b"#,
    );
    for command in ["diff job", "diff --stat job", "diff --json job", "apply job"] {
        let ran = rig.sandmount(command).fails(0, "");
        let text = ran.stdout + &ran.stderr;
        assert!(text.contains("[2J") && !text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        assert!(!text.lines().any(|line| line.starts_with("+forged")), "{text}");
    }
}

#[test]
fn ignored_paths_are_neither_shown_nor_applied_and_hidden_ones_are_out_of_reach() {
    let Some(mut rig) = Rig::any() else { return };
    rig.outside("echo secret > .env");
    let plain = rig.mount.clone();
    rig.mount += ",ignore=build,hide=.env";
    rig.stage(
        "mkdir build; echo o > build/o; echo edited > a; cat .env && exit 1; mv b .env && exit 1; true",
    );
    assert_eq!(rig.changes("job"), ["modified a"]);
    rig.sandmount("apply job").ok();
    rig.sandmount("rm job").ok();
    rig.mount = plain;
    assert_eq!(rig.source(), ".env:secret a:edited b:b dir/c:c\n");
}
