//! The mounts that the mount server serves, whether or not their sandbox is running: their unsent work,
//! their staged changes, and the server that holds both.

pub(crate) mod rented;
mod review;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use sandmount_mounts::{Config, IdMap, Ids, MountServer, pending_work, staged_changes};
use sandmount_providers::IdRange;
use sandmount_providers::rented::Remote;
use sandmount_spec::{
    Context, Error, ErrorKind, Mode, MountActivity, MountSpec, Name, Result, SandboxPath, Source,
};

use self::rented::{RentedStores, Request};
use crate::state::{Lease, Record, Untold};
use crate::supervisor::protocol::Ending;
use crate::{Client, cluster, lock, sandbox_source, volumes};

/// Each pod has a cache of its own, and a node has many pods.
const POD_CACHE_LIMIT: u64 = 1 << 30;

pub(crate) struct Stores {
    pub(crate) server: MountServer,
    /// On a rented machine, this takes the place of `server`.
    pub(crate) rented: Option<Arc<RentedStores>>,
    client: Client,
    name: Name,
    dir: PathBuf,
    /// The server reports a conflict once, and whoever flushed then may have had nobody to tell.
    untold: Mutex<Vec<Untold>>,
    /// Those from before the server started, which its own status lacks.
    earlier: Vec<Untold>,
}

impl Stores {
    pub(crate) fn new(client: &Client, lease: &Lease, record: &Record, range: Option<IdRange>) -> Self {
        let (uid, gid) = record.user.as_ref().map_or((0, 0), |user| (user.uid, user.gid));
        let map = range.map_or(IdMap::Single, |IdRange { base, count }| IdMap::Shifted { base, count });
        let dir = lease.folder.mounts();
        let server = MountServer::new(Config {
            state_dir: dir.clone(),
            cache_dir: client.home.cache().to_owned(),
            cache_limit: if cluster::is_for(&record.spec) {
                POD_CACHE_LIMIT
            } else {
                Config::DEFAULT_CACHE_LIMIT
            },
            spool_limit: Config::DEFAULT_SPOOL_LIMIT,
            ids: Ids { uid, gid, map },
            is_relayed: record.provider().is_ok_and(|provider| provider.relays_mounts()),
        });
        let rented =
            |provider| Arc::new(RentedStores::new(client, provider, lease.folder.path().into(), record));
        Self {
            server,
            rented: record.rented().map(rented),
            client: client.clone(),
            name: record.name.clone(),
            dir,
            untold: Mutex::new(record.untold.clone()),
            earlier: record.untold.clone(),
        }
    }

    /// For a supervisor, whose machine is running.
    pub(crate) fn on(self, machine: Option<&Arc<Remote>>) -> Self {
        self.rented.iter().zip(machine).for_each(|(rented, machine)| rented.use_machine(machine));
        self
    }

    /// Opens a mount that is served, or gives it new keys.
    pub(crate) async fn open(&self, mount: &MountSpec) -> Result<()> {
        if let Some(rented) = &self.rented {
            return rented.open(mount).await;
        }
        match &mount.source {
            Source::Host(path) => self.server.open_folder(mount, path, self.client.home.private()).await,
            Source::Volume(name) => {
                self.server.open_folder(mount, &volumes::provide(&self.client.home, name)?, Vec::new()).await
            }
            Source::Sandbox { name, path } => {
                sandbox_source::refuse_cycle(&self.client.home, &self.name, name)?;
                self.server.open_on(mount, sandbox_source::open(&self.client, name, path)).await
            }
            _ => self.server.open(mount).await,
        }
    }

    /// Makes the check that a staged or scratch mount is opened without.
    pub(crate) async fn check_source(&self, mount: &MountSpec) -> Result<()> {
        match &self.rented {
            Some(_) if matches!(mount.mode, Mode::Ro | Mode::Rw) => Ok(()),
            Some(rented) => rented.ask(Request::CheckSource(mount.path.clone())).await,
            None => self.server.check_source(&mount.path).await,
        }
    }

    /// Cuts off the files that are still open in a mount that has been detached.
    pub(crate) async fn disconnect(&self, path: &SandboxPath) -> Result<()> {
        match &self.rented {
            Some(rented) => rented.ask(Request::Detach(path.clone())).await?,
            None => self.server.disconnect(Some(path)).await,
        }
        Ok(())
    }

    /// Brings [`Self::activity`] up to date, where it is not always.
    pub(crate) async fn look(&self) {
        if let Some(rented) = &self.rented {
            rented.look().await;
        }
    }

    /// `None` unless the mount is open.
    fn live_activity(&self, path: &SandboxPath) -> Option<MountActivity> {
        self.rented.as_ref().map_or_else(|| self.server.activity(path), |rented| rented.activity(path))
    }

    /// Whether only a rented machine knows what work a mount that is not open holds.
    fn is_unknown(&self, mount: &MountSpec) -> bool {
        let is_unknown = |rented: &Arc<RentedStores>| matches!(rented.counts(&mount.path), Ok(None));
        !self.is_open(mount) && self.rented.as_ref().is_some_and(is_unknown)
    }

    pub(crate) fn activity(&self, mount: &MountSpec) -> MountActivity {
        let mut activity = self.live_activity(&mount.path).unwrap_or_else(|| {
            let mut activity = MountActivity::default();
            let count = || match &self.rented {
                Some(rented) => rented.counts(&mount.path).map(Option::unwrap_or_default),
                None => Ok((pending_work(&self.dir, mount)?, staged_changes(&self.dir, mount)?)),
            };
            match mount.is_served().then(count) {
                Some(Ok(counts)) => (activity.pending_uploads, activity.staged_changes) = counts,
                Some(Err(error)) => activity.error = Some(format!("{error:#}")),
                None => {}
            }
            activity
        });
        let earlier = self.earlier.iter().filter(|untold| untold.mount == mount.path);
        activity.conflicts.extend(earlier.flat_map(|untold| untold.conflicts.clone()));
        activity
    }

    /// Whether dropping the mount could lose something. A journal that cannot be read could.
    pub(crate) fn has_unsent(&self, mount: &MountSpec) -> bool {
        let activity = self.activity(mount);
        activity.pending_uploads > 0
            || (activity.error.is_some() && !self.is_open(mount))
            || self.is_unknown(mount)
    }

    /// As [`Self::has_unsent`], counting staged changes too.
    pub(crate) fn has_work(&self, mount: &MountSpec) -> bool {
        self.has_unsent(mount) || self.activity(mount).staged_changes > 0
    }

    fn is_open(&self, mount: &MountSpec) -> bool {
        self.live_activity(&mount.path).is_some()
    }

    /// Sends all that these mounts have pending, opening those that need it.
    ///
    /// A conflict loses nothing, so it is no failure here. It waits for [`Self::tell_conflicts`].
    pub(crate) async fn flush(&self, mounts: &[MountSpec]) -> Result<()> {
        let flush = async |mount: &MountSpec| {
            if !self.is_open(mount) {
                if !self.has_unsent(mount) {
                    return Ok(());
                }
                self.open(mount).await?;
            }
            let flushed = match &self.rented {
                Some(_) if mount.read_only() => Ok(()),
                Some(rented) => rented.ask(Request::Flush(mount.path.clone())).await,
                None => self.server.flush(Some(&mount.path)).await,
            };
            match flushed {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    let conflicts = self.live_activity(&mount.path).unwrap_or_default().conflicts;
                    lock(&self.untold).push(Untold { mount: mount.path.clone(), error, conflicts });
                    Ok(())
                }
                result => result,
            }
        };
        mounts.iter().zip(join_all(mounts.iter().map(flush)).await).try_for_each(|(mount, result)| {
            result.with_context(|| format!("cannot send the writes under {} to {}", mount.path, mount.source))
        })
    }

    /// Fails with these mounts' conflicts that no caller has heard of yet.
    pub(crate) fn tell_conflicts(&self, mounts: &[MountSpec]) -> Result<()> {
        let is_asked = |untold: &mut Untold| mounts.iter().any(|mount| mount.path == untold.mount);
        let both = |first: Error, second| Error::new(first.kind(), format!("{first:#}; {second:#}"));
        lock(&self.untold)
            .extract_if(.., is_asked)
            .map(|untold| untold.error)
            .reduce(both)
            .map_or(Ok(()), Err)
    }

    pub(crate) fn untold(&self) -> Vec<Untold> {
        lock(&self.untold).clone()
    }

    /// Flushes before an end. A forced one waits only while that gets somewhere, and minds no failure.
    pub(crate) async fn flush_for(&self, ending: Ending, mounts: &[MountSpec]) -> Result<()> {
        if ending != (Ending::Remove { force: true }) {
            return self.flush(mounts).await;
        }
        let progress = || -> Vec<_> {
            mounts
                .iter()
                .map(|mount| self.activity(mount))
                .map(|now| (now.pending_uploads, now.bytes_written))
                .collect()
        };
        let stalled = async {
            let mut before = None;
            while before.replace(progress()) != before {
                tokio::time::sleep(Duration::from_secs(3)).await;
                self.look().await;
            }
        };
        tokio::select! {
            biased;
            _ = self.flush(mounts) => {}
            () = stalled => {}
        }
        Ok(())
    }

    /// Stops serving these mounts. Their unsent work stays on disk.
    pub(crate) async fn close(&self, mounts: &[MountSpec]) -> Result<()> {
        if let Some(rented) = &self.rented {
            return rented.close(mounts).await;
        }
        let open = mounts.iter().filter(|mount| self.is_open(mount));
        join_all(open.map(|mount| self.server.close(&mount.path, false))).await.into_iter().collect()
    }

    /// Stops serving a mount, and drops whatever it has not sent.
    pub(crate) async fn discard(&self, mount: &MountSpec) -> Result<()> {
        if !mount.is_served() {
            return Ok(());
        }
        let dropped = match &self.rented {
            Some(rented) => rented.discard(&mount.path).await,
            None => self.server.close(&mount.path, true).await,
        };
        dropped.with_context(|| format!("cannot drop the journal of {}", mount.path))
    }
}
