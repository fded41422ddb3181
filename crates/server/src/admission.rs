//! The only way from a request to a new sandbox or mount, on any protocol: past the policy, within capacity.

use std::sync::Arc;

use sandmount::internal::Term;
use sandmount::{Error, ErrorKind, Keyed, MountInfo, MountSpec, Result, Sandbox, SandboxSpec};
use tokio::sync::oneshot;

use crate::capacity::Reservation;
use crate::policy::Policy;
use crate::server::Server;
use crate::web::Answer;

/// What a caller asked for, not yet checked.
#[derive(Clone, Default)]
pub(crate) struct Wanted {
    pub(crate) spec: SandboxSpec,
    pub(crate) profile: Option<String>,
    pub(crate) key: Option<String>,
}

impl Wanted {
    /// Whether the caller could find the sandbox again without our reply.
    fn is_named(&self) -> bool {
        self.spec.name.is_some() || self.key.is_some()
    }
}

impl Server {
    /// The caller's options, checked, on top of the profile's, which are the operator's and are not.
    pub(crate) async fn admit(&self, wanted: Wanted) -> Result<SandboxSpec> {
        let spec = self.policy.admit(wanted.spec)?;
        let Some(profile) = &wanted.profile else {
            return self.policy.admit_image(&spec, &SandboxSpec::new()).map(|()| spec);
        };
        let base = self.operator.profile(self.config.as_deref(), profile, wanted.key.as_deref())?;
        self.policy.admit_image(&spec, &base)?;
        if spec.image.is_none() {
            let provider = spec.provider.as_deref().or(base.provider.as_deref());
            self.operator.images().fetch_if_missing(provider, base.image.as_deref()).await?;
        }
        Ok(base.overlaid(spec))
    }

    /// The profile of this name, if there is one.
    pub(crate) fn profile_named(&self, name: &str) -> Option<String> {
        let found = self.operator.profile(self.config.as_deref(), name, None);
        (!found.is_err_and(|error| error.kind() == ErrorKind::NotFound)).then(|| name.to_owned())
    }

    pub(crate) async fn create(self: &Arc<Self>, wanted: Wanted) -> Answer<Sandbox> {
        let (server, is_named) = (self.clone(), wanted.is_named());
        self.to_the_end(is_named, async move { server.create_now(wanted).await }).await
    }

    /// `admitted` is from [`Self::admit`]. Its term sees to a sandbox whose client has gone.
    pub(crate) async fn create_with_term(
        self: &Arc<Self>,
        admitted: SandboxSpec,
        term: Term,
    ) -> Answer<Sandbox> {
        let server = self.clone();
        let create = async move {
            let _room = server.capacity.sandbox(&server.client).await?;
            Ok(server.client.create_with_term(admitted, term).await?)
        };
        self.to_the_end(true, create).await
    }

    pub(crate) async fn fork(self: &Arc<Self>, source: Sandbox, wanted: Wanted) -> Answer<Sandbox> {
        let (server, is_named) = (self.clone(), wanted.is_named());
        self.to_the_end(is_named, async move { server.fork_now(&source, wanted).await }).await
    }

    /// A start that was dropped halfway would leave its folder behind, so it outlives a client that goes.
    async fn to_the_end(
        &self,
        is_named: bool,
        start: impl Future<Output = Answer<Sandbox>> + Send + 'static,
    ) -> Answer<Sandbox> {
        let (sender, outcome) = oneshot::channel();
        self.starts.spawn(async move {
            if let Err(Ok(sandbox)) = sender.send(start.await)
                && !is_named
                && let Err(error) = sandbox.force_remove().await
            {
                tracing::warn!(sandbox = sandbox.name().as_str(), %error, "cannot remove what nobody waits for");
            }
        });
        outcome.await.map_err(|_| Error::new(ErrorKind::Internal, "the start ended with no result"))?
    }

    async fn create_now(&self, wanted: Wanted) -> Answer<Sandbox> {
        let group = group_of(&wanted);
        let spec = self.admit(wanted).await?;
        if let Some((group, key)) = group {
            let group = self.client.keyed(&group, spec)?;
            let _room = self.room_for(&group, &key).await?;
            return Ok(group.get(&key).await?);
        }
        let _room = self.capacity.sandbox(&self.client).await?;
        if !self.ends_with_the_parent(&spec) {
            return Ok(self.client.create(spec).await?);
        }
        Ok(self.adopt(self.client.create_owned(spec).await?))
    }

    async fn fork_now(&self, source: &Sandbox, wanted: Wanted) -> Answer<Sandbox> {
        let group = group_of(&wanted);
        let mut spec = self.admit(wanted).await?;
        if let Some((group, key)) = group {
            if spec.name.is_some() {
                return Err(Error::invalid("a sandbox with a key takes its name from the key").into());
            }
            spec.name = Some(self.client.keyed(&group, SandboxSpec::new())?.name_for(&key)?);
        }
        let _room = self.capacity.sandbox(&self.client).await?;
        let is_ours = self.ends_with_the_parent(&spec);
        let fork = source.fork(spec).await?;
        Ok(if is_ours { self.adopt(fork) } else { fork })
    }

    pub(crate) async fn add_mount(&self, sandbox: &Sandbox, mount: MountSpec) -> Result<MountInfo> {
        sandbox.mounts().add(self.policy.admit_mount(mount)?).await
    }

    /// A key that has its sandbox already needs no room.
    pub(crate) async fn room_for(&self, group: &Keyed, key: &str) -> Answer<Option<Reservation>> {
        match self.client.has(group.name_for(key)?.as_str()).await {
            true => Ok(None),
            false => self.capacity.sandbox(&self.client).await,
        }
    }

    fn ends_with_the_parent(&self, spec: &SandboxSpec) -> bool {
        matches!(self.policy, Policy::Trusting) && spec.name.is_none()
    }

    fn adopt(&self, sandbox: Sandbox) -> Sandbox {
        self.unnamed.lock().insert(sandbox.name().clone(), sandbox.clone());
        sandbox
    }
}

/// As in the CLI, a key with no profile is in the group `default`.
fn group_of(wanted: &Wanted) -> Option<(String, String)> {
    Some((wanted.profile.as_deref().unwrap_or("default").to_owned(), wanted.key.clone()?))
}
