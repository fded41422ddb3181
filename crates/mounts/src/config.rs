//! What a mount server needs to know about its machine and its sandbox.

use std::path::PathBuf;

use sandmount_fs::Owner;

#[derive(Clone, Debug)]
pub struct Config {
    /// This sandbox's journals and spools. It need not exist.
    pub state_dir: PathBuf,
    /// Shared by all sandboxes and processes. It need not exist.
    pub cache_dir: PathBuf,
    /// In bytes, for the whole cache.
    pub cache_limit: u64,
    /// In bytes, for each mount. A file must fit in it to be written.
    pub spool_limit: u64,
    pub ids: Ids,
    /// The workload is on another kernel, whose requests this one passes on.
    pub is_relayed: bool,
}

impl Config {
    pub const DEFAULT_CACHE_LIMIT: u64 = 10 << 30;
    pub const DEFAULT_SPOOL_LIMIT: u64 = 64 << 30;
}

/// Files belong to `uid` and `gid`, as the sandbox counts ids, unless they have another owner on record.
#[derive(Clone, Copy, Debug)]
pub struct Ids {
    pub uid: u32,
    pub gid: u32,
    pub map: IdMap,
}

/// How the sandbox's ids appear in FUSE, which speaks the mounter's.
#[derive(Clone, Copy, Debug)]
pub enum IdMap {
    /// The sandbox has one identity, which is 0 in FUSE.
    Single,
    /// The sandbox's id N is `base + N` in FUSE, for N below `count`.
    Shifted { base: u32, count: u32 },
}

impl Ids {
    pub(crate) fn default_owner(&self) -> Owner {
        Owner { uid: self.uid, gid: self.gid }
    }

    /// An id that the sandbox does not have is shown as the default one.
    pub(crate) fn to_fuse(self, owner: Owner) -> Owner {
        let IdMap::Shifted { base, count } = self.map else { return Owner { uid: 0, gid: 0 } };
        let shift = |id: u32, default| base.saturating_add(if id < count { id } else { default });
        Owner { uid: shift(owner.uid, self.uid), gid: shift(owner.gid, self.gid) }
    }

    pub(crate) fn sandbox_uid(&self, uid: u32) -> u32 {
        self.unshift(uid).unwrap_or(self.uid)
    }

    pub(crate) fn sandbox_gid(&self, gid: u32) -> u32 {
        self.unshift(gid).unwrap_or(self.gid)
    }

    fn unshift(&self, id: u32) -> Option<u32> {
        let IdMap::Shifted { base, count } = self.map else { return None };
        id.checked_sub(base).filter(|&id| id < count)
    }
}
