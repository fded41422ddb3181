//! File calls. They run as the sandbox's user, in its tree, so they meet the same rules as its commands.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    AtFlags, CWD, OFlags, PROC_SUPER_MAGIC, Timespec, Timestamps, UTIME_OMIT, fstatfs, utimensat,
};
use rustix::io::Errno;
use sandmount_linux::{descriptors, mount};
use sandmount_spec::{Error, FileInfo, Result};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use super::{Agent, blocking, mount_point, trees};
use crate::protocol::{Attributes, BYTES, FileCall, FileReply, WriteMode};
use crate::{CHUNK_LEN, Channel, Frame, gone};

/// With an `owner`, what it makes is that user's, and no permission bit stops it.
pub(super) async fn answer(
    agent: Arc<Agent>,
    owner: Option<String>,
    path: PathBuf,
    call: FileCall,
    channel: Channel,
) -> Result<()> {
    let channel = Arc::new(Mutex::new(channel));
    let shared = channel.clone();
    let result = blocking(move || {
        let mut caller = Caller { channel: &mut shared.blocking_lock(), runtime: Handle::current() };
        let path = agent.settings.workdir.join(path);
        match (&call, owner) {
            (FileCall::MountPoint { .. }, _) => perform(&agent, &path, call, &mut caller),
            (_, Some(owner)) => agent.as_owner(&owner, || perform(&agent, &path, call, &mut caller)),
            (_, None) => agent.as_default_user(|| perform(&agent, &path, call, &mut caller)),
        }
    });
    let result = result.await.map(|()| FileReply::Done);
    channel.lock().await.writer.send(&result).await
}

/// The channel, for a thread that blocks.
struct Caller<'a> {
    channel: &'a mut Channel,
    runtime: Handle,
}

impl Caller<'_> {
    fn send_entries(&mut self, entries: Vec<FileInfo>) -> Result<()> {
        self.runtime.block_on(self.channel.writer.send(&Result::<_>::Ok(FileReply::Entries(entries))))
    }

    fn send_contents(&mut self, mut contents: impl Read) -> Result<()> {
        let mut buffer = vec![0; 4 * CHUNK_LEN];
        loop {
            match contents.read(&mut buffer)? {
                0 => return Ok(()),
                length => self.runtime.block_on(self.channel.writer.send_data(BYTES, &buffer[..length]))?,
            }
        }
    }

    fn receive_contents(&mut self, mut file: File) -> Result<()> {
        while let Frame::Data(_, bytes) =
            self.runtime.block_on(self.channel.reader.next::<()>())?.ok_or_else(gone)?
        {
            file.write_all(&bytes)?;
        }
        Ok(descriptors::close(file)?)
    }
}

fn perform(agent: &Agent, path: &Path, call: FileCall, caller: &mut Caller<'_>) -> Result<()> {
    match call {
        FileCall::Stat { follow } => {
            let metadata = if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }?;
            caller.send_entries(vec![describe(path, &metadata)])
        }
        FileCall::List => list(path, caller),
        FileCall::Read { offset, length } => {
            let mut file = open_regular(path, File::options().read(true))?;
            if offset > 0 {
                file.seek(SeekFrom::Start(offset))?;
            }
            caller.send_contents(file.take(length.unwrap_or(u64::MAX)))
        }
        FileCall::Write { how, attributes } => write(path, how, attributes, caller),
        FileCall::Mkdir => Ok(fs::create_dir_all(path)?),
        FileCall::SetAttributes(attributes) => Ok(set_attributes(path, attributes)?),
        FileCall::Symlink { target } => Ok(replace_with_link(path, &target)?),
        FileCall::Delete { recursive } => trees::delete(path, recursive),
        FileCall::Copy { to } => trees::copy(path, &agent.settings.workdir.join(to), false),
        FileCall::Move { to } => trees::rename(path, &agent.settings.workdir.join(to)),
        FileCall::MountPoint { is_dir, must_be_empty } => mount_point::prepare(path, is_dir, must_be_empty),
    }
}

pub(super) fn describe(path: &Path, metadata: &Metadata) -> FileInfo {
    let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
    FileInfo::new(path.file_name().unwrap_or(path.as_os_str()).to_owned(), metadata, target)
}

fn list(path: &Path, caller: &mut Caller<'_>) -> Result<()> {
    const BATCH: usize = 256;
    let mut batch = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            // It was deleted while we listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            metadata => batch.push(describe(&entry.path(), &metadata?)),
        }
        if batch.len() == BATCH {
            caller.send_entries(std::mem::take(&mut batch))?;
        }
    }
    caller.send_entries(batch)
}

/// Refuses pipes and devices, which may never end, and the agent's own memory.
pub(super) fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> Result<File> {
    let irregular = || Error::invalid("it is not a regular file");
    let file = match options.custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32).open(path) {
        // A socket, a pipe that nobody reads, or a device that is not there.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => return Err(irregular()),
        opened => opened?,
    };
    let metadata = file.metadata()?;
    if metadata.is_dir() {
        return Err(io::Error::from(Errno::ISDIR).into());
    }
    let is_memory = || {
        fstatfs(&file).is_ok_and(|filesystem| filesystem.f_type == PROC_SUPER_MAGIC)
            && fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))
                .map_or(true, |real| real.ends_with("mem"))
    };
    if !metadata.is_file() || (metadata.len() == 0 && is_memory()) {
        return Err(irregular());
    }
    Ok(file)
}

pub(super) fn mount_of(path: &Path, flags: OFlags) -> io::Result<u64> {
    mount::id_of(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC | flags, 0.into())?)
}

pub(super) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn write(path: &Path, how: WriteMode, attributes: Attributes, caller: &mut Caller<'_>) -> Result<()> {
    create_parent(path)?;
    let mut options = File::options();
    options.write(true).create(true).append(how == WriteMode::Append).truncate(how != WriteMode::Append);
    let Some(Draft { draft, path, mode }) = (how == WriteMode::Replace).then(|| draft_for(path)).flatten()
    else {
        caller.receive_contents(open_regular(path, &mut options)?)?;
        return Ok(set_attributes(path, attributes)?);
    };
    let written = caller.receive_contents(options.create_new(true).open(&draft)?).and_then(|()| {
        set_attributes(&draft, Attributes { mode: attributes.mode.or(mode), ..attributes })?;
        Ok(fs::rename(&draft, path)?)
    });
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written
}

struct Draft {
    draft: PathBuf,
    path: PathBuf,
    mode: Option<u32>,
}

/// A name to write under first, unless what is at `path` cannot be renamed over, as a mounted file cannot.
fn draft_for(path: &Path) -> Option<Draft> {
    let (path, mode) = match fs::canonicalize(path) {
        Ok(real) => {
            let metadata = fs::metadata(&real).ok().filter(Metadata::is_file)?;
            (mount_of(&real, OFlags::empty()).ok()? == mount_of(real.parent()?, OFlags::empty()).ok()?)
                .then_some((real, Some(metadata.mode())))?
        }
        Err(_) => (path.to_owned(), None),
    };
    // The extension stays, because a store takes the content type from it.
    let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
    let extension = path.extension().filter(|extension| extension.len() < 32).unwrap_or_default();
    let draft = path.with_file_name(format!(".sandmount-{unique:016x}")).with_extension(extension);
    Some(Draft { draft, path, mode })
}

pub(super) fn set_attributes(path: &Path, attributes: Attributes) -> io::Result<()> {
    if let Some(mode) = attributes.mode {
        fs::set_permissions(path, Permissions::from_mode(mode & 0o1777))?;
    }
    if let Some(ms) = attributes.modified_ms {
        let last_modification =
            Timespec { tv_sec: ms.div_euclid(1000), tv_nsec: ms.rem_euclid(1000) * 1_000_000 };
        let times =
            Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
        utimensat(CWD, path, &times, AtFlags::empty())?;
    }
    Ok(())
}

pub(super) fn replace_with_link(path: &Path, target: &Path) -> io::Result<()> {
    create_parent(path)?;
    match symlink(target, path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_file(path)?;
            symlink(target, path)
        }
        result => result,
    }
}
