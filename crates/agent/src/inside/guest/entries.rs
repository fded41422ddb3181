//! Files in full: with their owners' names, where their links lead, and their extended attributes.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Errno;
use sandmount_spec::{Context, Error, Result};
use tokio::sync::mpsc;
use walkdir::WalkDir;

use crate::Channel;
use crate::guest::Entry;
use crate::inside::blocking;
use crate::inside::files::describe;
use crate::inside::users::Names;

const NAMESPACE: &str = "user.";
/// Of a file's attributes, this many bytes of names and as many of values are looked at.
const MAX_NOTES_LEN: usize = 8 << 10;

pub(super) async fn inspect(path: PathBuf, depth: usize, mut channel: Channel) -> Result<()> {
    let (sender, mut batches) = mpsc::channel(1);
    let walk = blocking(move || walk(&path, depth, &sender));
    let forward = async {
        while let Some(batch) = batches.recv().await {
            if channel.writer.send(&Result::<Vec<Entry>>::Ok(batch)).await.is_err() {
                batches.close();
            }
        }
    };
    let (walked, ()) = tokio::join!(walk, forward);
    channel.writer.send(&walked.map(|()| Vec::<Entry>::new())).await
}

fn walk(path: &Path, depth: usize, batches: &mpsc::Sender<Vec<Entry>>) -> Result<()> {
    const BATCH: usize = 128;
    let send = |batch| batches.blocking_send(batch).map_err(|_| crate::gone());
    let names = Names::load();
    if depth == 0 {
        return send(vec![entry(path, &fs::symlink_metadata(path)?, &names)]);
    }
    if !fs::metadata(path)?.is_dir() {
        return Err(io::Error::from(Errno::NOTDIR).into());
    }
    let mut batch = Vec::new();
    for found in WalkDir::new(path).min_depth(1).max_depth(depth).sort_by_file_name() {
        match found.and_then(|found| Ok(entry(found.path(), &found.metadata()?, &names))) {
            Ok(entry) => batch.push(entry),
            Err(error) if error.depth() == 0 => return Err(io::Error::from(error).into()),
            // It was deleted while we walked, or it is a folder that cannot be read.
            Err(_) => {}
        }
        if batch.len() == BATCH {
            send(std::mem::take(&mut batch))?;
        }
    }
    if batch.is_empty() { Ok(()) } else { send(batch) }
}

pub(super) fn entry(path: &Path, metadata: &Metadata, names: &Names) -> Entry {
    let target = metadata.is_symlink().then(|| fs::metadata(path).ok()).flatten();
    Entry {
        path: path.to_string_lossy().into_owned(),
        info: describe(path, metadata),
        target_kind: target.map(|target| describe(path, &target).kind),
        owner: names.user(metadata.uid()),
        group: names.group(metadata.gid()),
        notes: notes(path),
    }
}

/// A filesystem without extended attributes has none to list.
fn note_names(path: &Path) -> Vec<String> {
    let mut list = Vec::with_capacity(MAX_NOTES_LEN);
    let _ = listxattr(path, spare_capacity(&mut list));
    let names = list.split(|byte| *byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| name.strip_prefix(NAMESPACE)).map(str::to_owned).collect()
}

fn notes(path: &Path) -> BTreeMap<String, String> {
    let mut room = MAX_NOTES_LEN;
    let read = |name: String| {
        let mut value = vec![0; room.max(1)];
        let length = getxattr(path, format!("{NAMESPACE}{name}"), &mut value).ok()?;
        room = room.saturating_sub(length);
        Some((name, String::from_utf8_lossy(&value[..length]).into_owned()))
    };
    note_names(path).into_iter().filter_map(read).collect()
}

pub(super) fn annotate(path: &Path, prefix: &str, notes: &BTreeMap<String, String>) -> Result<()> {
    for old in note_names(path).iter().filter(|name| name.starts_with(prefix)) {
        removexattr(path, format!("{NAMESPACE}{old}")).map_err(io::Error::from)?;
    }
    notes.iter().try_for_each(|(name, value)| {
        setxattr(path, format!("{NAMESPACE}{prefix}{name}"), value.as_bytes(), XattrFlags::empty())
            .map_err(|errno| Error::from(io::Error::from(errno)))
            .with_context(|| format!("cannot set the extended attribute `{name:.80}`"))
    })
}
