//! What a provider has not declared is refused by name, and never ignored.

use super::{Feature, can, create, provider, run};
use crate::common::Host;

fn refusal(feature: Feature) -> String {
    format!("{} cannot {}", provider(), feature.action())
}

#[test]
fn options_that_it_lacks_are_refused_before_anything_starts() {
    let host = Host::new();
    host.mkdir("folder");
    let options = [
        (Feature::HostFolders, ["-v", "./folder:/data"]),
        (Feature::Volumes, ["-v", "volume://v:/data"]),
        (Feature::OtherSandboxes, ["-v", "sandbox://other/workspace:/data"]),
        (Feature::FolderImages, ["--image", "./folder"]),
        (Feature::Users, ["-u", "1234"]),
        (Feature::MemoryLimit, ["--memory", "512M"]),
        (Feature::CpuLimit, ["--cpus", "1"]),
        (Feature::ProcessLimit, ["--pids", "100"]),
        (Feature::AllowedHosts, ["--allow-host", "example.com"]),
        (Feature::OpenNetwork, ["--network", "open"]),
        (Feature::Ports, ["-p", "80"]),
    ];
    for (feature, option) in options.into_iter().filter(|(feature, _)| !can(*feature)) {
        run(&host, &option, "true").fails(125, &refusal(feature));
    }
    run(&host, &["--provider-option", "colour=red"], "true").fails(125, "`colour`");
    assert!(host.sandbox_folders().is_empty());
}

#[test]
fn calls_that_it_lacks_are_refused_and_change_nothing() {
    let host = Host::new();
    host.mkdir("folder");
    create(&host, &["--name", "job"]);
    let calls = [
        (Feature::HostFolders, "mounts add job -v ./folder:/data", 1),
        (Feature::Users, "exec -u 0 job -- true", 125),
        (Feature::Pause, "pause job", 1),
        (Feature::Fork, "fork job copy", 1),
        (Feature::Commit, "images commit job saved", 1),
    ];
    for (feature, words, code) in calls.into_iter().filter(|(feature, ..)| !can(*feature)) {
        host.sandmount(&words.split(' ').collect::<Vec<_>>()).fails(code, &refusal(feature));
    }
    assert_eq!((host.status("job"), host.sandbox_folders()), ("running".into(), vec!["job".into()]));
}
