//! The inside of a pod: where things are, and how the sidecar takes over the container beside it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use sandmount_spec::{Context, Error, ErrorKind, Result};

use super::secret::RECORD;
use super::tunnel::nonce;
pub(super) use crate::container::USER;
use crate::container::{Base, Door, Kit};
use crate::native::Native;
use crate::{Boot, Machine, Provider};

/// The first arguments with which the executable becomes a sidecar, and the hook that runs beside it.
pub const SIDECAR: &str = "__sidecar";
pub const INSTALL: &str = "__install";

/// All that outlasts the pod.
pub const CLAIM: &str = "/var/lib/sandmount/claim";
/// The sidecar's state folder, in memory.
pub const HOME: &str = "/var/lib/sandmount/home";
pub(super) const CACHE: &str = "/var/lib/sandmount/home/cache";
pub(super) const RECORD_FOLDER: &str = "/var/lib/sandmount/record";
/// The agent and its socket. The workload's container has this folder too, at [`unguessable_kit`].
pub(super) const KIT: &str = "/.sandmount";
const DOOR: &str = "door.sock";
/// Where the sidecar notes the image's working folder.
const WORKDIR: &str = "/var/lib/sandmount/home/workdir";
/// What the sidecar writes here becomes part of the pod's status.
pub const LAST_WORDS: &str = "/dev/termination-log";
/// The kubelet cuts it at this.
pub const MAX_LAST_WORDS_LEN: usize = 4096;

pub fn record_file() -> PathBuf {
    Path::new(RECORD_FOLDER).join(RECORD)
}

/// An image that knew the path could have a `VOLUME` cover it through a link, and so be pid 1 itself.
pub(super) fn unguessable_kit() -> Result<String> {
    Ok(format!("/dev/sandmount-{:032x}", u128::from_ne_bytes(nonce()?)))
}

pub(super) fn agent_command(kit: &str) -> Vec<String> {
    Kit::command(kit, &format!("{kit}/{DOOR}"))
}

/// The agent starts in the workload's image. A loader would run what that image's `/etc/ld.so.preload` or
/// `LD_PRELOAD` names, in the pod's network and with no seccomp filter.
pub fn check_is_static() -> Result<()> {
    /// The key of the loader's address, which is 0 if the kernel started none.
    const AT_BASE: usize = 7;
    let vector = fs::read("/proc/self/auxv").context("cannot read /proc/self/auxv")?;
    let words: Vec<_> = vector.as_chunks().0.iter().map(|word| usize::from_ne_bytes(*word)).collect();
    if words.as_chunks::<2>().0.contains(&[AT_BASE, 0]) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Unsupported,
        "the sidecar's sandmount is linked dynamically, and must be static",
    )
    .with_hint("build its image from deploy/Containerfile"))
}

/// Puts the agent where the workload's container will look for it, or waits for whoever is doing so.
pub fn install() -> Result<()> {
    check_is_static()?;
    let turn = fs::File::open(KIT).and_then(|folder| folder.lock().map(|()| folder));
    let (_turn, kit) =
        (turn.context("cannot lock the agent's folder")?, Kit::of_static(&env::current_exe()?));
    if kit.files().all(|(name, _)| Path::new(KIT).join(name).exists()) {
        return Ok(());
    }
    kit.copy_to(KIT.as_ref()).context("cannot copy the agent")
}

pub(super) async fn start(boot: Boot<'_>) -> Result<Box<dyn Machine>> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let door = Door::open(&Path::new(KIT).join(DOOR))?;
    let late = |_| Error::new(ErrorKind::Timeout, "the workload's container does not answer");
    let arrival = tokio::time::timeout(PATIENCE, door.arrival()).await.map_err(late)??;
    let mut image = boot.image.clone();
    image.env = arrival.env.iter().filter(|(name, value)| !is_the_runtimes(name, value)).cloned().collect();
    image.workdir.clone_from(&arrival.workdir);
    image.workdir.iter().try_for_each(|folder| fs::write(WORKDIR, folder))?;
    let boot = Boot { dir: CLAIM.as_ref(), image: &image, ..boot };
    Ok(Box::new(arrival.settle(&boot, Base::Container).await?))
}

/// It tells every container of the cluster's API and of the pod's name, and gives a user with no account `/`.
fn is_the_runtimes(name: &str, value: &str) -> bool {
    name.starts_with("KUBERNETES_") || name == "HOSTNAME" || (name, value) == ("HOME", "/")
}

/// The image's working folder, once the machine has started.
pub fn workdir() -> Option<String> {
    fs::read_to_string(WORKDIR).ok()
}

pub(super) fn own_files() -> PathBuf {
    Native.own_files(CLAIM.as_ref())
}
