//! Brings a sandbox's commits home: a bundle is checked, kept under a private ref, and only then merged.

use std::io::{self, BufRead, Read, Seek};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sandmount_spec::text::within_limit;
use sandmount_spec::{Command, Context, Error, ErrorKind, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::host::{Repository, complaint, output_of, stdout_of};
use super::land::Landing;
use super::{Checkout, inside, omissions};
use crate::Sandbox;
use crate::state::Record;

const MAX_BUNDLE_LEN: u64 = 8 << 30;
/// The most commits that are listed. Any number can arrive.
const MAX_LISTED: usize = 10_000;
/// The most branches and stashes that are saved at the end.
const MAX_LEFTOVERS: usize = 100;
/// For one step in the sandbox, whose git may have been replaced by anything.
const PATIENCE: Duration = Duration::from_secs(30 * 60);

/// What came home from a sandbox's repository.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Synced {
    /// The commits that are new on the branch, oldest first.
    pub commits: Vec<Commit>,
    /// The host's branch that has them. `None` stands for a detached HEAD.
    pub branch: Option<String>,
    /// What else would have gone with the sandbox. It is saved only when the sandbox ends.
    pub saved: Vec<SavedWork>,
    /// What to know before using the commits, such as that they change submodules.
    pub warnings: Vec<String>,
}

/// A commit that came home.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Commit {
    /// Its full hash.
    pub id: String,
    /// Its author's name.
    pub author: String,
    /// The first line of its message.
    pub subject: String,
}

/// Work that was put on a branch of its own on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SavedWork {
    /// The host's branch that has it.
    pub branch: String,
    /// For people, such as "uncommitted work".
    pub what: String,
}

impl Sandbox {
    /// Brings the commits in the sandbox's repository to the host's. It wakes the sandbox.
    ///
    /// Commits that cannot be merged are left on a branch, which an error of kind `Conflict` names.
    pub async fn sync(&self) -> Result<Synced> {
        let record = self.record().await?.ok_or_else(|| self.folder.not_found())?;
        Homeward::new(self, &record)?.bring_commits().await
    }
}

/// The way from one sandbox's repository to the host's.
pub(crate) struct Homeward<'a> {
    sandbox: &'a Sandbox,
    record: &'a Record,
    checkout: &'a Checkout,
}

#[derive(Default)]
struct Survey {
    /// The commits that the sandbox believes the host to have.
    home: Vec<String>,
    /// The commit that is to land.
    tip: Option<String>,
    /// An earlier conflict left it on a branch.
    is_saved: bool,
    /// The commit that landed last, if the tip no longer has it.
    replaced: Option<String>,
}

impl<'a> Homeward<'a> {
    pub(crate) fn new(sandbox: &'a Sandbox, record: &'a Record) -> Result<Self> {
        let checkout = record.git.as_ref().ok_or_else(|| {
            Error::invalid(format!("{} has no repository", record.name))
                .with_hint("create a sandbox with --git REPO")
        })?;
        Ok(Self { sandbox, record, checkout })
    }

    /// Whether the sandbox has commits for the target that are nowhere on the host.
    pub(crate) async fn has_new_commits(&self) -> Result<bool> {
        self.survey().await.map(|survey| survey.tip.is_some() && !survey.is_saved)
    }

    pub(crate) fn nothing(&self) -> Synced {
        Synced { branch: self.checkout.target.clone(), ..Synced::default() }
    }

    pub(crate) fn bring_commits(&self) -> BoxFuture<'_, Result<Synced>> {
        Box::pin(async move {
            let (survey, mut synced) = (self.survey().await?, self.nothing());
            let Some(tip) = &survey.tip else { return Ok(synced) };
            let repository = &Repository::open(&self.checkout.location).await?;
            self.fetch(repository, &[tip], &survey.home).await?;

            let landing = Landing { checkout: self.checkout, repository };
            let turn = repository.lock().await?;
            repository.pin(tip).await?;
            let landed = match landing.land(tip, survey.replaced.as_deref()).await {
                Ok(before) => landing.tidy(&survey.home, tip).await.map(|()| Ok(before))?,
                Err(reason) => Err((reason, landing.park(&self.checkout.own_branch, tip).await?)),
            };
            repository.unpin(tip).await?;
            drop(turn);

            self.mark(if landed.is_ok() { "landed" } else { "saved" }, &[tip]).await?;
            let before = landed.map_err(|(reason, branch)| self.did_not_land(reason, &branch))?;
            let known: Vec<_> = before.iter().chain(&self.checkout.base).map(String::as_str).collect();
            synced.commits = list(repository, tip, &known).await?;
            if let Some(first) = synced.commits.first() {
                let parent = repository.commit(&format!("{}^", first.id)).await?;
                synced.warnings = omissions::coming_home(repository, parent.as_deref(), tip).await?;
            }
            Ok(synced)
        })
    }

    fn did_not_land(&self, reason: Error, branch: &str) -> Error {
        let (name, target) = (self.sandbox.name(), self.checkout.target.as_deref().unwrap_or("HEAD"));
        let message = format!("the commits of {name} are on the branch {branch}, and not on {target}");
        let hint = format!(
            "merge them with `git merge {branch}`, or put that right and run `sandmount sync {name}`"
        );
        // If git could not be run, as on a full disk, nothing is in conflict, and another try may do.
        let kind = if reason.kind() == ErrorKind::Unavailable { reason.kind() } else { ErrorKind::Conflict };
        Error::new(kind, message).with_cause(reason).with_hint(hint)
    }

    /// Puts uncommitted work, other branches and stashes on branches of their own.
    pub(crate) fn save_leftovers<'s>(&'s self, synced: &'s mut Synced) -> BoxFuture<'s, Result<()>> {
        Box::pin(async move {
            let listing = self
                .run(self.checkout.step(
                    "leftovers",
                    inside::mount_patterns(&self.checkout.worktree, &self.record.spec.mounts),
                ))
                .await?;
            let lines = listing.lines().filter_map(|line| line.split_once(' '));
            let leftovers =
                lines.map(|(id, name)| Ok((inside::id(id)?, name))).collect::<Result<Vec<_>>>()?;
            if leftovers.is_empty() {
                return Ok(());
            }
            within_limit("branches and stashes to save", leftovers.len(), MAX_LEFTOVERS)?;
            let ids: Vec<_> = leftovers.iter().map(|(id, _)| id).collect();
            let repository = &Repository::open(&self.checkout.location).await?;
            let landing = Landing { checkout: self.checkout, repository };
            self.fetch(repository, &ids, &self.survey().await?.home).await?;
            let turn = repository.lock().await?;
            for (id, name) in &leftovers {
                let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
                let name: String = name.chars().take(80).map(plain).collect();
                let branch = landing.park(&format!("{}-{name}", self.checkout.own_branch), id).await?;
                let what = match name.as_str() {
                    "uncommitted" => "uncommitted work".to_owned(),
                    "stash" => "a stash".to_owned(),
                    "detached" => "work on a detached HEAD".to_owned(),
                    _ => format!("the sandbox's branch {name}"),
                };
                synced.saved.push(SavedWork { branch, what });
                let parent = repository.commit(&format!("{id}^")).await?;
                synced.warnings.extend(omissions::coming_home(repository, parent.as_deref(), id).await?);
            }
            drop(turn);
            self.mark("saved", &ids).await
        })
    }

    async fn run(&self, step: Command) -> Result<String> {
        self.checkout.stdout(self.sandbox.exec().run(step.timeout(PATIENCE)).await?)
    }

    async fn survey(&self) -> Result<Survey> {
        const MAX_HOME: usize = 2 * MAX_LEFTOVERS;
        let mut survey = Survey::default();
        for line in self.run(self.checkout.step("survey", [""; 0])).await?.lines() {
            match line.split_once(' ').unwrap_or_default() {
                ("home", id) => survey.home.push(inside::id(id)?),
                ("replaced", id) => survey.replaced = Some(inside::id(id)?),
                (state, id) => (survey.tip, survey.is_saved) = (Some(inside::id(id)?), state == "saved"),
            }
        }
        // Those that are left out only make the bundle larger.
        survey.home.truncate(MAX_HOME);
        Ok(survey)
    }

    async fn mark(&self, kind: &str, ids: &[&String]) -> Result<()> {
        let step = self.checkout.step("mark", [kind].into_iter().chain(ids.iter().map(|id| id.as_str())));
        self.run(step).await.map(drop)
    }

    /// Gets these commits' objects, leaving out what the host does have of `home`.
    async fn fetch(&self, repository: &Repository<'_>, commits: &[&String], home: &[String]) -> Result<()> {
        let mut args = Vec::new();
        for &id in commits {
            if repository.commit(id).await?.is_none() {
                args.push(id.clone());
            }
        }
        if args.is_empty() {
            return Ok(());
        }
        for id in home {
            args.extend(repository.commit(id).await?.map(|id| format!("^{id}")));
        }
        let (files, path) = (self.sandbox.files(), self.run(self.checkout.step("bundle", args)).await?);
        let mut bundle = tokio::fs::File::from_std(tempfile::tempfile_in(self.sandbox.client.home.state())?);
        let copied = files.read_to(&path, 0, Some(MAX_BUNDLE_LEN + 1), &mut bundle).await;
        files.delete(&path).await?;
        within_limit("bytes of new commits", copied? as usize, MAX_BUNDLE_LEN as usize)?;

        // Unlike a fetch, this checks every object in a bundle with any version of git.
        let mut index = repository.command(&["index-pack", "--stdin", "--fix-thin", "--strict"])?;
        let pack = skip_header(bundle.into_std().await).context("cannot read the sandbox's bundle")?;
        let indexed = output_of(index.stdin(pack)).await?;
        if !indexed.status.success() {
            return Err(Error::invalid("the sandbox's commits did not pass git's checks")
                .with_cause(complaint(&indexed.stderr)));
        }
        for id in commits {
            if repository.commit(id).await?.as_ref() != Some(id) {
                return Err(Error::invalid(format!("the sandbox's bundle lacks the commit {id}")));
            }
        }
        Ok(())
    }
}

async fn list(repository: &Repository<'_>, tip: &str, known: &[&str]) -> Result<Vec<Commit>> {
    let (limit, format) =
        (format!("--max-count={MAX_LISTED}"), "--format=%H%x00%<(200,trunc)%an%x00%<(500,trunc)%s");
    let args = ["rev-list", "--topo-order", "--reverse", "--ignore-missing", &limit, format, tip, "--not"];
    let listing = stdout_of(output_of(repository.command(&args)?.args(known).arg("--")).await?)?;
    let commit = |line: &str| {
        let mut fields = line.splitn(3, '\0').map(|field| field.trim_end().to_owned());
        Some(Commit { id: fields.next()?, author: fields.next()?, subject: fields.next()? })
    };
    Ok(String::from_utf8_lossy(&listing).lines().filter_map(commit).collect())
}

/// Moves to the pack, which follows the first empty line.
fn skip_header(mut bundle: std::fs::File) -> io::Result<std::fs::File> {
    const MAX_HEADER_LEN: u64 = 16 << 20;
    bundle.rewind()?;
    let mut start = 0;
    for line in io::BufReader::new(&bundle).take(MAX_HEADER_LEN).split(b'\n') {
        let line = line?;
        start += line.len() as u64 + 1;
        if line.is_empty() {
            break;
        }
    }
    bundle.seek(io::SeekFrom::Start(start))?;
    Ok(bundle)
}
