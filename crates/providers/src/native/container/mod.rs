//! A native sandbox whose pid 1 a container runtime starts, with no capabilities and no devices.
//!
//! The runtime is given a [`Kit`] to run, and the socket of a `Door`. Pid 1, the [`guest`], dials it, moves
//! into namespaces of its own, and hands out descriptors of itself. It never mounts anything: the [`fitter`]
//! builds its root from outside, and the placer changes its mounts. Pid 1 then confines itself, and is the agent.
//!
//! The two sides share only that socket: no pid namespace, no host path and no shared mount.

mod door;
mod fitter;
mod guest;
mod kit;
mod machine;

use rustix::process::{getegid, geteuid};
use sandmount_spec::{Error, ErrorKind, Result};

pub(crate) use self::door::{Base, Door};
pub use self::kit::Kit;
pub(crate) use self::machine::Contained;
use super::requirements;
use crate::Check;

const GUEST: &str = "__guest";
const FITTER: &str = "__fitter";

/// The user and group that the container must run as, when the outside is the host's root.
pub const USER: u32 = requirements::HOST_IDS.base;

/// The user and group that the container must run as, when this process is its outside.
pub fn user() -> Result<(u32, u32)> {
    match requirements::id_range()? {
        Some(_) => Ok((USER, USER)),
        None if geteuid().is_root() => Err(Error::new(
            ErrorKind::Unsupported,
            "from this user namespace the container would be started as the host's root",
        )
        .with_hint("run sandmount outside the namespace")),
        None => Ok((geteuid().as_raw(), getegid().as_raw())),
    }
}

/// What the outside needs of its machine.
pub(crate) fn checks() -> Vec<Check> {
    let mut checks = requirements::checks_without_cgroups();
    // A runtime's AppArmor profile may allow what is kept from the user's own programs.
    checks.iter_mut().filter(|check| check.name == "user namespaces").for_each(|it| it.required = false);
    checks
}

pub(super) fn program(argument: &str) -> Option<fn() -> Result<()>> {
    match argument {
        GUEST => Some(guest::main),
        FITTER => Some(fitter::main),
        _ => None,
    }
}
