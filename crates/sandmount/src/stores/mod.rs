//! The mounts that the mount server serves, whether or not their sandbox is running: their unsent work,
//! their staged changes, and the server that holds both.

mod review;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use sandmount_mounts::{Config, IdMap, Ids, MountServer, pending_work, staged_changes};
use sandmount_providers::IdRange;
use sandmount_spec::{Context, Error, ErrorKind, MountActivity, MountSpec, Name, Result, Source};

use crate::state::{Lease, Record, Untold};
use crate::supervisor::protocol::Ending;
use crate::{Client, cluster, lock, sandbox_source, volumes};

/// Each pod has a cache of its own, and a node has many pods.
const POD_CACHE_LIMIT: u64 = 1 << 30;

pub(crate) struct Stores {
    pub(crate) server: MountServer,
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
        });
        Self {
            server,
            client: client.clone(),
            name: record.name.clone(),
            dir,
            untold: Mutex::new(record.untold.clone()),
            earlier: record.untold.clone(),
        }
    }

    /// Opens a mount that is served, or gives it new keys.
    pub(crate) async fn open(&self, mount: &MountSpec) -> Result<()> {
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

    pub(crate) fn activity(&self, mount: &MountSpec) -> MountActivity {
        let mut activity = self.server.activity(&mount.path).unwrap_or_else(|| {
            let mut activity = MountActivity::default();
            let count =
                || Result::<_>::Ok((pending_work(&self.dir, mount)?, staged_changes(&self.dir, mount)?));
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
        activity.pending_uploads > 0 || (activity.error.is_some() && !self.is_open(mount))
    }

    /// As [`Self::has_unsent`], counting staged changes too.
    pub(crate) fn has_work(&self, mount: &MountSpec) -> bool {
        self.has_unsent(mount) || self.activity(mount).staged_changes > 0
    }

    fn is_open(&self, mount: &MountSpec) -> bool {
        self.server.activity(&mount.path).is_some()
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
            match self.server.flush(Some(&mount.path)).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    let conflicts = self.server.activity(&mount.path).unwrap_or_default().conflicts;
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
        let open = mounts.iter().filter(|mount| self.is_open(mount));
        join_all(open.map(|mount| self.server.close(&mount.path, false))).await.into_iter().collect()
    }

    /// Stops serving a mount, and drops whatever it has not sent.
    pub(crate) async fn discard(&self, mount: &MountSpec) -> Result<()> {
        if !mount.is_served() {
            return Ok(());
        }
        self.server
            .close(&mount.path, true)
            .await
            .with_context(|| format!("cannot drop the journal of {}", mount.path))
    }
}
