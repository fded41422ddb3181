//! What this provider needs of the machine, and the fix for each thing that is missing.

use std::os::unix::fs::MetadataExt;
use std::{env, fs, io};

use rustix::process::geteuid;
use sandmount_spec::{Error, ErrorKind, Result};

use super::{network, resources};
use crate::{Check, IdRange};

/// The ids that sandboxes have on the host when root starts them. They lie above the ranges that
/// distributions and systemd give to users and containers, and below 2^31, which some programs mishandle.
pub(crate) const HOST_IDS: IdRange = IdRange { base: 0x7000_0000, count: 0x0ffe_0000 };

/// The range to use, or `None` if the sandbox must have the caller's single identity.
pub(crate) fn id_range() -> Result<Option<IdRange>> {
    let uid = geteuid().as_raw();
    // The kernel's own files belong to the host's root, whatever a user namespace calls it.
    if fs::metadata("/proc/version")?.uid() != uid || uid == 65534 {
        return Ok(None);
    }
    if fs::read_to_string("/proc/self/uid_map")?.split_whitespace().eq(["0", "0", "4294967295"]) {
        return Ok(Some(HOST_IDS));
    }
    Err(Error::new(ErrorKind::Unsupported, "in this user namespace the workload would be the host's root")
        .with_hint("run sandmount as an ordinary user, or as root outside the namespace"))
}

/// Adds the fix to a failure to start, if the machine's settings account for it.
pub(crate) fn explain(error: Error) -> Error {
    match kernel().and_then(|_| user_namespaces()) {
        Err(cause) if error.kind() != ErrorKind::NotFound => {
            error.with_hint(format!("{cause}: {}", cause.hint().unwrap_or_default()))
        }
        Ok(_) if error.kind() == ErrorKind::Permission && error.hint().is_none() => error.with_hint(
            "in a container, sandmount needs --privileged; `sandmount doctor` checks the rest of the machine",
        ),
        _ => error,
    }
}

pub(super) fn checks() -> Vec<Check> {
    checks_without_cgroups().into_iter().chain(resources::checks()).collect()
}

pub(super) fn checks_without_cgroups() -> Vec<Check> {
    let fuse = fs::File::options().read(true).write(true).open("/dev/fuse").map_err(no_fuse);
    let identity = id_range().map(|range| match range {
        Some(ids) => format!("a sandbox has every user, as the host's ids from {}", ids.base),
        None => "a sandbox has one user, which is you; root gives it more".to_owned(),
    });
    vec![
        Check::new("kernel", true, kernel()),
        Check::new("user namespaces", true, user_namespaces()),
        Check::new("users", true, identity),
        Check::new("store mounts", false, fuse.map(|_| "/dev/fuse can be opened".to_owned())),
        network::check(),
    ]
}

fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    // `mount_setattr` came in 5.12, and overlays on idmapped layers in 5.19.
    let needed: (u32, u32) = if geteuid().is_root() { (5, 19) } else { (5, 12) };
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= needed {
        return Ok(format!("Linux {release}"));
    }
    Err(Error::new(ErrorKind::Unsupported, format!("Linux {release} is too old")).with_hint(format!(
        "upgrade to Linux {}.{} or later; an ordinary user needs only 5.12",
        needed.0, needed.1
    )))
}

fn user_namespaces() -> Result<String> {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    let missing = |what: &str, fix: String| Err(Error::new(ErrorKind::Unsupported, what).with_hint(fix));
    if is("user/max_user_namespaces", "0") {
        return missing(
            "user namespaces are off",
            "run `sudo sysctl -w user.max_user_namespaces=65536`".into(),
        );
    }
    if geteuid().is_root() {
        return Ok("allowed".to_owned());
    }
    if is("kernel/unprivileged_userns_clone", "0") {
        let fix = "run `sudo sysctl -w kernel.unprivileged_userns_clone=1`";
        return missing("only root may create user namespaces", fix.into());
    }
    let profile = fs::read_to_string("/proc/self/attr/current").unwrap_or_default();
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") && profile.trim() == "unconfined" {
        let path = env::current_exe().unwrap_or_default();
        let profile = format!(
            r#"abi <abi/4.0>, profile sandmount "{}" flags=(unconfined) {{ userns, }}"#,
            path.display()
        );
        let profile = profile.replace('\'', r"'\''");
        let file = "/etc/apparmor.d/sandmount";
        let fix = format!("run `echo '{profile}' | sudo tee {file} && sudo apparmor_parser -r {file}`");
        return missing("AppArmor keeps user namespaces from programs that have no profile", fix);
    }
    Ok("allowed".to_owned())
}

pub(super) fn no_fuse(error: io::Error) -> Error {
    let fix = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "run `sudo chmod 666 /dev/fuse`, which is most distributions' default"
        }
        _ => "run `sudo modprobe fuse`; in a container, add `--device /dev/fuse`",
    };
    Error::new(ErrorKind::Unsupported, "cannot open /dev/fuse").with_cause(error).with_hint(fix)
}
