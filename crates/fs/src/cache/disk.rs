//! Blocks on disk, shared by every process that uses the folder, under one size limit.
//!
//! A block is a file that ends with its checksum, so a half-written one is merely missing and readers
//! need no lock. Writing is done behind the reader's back, at the lowest priority, and is skipped when
//! it falls behind: the cache must never cost more than it saves. An object that comes faster than it can
//! be written is given up altogether, as it is quicker to fetch again.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, IoSlice, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use hashlink::{LinkedHashMap, LinkedHashSet};
use parking_lot::{Condvar, Mutex};

use super::{BLOCK, BlockId, ObjectId};

/// A later format gets a folder of its own.
const FORMAT_DIR: &str = "blocks-1";
/// Holds the total that the blocks are charged. Writers lock it.
const USAGE_FILE: &str = "usage";
/// What the smallest block is charged, which bounds the number of files.
const MIN_CHARGE: u64 = 32 << 10;
const CHECKSUM_LEN: usize = 4;
const MAX_QUEUED: u64 = 32 << 20;
const MAX_BATCH: usize = 32;
const MAX_GIVEN_UP: usize = 16;
/// The cache leaves this much of the disk to spools and everyone else.
const DISK_RESERVE: u64 = 256 << 20;
/// A hit renews a block's age only if it is older than this.
const AGE_STEP: Duration = Duration::from_secs(60);

pub struct Cache {
    dir: PathBuf,
    limit: u64,
    queue: Mutex<Queue>,
    queued: Condvar,
}

#[derive(Default)]
struct Queue {
    blocks: LinkedHashMap<BlockId, Bytes>,
    bytes: u64,
    has_writer: bool,
    given_up: LinkedHashSet<ObjectId>,
}

impl Queue {
    fn give_up(&mut self, object: ObjectId) {
        self.blocks.retain(|id, _| id.0 != object);
        self.bytes = self.blocks.values().map(|bytes| bytes.len() as u64).sum();
        self.given_up.insert(object);
        if self.given_up.len() > MAX_GIVEN_UP {
            self.given_up.pop_front();
        }
    }
}

impl Cache {
    /// It does no I/O, and `dir` need not exist. The limit is in bytes.
    pub fn new(dir: PathBuf, limit: u64) -> Arc<Self> {
        Arc::new(Self { dir: dir.join(FORMAT_DIR), limit, queue: Mutex::default(), queued: Condvar::new() })
    }

    pub(super) fn load(&self, id: BlockId, len: usize) -> Option<Bytes> {
        if let Some(bytes) = self.queue.lock().blocks.get(&id) {
            return Some(bytes.clone());
        }
        let file = File::open(self.path(id)).ok()?;
        let mut bytes = vec![0; len + CHECKSUM_LEN];
        file.read_exact_at(&mut bytes, 0).ok()?;
        if bytes.split_off(len) != crc32fast::hash(&bytes).to_le_bytes() {
            return None;
        }
        if file.metadata().ok()?.modified().ok()?.elapsed().is_ok_and(|age| age > AGE_STEP) {
            let _ = file.set_modified(SystemTime::now());
        }
        Some(bytes.into())
    }

    pub(super) fn offer(self: &Arc<Self>, id: BlockId, bytes: Bytes) {
        let mut queue = self.queue.lock();
        let len = bytes.len() as u64;
        if charge(len) > self.limit || queue.blocks.contains_key(&id) || queue.given_up.contains(&id.0) {
            return;
        }
        if queue.bytes + len > MAX_QUEUED {
            if id.1 >= MAX_QUEUED / BLOCK {
                queue.give_up(id.0);
            }
            return;
        }
        queue.bytes += len;
        queue.blocks.insert(id, bytes);
        if !queue.has_writer {
            let cache = self.clone();
            queue.has_writer =
                thread::Builder::new().name("cache".into()).spawn(move || cache.write_behind()).is_ok();
        } else if queue.bytes > MAX_QUEUED / 8 {
            self.queued.notify_one();
        }
    }

    /// Writes what is queued now, on this thread.
    pub(crate) fn write_queued(&self) {
        let batches = self.queue.lock().blocks.len().div_ceil(MAX_BATCH);
        for _ in 0..batches {
            if self.write_batch().is_err() {
                return;
            }
        }
    }

    fn write_behind(&self) {
        const GATHER: Duration = Duration::from_millis(50);
        const LOWEST_PRIORITY: i32 = 19;
        const REST_FACTOR: u32 = 4;
        const MAX_REST: Duration = Duration::from_secs(1);

        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), LOWEST_PRIORITY);
        loop {
            let mut queue = self.queue.lock();
            if queue.blocks.len() < MAX_BATCH {
                self.queued.wait_for(&mut queue, GATHER);
            }
            if queue.blocks.is_empty() {
                queue.has_writer = false;
                return;
            }
            drop(queue);
            let began = Instant::now();
            let _ = self.write_batch();
            // Priority does not cover what the writes cost in memory and at the disk.
            thread::sleep((began.elapsed() * REST_FACTOR).min(MAX_REST));
        }
    }

    /// Takes the oldest blocks off the queue, whether or not they can be written.
    fn write_batch(&self) -> io::Result<()> {
        let usage = self.lock_usage();
        let batch: Vec<_> =
            self.queue.lock().blocks.iter().take(MAX_BATCH).map(|(id, bytes)| (*id, bytes.clone())).collect();
        let result = usage.and_then(|usage| {
            let result = self.write_blocks(&usage, &batch);
            // A child that was forked meanwhile shares the lock, so closing the file might not end it.
            usage.unlock().and(result)
        });
        let mut queue = self.queue.lock();
        for (id, _) in batch {
            queue.bytes -= queue.blocks.remove(&id).map_or(0, |bytes| bytes.len() as u64);
        }
        result
    }

    fn lock_usage(&self) -> io::Result<File> {
        const PAUSE: Duration = Duration::from_millis(2);
        const PAUSES: u32 = 500;

        let open = || {
            OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(self.dir.join(USAGE_FILE))
        };
        let usage = open().or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir).and_then(|()| open())
        })?;
        // The holder may be stopped, so we do not wait for good.
        for _ in 0..PAUSES {
            match usage.try_lock() {
                Err(TryLockError::WouldBlock) => thread::sleep(PAUSE),
                result => return result.map(|()| usage).map_err(Into::into),
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    fn write_blocks(&self, usage: &File, mut batch: &[(BlockId, Bytes)]) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(usage)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < DISK_RESERVE {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let cost = |batch: &[(BlockId, Bytes)]| {
            batch.iter().map(|(_, bytes)| charge(bytes.len() as u64)).sum::<u64>()
        };
        while cost(batch) > self.limit {
            batch = &batch[1..];
        }
        let mut used = [0; 8];
        let used = usage.read_exact_at(&mut used, 0).ok().map(|()| u64::from_le_bytes(used));
        let used = match used.filter(|used| used.saturating_add(cost(batch)) <= self.limit) {
            Some(used) => used,
            None => self.evict_to((self.limit - cost(batch)).min(self.limit / 5 * 4))?,
        };
        // Charged first, so that a crash can only leave the total too high. The next eviction corrects it.
        usage.write_all_at(&(used + cost(batch)).to_le_bytes(), 0)?;
        for (id, bytes) in batch {
            // Two writers of one block write the same bytes, and a short write fails its checksum.
            let checksum = crc32fast::hash(bytes).to_le_bytes();
            let mut file =
                OpenOptions::new().write(true).create(true).truncate(false).open(self.path(*id))?;
            let _ = file.write_vectored(&[IoSlice::new(bytes), IoSlice::new(&checksum)])?;
        }
        Ok(())
    }

    /// Deletes the blocks that were used longest ago, and returns the total that is left.
    fn evict_to(&self, target: u64) -> io::Result<u64> {
        let files = fs::read_dir(&self.dir)?.flatten().filter(|file| file.file_name() != USAGE_FILE);
        let mut blocks: Vec<_> = files
            .filter_map(|file| {
                let metadata = file.metadata().ok()?;
                Some((
                    metadata.modified().ok()?,
                    charge(metadata.len().saturating_sub(CHECKSUM_LEN as u64)),
                    file.file_name(),
                ))
            })
            .collect();
        blocks.sort_unstable();
        let mut used: u64 = blocks.iter().map(|(_, charge, _)| charge).sum();
        for (_, charge, name) in blocks {
            if used <= target {
                break;
            }
            crate::journal::unless_missing(fs::remove_file(self.dir.join(name)))?;
            used -= charge;
        }
        Ok(used)
    }

    fn path(&self, BlockId(object, index): BlockId) -> PathBuf {
        self.dir.join(format!("{:032x}-{index}", object.0))
    }
}

fn charge(len: u64) -> u64 {
    const PAGE: u64 = 4096;
    (len + CHECKSUM_LEN as u64).next_multiple_of(PAGE).max(MIN_CHARGE)
}
