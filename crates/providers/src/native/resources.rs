//! A sandbox's share of the machine: limits, usage and the freezer.
//!
//! A sandbox with no limits has no cgroup until it is first paused. A cgroup is on record in the
//! sandbox's folder before it exists, so that anyone can remove it after a crash. One that cannot be
//! removed also goes on record beside that folder, where [`sweep`] finds it once the folder is gone.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use rustix::process::Pid;
use sandmount_linux::cgroup::{Cgroup, Controller};
use sandmount_spec::{Error, ErrorKind, Limits, Name, Result, Usage};
use serde::{Deserialize, Serialize};

use super::processes;
use crate::stored::{self, Stored};
use crate::{Boot, Check, TRIES_AGAIN};

const RECORD: &str = "cgroup.json";
/// How the name of a record beside the sandboxes' folders starts.
const STRAY: &str = ".cgroup-";

#[derive(Serialize, Deserialize)]
struct Record {
    cgroup: Cgroup,
}

impl Stored for Record {
    const VERSION: u32 = 1;
}

pub(super) struct Resources {
    name: Name,
    dir: PathBuf,
    init: Pid,
    limits: Limits,
    cgroup: Mutex<Cgroup>,
}

impl Resources {
    pub(super) fn new(boot: &Boot<'_>, init: Pid) -> Self {
        let (name, dir) = (boot.name.clone(), boot.dir.to_owned());
        Self { name, dir, init, limits: boot.spec.limits, cgroup: Mutex::default() }
    }

    /// Returns the files by which each command joins the cgroup that has the limits.
    pub(super) fn enforce_limits(&self) -> Result<Vec<OwnedFd>> {
        if self.limits == Limits::default() {
            return Ok(Vec::new());
        }
        let cgroup = Cgroup::plan(&unique_name(&self.name)?, &self.limits)?;
        self.adopt(&cgroup)?;
        cgroup.create(&self.limits)
    }

    fn adopt(&self, cgroup: &Cgroup) -> Result<()> {
        if self.cgroup().is_empty() {
            release(&self.dir)?;
        }
        // No cgroup outlives a power cut, so this needs no sync.
        stored::save(&self.dir.join(RECORD), &Record { cgroup: cgroup.clone() }, false)?;
        *self.cgroup() = cgroup.clone();
        Ok(())
    }

    fn cgroup(&self) -> MutexGuard<'_, Cgroup> {
        self.cgroup.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether there is a freezer to do it with.
    pub(super) async fn set_frozen(&self, frozen: bool) -> Result<bool> {
        let (mut cgroup, init) = (self.cgroup().clone(), self.init);
        if !frozen {
            return cgroup.thaw().map(|()| cgroup.has_freezer());
        }
        if !cgroup.has_freezer()
            && (cgroup.plan_freezer(&unique_name(&self.name)?).is_err() || self.adopt(&cgroup).is_err())
        {
            return Ok(false);
        }
        crate::blocking(move || cgroup.freeze(|| processes::workload(init))).await.map(|()| true)
    }

    /// On cgroup v1, a frozen process does not even die.
    pub(super) fn let_die(&self) {
        // If this fails, `release` tries again and reports it.
        let _ = self.cgroup().thaw();
    }

    pub(super) async fn usage(&self) -> Usage {
        let (mut usage, init) = (self.cgroup().usage(), self.init);
        if usage.memory_bytes.is_none() || usage.cpu_seconds.is_none() || usage.pids.is_none() {
            let counted = processes::usage(format!("/proc/{init}").into()).await;
            usage.memory_bytes = usage.memory_bytes.or(counted.memory_bytes);
            usage.cpu_seconds = usage.cpu_seconds.or(counted.cpu_seconds);
            usage.pids = usage.pids.or(counted.pids);
        }
        usage
    }

    pub(super) fn oom_kills(&self) -> u64 {
        self.limits.memory.map_or(0, |_| self.cgroup().oom_kills())
    }
}

/// Other users, and other homes, may have a sandbox of the same name.
pub(crate) fn unique_name(sandbox: &Name) -> io::Result<String> {
    let mut random = [0; 6];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(random.iter().fold(format!("{sandbox}-"), |id, byte| format!("{id}{byte:02x}")))
}

/// Removes the cgroup that is on record in `dir`, if any, and whatever is still in it.
pub(super) fn release(dir: &Path) -> Result<()> {
    let path = dir.join(RECORD);
    remove_on_record(&path).map_err(|error| {
        // A link needs no room on a full disk, and keeps its inode's number from any other record.
        let stray = fs::metadata(&path).map(|file| dir.with_file_name(format!("{STRAY}{}.json", file.ino())));
        let is_kept = stray.is_ok_and(|stray| fs::hard_link(&path, &stray).is_ok() || stray.exists());
        if is_kept && error.hint().is_none() { error.with_hint(TRIES_AGAIN) } else { error }
    })
}

/// Removes the cgroups that [`release`] could not. No sandbox takes one of those up again. It blocks.
pub(super) fn sweep(sandboxes: &Path) -> Result<()> {
    let mut swept = Ok(());
    for entry in fs::read_dir(sandboxes)?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(STRAY) {
            swept = swept.and(remove_on_record(&entry.path()));
        }
    }
    swept
}

fn remove_on_record(path: &Path) -> Result<()> {
    match stored::load(path) {
        Ok(None) => return Ok(()),
        Ok(Some(Record { cgroup })) => cgroup.remove()?,
        // Only a power cut leaves a damaged record.
        Err(error) if error.kind() == ErrorKind::Internal => {}
        Err(error) => return Err(error),
    }
    crate::tree::remove(path)
}

pub(super) fn checks() -> [Check; 4] {
    [
        ("memory limits", Controller::Memory),
        ("CPU limits", Controller::Cpu),
        ("process limits", Controller::Pids),
        ("freezer", Controller::Freezer),
    ]
    .map(|(name, controller)| {
        let found = controller.probe().map(|version| format!("by cgroup {version}"));
        let fallback = |error: Error| error.context("`pause` will stop processes with a signal");
        Check::new(
            name,
            false,
            if controller == Controller::Freezer { found.map_err(fallback) } else { found },
        )
    })
}
