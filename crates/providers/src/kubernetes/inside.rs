//! The inside of a pod: where things are, and how the sidecar takes over the container beside it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use sandmount_spec::{Context, Error, ErrorKind, Result};

use super::secret::RECORD;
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
/// The agent's files and its socket, in both containers. The workload never sees it.
pub(super) const KIT: &str = "/.sandmount";
const DOOR: &str = "/.sandmount/door.sock";
/// Where the sidecar notes the image's working folder.
const WORKDIR: &str = "/var/lib/sandmount/home/workdir";
/// What the sidecar writes here becomes part of the pod's status.
pub const LAST_WORDS: &str = "/dev/termination-log";
/// The kubelet cuts it at this.
pub const MAX_LAST_WORDS_LEN: usize = 4096;

pub fn record_file() -> PathBuf {
    Path::new(RECORD_FOLDER).join(RECORD)
}

pub(super) fn agent_command() -> Vec<String> {
    Kit::command(KIT, DOOR)
}

/// Puts the agent where the workload's container will look for it.
pub fn install() -> Result<()> {
    Kit::of(&env::current_exe()?)?.copy_to(KIT.as_ref()).context("cannot copy the agent")
}

pub(super) async fn start(boot: Boot<'_>) -> Result<Box<dyn Machine>> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let door = Door::open(DOOR.as_ref())?;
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
