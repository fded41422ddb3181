//! Answers `Call::File` as the agent would. Contents travel by the service's own copies, in pieces.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use sandmount_agent::protocol::{Attributes, BYTES, FileCall, FileReply, WriteMode};
use sandmount_agent::{Channel, Frame, Reader, Writer, gone};
use sandmount_spec::{Error, ErrorKind, FileInfo, FileKind, Result};

use super::job::Finished;
use super::{Remote, garbled, secret};

/// The most bytes in one of the service's copies.
pub(super) const PIECE_LEN: usize = 8 << 20;

pub(super) async fn answer(remote: &Remote, path: &Path, call: FileCall, mut channel: Channel) -> Result<()> {
    let done = perform(remote, &absolute(remote, path), call, &mut channel).await;
    channel.writer.send(&done.map(|()| FileReply::Done)).await
}

/// With no slash at its end, since the scripts find a parent by the last one.
pub(super) fn absolute(remote: &Remote, path: &Path) -> PathBuf {
    Path::new(remote.workdir()).join(path).components().collect()
}

async fn perform(remote: &Remote, path: &Path, call: FileCall, channel: &mut Channel) -> Result<()> {
    let (step, more, is_repeatable): (_, Vec<OsString>, _) = match call {
        FileCall::Stat { follow } => {
            let found = as_user(remote, "stat", path, &[if follow { "-H" } else { "-P" }], true).await?;
            let (_, mut info) = entries(&found).next().ok_or_else(garbled)??;
            info.name = path.file_name().unwrap_or(path.as_os_str()).to_owned();
            return channel.writer.send(&Result::<_>::Ok(FileReply::Entries(vec![info]))).await;
        }
        FileCall::List => return list(remote, path, &mut channel.writer).await,
        FileCall::Read { offset, length } => {
            return read(remote, path, offset, length.unwrap_or(u64::MAX), &mut channel.writer).await;
        }
        FileCall::Write { how, attributes } => {
            return write(remote, path, how, attributes, &mut channel.reader).await;
        }
        FileCall::Mkdir => ("mkdir", Vec::new(), true),
        FileCall::SetAttributes(attributes) => ("set_attributes", words(attributes).into(), true),
        FileCall::Symlink { target } => ("symlink", vec![target.into()], true),
        FileCall::Delete { recursive } => {
            (if recursive { "delete_all" } else { "delete" }, Vec::new(), false)
        }
        FileCall::Copy { to } => ("copy", vec![absolute(remote, &to).into()], false),
        FileCall::Move { to } => ("move", vec![absolute(remote, &to).into()], false),
        FileCall::MountPoint { .. } => return Err(super::machine::unsupported(remote)),
    };
    as_user(remote, step, path, &more, is_repeatable).await.map(drop)
}

/// Runs a step of `files.sh`, and gives what it printed.
pub(super) async fn as_user(
    remote: &Remote,
    step: &str,
    first: impl AsRef<OsStr>,
    more: &[impl AsRef<OsStr>],
    is_repeatable: bool,
) -> Result<Vec<u8>> {
    let mut words: Vec<&OsStr> = vec!["as_user".as_ref(), step.as_ref(), first.as_ref()];
    words.extend(more.iter().map(AsRef::as_ref));
    let command = || if is_repeatable { remote.step(&words) } else { remote.step(&words).once() };
    checked(remote.finish_restored(command).await?)?.decoded()
}

/// Turns a program's complaint back into the error of the system call that failed.
fn checked(finished: Finished) -> Result<Finished> {
    if finished.code == 0 {
        return Ok(finished);
    }
    let errno_in = |line: &str| {
        let reason = line.rsplit(": ").next()?;
        let is_meant = |error: &io::Error| error.to_string().split(" (os error").next() == Some(reason);
        (1..=Errno::HWPOISON.raw_os_error()).map(io::Error::from_raw_os_error).find(is_meant)
    };
    let complaint = finished.complaint();
    Err(match finished.stderr.lines().find_map(errno_in) {
        Some(error) => error.into(),
        None if finished.code == 1 => Error::invalid(complaint),
        None => Error::new(ErrorKind::Internal, complaint),
    })
}

/// Reads what `find` printed: each entry's path below the top, and its description.
pub(super) fn entries(listing: &[u8]) -> impl Iterator<Item = Result<(&Path, FileInfo)>> {
    fn entry<'a>(line: &'a [u8], target: &[u8]) -> Option<(&'a Path, FileInfo)> {
        let mut fields = line.splitn(5, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let kind = match text()? {
            "f" => FileKind::File,
            "d" => FileKind::Directory,
            "l" => FileKind::Symlink,
            _ => FileKind::Other,
        };
        let (mode, size) = (u32::from_str_radix(text()?, 8).ok()?, text()?.parse().ok()?);
        let (seconds, fraction) = text()?.split_once('.')?;
        let modified_ms =
            seconds.parse::<i64>().ok()?.checked_mul(1000)?.checked_add(fraction.get(..3)?.parse().ok()?)?;
        let path = Path::new(OsStr::from_bytes(fields.next()?));
        let name = path.file_name().unwrap_or_default().to_owned();
        let target = (kind == FileKind::Symlink).then(|| OsStr::from_bytes(target).into());
        Some((path, FileInfo::from_parts(name, kind, size, mode & 0o7777, modified_ms, target)))
    }
    let mut words = listing.split(|&byte| byte == 0);
    std::iter::from_fn(move || Some(entry(words.next()?, words.next()?).ok_or_else(garbled)))
}

async fn list(remote: &Remote, path: &Path, to: &mut Writer) -> Result<()> {
    const BATCH: usize = 256;
    let listing = as_user(remote, "list", path, &[""; 0], true).await?;
    let mut all = entries(&listing).map(|entry| Ok(entry?.1)).collect::<Result<Vec<_>>>()?.into_iter();
    while all.len() > 0 {
        let batch = all.by_ref().take(BATCH).collect();
        to.send(&Result::<_>::Ok(FileReply::Entries(batch))).await?;
    }
    Ok(())
}

async fn read(remote: &Remote, path: &Path, mut offset: u64, mut left: u64, to: &mut Writer) -> Result<()> {
    /// Room for the line with the inode.
    const CONTENT_LEN: u64 = PIECE_LEN as u64 - 64;
    // What the last piece left on the machine, which the next step removes.
    let (mut litter, mut inode) = (String::new(), None);
    let read = async {
        loop {
            let (name, length) = (secret()?, left.min(CONTENT_LEN));
            let (from, count) = (offset.min(i64::MAX as u64).to_string(), length.to_string());
            let words: [&OsStr; 7] = [
                "fetch".as_ref(),
                name.as_ref(),
                litter.as_ref(),
                "read".as_ref(),
                path.as_ref(),
                from.as_ref(),
                count.as_ref(),
            ];
            let inline = checked(remote.finish_restored(|| remote.step(&words)).await?)?.decoded()?;
            litter = if inline.is_empty() { name } else { String::new() };
            let piece = if inline.is_empty() {
                let file = format!("{}/out/{litter}", remote.state);
                remote.machine.copy_out(&file, PIECE_LEN).await.map_err(|error| remote.explain(&error))?
            } else {
                inline
            };
            let (line, bytes) =
                piece.split_at(piece.iter().position(|&byte| byte == b'\n').ok_or_else(garbled)? + 1);
            if inode.get_or_insert_with(|| line.to_vec()) != line {
                return Err(Error::new(ErrorKind::Conflict, "it was replaced while it was being read"));
            }
            to.send_data(BYTES, bytes).await?;
            (offset, left) = (offset.saturating_add(length), left - length);
            if (bytes.len() as u64) < length || left == 0 {
                return Ok(());
            }
        }
    };
    let result = read.await;
    if !litter.is_empty() {
        // The next start removes what this cannot.
        let _ = remote.run(&["forget", &litter]).await;
    }
    result
}

/// Numbered files in the machine's folder `in`.
pub(super) struct Pieces<'a> {
    remote: &'a Remote,
    pub(super) name: String,
    count: usize,
}

impl<'a> Pieces<'a> {
    pub(super) fn new(remote: &'a Remote) -> Result<Self> {
        Ok(Self { remote, name: secret()?, count: 0 })
    }

    /// Numbers of one length sort as they count.
    pub(super) fn next_path(&mut self) -> String {
        self.count += 1;
        format!("{}/in/{}.{}", self.remote.state, self.name, 999_999 + self.count)
    }

    async fn push(&mut self, bytes: Vec<u8>) -> Result<()> {
        let (path, remote) = (self.next_path(), self.remote);
        remote.machine.copy_in(&path, bytes).await.map_err(|error| remote.explain(&error))
    }

    pub(super) async fn forget(&self) {
        if self.count > 0 {
            // The next start removes what this cannot.
            let _ = self.remote.run(&["forget", &self.name]).await;
        }
    }
}

/// Nothing is written to `path` until all has arrived.
async fn write(
    remote: &Remote,
    path: &Path,
    how: WriteMode,
    attributes: Attributes,
    from: &mut Reader,
) -> Result<()> {
    let mut pieces = Pieces::new(remote)?;
    let upload = async {
        let mut piece = Vec::new();
        while let Frame::Data(_, bytes) = from.next::<()>().await?.ok_or_else(gone)? {
            if piece.len() + bytes.len() > PIECE_LEN {
                pieces.push(std::mem::take(&mut piece)).await?;
            }
            piece.extend_from_slice(&bytes);
        }
        if piece.is_empty() { Ok(()) } else { pieces.push(piece).await }
    };
    if let Err(error) = upload.await {
        pieces.forget().await;
        return Err(error);
    }
    let how: OsString = match how {
        WriteMode::Truncate => "truncate".into(),
        WriteMode::Append => "append".into(),
        WriteMode::Replace => {
            // The extension stays, because a store takes the content type from it.
            let extension = path.extension().filter(|extension| extension.len() < 32).unwrap_or_default();
            Path::new(&format!(".sandmount-{:.16}", secret()?)).with_extension(extension).into()
        }
    };
    let (name, [mode, time]) = (OsString::from(&pieces.name), words(attributes));
    let count = pieces.count.to_string().into();
    let words = ["deliver".into(), name.clone(), "write".into(), path.into(), mode, time, how, name, count];
    checked(remote.finish_restored(|| remote.step(&words).once()).await?).map(drop)
}

/// A mode for `chmod` and a time for `touch`. With five digits, a folder's setgid bit is cleared too.
fn words(attributes: Attributes) -> [OsString; 2] {
    let time =
        |ms: i64| format!("{}{}.{:03}", if ms < 0 { "-" } else { "" }, (ms / 1000).abs(), (ms % 1000).abs());
    [attributes.mode.map(|mode| format!("{:05o}", mode & 0o1777)), attributes.modified_ms.map(time)]
        .map(|word| word.unwrap_or_default().into())
}
