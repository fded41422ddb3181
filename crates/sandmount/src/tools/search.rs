//! The tools that list files and search them, a page at a time.

use std::path::Path;
use std::time::Duration;

use sandmount_agent::protocol::{Found, Pattern, Search};
use sandmount_agent::{Call, Channel};
use sandmount_spec::text::{printable, within_limit};
use sandmount_spec::{FileKind, Result, SandboxPath};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::text::count;
use super::{Action, Effect, PAGE_LEN, ToolResult, clip, expand, files};
use crate::Sandbox;

/// After this long, what has been found so far is the result.
const PATIENCE: Duration = Duration::from_secs(50);

/// List a folder, or find files by name. Folders end with `/`, and files have their size in bytes. With
/// `glob` or a `depth` above 1 it goes into subfolders, but not into `.git` or what git ignores.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListFiles {
    /// The folder. Default: the working folder.
    path: Option<String>,
    /// Only the paths that match, such as `*.py` (at any depth) or `src/**/*.{ts,tsx}`.
    glob: Option<String>,
    /// How many levels to list. Default: 1, or all of them with `glob`.
    depth: Option<usize>,
    /// Also list what git ignores.
    #[serde(default)]
    include_ignored: bool,
    /// How many entries to skip, to get the next page.
    offset: Option<usize>,
    /// The most entries to give. Default: 500.
    limit: Option<usize>,
}

impl Action for ListFiles {
    const NAME: &'static str = "list_files";
    const EFFECT: Effect = Effect::Reads;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let glob = self.glob.filter(|glob| !glob.is_empty());
        let depth = self.depth.or(glob.is_none().then_some(1)).map(|depth| depth.max(1));
        let include_ignored = self.include_ignored || depth == Some(1);
        let nothing = match (&glob, include_ignored) {
            (None, true) => "[the folder is empty]",
            (_, true) => "[nothing matches]",
            (_, false) => "[nothing matches, leaving out what git ignores]",
        };
        let top = self.path.unwrap_or_default();
        let search = Search { glob, depth, include_ignored, ..Search::default() };
        let page = Page::new(self.offset, self.limit.unwrap_or(500));
        let describe = |found| {
            let Found::Entry { path, info } = found else { return None };
            let path = printable(if path.is_empty() { &top } else { &path });
            Some(match (info.kind, info.target()) {
                (FileKind::Directory, _) => format!("{path}/"),
                (_, Some(target)) => format!("{path} -> {}", printable(&target.to_string_lossy())),
                _ => format!("{path} ({})", info.size),
            })
        };
        page.fill(sandbox, &top, search, nothing, describe).await
    }
}

/// Search the contents of files with a regular expression, as ripgrep does. Each match is given as
/// `path:line:text`. It leaves out binary files, `.git` and what git ignores.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Grep {
    /// A regular expression for one line, such as `fn\s+\w+`, without look-around or back-references.
    pattern: String,
    /// The folder or file to search. Default: the working folder.
    path: Option<String>,
    /// Only the files that match, such as `*.py` or `src/**/*.{ts,tsx}`. With `!` in front, all but those.
    glob: Option<String>,
    /// Take the pattern as plain text.
    #[serde(default)]
    literal: bool,
    /// Take upper and lower case as the same.
    #[serde(default)]
    ignore_case: bool,
    /// How many lines to show before and after each match, up to 100.
    context: Option<usize>,
    /// Give only the paths of the files that match.
    #[serde(default)]
    files_only: bool,
    /// Also search what git ignores.
    #[serde(default)]
    include_ignored: bool,
    /// How many lines of the result to skip, to get the next page.
    offset: Option<usize>,
    /// The most lines to give. Default: 200.
    limit: Option<usize>,
}

impl Action for Grep {
    const NAME: &'static str = "grep";
    const EFFECT: Effect = Effect::Reads;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let Self { literal, ignore_case, files_only, include_ignored, .. } = self;
        let context = self.context.filter(|_| !files_only).unwrap_or(0);
        within_limit("lines of context", context, 100)?;
        within_limit("bytes in a pattern", self.pattern.len(), 64 << 10)?;
        let pattern =
            Some(Pattern { text: self.pattern, literal, ignore_case, context, first_only: files_only });
        let glob = self.glob.filter(|glob| !glob.is_empty());
        let search = Search { glob, include_ignored, pattern, ..Search::default() };
        let top = self.path.unwrap_or_default();
        let describe = |found| {
            let Found::Line { path, number, text, is_match } = found else { return None };
            let whole = if path.is_empty() { top.as_str().into() } else { Path::new(&top).join(path) };
            let whole = whole.to_string_lossy();
            let (path, mark) = (printable(whole.trim_start_matches("./")), if is_match { ':' } else { '-' });
            Some(if files_only { path.into_owned() } else { format!("{path}{mark}{number}{mark}{text}") })
        };
        Page::new(self.offset, self.limit.unwrap_or(200))
            .fill(sandbox, &top, search, "[no matches]", describe)
            .await
    }
}

#[derive(Default)]
struct Page {
    offset: usize,
    limit: usize,
    /// The lines so far, the skipped ones included.
    seen: usize,
    text: String,
    /// How many paths could not be read, and the first one's reason.
    unreadable: Option<(usize, String)>,
}

impl Page {
    fn new(offset: Option<usize>, limit: usize) -> Self {
        Self { offset: offset.unwrap_or(0), limit: limit.max(1), ..Self::default() }
    }

    async fn fill(
        mut self,
        sandbox: &Sandbox,
        top: &str,
        search: Search,
        nothing: &str,
        describe: impl Fn(Found) -> Option<String>,
    ) -> Result<ToolResult> {
        let path = expand(sandbox, if top.is_empty() { "." } else { top }).await;
        let longest = top.len().max(search.glob.as_ref().map_or(0, String::len));
        within_limit("bytes in a path or glob", longest, SandboxPath::MAX_LEN)?;
        let (channel, _) = sandbox.call_agent(&Call::Search(Search { path: path.clone(), ..search })).await?;
        let note = match timeout_at(Instant::now() + PATIENCE, self.receive(channel, describe)).await {
            Ok(Ok(true)) if self.text.is_empty() && self.offset > 0 => "[there is no more]".to_owned(),
            Ok(Ok(true)) if self.text.is_empty() && self.unreadable.is_none() => nothing.to_owned(),
            Ok(Ok(true)) => String::new(),
            Ok(Ok(false)) => format!("[there is more: narrow it down, or use offset={}]", self.seen),
            Ok(Err(error)) if error.kind() == sandmount_spec::ErrorKind::NotFound => {
                let error = error.context(format!("cannot find {}", path.display()));
                return Err(files::explain_read(sandbox, &path, error).await);
            }
            Ok(Err(error)) => return Err(error),
            Err(_) => {
                format!("[stopped after {} s, unfinished: narrow the path or glob]", PATIENCE.as_secs())
            }
        };
        if let Some((paths, first)) = self.unreadable {
            self.text +=
                &format!("[{} could not be read, such as {}]\n", count(paths, "path"), clip(&first, 1000));
        }
        Ok(ToolResult::new((self.text + &note).trim_end_matches('\n')))
    }

    /// Whether that was everything.
    async fn receive(
        &mut self,
        mut channel: Channel,
        describe: impl Fn(Found) -> Option<String>,
    ) -> Result<bool> {
        loop {
            let batch: Vec<Found> = channel.reader.reply().await?;
            if batch.is_empty() {
                return Ok(true);
            }
            for found in batch {
                if let Found::Unreadable(reason) = found {
                    self.unreadable.get_or_insert((0, reason)).0 += 1;
                    continue;
                }
                let Some(line) = describe(found).map(|line| clip(&line, PAGE_LEN / 4)) else { continue };
                if let Some(shown) = self.seen.checked_sub(self.offset) {
                    if shown == self.limit || self.text.len() + line.len() > PAGE_LEN {
                        return Ok(false);
                    }
                    self.text += &(line + "\n");
                }
                self.seen += 1;
            }
        }
    }
}
