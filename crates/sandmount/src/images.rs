//! Stored images, and finding the one that a new sandbox asks for.

use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandmount_providers::Feature;
use sandmount_providers::images::{self, Hold, Image, ImageInfo, InUse, PullProgress, is_folder_image};
use sandmount_spec::{Context, Error, ErrorKind, Result};

use crate::{Client, Sandbox, host_path};

/// From [`Client::images`]. Creating a sandbox pulls its image too, if there is none of that name.
#[derive(Clone, Copy, Debug)]
pub struct Images<'a>(&'a Client);

#[derive(Clone)]
pub(crate) struct OnPull(Arc<OnPullFn>);

type OnPullFn = dyn Fn(&str, PullProgress) + Send + Sync;

impl fmt::Debug for OnPull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnPull")
    }
}

impl Client {
    /// The stored images.
    pub fn images(&self) -> Images<'_> {
        Images(self)
    }

    /// Calls this with an image's name whenever a pull advances, also one that a new sandbox needs.
    pub fn on_pull(mut self, report: impl Fn(&str, PullProgress) + Send + Sync + 'static) -> Self {
        self.on_pull = Some(OnPull(Arc::new(report)));
        self
    }
}

impl Images<'_> {
    /// Fetches an image from its registry, even if one of that name is stored.
    pub async fn pull(&self, name: &str) -> Result<ImageInfo> {
        self.stored().pull(name, &|progress| self.report(name, progress)).await
    }

    /// Adds the images in an archive or a folder: what `docker save` writes, an OCI layout, or a root
    /// filesystem. Without `name`, each keeps its own.
    pub async fn import(&self, path: impl AsRef<Path>, name: Option<&str>) -> Result<Vec<ImageInfo>> {
        let path = path.as_ref();
        let import = async {
            match path.is_dir() {
                true => self.stored().import_folder(self.folder(path)?, name).await,
                false => self.import_from(tokio::fs::File::open(path).await?.into_std().await, name).await,
            }
        };
        import.await.with_context(|| format!("cannot import {}", path.display()))
    }

    /// As [`Self::import`], for an archive that is read once, on another thread.
    pub async fn import_from(
        &self,
        archive: impl Read + Send + 'static,
        name: Option<&str>,
    ) -> Result<Vec<ImageInfo>> {
        self.stored().import(archive, name).await
    }

    /// By name.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        self.stored().list().await
    }

    /// Removes an image. The layers that a sandbox uses stay until [`Client::prune`] finds them unused.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.stored().remove(name, self.in_use()).await
    }

    pub(crate) async fn prune(&self) -> Result<()> {
        self.stored().prune(self.in_use()).await
    }

    /// Pulls what a sandbox with this image would.
    #[doc(hidden)]
    pub async fn fetch_if_missing(&self, provider: Option<&str>, name: Option<&str>) -> Result<()> {
        self.resolve(provider, name).await.map(drop)
    }

    /// The image for a new sandbox. Keep the hold until the sandbox's record is saved.
    pub(crate) async fn resolve(
        &self,
        provider: Option<&str>,
        name: Option<&str>,
    ) -> Result<(Image, Option<Hold>)> {
        if let Some(rented) = sandmount_providers::provider(provider)?.rented() {
            return Ok((rented.image(name), None));
        }
        match name.filter(|name| *name != images::HOST) {
            None => Ok((Image::host(), None)),
            Some(folder) if is_folder_image(folder) => {
                let found =
                    self.folder(folder.as_ref()).with_context(|| format!("cannot use {folder} as an image"));
                Ok((Image::folder(found?), None))
            }
            Some(name) => {
                let (stored, report) = (self.stored(), |progress| self.report(name, progress));
                sandmount_providers::provider(provider)?.image(name, &stored, &report).await
            }
        }
    }

    fn folder(&self, path: &Path) -> Result<PathBuf> {
        let folder = host_path::resolve(&self.0.home, path, &[])?;
        if !folder.is_dir() {
            return Err(Error::invalid("it is not a folder")
                .with_hint("add an archive with `sandmount images import`"));
        }
        if self.0.home.owns(&folder) || self.0.home.private().iter().any(|ours| ours.starts_with(&folder)) {
            return Err(Error::new(ErrorKind::Permission, "it holds sandmount's own state")
                .with_hint("for this machine's own programs, use the image `host`"));
        }
        Ok(folder)
    }

    pub(crate) fn stored(&self) -> images::Images {
        let reach = self.0.home.callers.as_ref().map(|callers| callers.reach.clone());
        images::Images::new(self.0.home.images()).within(reach.unwrap_or_default())
    }

    fn report(&self, name: &str, progress: PullProgress) {
        if let Some(OnPull(report)) = &self.0.on_pull {
            report(name, progress);
        }
    }

    fn in_use(&self) -> impl InUse + use<> {
        let client = self.0.clone();
        move || {
            let records = client.records().context("cannot tell which layers are still in use")?;
            Ok(records.into_iter().flat_map(|record| record.image.layers).collect())
        }
    }
}

impl Sandbox {
    /// Stores its own files as an image, on top of the image that it has. Mounts and options are left out.
    ///
    /// A running sandbox is frozen meanwhile, and one that is not running stays so.
    pub async fn commit(&self, image: &str) -> Result<ImageInfo> {
        let commit = async {
            self.require(Feature::Commit)?;
            let still = self.hold_still(None).await?;
            let files = still.record.provider()?.own_files(self.folder.path());
            self.client.images().stored().commit(&still.record.image, &files, image).await
        };
        commit.await.with_context(|| format!("cannot make an image from {}", self.name()))
    }
}
