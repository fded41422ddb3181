//! Copies a sandbox into a new one, while its files are held still.

use futures_util::future::BoxFuture;
use sandmount_providers::{Feature, tree};
use sandmount_spec::{Error, Result, SandboxSpec};

use crate::sandbox::Route;
use crate::start::{self, Host};
use crate::state::Record;
use crate::stopped::Stopped;
use crate::supervisor::protocol::{Ending, Heir, Request};
use crate::{Sandbox, blocking, prepare};

/// A sandbox whose files are not changing, for as long as this is kept.
pub(crate) struct Still {
    pub(crate) record: Record,
    _route: Route,
}

impl Sandbox {
    /// Makes a new, running sandbox with a copy of this one's own files and staged changes, and `options` on
    /// top of its options.
    ///
    /// The two share the sources of their mounts. Published ports and background commands are not copied.
    pub async fn fork(&self, mut options: SandboxSpec) -> Result<Sandbox> {
        let source = self.record().await?.ok_or_else(|| self.folder.not_found())?;
        source.provider()?.require(Feature::Fork)?;
        let differs = |wanted: &Option<String>, own: &Option<String>| wanted.is_some() && wanted != own;
        if differs(&options.image, &source.spec.image) || differs(&options.provider, &source.spec.provider) {
            return Err(Error::invalid("a fork keeps the image and the provider of its source"));
        }
        options.provider = source.spec.provider;
        let _layers = self.client.images().stored().keep(&source.image).await?;
        let mut record = prepare::record(&self.client.home, options, source.image)?;
        let fork = self.client.handle(record.name.clone());
        let lease = start::claim(&fork).await?;
        let copy = async {
            let heir = Heir { name: record.name.clone(), own_mounts: record.spec.mounts.clone() };
            let still = self.hold_still(Some(heir)).await?;
            let mut source = still.record.clone();
            source.spec.ports.clear();
            source.spec.mounts.iter_mut().for_each(crate::sandbox_source::disown);
            source.added.retain(|path| record.mount(path).is_none());
            record.added = source.added;
            record.user = source.user.filter(|_| !differs(&record.spec.user, &source.spec.user));
            record.spec = source.spec.overlaid(std::mem::take(&mut record.spec));
            prepare::check(&record.spec)?;
            prepare::repository(&self.client.home, &mut record, source.git.as_ref()).await?;
            let provider = record.provider()?;
            let mut trees =
                vec![(provider.own_files(self.folder.path()), provider.own_files(fork.folder.path()))];
            trees.extend(self.folder.git().exists().then(|| (self.folder.git(), fork.folder.git())));
            blocking(move || trees.iter().try_for_each(|(from, to)| tree::copy(from, to).map(drop))).await
        };
        if let Err(error) = copy.await {
            // The copy's own error is the one to tell, and `prune` finishes what this cannot.
            let _ = start::destroy(&lease, None).await;
            return Err(error.context(format!("cannot fork {}", self.name())));
        }
        start::first(&self.client, lease, record, Host::Daemon).await?;
        Ok(fork)
    }

    /// Flushes, and keeps the sandbox from changing its files, without waking it.
    pub(crate) fn hold_still(&self, heir: Option<Heir>) -> BoxFuture<'_, Result<Still>> {
        Box::pin(async move {
            let mut route = self.route(&Request::Hold(heir.clone()), None).await?;
            let record = match &mut route {
                Route::Supervisor(channel, _) => channel.reader.reply().await?,
                Route::Stopped(lease, record) => {
                    let stopped = Stopped::new(self, lease, record);
                    stopped.flush(Ending::Hibernate, &record.spec.mounts).await?;
                    if let Some(heir) = heir {
                        heir.inherit(&self.client.home, &stopped.stores, record).await?;
                    }
                    (**record).clone()
                }
            };
            Ok(Still { record, _route: route })
        })
    }
}
