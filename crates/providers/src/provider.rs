//! What every place that can run a sandbox offers. A provider places mounts, and never sees a store.
//!
//! Status, locking and the mount table live above this interface, once for all providers.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use sandmount_agent::Link;
use sandmount_agent::protocol::User;
use sandmount_spec::text::choose;
use sandmount_spec::{
    Error, ErrorKind, HostRule, Name, Network, Result, SandboxPath, SandboxSpec, Usage, os_text,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::docker::Docker;
use crate::images::{Hold, Image, Images, OnProgress};
use crate::kubernetes::Kubernetes;
use crate::microvm::MicroVm;
use crate::native::Native;
use crate::rented::{self, E2b, Remote, Rented, Vercel};
use crate::{Feature, Keeper};

pub const DEFAULT_PROVIDER: &str = "native";

/// The hint for what [`Provider::release`] could not free.
pub(crate) const TRIES_AGAIN: &str =
    "the sandbox's next start tries again, or `sandmount prune` once it is removed";

pub const PROVIDERS: &[&dyn Provider] =
    &[&Native, &MicroVm, &Docker, &Kubernetes, &Rented(&E2b), &Rented(&Vercel)];

pub fn provider(name: Option<&str>) -> Result<&'static dyn Provider> {
    let all = PROVIDERS.iter().copied().chain(rented::added_providers());
    let named: Vec<_> = all.map(|provider| (provider.name(), provider)).collect();
    choose("provider", name.unwrap_or(DEFAULT_PROVIDER), &named)
}

/// `dir` is always the sandbox's folder. It has the library's own files too, which a provider leaves alone.
#[async_trait]
pub trait Provider: Send + Sync {
    fn name(&self) -> &'static str;

    fn features(&self) -> &'static [Feature];

    /// The names that it takes in a sandbox's `provider_options`.
    fn options(&self) -> &'static [&'static str] {
        &[]
    }

    /// The environment variables that its supervisors need.
    fn variables(&self) -> &'static [&'static str] {
        &[]
    }

    /// What it needs of this machine, for `doctor`. `required` marks what it cannot start without. Unless
    /// `is_asked` about it by name, it connects to nothing, and it never contacts a cloud.
    async fn checks(&self, _is_asked: bool) -> Vec<Check> {
        Vec::new()
    }

    /// Finds an image that is neither `host` nor a folder. Keep the hold until the sandbox's record is saved.
    async fn image(
        &self,
        name: &str,
        stored: &Images,
        on_progress: OnProgress<'_>,
    ) -> Result<(Image, Option<Hold>)> {
        stored.resolve(name, on_progress).await.map(|(image, hold)| (image, Some(hold)))
    }

    /// The service, if its machines are rented from one.
    fn rented(&self) -> Option<Rented> {
        None
    }

    /// Whether only this process knows it, and must therefore supervise its sandboxes.
    fn runs_in_this_process(&self) -> bool {
        false
    }

    /// Whether the workload reaches its mounts through a second kernel, which caches names of its own.
    fn relays_mounts(&self) -> bool {
        false
    }

    /// Starts a machine with no mounts, on the files that `boot.dir` has from before, if any.
    async fn start(&self, boot: Boot<'_>) -> Result<Box<dyn Machine>>;

    /// Frees what a machine held beyond `dir`, also after its supervisor was killed.
    fn release(&self, dir: &Path) -> Result<()>;

    /// Destroys what a sandbox keeps beyond `dir` even while it is stopped. Nothing else leads there, so `dir`
    /// must stay until this succeeds. It blocks.
    fn remove(&self, _dir: &Path) -> Result<()> {
        Ok(())
    }

    /// Frees what [`Self::release`] could not before a folder in `sandboxes` was removed.
    async fn sweep(&self, _sandboxes: &Path, _cache: &Path) -> Result<()> {
        Ok(())
    }

    /// The sandbox's own files, as a layer over its image.
    fn own_files(&self, dir: &Path) -> PathBuf;
}

/// The `sandmount` executable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Executable {
    #[serde(with = "os_text")]
    pub path: PathBuf,
    /// This process is running it.
    pub is_own: bool,
}

impl Executable {
    /// A path to this very version, even after an upgrade has replaced the file.
    pub fn pinned(&self) -> &Path {
        if self.is_own { Path::new("/proc/self/exe") } else { &self.path }
    }
}

pub struct Boot<'a> {
    pub name: &'a Name,
    pub dir: &'a Path,
    pub spec: &'a SandboxSpec,
    pub image: &'a Image,
    /// Who the default user turned out to be at the first start.
    pub user: Option<&'a User>,
    /// The sandbox's own files will probably be thrown away, so they need not reach the disk.
    pub disposable: bool,
    pub executable: &'a Executable,
    /// Host folders that no mount may show.
    pub private: &'a [PathBuf],
    /// A folder for what can be made again. It may not exist.
    pub cache: &'a Path,
    /// Start the machine that its [`Keeper`] saved, or fail.
    pub restore: bool,
}

/// A running sandbox. Dropping it kills it.
#[async_trait]
pub trait Machine: Send + Sync {
    /// The way to its agent.
    fn link(&self) -> &Link;

    /// A rented machine serves its own stores, through this.
    fn remote(&self) -> Option<&Arc<Remote>> {
        None
    }

    /// Its default user.
    fn user(&self) -> &User;

    /// The host's ids that stand for its own. `None` means that it has a single identity.
    fn id_range(&self) -> Option<IdRange>;

    /// Gets ready to change its mounts.
    fn placer(&self) -> Result<Box<dyn Placer>>;

    fn keeper(&self) -> Option<&dyn Keeper> {
        None
    }

    /// Stops or continues every process of the workload.
    async fn set_frozen(&self, frozen: bool) -> Result<()>;

    async fn usage(&self) -> Usage;

    /// How many processes were killed for passing the memory limit. It costs nothing without one.
    fn oom_kills(&self) -> u64;

    fn refused_hosts(&self) -> Vec<String>;

    /// Replaces what it may reach from now on.
    fn set_network(&self, _network: Network, _rules: &[HostRule]) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, "this provider cannot change a running sandbox's network"))
    }

    /// Says that its files are about to be removed and that no store is mounted, so that nothing depends on
    /// when its mounts go. They may then last until the machine is dropped.
    fn doom(&self) {}

    /// Why its link has closed, when nobody killed it.
    async fn failure(&self) -> Error {
        Error::new(ErrorKind::Unavailable, "the sandbox's pid 1 ended unexpectedly")
    }

    /// Kills every process.
    fn kill(&self);

    /// Waits until every process has ended and every mount is gone.
    async fn exited(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    pub base: u32,
    pub count: u32,
}

/// Changes a machine's mounts. Each path must exist in the machine already.
#[async_trait]
pub trait Placer: Send {
    /// Returns the mount's id, and for a store, the FUSE device to serve it on.
    async fn attach(&mut self, path: &SandboxPath, what: Attachment) -> Result<(MountId, Option<OwnedFd>)>;

    /// Says that a store's device is being served.
    async fn served(&mut self, _id: MountId) -> Result<()> {
        Ok(())
    }

    async fn detach(&mut self, id: MountId) -> Result<()>;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountId(pub(crate) u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attachment {
    /// A host folder or file, whose path has no links in it.
    Host {
        #[serde(with = "os_text")]
        source: PathBuf,
        read_only: bool,
    },
    /// A folder in sandmount's own state, which a `Host` mount would hide.
    Volume {
        #[serde(with = "os_text")]
        source: PathBuf,
        read_only: bool,
    },
    /// Whatever the mount server serves.
    Store { read_only: bool, is_dir: bool },
    /// Stands in for a mount that failed, so that writes meant for it are refused rather than kept locally.
    Barrier,
}

/// One thing that `doctor` looked at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at.
    pub name: String,
    /// It works.
    pub ok: bool,
    /// Without it, no sandbox can start.
    pub required: bool,
    /// What was found.
    pub detail: String,
    /// What to do when it is not ok.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Check {
    #[doc(hidden)]
    pub fn new(name: &str, required: bool, outcome: Result<String>) -> Self {
        let (ok, detail, fix) = match outcome {
            Ok(detail) => (true, detail, None),
            Err(error) => (false, format!("{error:#}"), error.hint().map(str::to_owned)),
        };
        Self { name: name.to_owned(), ok, required, detail, fix }
    }
}
