//! Making and removing names.
//!
//! A directory is in the store for as long as anything is below it, so only an empty one needs a marker.
//! Where directories are real, each has one.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use sandmount_spec::{MetadataMode, SandboxPath};
use sandmount_store::Version;

use crate::content::Data;
use crate::engine::State;
use crate::key::{self, Key, SIDECAR};
use crate::sidecar::Sidecar;
use crate::spool::Draft;
use crate::tree::{Basis, Body, Dir, Edit, File, Meta, Open};
use crate::types::local_errno;
use crate::view::Listed;
use crate::{Attr, Errno, Fs, Ino, Kind, Owner, Result};

/// How many nodes there may be of a kind that is only ever in memory.
const MAX_UNSTORED: usize = 50_000;

#[derive(Clone, Copy, Debug)]
pub enum New<'a> {
    /// It is open for writing, and must be released.
    File,
    Directory,
    Symlink(&'a OsStr),
    /// This and a socket last as long as the mount. The store never hears of them.
    Fifo,
    Socket,
}

impl New<'_> {
    fn kind(self) -> Kind {
        match self {
            Self::File => Kind::File,
            Self::Directory => Kind::Directory,
            Self::Symlink(_) => Kind::Symlink,
            Self::Fifo => Kind::Fifo,
            Self::Socket => Kind::Socket,
        }
    }
}

/// What the store has of a node, taken down before the node is moved or removed.
pub(super) struct Footprint {
    pub(super) key: Key,
    kind: Kind,
    /// Of a file's object or a directory's marker.
    pub(super) version: Option<Version>,
    sidecar: Option<Arc<Sidecar>>,
}

impl Fs {
    pub async fn create(
        self: &Arc<Self>,
        dir: Ino,
        name: &OsStr,
        new: New<'_>,
        mode: u16,
        owner: Owner,
    ) -> Result<Attr> {
        const SET_GID: u16 = 0o2000;

        let name = key::new_name(name)?;
        let make = |state: &mut State| {
            let parent = state.tree.node(dir)?.meta;
            self.check_new(state, dir, name, new.kind())?;
            let body = self.new_body(state, new)?;
            if state.is_never_stored(body.kind()) && state.tree.count(body.kind()) >= MAX_UNSTORED {
                return Err(Errno::NOSPC);
            }
            let mut meta = Meta::new(mode & 0o7777, owner, SystemTime::now());
            meta.keep_mtime = state.metadata == MetadataMode::Full;
            if parent.mode & SET_GID != 0 {
                meta.owner.gid = parent.owner.gid;
                meta.mode |= if matches!(new, New::Directory) { SET_GID } else { 0 };
            }
            if let New::Symlink(_) = new {
                (meta.mode, meta.keep_mtime) = (body.default_mode(), true);
            }
            let ino = state.tree.add(dir, name.into(), body, meta);
            match new {
                New::File => _ = state.writing.insert(ino),
                New::Directory | New::Symlink(_) => {
                    state.make_in_store(ino)?;
                    state.record(ino);
                    state.gained(ino)?;
                }
                New::Fifo | New::Socket => {}
            }
            state.touch(dir);
            state.reference(ino)
        };
        match new {
            New::Symlink(target) if self.state.lock().has_real_symlinks() => {
                let _shut = self.symlink_in_store(dir, name, target).await?;
                self.change_now(make)
            }
            New::File => self.begin_change(make).await,
            _ => self.change(make).await,
        }
    }

    /// Does the slowest part of making the next file. Whoever has just made one tends to make more, and
    /// this can be done while they are busy with the answer.
    pub fn expect_new_file(&self) {
        self.spool.make_spare();
    }

    /// Gives a file one more name. Only a staged mount can, and EPERM is how Linux says that a filesystem
    /// has no hard links: programs then copy or rename.
    pub async fn link(self: &Arc<Self>, ino: Ino, dir: Ino, name: &OsStr) -> Result<Attr> {
        const MAX_LINKS: u32 = 1000;

        let name = key::new_name(name)?;
        self.change(|state| {
            if !state.is_staging || state.tree.dir(ino).is_ok() {
                return Err(Errno::PERM);
            }
            state.tree.key(ino)?;
            self.check_new(state, dir, name, state.tree.node(ino)?.body.kind())?;
            if state.tree.attr(ino)?.links >= MAX_LINKS {
                return Err(Errno::MLINK);
            }
            state.remember(ino);
            state.tree.link(ino, dir, name.into());
            state.tree.node_mut(ino)?.meta.ctime = SystemTime::now();
            state.restage(ino);
            state.touch(dir);
            state.reference(ino)
        })
        .await
    }

    /// Returns the path that a new node would have, if it may be made.
    pub(super) fn check_new(&self, state: &State, dir: Ino, name: &str, kind: Kind) -> Result<Key> {
        if state.tree.dir(dir)?.children().contains_key(name) {
            return Err(Errno::EXIST);
        }
        let path = key::join(&state.tree.key(dir)?, name);
        self.check_path(&path, kind).map(|()| path)
    }

    fn new_body(&self, state: &mut State, new: New) -> Result<Body> {
        Ok(match new {
            New::File => {
                let draft = Some(Draft::new(&self.spool).map_err(local_errno)?);
                let open = Open { handles: 1, writers: 1, draft, edit: Edit::Written, ..Open::default() };
                Body::File(File { open: Some(Box::new(open)), ..File::default() })
            }
            New::Directory => {
                let mut dir = Dir::default();
                (dir.sidecar, dir.listed) = (Some(Arc::default()), Listed::empty(&mut state.outbox.recent));
                Body::Dir(Box::new(dir))
            }
            New::Symlink(target) if target.is_empty() => return Err(Errno::NOENT),
            New::Symlink(target) if target.len() > SandboxPath::MAX_LEN => return Err(Errno::NAMETOOLONG),
            New::Symlink(target) => Body::Symlink(target.into()),
            New::Fifo => Body::Fifo,
            New::Socket => Body::Socket,
        })
    }

    /// Whether a node may be given this path. A directory's must leave room for its `.sandmount` object.
    pub(super) fn check_path(&self, path: &str, kind: Kind) -> Result<()> {
        let longest = if kind == Kind::Directory { path.len() + 1 + SIDECAR.len() } else { path.len() };
        let is_beyond_review = self.options.staging.is_some()
            && self.options.path.as_os_str().len() + 1 + path.len() > SandboxPath::MAX_LEN;
        if longest > self.max_key_len || is_beyond_review {
            return Err(Errno::NAMETOOLONG);
        }
        let hide = &self.options.hide;
        let gets_round = match kind {
            // On the host, the hidden path would lead to a file that the workload can write.
            Kind::Symlink => hide.reaches_into(path),
            // A store that ignores case would list the hidden names under this one.
            Kind::Directory => hide.is_disguise(path),
            _ => false,
        };
        if hide.matches(path) || gets_round { Err(Errno::ACCESS) } else { Ok(()) }
    }

    pub async fn unlink(self: &Arc<Self>, dir: Ino, name: &OsStr) -> Result<()> {
        let remove = |state: &mut State| match state.choose(dir, name)? {
            ino if state.tree.dir(ino).is_ok() => Err(Errno::ISDIR),
            ino => state.remove(dir, ino),
        };
        let ino = self.state.lock().child(dir, name)?;
        match self.remove_symlink_in_store(ino).await? {
            Some(_shut) => self.change_now(remove),
            None => self.removal(remove).await,
        }
    }

    pub async fn remove_dir(self: &Arc<Self>, dir: Ino, name: &OsStr) -> Result<()> {
        self.check_writable()?;
        let ino = self.state.lock().child(dir, name)?;
        self.refresh_to_remove(ino).await?;
        self.removal(|state| {
            let ino = state.child(dir, name)?;
            state.check_empty(ino)?;
            state.remove(dir, ino)
        })
        .await
    }

    pub(super) async fn refresh_to_remove(&self, dir: Ino) -> Result<()> {
        self.refresh_dir(dir)
            .await
            .map_err(|errno| if errno == Errno::OVERFLOW { Errno::NOTEMPTY } else { errno })
    }
}

impl State {
    /// The node that the caller has looked up, however long ago: it is the version that they have seen.
    pub(super) fn child(&self, dir: Ino, name: &OsStr) -> Result<Ino> {
        key::existing_name(name)?.and_then(|name| self.tree.child(dir, name)).ok_or(Errno::NOENT)
    }

    /// As [`Self::child`], for an operation on this very name of a file that may have several.
    pub(super) fn choose(&mut self, dir: Ino, name: &OsStr) -> Result<Ino> {
        name.to_str().into_iter().for_each(|name| self.tree.prefer(dir, name));
        self.child(dir, name)
    }

    pub(super) fn check_empty(&self, dir: Ino) -> Result<()> {
        let dir = self.tree.dir(dir)?;
        if dir.children().is_empty() && dir.listed.is_complete() && !dir.listed.conceals() {
            Ok(())
        } else {
            Err(Errno::NOTEMPTY)
        }
    }

    fn remove(&mut self, dir: Ino, ino: Ino) -> Result<()> {
        if self.is_staging {
            self.stage_removal(ino)?;
        } else {
            let footprint = self.footprint(ino)?;
            self.detach(ino)?;
            self.keep_in_store(dir)?;
            self.erase(footprint, false);
        }
        self.touch(dir);
        Ok(())
    }

    pub(crate) fn detach(&mut self, ino: Ino) -> Result<()> {
        let is_last_name = !self.tree.has_links(ino);
        let node = self.tree.node_mut(ino)?;
        node.meta.ctime = SystemTime::now();
        if let Body::File(file) = &mut node.body
            && file.open.is_some()
            && is_last_name
        {
            if let Some((content, kept)) = file.content.as_mut().zip(file.kept.take()) {
                content.data = Data::Spooled(kept);
            }
            self.orphans.insert(ino);
        }
        self.tree.unlink(ino);
        Ok(())
    }

    pub(super) fn footprint(&self, ino: Ino) -> Result<Footprint> {
        let (key, body) = (self.tree.key(ino)?, &self.tree.node(ino)?.body);
        let (version, sidecar) = match body {
            Body::File(file) => (file.content.as_ref().and_then(|content| content.version_at(&key)), None),
            Body::Dir(dir) if self.nature.directories => (Some(Version::directory()), dir.sidecar.clone()),
            Body::Dir(dir) => (dir.marker.clone(), dir.sidecar.clone()),
            _ => (None, None),
        };
        Ok(Footprint { key, kind: body.kind(), version, sidecar })
    }

    /// Takes a node out of the store. If it `has_moved`, so has any write that it had pending.
    pub(super) fn erase(&mut self, footprint: Footprint, has_moved: bool) {
        self.note(&footprint.key, None, None);
        self.erase_objects(footprint, has_moved);
    }

    /// As [`Self::erase`], but for its entry in its parent.
    pub(super) fn erase_objects(&mut self, footprint: Footprint, has_moved: bool) {
        let Footprint { key, kind, version, sidecar } = footprint;
        match kind {
            Kind::File if has_moved => self.outbox.vacate(key, version),
            Kind::File => self.outbox.delete(key, version),
            Kind::Directory => {
                // Entries that others have left behind would keep the directory in the store.
                let pending =
                    self.outbox.notes(&key).into_iter().flatten().filter(|(_, entry)| entry.is_some());
                let stored = sidecar.iter().flat_map(|sidecar| sidecar.entries.keys());
                for name in stored.chain(pending.map(|(name, _)| name)).cloned().collect::<Vec<_>>() {
                    self.outbox.note(&key, &name, None, None, true);
                }
                self.outbox.vacate(key, version);
            }
            Kind::Symlink | Kind::Fifo | Kind::Socket => {}
        }
    }

    fn is_never_stored(&self, kind: Kind) -> bool {
        matches!(kind, Kind::Fifo | Kind::Socket) || (kind == Kind::Symlink && self.records_nothing())
    }

    /// Whether the store has a node, or will.
    fn is_lasting(&self, ino: Ino) -> bool {
        self.tree.node(ino).is_ok_and(|node| match &node.body {
            Body::File(file) => file.content.is_some(),
            Body::Dir(_) => true,
            Body::Symlink(_) => node.meta.basis != Basis::Local,
            Body::Fifo | Body::Socket => false,
        })
    }

    /// A directory is new at its key.
    pub(super) fn make_in_store(&mut self, ino: Ino) -> Result<()> {
        if self.nature.directories && !self.is_staging && self.tree.dir(ino).is_ok() {
            // What goes into it may make it before this does, so it is never known to be absent.
            self.outbox.add_marker(self.tree.key(ino)?, Some(Version::directory()));
        }
        self.keep_in_store(ino)
    }

    /// Gives a directory a marker if nothing else would show that it exists.
    pub(super) fn keep_in_store(&mut self, ino: Ino) -> Result<()> {
        if let Ok(dir) = self.tree.dir(ino)
            && ino != Ino::ROOT
            && !(self.nature.directories || self.is_staging)
            && !dir.children().values().any(|&child| self.is_lasting(child))
        {
            let key = self.tree.key(ino)?;
            if dir.marker.is_none() || self.outbox.get(&key).is_some() {
                self.outbox.add_marker(key, dir.marker.clone());
            }
        }
        Ok(())
    }

    /// A node is on its way to the store, so its directory needs no marker.
    pub(super) fn gained(&mut self, ino: Ino) -> Result<()> {
        if self.is_lasting(ino) && !self.is_staging {
            self.outbox.spare_marker(key::split(&self.tree.key(ino)?).0);
        }
        Ok(())
    }
}
