//! Images: the files that a sandbox starts with. Any number of processes may share one store of them.

mod borrow;
mod confined;
mod digest;
mod disk;
mod import;
mod oci;
mod pull;
mod reference;
mod registry;
mod transport;
mod unpack;

#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use sandmount_spec::{Context, Error, ErrorKind, Reach, Result, rfc3339, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use borrow::ImageName;
pub(crate) use confined::Judged;
pub use disk::Hold;
use disk::{Contents, Disk, MAX_LAYERS, Record};
pub(crate) use oci::architecture;
pub(crate) use reference::is_loopback;
use reference::{Reference, Version};

use crate::blocking;

pub const HOST: &str = "host";

/// Whether an image's name is the path of a folder.
pub fn is_folder_image(name: &str) -> bool {
    name.starts_with(['/', '.'])
}

/// An image that is ready to use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// Whether the layers lie on top of the `host` image.
    pub host: bool,
    /// Folders in the form that an overlay with `userxattr` takes, topmost first.
    pub layers: Vec<PathBuf>,
    pub env: Vec<(String, String)>,
    pub user: Option<String>,
    pub workdir: Option<String>,
}

impl Image {
    /// The machine's own programs and libraries.
    pub fn host() -> Self {
        Self { name: HOST.into(), host: true, layers: Vec::new(), env: Vec::new(), user: None, workdir: None }
    }

    /// A folder that is used where it is. Its path has no links in it.
    pub fn folder(path: PathBuf) -> Self {
        Self { name: path.to_string_lossy().into(), host: false, layers: vec![path], ..Self::host() }
    }
}

/// A stored image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ImageInfo {
    /// What a sandbox gives as its `image`.
    pub name: String,
    /// The digest that pins it, if it came from a registry.
    pub digest: Option<String>,
    /// The size of its files, those that it shares with other images included.
    pub size_bytes: u64,
    /// How many layers it has.
    pub layers: usize,
    /// When it was pulled, imported or committed.
    #[serde(with = "rfc3339")]
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub created_at: SystemTime,
}

impl From<Record> for ImageInfo {
    fn from(record: Record) -> Self {
        Self {
            name: record.name,
            digest: record.digest.as_ref().map(ToString::to_string),
            size_bytes: record.bytes,
            layers: record.contents.layers.len(),
            created_at: humantime::parse_rfc3339(&record.added).unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }
}

/// How far a pull has come. Layers that were stored already do not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PullProgress {
    /// Downloaded so far.
    pub bytes: u64,
    /// To download in all.
    pub total_bytes: u64,
    /// Unpacked so far.
    pub layers: usize,
    /// To unpack in all.
    pub total_layers: usize,
}

pub type OnProgress<'a> = &'a (dyn Fn(PullProgress) + Send + Sync);

/// The images in one folder.
#[derive(Clone, Debug)]
pub struct Images {
    disk: Disk,
    reach: Reach,
}

impl Images {
    /// Does no I/O.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self { disk: Disk(dir.into()), reach: Reach::Anywhere }
    }

    /// With any reach but `Anywhere`, pulls are anonymous, and each of their connections is judged.
    pub fn within(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    /// Finds a stored image, or else pulls it. Keep the hold until [`InUse`] would list its layers.
    pub async fn resolve(&self, reference: &str, on_progress: OnProgress<'_>) -> Result<(Image, Hold)> {
        let reference = stored_name(reference)?;
        let hold = self.hold().await?;
        let Record { name, contents, .. } = match self.disk.find(&reference.to_string())? {
            Some(record) => record,
            None => self.fetch(&reference, on_progress).await?,
        };
        self.disk.check_formats(&contents.layers)?;
        Ok((self.image(name, contents), hold))
    }

    fn image(&self, name: String, contents: Contents) -> Image {
        let Contents { host, layers, env, user, workdir } = contents;
        let layers = layers.iter().rev().map(|layer| self.disk.layer_root(layer)).collect();
        Image { name, host, layers, env, user, workdir }
    }

    /// Gives an image the paths that its stored layers have now, as this folder may have moved. Does no I/O.
    pub fn relocate(&self, image: &mut Image) {
        if is_folder_image(&image.name) {
            return;
        }
        for root in &mut image.layers {
            if let Some(layer) = disk::layer_named_by(root) {
                *root = self.disk.layer_root(&layer);
            }
        }
    }

    /// Keeps an image's stored layers, if it has any, until another sandbox's record names them.
    pub async fn keep(&self, image: &Image) -> Result<Option<Hold>> {
        let is_stored = image.layers.iter().any(|root| disk::layer_named_by(root).is_some());
        if is_stored { self.hold().await.map(Some) } else { Ok(None) }
    }

    async fn hold(&self) -> Result<Hold> {
        let disk = self.disk.clone();
        blocking(move || disk.hold()).await
    }

    /// Asks the registry, even if an image of that name is stored.
    pub async fn pull(&self, reference: &str, on_progress: OnProgress<'_>) -> Result<ImageInfo> {
        Ok(self.fetch(&stored_name(reference)?, on_progress).await?.into())
    }

    async fn fetch(&self, reference: &Reference, on_progress: OnProgress<'_>) -> Result<Record> {
        // Boxed, so that a caller who pulls nothing does not carry the state of a pull.
        let pulled =
            Box::pin(pull::pull(Arc::new(self.hold().await?), reference, &self.reach, on_progress)).await;
        pulled.with_context(|| format!("cannot pull {reference}"))
    }

    /// Adds the images in an archive. A plain root filesystem needs `name`.
    pub async fn import(
        &self,
        archive: impl Read + Send + 'static,
        name: Option<&str>,
    ) -> Result<Vec<ImageInfo>> {
        let (disk, name) = (self.disk.clone(), name.map(new_name).transpose()?);
        let records = blocking(move || import::archive(&disk.hold()?, archive, name.as_ref())).await?;
        Ok(records.into_iter().map(Into::into).collect())
    }

    /// As [`Self::import`], for what such an archive would unpack to.
    pub async fn import_folder(&self, folder: PathBuf, name: Option<&str>) -> Result<Vec<ImageInfo>> {
        let (disk, name) = (self.disk.clone(), name.map(new_name).transpose()?);
        let records = blocking(move || import::folder(&disk.hold()?, &folder, name.as_ref())).await?;
        Ok(records.into_iter().map(Into::into).collect())
    }

    /// Adds an image that is `base` with a copy of the overlay's folder `upper` on top.
    pub async fn commit(&self, base: &Image, upper: &Path, name: &str) -> Result<ImageInfo> {
        text::within_limit("layers", base.layers.len() + 1, MAX_LAYERS)?;
        let (disk, base, upper, name) = (self.disk.clone(), base.clone(), upper.to_owned(), new_name(name)?);
        let commit = move || {
            let hold = disk.hold()?;
            let Image { host, layers, env, user, workdir, .. } = base;
            // A folder that serves as an image is copied too, since it may change or go.
            let store = |root: &PathBuf| disk.layer_at(root).map_or_else(|| hold.add_folder(root), Ok);
            let layers = layers.iter().rev().chain([&upper]).map(store).collect::<Result<_>>()?;
            hold.name(name.to_string(), None, Contents { host, layers, env, user, workdir })
        };
        Ok(blocking(commit).await?.into())
    }

    /// Sorted by name.
    pub async fn list(&self) -> Result<Vec<ImageInfo>> {
        let disk = self.disk.clone();
        let mut records = blocking(move || disk.records()).await?;
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(records.into_iter().map(Into::into).collect())
    }

    /// Removes an image, and the layers that no other has. Those that `in_use` lists stay too.
    pub async fn remove(&self, name: &str, in_use: impl InUse) -> Result<()> {
        let (disk, name) = (self.disk.clone(), stored_name(name)?.to_string());
        blocking(move || match disk.forget(&name)? {
            true => disk.sweep(true, in_use),
            false => Err(Error::new(ErrorKind::NotFound, format!("there is no image named {name}"))
                .with_hint("`sandmount images list` shows those that there are")),
        })
        .await
    }

    /// Removes what a crash left, and the layers that no image has and `in_use` does not list. It does
    /// nothing while another process is adding an image.
    pub async fn prune(&self, in_use: impl InUse) -> Result<()> {
        let disk = self.disk.clone();
        blocking(move || disk.sweep(false, in_use)).await
    }
}

/// Lists the layers of every sandbox. It is called while nobody has a [`Hold`], and may block.
pub trait InUse: FnOnce() -> Result<Vec<PathBuf>> + Send + 'static {}

impl<F: FnOnce() -> Result<Vec<PathBuf>> + Send + 'static> InUse for F {}

fn stored_name(name: &str) -> Result<Reference> {
    if name == HOST {
        return Err(Error::invalid(
            "`host` is the name of this machine's own programs, not of a stored image",
        ));
    }
    name.parse()
}

fn new_name(name: &str) -> Result<Reference> {
    let reference = stored_name(name)?;
    if matches!(reference.version, Version::Digest(_)) {
        return Err(Error::invalid("only a registry can give an image a name with a digest"));
    }
    Ok(reference)
}
