//! Answers `Call::Search` as the agent would, with the machine's `find`, `git` and `grep`.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sandmount_agent::inside::search::{Matchers, excerpt};
use sandmount_agent::protocol::{Found, Pattern, Search};
use sandmount_agent::{Channel, Writer};
use sandmount_spec::{FileInfo, FileKind, Result};

use super::files::{absolute, as_user, entries};
use super::{Remote, garbled};

const BATCH: usize = 256;
/// In bytes, for the paths in one command.
const MAX_PATHS_LEN: usize = 48 << 10;

pub(super) async fn answer(remote: &Remote, search: Search, channel: Channel) -> Result<()> {
    let Channel { mut reader, mut writer } = channel;
    let done = tokio::select! {
        () = reader.closed() => return Ok(()),
        done = perform(remote, &search, &mut writer) => done,
    };
    writer.send(&done.map(|()| Vec::<Found>::new())).await
}

async fn perform(remote: &Remote, search: &Search, to: &mut Writer) -> Result<()> {
    let (top, ignored) = ignored(remote, search).await?;
    let matchers = Matchers::new(&top, search)?;
    let mut found = walk(remote, &top, search, &ignored).await?;
    found.retain(|(path, info)| {
        let is_dir = info.kind == FileKind::Directory;
        let mut parents = path.ancestors().skip(1).filter(|parent| *parent != Path::new(""));
        let is_left_out =
            |path: &Path, is_dir| ignored.contains(path) || matchers.leaves_out(&top.join(path), is_dir);
        if path == Path::new("") {
            return !is_dir;
        }
        !(is_left_out(path, is_dir)
            || parents.any(|parent| is_left_out(parent, true))
            || (is_dir && matchers.passes_over(&top.join(path))))
    });
    found.sort_by(|(a, _), (b, _)| a.cmp(b));

    let (Some(pattern), Some(regex)) = (&search.pattern, &matchers.regex) else {
        let entry =
            |(path, info): (PathBuf, _)| Found::Entry { path: path.to_string_lossy().into_owned(), info };
        return send(to, found.into_iter().map(entry).collect()).await;
    };
    let files = found.into_iter().filter(|(_, info)| info.kind == FileKind::File);
    let files: Vec<PathBuf> = files.map(|(path, _)| top.iter().chain(&path).collect()).collect();
    let mut files = files.into_iter().peekable();
    while files.peek().is_some() {
        let (mut words, mut len) = (grep_options(pattern), 0);
        while let Some(file) = files.next_if(|_| len < MAX_PATHS_LEN) {
            len += file.as_os_str().len() + 1;
            words.push(file.into());
        }
        let mut printed = &as_user(remote, "grep", "-s", &words, true).await?[..];
        let lines = std::iter::from_fn(|| {
            let (file, number, is_match, text) = next_line(&mut printed)?;
            let around = regex.find(text).map_or(0, |found| found.start());
            let path = file.strip_prefix(&top).unwrap_or(file).to_string_lossy().into_owned();
            Some(Found::Line { path, number, text: excerpt(text, around), is_match })
        });
        send(to, lines.collect()).await?;
    }
    Ok(())
}

async fn send(to: &mut Writer, found: Vec<Found>) -> Result<()> {
    for batch in found.chunks(BATCH) {
        to.send(&Result::<_>::Ok(batch)).await?;
    }
    Ok(())
}

/// The search's real path, and the paths below it that git ignores.
async fn ignored(remote: &Remote, search: &Search) -> Result<(PathBuf, HashSet<PathBuf>)> {
    let asks_git = if search.include_ignored { "" } else { "yes" };
    let printed = as_user(remote, "ignored", absolute(remote, &search.path), &[asks_git], true).await?;
    let mut words = printed.split(|&byte| byte == 0).map(|word| Path::new(OsStr::from_bytes(word)));
    let top = words.next().filter(|top| top.is_absolute()).ok_or_else(garbled)?;
    let (mut ignored, mut repository) = (HashSet::new(), Path::new(""));
    while let Some(word) = words.next() {
        if word == Path::new("") {
            repository = words.next().and_then(|folder| folder.strip_prefix(".").ok()).unwrap_or(word);
        } else if word != Path::new(".") {
            ignored.insert(repository.join(word).components().collect());
        }
    }
    Ok((top.to_owned(), ignored))
}

async fn walk(
    remote: &Remote,
    top: &Path,
    search: &Search,
    ignored: &HashSet<PathBuf>,
) -> Result<Vec<(PathBuf, FileInfo)>> {
    let mut words: Vec<OsString> = Vec::new();
    words.extend(search.depth.into_iter().flat_map(|depth| ["-maxdepth".into(), depth.to_string().into()]));
    words.extend(["(", "-false"].map(Into::into));
    if !search.include_ignored && top.file_name().is_none_or(|name| name != ".git") {
        words.extend(["-o", "-name", ".git"].map(Into::into));
    }
    // The shallowest hold the most. What does not fit is walked, and left out afterwards.
    let mut skipped: Vec<_> = ignored.iter().map(|path| top.join(path)).collect();
    skipped.extend(["/proc", "/sys", "/dev"].map(PathBuf::from).into_iter().filter(|folder| folder != top));
    skipped.sort_by_key(|path| path.components().count());
    let mut len = 0;
    for path in skipped.iter().take(200) {
        len += path.as_os_str().len();
        if len < MAX_PATHS_LEN {
            words.extend(["-o".into(), "-path".into(), literal(path)]);
        }
    }
    words.extend([")", "-prune", "-o"].map(Into::into));
    let listing = as_user(remote, "walk", top, &words, true).await?;
    entries(&listing).map(|entry| entry.map(|(path, info)| (path.to_owned(), info))).collect()
}

/// A pattern for `find` that matches only this path.
fn literal(path: &Path) -> OsString {
    let escape = |&byte: &u8| b"*?[\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    OsString::from_vec(path.as_os_str().as_bytes().iter().flat_map(escape).collect())
}

/// Perl's syntax takes in nearly all of ours.
fn grep_options(pattern: &Pattern) -> Vec<OsString> {
    let text = if pattern.literal { regex::escape(&pattern.text) } else { pattern.text.clone() };
    let mut options = vec![format!("-C{}", pattern.context), format!("-Pe(*ANYCRLF)(?m){text}")];
    options.extend(pattern.ignore_case.then(|| "-i".to_owned()));
    options.extend(pattern.first_only.then(|| "-m1".to_owned()));
    options.into_iter().chain(["--".to_owned()]).map(Into::into).collect()
}

/// Takes `FILE\0NUMBER:TEXT\n`, or the same with a dash for a line that is only near a match.
fn next_line<'a>(printed: &mut &'a [u8]) -> Option<(&'a Path, u64, bool, &'a [u8])> {
    let mut up_to = |is_end: fn(&u8) -> bool| {
        let (before, rest) = printed.split_at(printed.iter().position(is_end)?);
        *printed = &rest[1..];
        Some((before, rest[0]))
    };
    let file = Path::new(OsStr::from_bytes(up_to(|&byte| byte == 0)?.0));
    let (number, mark) = up_to(|byte| !byte.is_ascii_digit())?;
    let (text, _) = up_to(|&byte| byte == b'\n')?;
    Some((
        file,
        str::from_utf8(number).ok()?.parse().ok()?,
        mark == b':',
        text.strip_suffix(b"\r").unwrap_or(text),
    ))
}
