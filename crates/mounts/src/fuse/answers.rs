//! The results of the filesystem's calls, as replies to the kernel.

use std::io::IoSlice;
use std::time::Duration;

use fuser::{Generation, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry, ReplyWrite};
use sandmount_fs::{Attr, Owner, Result};

use super::convert::{self, errno};
use crate::Ids;

/// An inode number is not used again while the kernel knows it.
pub(super) const GENERATION: Generation = Generation(0);

/// What it takes to put attributes in a reply.
#[derive(Clone, Copy)]
pub(super) struct Answers {
    pub(super) ids: Ids,
    pub(super) name_life: Duration,
    pub(super) attr_life: Duration,
}

impl Answers {
    pub(super) fn entry(self, reply: ReplyEntry, found: Result<(Attr, Duration)>) {
        match found {
            Ok((attr, life)) => {
                let life = life.min(self.name_life);
                reply.entry_with_ttls(&self.attr_life, &life, &convert::attr(&attr, self.ids), GENERATION)
            }
            Err(error) => reply.error(errno(error)),
        }
    }

    pub(super) fn attr(self, reply: ReplyAttr, attr: Result<Attr>) {
        match attr {
            Ok(attr) => reply.attr(&self.attr_life, &convert::attr(&attr, self.ids)),
            Err(error) => reply.error(errno(error)),
        }
    }

    pub(super) fn made(self, reply: ReplyEntry, attr: Result<Attr>) {
        self.entry(reply, attr.map(|attr| (attr, self.name_life)));
    }

    pub(super) fn owner(self, owner: fuser::Owner) -> Owner {
        Owner { uid: self.ids.sandbox_uid(owner.uid), gid: self.ids.sandbox_gid(owner.gid) }
    }
}

pub(super) fn done(reply: ReplyEmpty, result: Result<()>) {
    match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn data(reply: ReplyData, result: Result<Vec<impl AsRef<[u8]>>>) {
    match result {
        Ok(pieces) => {
            reply.data_vectored(&pieces.iter().map(|piece| IoSlice::new(piece.as_ref())).collect::<Vec<_>>())
        }
        Err(error) => reply.error(errno(error)),
    }
}

pub(super) fn written(reply: ReplyWrite, len: usize, result: Result<()>) {
    match result {
        Ok(()) => reply.written(len as u32),
        Err(error) => reply.error(errno(error)),
    }
}
