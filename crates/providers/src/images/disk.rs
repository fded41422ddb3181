//! How images rest on disk. These functions block.
//!
//! ```text
//! names/HASH.json        an image: its name, settings and layers
//! layers/DIGEST/root     a layer's files, shared by every image that has it
//! layers/DIGEST/layer.json
//! tmp/                   work in progress
//! lock
//! ```
//!
//! Everything is built in `tmp`, synced, and renamed into place, so a crash leaves nothing half made.
//! Whoever adds or is about to use a layer holds the lock shared; only its sole holder deletes one.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sandmount_spec::{Context, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::digest::Digest;
use super::unpack::{OPAQUE, unpack};
use crate::stored::{self, Stored};
use crate::tree;

/// As in Docker.
pub(super) const MAX_LAYERS: usize = 127;
const ROOT: &str = "root";
const LAYER_FILE: &str = "layer.json";

/// What an image is made of.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Contents {
    pub(super) host: bool,
    /// Lowest first.
    pub(super) layers: Vec<Digest>,
    pub(super) env: Vec<(String, String)>,
    pub(super) user: Option<String>,
    pub(super) workdir: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) name: String,
    /// Of the manifest that a registry served under this name.
    pub(super) digest: Option<Digest>,
    pub(super) added: String,
    pub(super) bytes: u64,
    #[serde(flatten)]
    pub(super) contents: Contents,
}

#[derive(Serialize, Deserialize)]
struct LayerRecord {
    bytes: u64,
    /// Whether it hides every layer below it, which an overlay cannot be told.
    opaque: bool,
}

impl Stored for Record {
    const VERSION: u32 = 1;
}

impl Stored for LayerRecord {
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug)]
pub(super) struct Disk(pub(super) PathBuf);

/// While this lives, no layer is deleted.
pub struct Hold {
    pub(super) disk: Disk,
    _lock: File,
}

/// A folder in `tmp`, which goes away unless it becomes a layer.
pub(super) struct Scratch(PathBuf);

impl Scratch {
    pub(super) fn root(&self) -> PathBuf {
        self.0.join(ROOT)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What stays behind goes with the next sweep.
        let _ = tree::remove(&self.0);
    }
}

impl Disk {
    pub(super) fn hold(&self) -> Result<Hold> {
        let lock = self.open_lock()?;
        lock.lock_shared()?;
        Ok(Hold { disk: self.clone(), _lock: lock })
    }

    fn open_lock(&self) -> Result<File> {
        let open = || {
            for part in ["names", "layers", "tmp"] {
                // Layers hold setuid files.
                DirBuilder::new().recursive(true).mode(0o700).create(self.0.join(part))?;
            }
            File::create(self.0.join("lock"))
        };
        open().with_context(|| format!("cannot keep images in {}", self.0.display()))
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.0.join("names").join(Digest::of(name.as_bytes()).hex()).with_extension("json")
    }

    fn layer_dir(&self, layer: &Digest) -> PathBuf {
        self.0.join("layers").join(layer.hex())
    }

    pub(super) fn layer_root(&self, layer: &Digest) -> PathBuf {
        self.layer_dir(layer).join(ROOT)
    }

    /// The stored layer whose files are at `root`, if it is one.
    pub(super) fn layer_at(&self, root: &Path) -> Option<Digest> {
        layer_named_by(root).filter(|layer| self.has_layer(layer))
    }

    pub(super) fn has_layer(&self, layer: &Digest) -> bool {
        self.layer_dir(layer).exists()
    }

    /// Refuses layers that a newer sandmount laid out.
    pub(super) fn check_formats(&self, layers: &[Digest]) -> Result<()> {
        let check = |layer| read::<LayerRecord>(&self.layer_dir(layer).join(LAYER_FILE)).map(drop);
        layers.iter().try_for_each(check)
    }

    pub(super) fn find(&self, name: &str) -> Result<Option<Record>> {
        read(&self.record_path(name))
    }

    pub(super) fn records(&self) -> Result<Vec<Record>> {
        entries(&self.0.join("names"))?.iter().filter_map(|path| read(path).transpose()).collect()
    }

    /// Returns whether there was such an image.
    pub(super) fn forget(&self, name: &str) -> Result<bool> {
        let found = self.find(name)?.is_some();
        if found {
            tree::remove(&self.record_path(name))?;
            File::open(self.0.join("names"))?.sync_all()?;
        }
        Ok(found)
    }

    /// Deletes leftovers, and the layers that neither an image nor `in_use` has. Unless it may `wait`
    /// for those who hold the lock, it leaves that for another time.
    pub(super) fn sweep(&self, wait: bool, in_use: impl FnOnce() -> Result<Vec<PathBuf>>) -> Result<()> {
        if !self.0.exists() {
            return Ok(());
        }
        let lock = self.open_lock()?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if wait => lock.lock()?,
            Err(TryLockError::WouldBlock) => return Ok(()),
            locked => locked.map_err(io::Error::from)?,
        }
        let named = self.records()?.into_iter().flat_map(|record| record.contents.layers);
        let mut unused: HashSet<_> = entries(&self.0.join("layers"))?.into_iter().collect();
        named.for_each(|layer| _ = unused.remove(&self.layer_dir(&layer)));
        if !unused.is_empty() {
            let used = in_use()?.into_iter().filter_map(|root| self.layer_at(&root));
            used.for_each(|layer| _ = unused.remove(&self.layer_dir(&layer)));
        }
        for layer in unused {
            read::<LayerRecord>(&layer.join(LAYER_FILE))?;
            fs::rename(layer, self.temporary_path()?)?;
        }
        File::open(self.0.join("layers"))?.sync_all()?;
        entries(&self.0.join("tmp"))?.iter().try_for_each(|path| tree::remove(path))
    }

    fn temporary_path(&self) -> Result<PathBuf> {
        Ok(self.0.join("tmp").join(Digest::random()?.hex()))
    }
}

impl Hold {
    pub(super) fn scratch(&self) -> Result<Scratch> {
        let path = self.disk.temporary_path()?;
        fs::create_dir(&path)?;
        Ok(Scratch(path))
    }

    /// Waits until no other process is fetching `layer`, and keeps others waiting while the file is open.
    pub(super) fn claim(&self, layer: &Digest) -> Result<File> {
        let claim = File::create(self.disk.0.join("tmp").join(layer.hex()).with_extension("lock"))?;
        claim.lock()?;
        Ok(claim)
    }

    /// Stores the layer in `archive`, if the digest of its plain tar is `layer`.
    pub(super) fn add_archive(&self, layer: &Digest, archive: impl Read) -> Result<()> {
        let scratch = self.scratch()?;
        let (actual, bytes) = unpack(archive, &scratch.root())?;
        layer.check(&actual)?;
        self.keep(scratch, layer, bytes)
    }

    pub(super) fn add_folder(&self, folder: &Path) -> Result<Digest> {
        let (scratch, layer) = (self.scratch()?, Digest::random()?);
        let bytes = tree::copy(folder, &scratch.root())?;
        self.keep(scratch, &layer, bytes).map(|()| layer)
    }

    /// Makes the files at the scratch folder's root a layer.
    pub(super) fn keep(&self, scratch: Scratch, layer: &Digest, bytes: u64) -> Result<()> {
        let opaque = rustix::fs::getxattr(scratch.root(), OPAQUE, &mut [0_u8; 1]).is_ok();
        stored::save(&scratch.0.join(LAYER_FILE), &LayerRecord { bytes, opaque }, false)?;
        rustix::fs::syncfs(File::open(&scratch.0)?).map_err(io::Error::from)?;
        match fs::rename(&scratch.0, self.disk.layer_dir(layer)) {
            // Another process stored the same layer first.
            Err(_) if self.disk.has_layer(layer) => Ok(()),
            renamed => Ok(renamed.and_then(|()| File::open(self.disk.0.join("layers"))?.sync_all())?),
        }
    }

    /// Keeps only the layers that show anything, and counts their bytes.
    pub(super) fn shown(&self, mut contents: Contents) -> Result<(Contents, u64)> {
        let (mut layers, mut bytes) = (Vec::new(), 0);
        for layer in contents.layers.into_iter().rev() {
            // An overlay refuses the same folder twice, and the upper one shows all that the lower would.
            if layers.contains(&layer) {
                continue;
            }
            let record: LayerRecord = read(&self.disk.layer_dir(&layer).join(LAYER_FILE))?
                .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the layer {layer} is missing")))?;
            layers.insert(0, layer);
            bytes += record.bytes;
            if record.opaque {
                break;
            }
        }
        if layers.is_empty() {
            return Err(Error::invalid("the image has no files"));
        }
        contents.layers = layers;
        Ok((contents, bytes))
    }

    /// Gives `name` to stored layers, in place of any image that had it.
    pub(super) fn name(&self, name: String, digest: Option<Digest>, contents: Contents) -> Result<Record> {
        let (contents, bytes) = self.shown(contents)?;
        let added = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let record = Record { name, digest, added, bytes, contents };
        // A record in a newer format is not ours to replace. A damaged one is.
        if let Some(newer) =
            self.disk.find(&record.name).err().filter(|it| it.kind() == ErrorKind::Unsupported)
        {
            return Err(newer);
        }
        // Another process may be writing a record of the same name.
        let draft = self.disk.temporary_path()?;
        stored::save(&draft, &record, true)?;
        fs::rename(draft, self.disk.record_path(&record.name))?;
        File::open(self.disk.0.join("names"))?.sync_all()?;
        Ok(record)
    }
}

/// The inverse of [`Disk::layer_root`], wherever the images were at the time.
pub(super) fn layer_named_by(root: &Path) -> Option<Digest> {
    format!("sha256:{}", root.parent()?.file_name()?.to_str()?).try_into().ok()
}

fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn read<T: Stored>(path: &Path) -> Result<Option<T>> {
    stored::load(path).map_err(|error| match error.kind() {
        ErrorKind::Internal => error.with_hint("delete it, and add the image again"),
        _ => error,
    })
}
