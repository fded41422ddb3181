//! Uses an image that a container engine has. Its layers are stored and its name is not, so the engine's
//! tag is followed wherever it moves, and a prune removes the layers once no sandbox has them.

use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use sandmount_spec::{Context, Reach, Result};
use serde_json::Value;

use super::digest::Digest;
use super::reference::Reference;
use super::unpack::unpack;
use super::{Hold, Image, Images, blocking, oci, stored_name};

/// A checked name. It prints with its tag or digest.
pub(crate) struct ImageName(Reference);

impl ImageName {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        stored_name(text).map(Self)
    }

    pub(crate) fn login_server(&self) -> String {
        super::reference::login_server(&self.0.registry)
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Images {
    pub(crate) fn has(&self, name: &ImageName) -> Result<bool> {
        Ok(self.disk.find(&name.to_string())?.is_some())
    }

    /// Whether pulls must be anonymous and judged.
    pub(crate) fn is_confined(&self) -> bool {
        self.reach != Reach::Anywhere
    }

    /// The image with this OCI configuration. If a layer is not stored yet, `export` is called on a thread
    /// that may block, for what `docker save` writes.
    pub(crate) async fn borrow<R: Read>(
        &self,
        name: &ImageName,
        config: &Value,
        export: impl FnOnce() -> Result<R> + Send + 'static,
    ) -> Result<(Image, Hold)> {
        let count = config["rootfs"]["diff_ids"].as_array().map_or(0, Vec::len);
        let contents = oci::contents(config.to_string().as_bytes(), count)?;
        let disk = self.disk.clone();
        let (contents, hold) = blocking(move || {
            let hold = disk.hold()?;
            let missing = || contents.layers.iter().rfind(|layer| !disk.has_layer(layer));
            // Of those who start together, one copies and the rest wait.
            let _claim = missing().map(|layer| hold.claim(layer)).transpose()?;
            if missing().is_some() {
                store_layers(&hold, export()?, &contents.layers)?;
            }
            Ok((hold.shown(contents)?.0, hold))
        })
        .await?;
        Ok((self.image(name.to_string(), contents), hold))
    }
}

/// Unpacks the layers as they pass. The list that says which is which may come last, so each is known by
/// its digest.
fn store_layers(hold: &Hold, export: impl Read, wanted: &[Digest]) -> Result<()> {
    let mut archive = tar::Archive::new(export);
    for entry in archive.entries()? {
        let entry = entry?;
        let path = entry.path()?.into_owned();
        if !entry.header().entry_type().is_file() || !may_be_new_layer(hold, &path) {
            continue;
        }
        let mut entry = BufReader::new(entry);
        if entry.fill_buf()?.starts_with(b"{") {
            continue;
        }
        let scratch = hold.scratch()?;
        let (layer, bytes) = unpack(entry, &scratch.root()).context("cannot unpack a layer")?;
        if wanted.contains(&layer) && !hold.disk.has_layer(&layer) {
            hold.keep(scratch, &layer, bytes)?;
        }
    }
    Ok(())
}

/// Older engines write `ID/layer.tar`, and newer ones an OCI layout, whose documents lie among its layers.
fn may_be_new_layer(hold: &Hold, path: &Path) -> bool {
    match path.strip_prefix("blobs/sha256") {
        Ok(hex) => {
            Digest::try_from(format!("sha256:{}", hex.display())).is_ok_and(|it| !hold.disk.has_layer(&it))
        }
        Err(_) => path.ends_with("layer.tar"),
    }
}
