//! Takes a host folder for the sandbox, without the parts of it that are sandmount's own.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use sandmount_linux::mount::{Attributes, Tree};

use super::root::open_in;

/// A detached copy of `source` and the mounts below it.
pub(crate) fn clone(source: &Path, attributes: Attributes) -> io::Result<Tree> {
    let tree = Tree::clone_of(open_in(CWD, source)?, true)?;
    tree.restrict(attributes)?;
    Ok(tree)
}

/// The `private` folders that lie in `source`, by their paths below it.
pub(super) fn private_parts(source: &Path, private: &[PathBuf]) -> Vec<PathBuf> {
    // A bind mount gives a folder a second path, so inodes are compared and not names.
    let inode = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let Some(wanted) = inode(source) else { return Vec::new() };
    let below = |folder: &PathBuf| {
        let ancestor = folder.ancestors().find(|ancestor| inode(ancestor) == Some(wanted))?;
        Some(source.join(folder.strip_prefix(ancestor).ok()?)).filter(|part| part.is_dir())
    };
    private.iter().filter_map(below).collect()
}

/// Covers `parts` of `source` in this mount namespace, which must be a private one.
///
/// With `pin`, each folder on the way becomes a mount point too. Those cannot be renamed, so the workload
/// cannot move a part aside and plant one of its own where sandmount will look.
pub(super) fn hide(parts: &[PathBuf], source: &Path, pin: bool) -> io::Result<()> {
    let mut parts = parts.to_vec();
    parts.sort();
    parts.dedup_by(|inner, outer| inner.starts_with(outer));
    let on_the_way = parts.iter().flat_map(|part| part.ancestors().skip(1));
    let pinned: std::collections::BTreeSet<_> =
        on_the_way.filter(|folder| pin && folder.starts_with(source) && *folder != source).collect();
    for folder in pinned {
        let folder = open_in(CWD, folder)?;
        Tree::clone_of(&folder, true)?.attach(&folder)?;
    }
    for part in &parts {
        Tree::create("tmpfs", &["mode=555"], Attributes::READ_ONLY)?.attach(open_in(CWD, part)?)?;
    }
    Ok(())
}
