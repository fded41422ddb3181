//! The way in: finds sandmount's state and executable, and creates, finds and lists sandboxes.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use sandmount_providers::Executable;
use sandmount_providers::images::Hold;
use sandmount_spec::{Context, Error, ErrorKind, Name, Result, SandboxInfo, SandboxSpec};

use crate::cluster::{self, Cluster};
use crate::images::OnPull;
use crate::start::{self, Host};
use crate::state::{Folder, Home, Reach, Record};
use crate::{Sandbox, prepare};

/// This user's sandboxes: those on this machine, and with `SANDMOUNT_KUBE_NAMESPACE`, those in that cluster.
/// It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Client {
    pub(crate) home: Arc<Home>,
    executable: Option<Executable>,
    pub(crate) on_pull: Option<OnPull>,
    pub(crate) cluster: Option<Arc<Cluster>>,
}

impl Client {
    /// Uses the state in `SANDMOUNT_HOME`, or else in the XDG state and cache folders.
    pub fn new() -> Result<Self> {
        Home::from_env().map(Self::with_home)
    }

    /// Uses the state in this folder.
    pub fn at(home: impl AsRef<Path>) -> Result<Self> {
        Home::at(home.as_ref()).map(Self::with_home)
    }

    fn with_home(home: Home) -> Self {
        Self { home: home.into(), executable: None, on_pull: None, cluster: Cluster::from_env() }
    }

    /// Uses this `sandmount` executable, rather than the one in `SANDMOUNT_BIN` or on `PATH`.
    pub fn with_executable(self, path: impl Into<PathBuf>) -> Self {
        Self { executable: Some(Executable { path: path.into(), is_own: false }), ..self }
    }

    pub(crate) fn of_supervisor(home: Home, executable: Executable) -> Self {
        Self { home: home.into(), executable: Some(executable), on_pull: None, cluster: None }
    }

    #[doc(hidden)]
    pub fn with_own_executable(self) -> Result<Self> {
        let path = env::current_exe().context("cannot find this executable")?;
        Ok(Self { executable: Some(Executable { path, is_own: true }), ..self })
    }

    pub(crate) fn executable(&self) -> Result<Executable> {
        if let Some(executable) = self.executable.as_ref().filter(|executable| executable.is_own) {
            return Ok(executable.clone());
        }
        let chosen = self.executable.as_ref().map(|executable| executable.path.clone());
        let chosen = chosen
            .or_else(|| env::var_os("SANDMOUNT_BIN").filter(|path| !path.is_empty()).map(PathBuf::from));
        let path = chosen.or_else(|| find_on_path("sandmount")).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "cannot find the sandmount executable")
                .with_hint("put it on PATH, or set SANDMOUNT_BIN")
        })?;
        let path = fs::canonicalize(&path)
            .with_context(|| format!("cannot use {} as the sandmount executable", path.display()))?;
        Ok(Executable { path, is_own: false })
    }

    /// Creates a sandbox, and returns when it is running with its mounts attached. It outlives this process.
    pub async fn create(&self, spec: SandboxSpec) -> Result<Sandbox> {
        let (record, _layers) = self.prepare(spec).await?;
        self.create_from(record, Host::Daemon).await
    }

    /// Creates a sandbox that this process supervises, and that stops when this process does.
    ///
    /// It starts faster than one from [`Client::create`], and [`Sandbox::close`] removes it even if it has a
    /// name. Call it from a thread that outlives the sandbox, such as a runtime's own.
    pub async fn create_owned(&self, spec: SandboxSpec) -> Result<Sandbox> {
        let (record, _layers) = self.prepare(spec).await?;
        self.create_from(Record { disposable: true, ..record }, Host::Here).await
    }

    /// The hold keeps the image's layers from being removed before the record is saved.
    pub(crate) fn prepare(&self, mut spec: SandboxSpec) -> BoxFuture<'_, Result<(Record, Option<Hold>)>> {
        Box::pin(async move {
            spec.provider = spec.provider.or_else(prepare::default_provider);
            prepare::check(&spec)?;
            let (image, hold) = match cluster::is_for(&spec) {
                true => (self.cluster_image(&spec)?, None),
                false => self.images().resolve(spec.provider.as_deref(), spec.image.as_deref()).await?,
            };
            let mut record = prepare::record(&self.home, spec, image)?;
            prepare::repository(&self.home, &mut record, None).await?;
            Ok((record, hold))
        })
    }

    pub(crate) fn create_from(&self, record: Record, host: Host) -> BoxFuture<'_, Result<Sandbox>> {
        Box::pin(async move {
            let sandbox =
                Sandbox { is_remote: cluster::is_for(&record.spec), ..self.handle(record.name.clone()) };
            if let Some(remote) = sandbox.remote() {
                Box::pin(remote.create(record)).await?;
                return Ok(sandbox);
            }
            let lease = start::claim(&sandbox).await?;
            start::first(self, lease, record, host).await?;
            Ok(sandbox)
        })
    }

    pub(crate) fn handle(&self, name: Name) -> Sandbox {
        Sandbox::new(self.clone(), Folder::new(&self.home, name))
    }

    /// A name is this machine's if it has a folder here, and otherwise the cluster's.
    pub(crate) fn locate(&self, name: Name) -> Sandbox {
        let sandbox = self.handle(name);
        Sandbox { is_remote: self.cluster.is_some() && !sandbox.folder.path().is_dir(), ..sandbox }
    }

    /// The sandbox with this name. It is not woken until it is used.
    ///
    /// It asks no cluster, so with one, a name that is missing fails when it is first used.
    pub fn get(&self, name: &str) -> Result<Sandbox> {
        let sandbox = self.locate(name.parse()?);
        if !sandbox.is_remote && !sandbox.folder.path().is_dir() {
            return Err(sandbox.folder.not_found());
        }
        Ok(sandbox)
    }

    /// Whether there is a sandbox with this name.
    #[doc(hidden)]
    pub async fn has(&self, name: &str) -> bool {
        let Ok(sandbox) = self.get(name) else { return false };
        sandbox.exists().await
    }

    /// Every sandbox, by name. Those whose TTL has passed are removed first.
    pub async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let mut infos = self.list_here().await?;
        infos.extend(Box::pin(self.survey_cluster(false)).await?.0);
        infos.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(infos)
    }

    pub(crate) async fn list_here(&self) -> Result<Vec<SandboxInfo>> {
        let sandboxes = Home::names_in(&self.home.sandboxes())?.into_iter().map(|name| self.handle(name));
        let infos = stream::iter(sandboxes).map(async |sandbox| match sandbox.info().await {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            info => Some(info.unwrap_or_else(|error| sandbox.unreadable(&error))),
        });
        Ok(infos.buffered(32).filter_map(std::future::ready).collect().await)
    }

    /// Removes the sandboxes whose TTL has passed, what killed processes left, and layers that nothing
    /// uses. Work that is nowhere else stays.
    pub async fn prune(&self) -> Result<Vec<Name>> {
        // One thing that cannot go must not keep all the rest.
        let (mut removed, mut outcomes) = (Vec::new(), Vec::new());
        for name in Home::names_in(&self.home.sandboxes())? {
            let sandbox = self.handle(name.clone());
            // One that is busy, unreadable or just gone is not ours to judge.
            if let Ok(Some(Reach::Offline(lease))) = sandbox.folder.try_reach(false).await
                && lease.folder.record().is_ok()
            {
                let survivor = start::survivor(self, &Arc::new(lease), true).await;
                outcomes.push(survivor.map(|survivor| removed.extend(survivor.is_none().then_some(name))));
            }
        }
        outcomes.push(Box::pin(self.survey_cluster(true)).await.map(|(_, names)| removed.extend(names)));
        outcomes.push(self.images().prune().await.map(drop));
        for provider in sandmount_providers::PROVIDERS {
            outcomes.push(provider.sweep(&self.home.sandboxes(), self.home.cache()).await);
        }
        outcomes.into_iter().collect::<Result<()>>().map(|()| removed)
    }

    /// The records of all sandboxes, as last saved.
    pub(crate) fn records(&self) -> Result<Vec<Record>> {
        each_record(&self.home)?.collect()
    }
}

fn each_record(home: &Home) -> Result<impl Iterator<Item = Result<Record>>> {
    let names = Home::names_in(&home.sandboxes())?;
    Ok(names.into_iter().filter_map(|name| Folder::new(home, name).record().transpose()))
}

/// For work that one damaged record must not stop.
pub(crate) fn readable_records(home: &Home) -> Result<Vec<Record>> {
    Ok(each_record(home)?.flatten().collect())
}

/// A relative folder on `PATH` is passed over, because a workload may be able to write there.
pub(crate) fn find_on_path(program: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let folders = env::var_os("PATH")?;
    env::split_paths(&folders)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find(is_program)
}
