//! All that is remembered about a sandbox. It holds its mounts' keys, so it is never shown.

use std::collections::BTreeSet;
use std::time::SystemTime;

use sandmount_agent::protocol::User;
use sandmount_providers::Provider;
use sandmount_providers::images::Image;
use sandmount_providers::rented::Rented;
use sandmount_providers::stored::Stored;
use sandmount_spec::{
    Conflict, Error, ErrorKind, Mode, MountSpec, Name, Result, SandboxInfo, SandboxPath, SandboxSpec, Status,
    SyncMode,
};
use serde::{Deserialize, Serialize};

use crate::git::Checkout;
use crate::term::Term;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) name: Name,
    pub(crate) created_at: SystemTime,
    /// The desired state, with every source, key and port resolved.
    pub(crate) spec: SandboxSpec,
    pub(crate) image: Image,
    /// Who the default user turned out to be at the first start.
    pub(crate) user: Option<User>,
    pub(crate) git: Option<Checkout>,
    /// The mounts that were added after it was created. They never cover content.
    pub(crate) added: BTreeSet<SandboxPath>,
    /// The host ports that were left to us to choose.
    pub(crate) assigned_ports: BTreeSet<u16>,
    /// Conflicts that were found while nobody was asking, as at an idle timeout.
    pub(crate) untold: Vec<Untold>,
    /// Someone chose its name or key, so closing it keeps it.
    pub(crate) named: bool,
    /// It belongs to one process, such as `run`, and was meant to go with it.
    pub(crate) disposable: bool,
    pub(crate) failure: Option<Failure>,
    /// Its machine is saved, for the next start.
    pub(crate) processes_kept: bool,
    /// Why the last machine could not be saved or restored.
    pub(crate) processes_lost: Option<String>,
    pub(crate) term: Option<Box<Term>>,
}

/// What a flush of one mount said of conflicts, until a caller has heard it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Untold {
    pub(crate) mount: SandboxPath,
    pub(crate) error: Error,
    pub(crate) conflicts: Vec<Conflict>,
}

/// Why a sandbox last failed to start, or stopped by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) at: SystemTime,
    pub(crate) error: Error,
    /// Callers who were waiting for that start share its result.
    pub(crate) while_starting: bool,
}

impl Stored for Record {
    const VERSION: u32 = 1;
}

impl Record {
    pub(crate) fn provider(&self) -> Result<&'static dyn Provider> {
        sandmount_providers::provider(self.spec.provider.as_deref())
    }

    pub(crate) fn rented(&self) -> Option<Rented> {
        self.provider().ok()?.rented()
    }

    /// Where its repository goes, if its provider chooses that.
    pub(crate) fn worktree(&self) -> Option<&'static str> {
        self.rented().map(|rented| rented.0.worktree_path())
    }

    /// All that is reported about it but its mounts, and what only a supervisor knows.
    pub(crate) fn describe(&self, status: Status) -> SandboxInfo {
        let mut info = SandboxInfo::new(self.name.clone(), status, self.created_at, &self.spec);
        (info.processes_kept, info.processes_lost) = (self.processes_kept, self.processes_lost.clone());
        if let Some(worktree) = self.worktree() {
            worktree.clone_into(&mut info.worktree_path);
        }
        info.git = self.git.as_ref().map(Checkout::info);
        info
    }

    /// Whether its repository may hold something that the host lacks.
    pub(crate) fn may_have_commits(&self) -> bool {
        self.git.as_ref().is_some_and(|checkout| checkout.may_have_work)
    }

    pub(crate) fn expires_at(&self) -> Option<SystemTime> {
        let by_ttl = self.spec.ttl.and_then(|ttl| self.created_at.checked_add(ttl));
        by_ttl.into_iter().chain(self.term.as_ref().and_then(|term| term.expires_at())).min()
    }

    pub(crate) fn has_expired(&self) -> bool {
        self.expires_at().is_some_and(|time| time <= SystemTime::now())
    }

    /// Whether it must survive a power loss.
    pub(crate) fn is_precious(&self) -> bool {
        !self.disposable
            || self
                .spec
                .mounts
                .iter()
                .any(|mount| mount.sync == SyncMode::Local || mount.mode == Mode::Staged)
    }

    pub(crate) fn mount(&self, path: &SandboxPath) -> Option<&MountSpec> {
        self.spec.mounts.iter().find(|mount| mount.path == *path)
    }

    pub(crate) fn require_mount(&self, path: &SandboxPath) -> Result<&MountSpec> {
        self.mount(path)
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("{} has no mount at {path}", self.name)))
    }

    /// The mount at `path`, or all of them.
    pub(crate) fn mounts_at(&self, path: Option<&SandboxPath>) -> Result<Vec<MountSpec>> {
        path.map_or_else(|| Ok(self.spec.mounts.clone()), |path| Ok(vec![self.require_mount(path)?.clone()]))
    }

    /// Adds a mount, or takes its new keys and texts if it is there with the same settings.
    pub(crate) fn add_mount(&mut self, mount: MountSpec) -> Result<()> {
        self.provider()?.check_mount(&mount)?;
        match self.spec.mounts.iter_mut().find(|known| known.path == mount.path) {
            Some(known) if known.same_settings(&mount) => *known = mount,
            Some(known) => {
                let message =
                    format!("{} is already mounted at {} ({})", known.source, known.path, known.mode);
                return Err(Error::new(ErrorKind::AlreadyExists, message)
                    .with_hint("to change a mount's settings, remove it first"));
            }
            None => {
                self.check_nothing_below(&mount.path)?;
                self.added.insert(mount.path.clone());
                self.spec.mounts.push(mount);
            }
        }
        self.git.iter().try_for_each(|checkout| checkout.check_mounts(&self.spec.mounts))?;
        self.spec.validate()
    }

    pub(crate) fn remove_mount(&mut self, path: &SandboxPath) -> Result<MountSpec> {
        let mount = self.require_mount(path)?.clone();
        self.check_nothing_below(path)?;
        self.spec.mounts.retain(|mount| mount.path != *path);
        self.untold.retain(|untold| untold.mount != *path);
        self.added.remove(path);
        Ok(mount)
    }

    fn check_nothing_below(&self, path: &SandboxPath) -> Result<()> {
        match self.spec.mounts.iter().find(|mount| mount.path.is_inside(path)) {
            Some(inner) => {
                Err(Error::new(ErrorKind::Conflict, format!("the mount at {} is inside {path}", inner.path))
                    .with_hint("remove that mount first"))
            }
            None => Ok(()),
        }
    }
}
