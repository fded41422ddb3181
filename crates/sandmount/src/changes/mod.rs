//! The changes that staged mounts hold: listing, showing, applying and discarding them.
//!
//! Whoever serves the mounts does the work: the supervisor, or the caller when the sandbox is not running.

mod change;
mod hazards;
mod ignored;
mod patch;
pub(crate) mod review;
mod text;

use futures_util::future::BoxFuture;
use sandmount_spec::text::{counted, within_limit};
use sandmount_spec::{Error, ErrorKind, Name, Result, SandboxPath};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::change::{Change, ChangeSummary};
use self::review::Ask;
use crate::Sandbox;
use crate::sandbox::Route;
use crate::state::Record;
use crate::stores::Stores;
use crate::supervisor::protocol::{Ending, Request};

/// From [`Sandbox::changes`]. None of these calls wakes the sandbox.
///
/// A path may name a file, a folder or a mount, as the sandbox sees it. `None` covers every change. An empty
/// list is refused, so that a filter which matched nothing never applies or discards them all.
#[derive(Clone, Copy, Debug)]
pub struct Changes<'a>(pub(crate) &'a Sandbox);

/// How staged mounts differ from their sources.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Diff {
    /// Stands for exactly these changes. Applying with it refuses any others.
    pub digest: String,
    /// By path.
    pub changes: Vec<Change>,
}

/// What [`Changes::apply`] is to apply, and on what terms.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApplyOptions {
    /// `None` means every change.
    pub paths: Option<Vec<SandboxPath>>,
    /// Replace what someone else has changed meanwhile.
    pub force: bool,
    /// Refuse, unless the changes are still those of the [`Diff`] with this digest.
    pub digest: Option<String>,
}

impl ApplyOptions {
    /// Every change, unless there is a conflict.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only the changes at or below these paths.
    pub fn with_paths(self, paths: impl IntoIterator<Item = SandboxPath>) -> Self {
        Self { paths: Some(paths.into_iter().collect()), ..self }
    }

    /// Replaces what someone else has changed meanwhile.
    pub fn with_force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// Refuses, unless the changes are still those of the [`Diff`] with this digest.
    pub fn with_digest(self, digest: impl Into<String>) -> Self {
        Self { digest: Some(digest.into()), ..self }
    }
}

/// What was written to the sources.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Applied {
    /// By path.
    pub changes: Vec<Change>,
    /// One for each change that could run code on the host.
    pub warnings: Vec<String>,
}

/// What was thrown away.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Discarded {
    /// By path.
    pub changes: Vec<Change>,
}

impl Changes<'_> {
    /// The changes, without reading any contents.
    pub async fn list(&self, paths: Option<&[SandboxPath]>) -> Result<Diff> {
        self.ask(chosen(paths)?, Ask::List).await
    }

    /// The changes, each with its patch or the reason why it has none.
    pub async fn diff(&self, paths: Option<&[SandboxPath]>) -> Result<Diff> {
        self.ask(chosen(paths)?, Ask::Diff).await
    }

    /// Writes changes to their sources. If it is interrupted, calling it again finishes the work.
    ///
    /// A path that someone else has changed is an error of kind `Conflict`, and then nothing is written.
    pub async fn apply(&self, options: ApplyOptions) -> Result<Applied> {
        let ApplyOptions { paths, force, digest } = options;
        let changes = self.ask(chosen(paths.as_deref())?, Ask::Apply { force, digest }).await?.changes;
        let warning = |change: &Change| Some(format!("{} {}", change.path, change.warning.as_ref()?));
        Ok(Applied { warnings: changes.iter().filter_map(warning).collect(), changes })
    }

    /// Drops changes, so that the sandbox sees the source there again.
    pub async fn discard(&self, paths: Option<&[SandboxPath]>) -> Result<Discarded> {
        Ok(Discarded { changes: self.ask(chosen(paths)?, Ask::Discard).await?.changes })
    }

    /// Here, no paths mean all.
    pub(crate) fn ask<'a>(&'a self, paths: &'a [SandboxPath], ask: Ask) -> BoxFuture<'a, Result<Diff>> {
        Box::pin(async move {
            const MAX_PATHS: usize = 10_000;
            within_limit("paths", paths.len(), MAX_PATHS)?;
            match self.0.route(&Request::Review(paths.to_vec(), ask.clone()), None).await? {
                Route::Supervisor(mut channel, _) => review::receive(&mut channel.reader).await,
                Route::Stopped(lease, record) => {
                    let (stores, mounts) =
                        (Stores::new(&self.0.client, &lease, &record, None), &record.spec.mounts);
                    let answer = review::answer(&stores, mounts, paths, ask).await;
                    let closed = stores.close(mounts).await;
                    answer.and_then(|diff| closed.map(|()| diff))
                }
            }
        })
    }
}

fn chosen(paths: Option<&[SandboxPath]>) -> Result<&[SandboxPath]> {
    match paths {
        Some([]) => Err(Error::invalid("no paths were chosen").with_hint("leave `paths` out to mean all")),
        paths => Ok(paths.unwrap_or_default()),
    }
}

/// How many staged changes keep a sandbox that `ending` would remove. A removal that was asked for fails.
pub(crate) async fn staged_at(ending: Ending, stores: &Stores, record: &Record) -> Result<u64> {
    match ending {
        Ending::Close | Ending::Expire => stores.count_changes(&record.spec.mounts).await,
        Ending::Remove { force: false } => {
            check_none_staged(stores.count_changes(&record.spec.mounts).await?, &record.name).map(|()| 0)
        }
        Ending::Remove { force: true } | Ending::Hibernate | Ending::Shutdown => Ok(0),
    }
}

pub(crate) fn check_none_staged(count: u64, name: &Name) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let message = format!("{name} has {}", counted(count, "staged change"));
    Err(Error::new(ErrorKind::Conflict, message).with_hint(format!(
        "look with `sandmount diff {name}`, then `sandmount apply {name}` or `sandmount discard {name}`; \
         or drop everything with `sandmount rm --force {name}`"
    )))
}
