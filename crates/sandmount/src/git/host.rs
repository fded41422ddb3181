//! Runs git on the host, in the user's repository.
//!
//! Commits from a sandbox pass through here, and tracked files can name programs: a hooks folder, or the
//! script behind a filter. So hooks, filters, merge drivers and monitors are all turned off.

use std::ffi::{OsStr, OsString};
use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::fs::{AtFlags, OFlags, unlinkat};
use sandmount_spec::{Context, Error, ErrorKind, Result, os_text};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::jail::Jail;
use crate::files::beneath::Beneath;
use crate::state::Home;

const SETTINGS: &[&str] = &[
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    // A sandbox may drop a commit as soon as we say that we have it.
    "core.fsync=committed,reference",
];

/// Inside a hook, these would lead git to another repository.
const REDIRECTS: &[&str] = &[
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_LITERAL_PATHSPECS",
];

/// The refs that keep commits from a sandbox until a branch has them. Only we write here.
const INCOMING: &str = "refs/sandmount/in";

/// Where a repository is. It is found once, so that nothing in the working tree can redirect us later.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Location {
    /// The working tree, or a bare repository itself.
    #[serde(with = "os_text")]
    pub(super) top: PathBuf,
    #[serde(with = "os_text")]
    pub(super) git_dir: PathBuf,
    /// What linked worktrees share.
    #[serde(with = "os_text")]
    pub(super) common_dir: PathBuf,
    pub(super) is_bare: bool,
    jail: Option<Jail>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) name: String,
    pub(super) email: String,
}

/// Every git on the host starts here.
fn git(folder: &Path, jail: Option<&Jail>) -> Result<Command> {
    let program = crate::client::find_on_path("git").ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, "this machine has no git").with_hint("install git 2.38 or later")
    })?;
    let mut command = jail.map_or_else(|| Command::new(program), Jail::git);
    command.arg("-C").arg(folder).args(["--no-replace-objects", "--no-optional-locks"]);
    command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).env("LC_ALL", "C");
    for name in REDIRECTS {
        command.env_remove(name);
    }
    // Ctrl-C must not stop it halfway through the user's files.
    command.process_group(0).stdin(Stdio::null());
    Ok(command)
}

/// Runs it. A jail that could not start is an error, and not to be taken for git's answer.
pub(super) async fn output_of(git: &mut Command) -> Result<Output> {
    let output = git.output().await.context("cannot run git")?;
    if output.status.code() == Some(Jail::FAILED) {
        return Err(
            Error::new(ErrorKind::Unavailable, "cannot run git").with_cause(complaint(&output.stderr))
        );
    }
    Ok(output)
}

/// What a git that failed said, on one line.
pub(super) fn complaint(stderr: &[u8]) -> String {
    const SHOWN: usize = 600;
    let text = String::from_utf8_lossy(stderr);
    let lines =
        text.lines().map(|line| line.trim_start_matches("fatal: ").trim_start_matches("error: ").trim());
    let is_advice =
        |line: &&str| ["hint:", "Please ", "Aborting"].iter().any(|start| line.starts_with(start));
    let said: Vec<_> = lines.filter(|line| !line.is_empty() && !is_advice(line)).collect();
    said.join(" ").chars().take(SHOWN).collect()
}

pub(super) fn stdout_of(output: Output) -> Result<Vec<u8>> {
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(Error::new(ErrorKind::Internal, format!("git failed on the host: {}", complaint(&output.stderr))))
}

fn trimmed(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end().to_owned()
}

impl Location {
    /// The repository that `folder` is in.
    pub(super) async fn find(home: &Home, folder: &Path) -> Result<Self> {
        let jail = Jail::around(home, folder);
        let ask = async |question: &str| {
            let args = ["rev-parse", "--path-format=absolute", question];
            let output = output_of(git(folder, jail.as_ref())?.args(args)).await?;
            if !output.status.success() {
                return Err(Error::invalid(complaint(&output.stderr))
                    .with_hint("name a folder in a git repository; `git init` makes one"));
            }
            Ok(PathBuf::from(OsStr::from_bytes(output.stdout.strip_suffix(b"\n").unwrap_or(&output.stdout))))
        };
        let (git_dir, common_dir, bare) =
            tokio::try_join!(ask("--git-dir"), ask("--git-common-dir"), ask("--is-bare-repository"))?;
        let is_bare = bare == Path::new("true");
        let top = if is_bare { git_dir.clone() } else { ask("--show-toplevel").await? };
        if let Some(jail) = &jail {
            [&top, &git_dir, &common_dir].into_iter().try_for_each(|path| jail.check(path))?;
        }
        Ok(Self { top, git_dir, common_dir, is_bare, jail })
    }

    /// Where a shallow clone's history ends. It goes to the sandbox, so a link there is not followed.
    pub(super) fn shallow_commits(&self) -> io::Result<String> {
        const MAX_LEN: u64 = 16 << 20;
        match Beneath::open(&self.common_dir)?.file("shallow".as_ref(), OFlags::NONBLOCK) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            file => io::read_to_string(file?.take(MAX_LEN)),
        }
    }
}

pub(super) struct Repository<'a> {
    pub(super) location: &'a Location,
    /// Options that turn off the filters and merge drivers in its configuration.
    overrides: Vec<OsString>,
}

impl<'a> Repository<'a> {
    pub(super) async fn open(location: &'a Location) -> Result<Self> {
        if !location.git_dir.is_dir() || !location.top.is_dir() {
            let message = format!("the repository is no longer at {}", location.top.display());
            return Err(Error::new(ErrorKind::NotFound, message).with_hint("move it back"));
        }
        let mut repository = Self { location, overrides: Vec::new() };
        let keys = repository.bytes(&["config", "--list", "--name-only", "-z"]).await?;
        for key in keys.split(|&byte| byte == 0) {
            // An empty filter is none. An empty driver would succeed, and so drop one side of a merge.
            let value = match key {
                _ if key.starts_with(b"filter.") => "SANDMOUNT_EMPTY",
                _ if key.starts_with(b"merge.") && key.ends_with(b".driver") => "SANDMOUNT_FALSE",
                _ if key.starts_with(b"branch.") && key.ends_with(b".mergeoptions") => "SANDMOUNT_EMPTY",
                _ => continue,
            };
            let option = [b"--config-env=", key, b"=", value.as_bytes()].concat();
            repository.overrides.push(OsStr::from_bytes(&option).to_owned());
        }
        Ok(repository)
    }

    pub(super) fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = git(&self.location.top, self.location.jail.as_ref())?;
        command.arg("--git-dir").arg(&self.location.git_dir);
        if !self.location.is_bare {
            command.arg("--work-tree").arg(&self.location.top);
        }
        // These read the whole index, though they are given objects and have no use for it.
        if matches!(args, ["diff-tree" | "grep", ..]) {
            command.env("GIT_INDEX_FILE", self.location.git_dir.join("no-index"));
        }
        command.args(&self.overrides).env("SANDMOUNT_EMPTY", "").env("SANDMOUNT_FALSE", "false").args(args);
        Ok(command)
    }

    pub(super) async fn output(&self, args: &[&str]) -> Result<Output> {
        output_of(&mut self.command(args)?).await
    }

    pub(super) async fn bytes(&self, args: &[&str]) -> Result<Vec<u8>> {
        stdout_of(self.output(args).await?)
    }

    pub(super) async fn text(&self, args: &[&str]) -> Result<String> {
        Ok(trimmed(&self.bytes(args).await?))
    }

    /// For the commands whose exit code 1 means no.
    pub(super) async fn ask(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.output(args).await?;
        if output.status.code() == Some(1) { Ok(None) } else { Ok(Some(trimmed(&stdout_of(output)?))) }
    }

    /// The commit that a ref or an id stands for, if it is here.
    pub(super) async fn commit(&self, name: &str) -> Result<Option<String>> {
        self.ask(&["rev-parse", "--quiet", "--verify", &format!("{name}^{{commit}}")]).await
    }

    pub(super) async fn branch_tip(&self, branch: &str) -> Result<Option<String>> {
        self.commit(&format!("refs/heads/{branch}")).await
    }

    /// `None` if HEAD is detached.
    pub(super) async fn current_branch(&self) -> Result<Option<String>> {
        let head = self.ask(&["symbolic-ref", "--quiet", "HEAD"]).await?;
        Ok(head.and_then(|name| Some(name.strip_prefix("refs/heads/")?.to_owned())))
    }

    pub(super) async fn contains(&self, tip: &str, commit: &str) -> Result<bool> {
        Ok(self.ask(&["merge-base", "--is-ancestor", commit, tip]).await?.is_some())
    }

    /// Whether any working tree has this branch checked out.
    pub(super) async fn is_checked_out(&self, branch: &str) -> Result<bool> {
        let wanted = format!("branch refs/heads/{branch}");
        Ok(self.text(&["worktree", "list", "--porcelain"]).await?.lines().any(|line| line == wanted))
    }

    /// Moves a ref, if it is still at `old`.
    pub(super) async fn update_ref(&self, name: &str, old: Option<&str>, new: &str) -> Result<Output> {
        self.output(&["update-ref", "-m", "sandmount: sync", name, new, old.unwrap_or_default()]).await
    }

    /// Keeps a commit under a private ref. The caller holds [`Self::lock`].
    pub(super) async fn pin(&self, id: &str) -> Result<()> {
        let name = format!("{INCOMING}/{id}");
        let args = ["-c", "core.filesRefLockTimeout=2000", "update-ref", name.as_str(), id];
        if self.output(&args).await?.status.success() {
            return Ok(());
        }
        // A lock that lasts is from a git that was killed. If the cause is another, the next try tells it.
        let folder = Beneath::open(&self.location.common_dir)
            .and_then(|common| common.file(INCOMING.as_ref(), OFlags::DIRECTORY));
        if let Ok(folder) = folder {
            let _ = unlinkat(&folder, format!("{id}.lock"), AtFlags::empty());
        }
        self.bytes(&args).await.map(drop)
    }

    /// This only tidies, and needs a lock that is not ours to break, so git may refuse.
    pub(super) async fn unpin(&self, id: &str) -> Result<()> {
        self.output(&["update-ref", "-d", &format!("{INCOMING}/{id}")]).await.map(drop)
    }

    pub(super) async fn empty_tree(&self) -> Result<String> {
        self.text(&["hash-object", "-t", "tree", "--stdin"]).await
    }

    pub(super) async fn identity(&self) -> Result<Identity> {
        let line = trimmed(&self.output(&["var", "GIT_AUTHOR_IDENT"]).await?.stdout);
        let known = line.split_once(" <").and_then(|(name, rest)| Some((name, rest.split_once('>')?.0)));
        let (name, email) = known.unwrap_or(("sandmount", "sandmount@localhost"));
        Ok(Identity { name: name.to_owned(), email: email.to_owned() })
    }

    /// Waits for this repository's turn among all sandboxes. It lasts until the file is closed.
    pub(super) async fn lock(&self) -> Result<File> {
        let folder = Beneath::open(&self.location.common_dir)?.file("".as_ref(), OFlags::DIRECTORY)?;
        loop {
            match folder.try_lock() {
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(10)).await,
                // Where there are no locks, git's own still keep every update whole.
                _ => return Ok(folder),
            }
        }
    }
}
