//! A handle on one sandbox, and the way to its supervisor.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::BoxFuture;
use sandmount_agent::{Call, Channel};
use sandmount_providers::{Feature, kubernetes};
use sandmount_spec::{Error, ErrorKind, Name, Result, SandboxInfo, SandboxSpec};

use crate::state::{Folder, Lease, Reach, Record};
use crate::supervisor::protocol::{self, Accepted, Request};
use crate::{Changes, Client, Exec, Files, Mounts, start};

/// Gives a keyed sandbox its options for the next start.
pub(crate) type Renew =
    Arc<dyn Fn(Option<SandboxInfo>) -> BoxFuture<'static, Result<SandboxSpec>> + Send + Sync>;

/// A sandbox. The handle holds no state and is cheap to clone, and dropping it leaves the sandbox as it is.
///
/// Running a command or touching a file wakes a sandbox that is paused, hibernated or failed.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) client: Client,
    pub(crate) folder: Folder,
    pub(crate) renew: Option<Renew>,
    pub(crate) may_wake: bool,
    /// It is in the client's cluster, and `folder` does not exist.
    pub(crate) is_remote: bool,
    /// A guest's uid and gid. Its calls are refused outside the sandbox's term.
    pub(crate) guest: Option<(u32, u32)>,
}

/// Who takes a request.
pub(crate) enum Route {
    /// The supervisor has accepted it.
    Supervisor(Channel, Accepted),
    /// Nothing is running, and the sandbox is ours to change.
    Stopped(Arc<Lease>, Box<Record>),
}

impl Sandbox {
    pub(crate) fn new(client: Client, folder: Folder) -> Self {
        Self { client, folder, renew: None, may_wake: true, is_remote: false, guest: None }
    }

    /// The one that it was given, or a generated one.
    pub fn name(&self) -> &Name {
        &self.folder.name
    }

    /// Runs commands in it.
    pub fn exec(&self) -> Exec<'_> {
        Exec(self)
    }

    /// Its files, as its commands see them.
    pub fn files(&self) -> Files<'_> {
        Files(self)
    }

    /// Its mounts.
    pub fn mounts(&self) -> Mounts<'_> {
        Mounts(self)
    }

    /// The changes that its staged mounts hold.
    pub fn changes(&self) -> Changes<'_> {
        Changes(self)
    }

    /// If its cluster cannot say, it may.
    pub(crate) async fn exists(&self) -> bool {
        match self.remote() {
            Some(remote) => Box::pin(remote.exists()).await.unwrap_or(true),
            None => self.folder.path().is_dir(),
        }
    }

    /// Its record, as last saved.
    pub(crate) async fn record(&self) -> Result<Option<Record>> {
        match self.remote() {
            Some(remote) => Box::pin(remote.record()).await,
            None => self.folder.record(),
        }
    }

    /// Makes it run, with its mounts attached.
    pub async fn wake(&self) -> Result<()> {
        self.call(&Request::Wake, None).await?.0.reader.reply().await
    }

    /// Freezes its processes, which keep their memory.
    pub async fn pause(&self) -> Result<()> {
        self.require(Feature::Pause)?;
        self.call(&Request::Pause, None).await?.0.reader.reply().await
    }

    /// Refuses what its provider cannot do. One that has no record yet, or no longer, fails at the next step.
    pub(crate) fn require(&self, feature: Feature) -> Result<()> {
        if self.is_remote {
            return sandmount_providers::provider(Some(kubernetes::NAME))?.require(feature);
        }
        self.folder.record()?.map_or(Ok(()), |record| record.provider()?.require(feature))
    }

    /// Has the agent take a call.
    pub(crate) async fn call_agent(&self, call: &Call) -> Result<(Channel, Accepted)> {
        self.call(&if self.guest.is_some() { Request::AgentInTerm } else { Request::Agent }, Some(call)).await
    }

    /// Has the supervisor accept a request, and starts one if need be.
    ///
    /// An `async fn` is compiled anew in each crate that awaits it. So this and the other calls that much of the
    /// library hangs on return a boxed future, which is compiled once.
    pub(crate) fn call<'a>(
        &'a self,
        request: &'a Request,
        call: Option<&'a Call>,
    ) -> BoxFuture<'a, Result<(Channel, Accepted)>> {
        Box::pin(async move {
            const MAX_STARTS: usize = 8;
            if let Some(remote) = self.remote() {
                return Box::pin(remote.call(request, call)).await;
            }
            let since = SystemTime::now();
            for _ in 0..=MAX_STARTS {
                match self.route(request, call).await? {
                    Route::Supervisor(channel, accepted) => return Ok((channel, accepted)),
                    Route::Stopped(..) if !self.may_wake => return Err(self.asleep()),
                    Route::Stopped(lease, record) => {
                        self.guest.map_or(Ok(()), |_| record.check_in_term())?;
                        start::again(self, &lease, *record, since).await?;
                    }
                }
            }
            Err(Error::new(
                ErrorKind::Unavailable,
                format!("{} stops as soon as it has started", self.name()),
            )
            .with_hint(format!("see {}", self.folder.log().display())))
        })
    }

    pub(crate) fn route<'a>(
        &'a self,
        request: &'a Request,
        call: Option<&'a Call>,
    ) -> BoxFuture<'a, Result<Route>> {
        Box::pin(async move {
            if let Some(remote) = self.remote() {
                let (channel, accepted) = Box::pin(remote.route(request)).await?;
                return Ok(Route::Supervisor(channel, accepted));
            }
            loop {
                if let Some(route) = self.offer(self.folder.reach(false).await?, request, call).await? {
                    return Ok(route);
                }
            }
        })
    }

    /// `None` if the supervisor ended before it accepted. It has then done nothing, so trying again is safe.
    pub(crate) async fn offer(
        &self,
        reach: Reach,
        request: &Request,
        call: Option<&Call>,
    ) -> Result<Option<Route>> {
        match reach {
            Reach::Online(connection) => {
                let offered = protocol::offer(connection, request, call).await?;
                Ok(offered.map(|(channel, accepted)| Route::Supervisor(channel, accepted)))
            }
            Reach::Offline(lease) => {
                let lease = Arc::new(lease);
                let record = start::survivor(&self.client, &lease, false).await?;
                Ok(Some(Route::Stopped(lease, Box::new(record.ok_or_else(|| self.folder.not_found())?))))
            }
        }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(&self.name().as_str()).finish()
    }
}
