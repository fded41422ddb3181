//! Finding files by name, and lines by pattern, so that it works the same in any image.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use ignore::WalkBuilder;
use ignore::overrides::{Override, OverrideBuilder};
use regex::bytes::{Regex, RegexBuilder};
use sandmount_spec::{Error, Result};
use tokio::sync::mpsc;

use super::files::{describe, open_regular};
use super::{Agent, blocking};
use crate::protocol::{Found, Pattern, Search};
use crate::{CHUNK_LEN, Channel, gone};

/// A longer line is searched in pieces.
const MAX_LINE_LEN: u64 = 16 << 20;
/// Of a longer line, only the part around the match is given.
const SHOWN_LEN: usize = 400;
/// What is read of a file at first.
const START_LEN: usize = 1 << 20;
const BATCH: usize = 256;

type Sender = mpsc::Sender<Found>;

pub(super) async fn answer(agent: Arc<Agent>, search: Search, mut channel: Channel) -> Result<()> {
    let (sender, mut found) = mpsc::channel(BATCH);
    let walk = tokio::spawn(blocking(move || {
        agent.as_default_user(|| walk(&agent.settings.workdir.join(&search.path), &search, &sender))
    }));
    loop {
        let mut batch = Vec::new();
        tokio::select! {
            // The walk stops once it finds that nobody receives.
            () = channel.reader.closed() => return Ok(()),
            count = found.recv_many(&mut batch, BATCH) => if count == 0 { break },
        }
        channel.writer.send(&Result::<_>::Ok(batch)).await?;
    }
    channel.writer.send(&walk.await.map_err(std::io::Error::other)?.map(|()| Vec::<Found>::new())).await
}

/// A search's glob and pattern. The paths that they are asked about start with the search's real path.
#[derive(Clone)]
pub struct Matchers {
    globs: Override,
    pub regex: Option<Regex>,
}

impl Matchers {
    pub fn new(top: &Path, search: &Search) -> Result<Self> {
        let invalid =
            |what, error: &dyn std::fmt::Display| Error::invalid(format!("the {what} is not valid: {error}"));
        let regex =
            search.pattern.as_ref().map(compile).transpose().map_err(|error| invalid("pattern", &error))?;
        let mut globs = OverrideBuilder::new(top);
        let added =
            search.glob.iter().try_for_each(|glob| globs.add(glob.trim_start_matches("./")).map(drop));
        let globs = added.and_then(|()| globs.build()).map_err(|error| invalid("glob", &error))?;
        Ok(Self { globs, regex })
    }

    pub fn leaves_out(&self, path: &Path, is_dir: bool) -> bool {
        self.globs.matched(path, is_dir).is_ignore()
    }

    /// A folder is entered whatever its name, but is found only if the glob chooses it.
    pub fn passes_over(&self, folder: &Path) -> bool {
        self.globs.num_whitelists() > 0 && self.globs.matched(folder, true).is_none()
    }
}

fn walk(top: &Path, search: &Search, sender: &Sender) -> Result<()> {
    let top = fs::canonicalize(top)?;
    let matchers = Matchers::new(&top, search)?;
    let skips = !search.include_ignored;
    let (mut builder, chosen) = (WalkBuilder::new(&top), matchers.clone());
    builder.standard_filters(false).git_ignore(skips).git_exclude(skips).parents(skips);
    builder.max_depth(search.depth).sort_by_file_name(Ord::cmp).filter_entry(move |entry| {
        let is_kernel = ["/proc", "/sys", "/dev"].iter().any(|folder| entry.path() == Path::new(folder));
        let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
        !(is_kernel || (skips && entry.file_name() == ".git") || chosen.leaves_out(entry.path(), is_dir))
    });
    for entry in builder.build() {
        if sender.is_closed() {
            break;
        }
        let visit = || -> Result<()> {
            let entry = entry.map_err(|error| Error::invalid(error.to_string()))?;
            let (full, kind) = (entry.path(), entry.file_type());
            let path = full.strip_prefix(&top).unwrap_or(full).to_string_lossy().into_owned();
            let is_passed =
                kind.is_some_and(|kind| kind.is_dir()) && (entry.depth() == 0 || matchers.passes_over(full));
            let visited = match matchers.regex.as_ref().zip(search.pattern.as_ref()) {
                Some((regex, pattern)) if kind.is_some_and(|kind| kind.is_file()) => {
                    find_lines(full, &path, regex, pattern, sender)
                }
                None if !is_passed => fs::symlink_metadata(full).map_err(Error::from).and_then(|metadata| {
                    send(sender, Found::Entry { path, info: describe(full, &metadata) })
                }),
                _ => Ok(()),
            };
            visited.map_err(|error| error.context(full.display().to_string()))
        };
        visit().or_else(|error| send(sender, Found::Unreadable(format!("{error:#}"))))?;
    }
    Ok(())
}

fn compile(pattern: &Pattern) -> Result<Regex, regex::Error> {
    let text = if pattern.literal { regex::escape(&pattern.text) } else { pattern.text.clone() };
    RegexBuilder::new(&text).case_insensitive(pattern.ignore_case).multi_line(true).crlf(true).build()
}

fn send(sender: &Sender, found: Found) -> Result<()> {
    sender.blocking_send(found).map_err(|_| gone())
}

/// A file is taken as binary, and left, at its first NUL byte.
fn find_lines(full: &Path, path: &str, regex: &Regex, pattern: &Pattern, sender: &Sender) -> Result<()> {
    let (mut file, mut start) =
        (open_regular(full, File::options().read(true))?, Vec::with_capacity(CHUNK_LEN));
    let is_whole = file.by_ref().take(START_LEN as u64).read_to_end(&mut start)? < START_LEN;
    // Most files have no match, which one search of the whole tells far sooner than one of each line.
    let knows_lines = !["\\A", "\\z", "(?"].iter().any(|part| pattern.text.contains(part));
    if start.contains(&0) || (is_whole && knows_lines && !regex.is_match(&start)) {
        return Ok(());
    }
    let mut file = BufReader::with_capacity(CHUNK_LEN, start.as_slice().chain(file));
    let give =
        |number, text, is_match| send(sender, Found::Line { path: path.to_owned(), number, text, is_match });
    let (mut line, mut before, mut after, mut number) = (Vec::new(), VecDeque::new(), 0, 1);
    while file.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut line)? > 0 {
        if line.contains(&0) || sender.is_closed() {
            break;
        }
        let text = line.strip_suffix(b"\n").map_or(&*line, |text| text.strip_suffix(b"\r").unwrap_or(text));
        if let Some(found) = regex.find(text) {
            before.drain(..).try_for_each(|(number, text)| give(number, text, false))?;
            give(number, excerpt(text, found.start()), true)?;
            if pattern.first_only {
                break;
            }
            after = pattern.context;
        } else if after > 0 {
            give(number, excerpt(text, 0), false)?;
            after -= 1;
        } else if pattern.context > 0 {
            before.push_back((number, excerpt(text, 0)));
            before.drain(..before.len().saturating_sub(pattern.context));
        }
        number += u64::from(line.ends_with(b"\n"));
        line.clear();
    }
    Ok(())
}

/// Of a long line, the part around this byte.
pub fn excerpt(line: &[u8], around: usize) -> String {
    let start = around.saturating_sub(SHOWN_LEN / 4).min(line.len().saturating_sub(SHOWN_LEN));
    let end = line.len().min(start + SHOWN_LEN);
    let mark = |is_cut| if is_cut { "[...]" } else { "" };
    format!("{}{}{}", mark(start > 0), String::from_utf8_lossy(&line[start..end]), mark(end < line.len()))
}
