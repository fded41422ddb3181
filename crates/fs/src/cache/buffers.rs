//! Memory for whole blocks, used again. Fresh memory costs a page fault for every 4 KiB, which is more
//! than the copy into it does.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::BLOCK;

/// As many as may be fetched ahead, since they come and go in bursts.
const MAX_SPARE: usize = 64;

type Spare = Mutex<Vec<Vec<u8>>>;

/// The spare ones are freed along with the last that is in use.
#[derive(Default)]
pub(super) struct Buffers(Mutex<Weak<Spare>>);

pub(super) struct Buffer {
    bytes: Vec<u8>,
    home: Option<Arc<Spare>>,
}

impl Buffers {
    /// An empty buffer with room for `len` bytes.
    pub(super) fn take(&self, len: usize) -> Buffer {
        let home = (len as u64 == BLOCK).then(|| {
            let mut known = self.0.lock();
            let home = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&home);
            home
        });
        let spare = home.as_ref().and_then(|home| home.lock().pop());
        Buffer { bytes: spare.unwrap_or_else(|| Vec::with_capacity(len)), home }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(mut spare) =
            self.home.as_ref().map(|home| home.lock()).filter(|spare| spare.len() < MAX_SPARE)
        {
            self.bytes.clear();
            spare.push(std::mem::take(&mut self.bytes));
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
