//! The second half of an apply: the writes, in the order that the outbox would give them.
//!
//! An entry goes as soon as the source has all of it, so whatever is left after a failure is still staged.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use sandmount_spec::text::printable;
use sandmount_spec::{Applied, Context, SandboxPath};
use sandmount_store::{Error, Nature, Store};

use super::check::{Source, Step};
use super::{Item, Plan, Review, Shape, Stale, ancestors};
use crate::Fs;
use crate::content::Content;
use crate::key::{self, Key};
use crate::outbox::{LANES, lanes_for};
use crate::remote::is_gone;

const OWNER_WRITES: u16 = 0o200;

pub(super) struct Run<'a> {
    pub(super) fs: &'a Arc<Fs>,
    pub(super) store: Arc<dyn Store>,
    pub(super) nature: Nature,
    pub(super) source: Source,
    /// Those that are not finished.
    pub(super) steps: Mutex<BTreeMap<Key, Step>>,
    /// How many entries get their bytes from each key that is not their own.
    pub(super) readers: HashMap<Key, usize>,
    /// The keys of the directories that get something new.
    pub(super) filled: HashSet<Key>,
    outcome: Mutex<(Applied, Stale)>,
}

/// One kind of write, to a path or for [`Self::Note`] and [`Self::Keep`] to the key of a directory.
#[derive(Clone, Copy)]
pub(super) enum Task {
    /// Fetch a staged file's bytes before the key that it reads from changes.
    Detach,
    /// Make a real directory writable, so that it can be emptied.
    Unlock,
    MakeDir,
    Write,
    /// Set a mode or make a symlink, in a store that has them.
    Describe,
    /// Record modes and symlinks in a `.sandmount` object, or remove those of what is in the way.
    Note {
        clearing: bool,
    },
    /// Give a marker to a directory that is about to lose its last key.
    Keep,
    Remove,
}

impl Review {
    /// Records that a plan is about to be applied, so that what is left of it is known after a crash.
    pub fn approve(&self, plan: &Plan, digest: &str) -> sandmount_spec::Result<()> {
        let (mut state, digest) = (self.fs.state.lock(), Arc::<str>::from(digest));
        for path in plan.steps.keys() {
            state.stage.amend(path, |staged| staged.approved = Some(digest.clone()));
        }
        state.save().context("cannot write the journal")
    }

    /// Carries out a plan that has no conflicts and has been approved.
    pub async fn apply(&self, plan: Plan) -> (Applied, Stale) {
        let mut readers = HashMap::new();
        for (path, staged) in self.fs.state.lock().stage.below("") {
            let sources = staged.after.iter().filter_map(Item::content).flat_map(Content::sources);
            let mut sources: Vec<_> = sources.filter(|source| *source != path).collect();
            sources.dedup();
            sources.into_iter().for_each(|source| *readers.entry(source.clone()).or_default() += 1);
        }
        let store = self.fs.remote.store();
        let kept = plan.steps.iter().filter(|(_, step)| step.wanted.is_some());
        let filled = kept.map(|(path, _)| key::split(path).0.into()).collect();
        let (nature, steps) = (store.nature(), Mutex::new(plan.steps));
        let run = Run {
            fs: &self.fs,
            store,
            nature,
            source: plan.source,
            steps,
            readers,
            filled,
            outcome: Mutex::default(),
        };
        run.all().await;
        run.outcome.into_inner()
    }
}

impl Run<'_> {
    async fn all(&self) {
        let in_the_way = self.in_the_way();
        self.each(Task::Detach, self.at_risk(&in_the_way)).await;
        // Recovery deletes the copies that the journal does not name, and they may soon be the only ones.
        if let Err(errno) = self.fs.sync_journal().await {
            let error = sandmount_spec::Error::from(std::io::Error::from(errno));
            self.outcome.lock().0.error.get_or_insert(error.context("cannot write the journal"));
            return;
        }
        if self.nature.posix {
            let is_locked = |now: &Item| now.is_dir() && now.meta.mode & OWNER_WRITES == 0;
            let goes = |step: &Step| !step.wanted.as_ref().is_some_and(Item::is_dir);
            self.each(
                Task::Unlock,
                self.paths(|step| goes(step) && step.now.as_ref().is_some_and(is_locked)),
            )
            .await;
        } else {
            self.each(Task::Note { clearing: true }, parents(&in_the_way)).await;
        }
        self.remove(in_the_way).await;

        let is_dir = |step: &Step| step.wanted.as_ref().is_some_and(Item::is_dir);
        // A directory that may not be written gets its mode last.
        let is_writable =
            |step: &Step| step.wanted.as_ref().is_some_and(|item| item.meta.mode & OWNER_WRITES != 0);
        self.each(Task::MakeDir, self.paths(|step| is_dir(step) && step.now.is_none())).await;
        if self.nature.posix {
            self.each(Task::Describe, self.paths(|step| is_dir(step) && is_writable(step))).await;
        }
        let needs_bytes =
            |step: &Step| step.wanted.as_ref().and_then(Item::content).is_some() && !step.has_bytes;
        self.each(Task::Write, self.paths(|step| needs_bytes(step) && step.now.is_none())).await;
        self.each(Task::Write, self.paths(needs_bytes)).await;

        let removals = self.paths(|step| step.wanted.is_none());
        if self.nature.posix {
            self.each(Task::Describe, self.paths(|step| step.wanted.is_some() && !is_dir(step))).await;
        } else {
            self.each(Task::Note { clearing: false }, parents(&self.paths(|_| true))).await;
        }
        if !self.nature.directories {
            self.each(Task::Keep, parents(&removals)).await;
        }
        self.remove(removals).await;
        self.each(Task::Describe, self.paths(is_dir)).await;
    }

    fn paths(&self, filter: impl Fn(&Step) -> bool) -> Vec<Key> {
        self.steps.lock().iter().filter(|(_, step)| filter(step)).map(|(path, _)| path.clone()).collect()
    }

    /// What must go before something of another kind can take its name.
    fn in_the_way(&self) -> Vec<Key> {
        let steps = self.steps.lock();
        steps.keys().filter(|path| is_in_the_way(&steps, path)).cloned().collect()
    }

    /// The entries that read from a key which changes before they are written, or while they stay staged.
    fn at_risk(&self, in_the_way: &[Key]) -> Vec<Key> {
        let (state, steps) = (self.fs.state.lock(), self.steps.lock());
        let is_at_risk = |path: &Key, source: &Key| {
            let Some(step) = steps.get(source).filter(|_| source != path) else { return false };
            match steps.get(path) {
                Some(reader) if reader.has_bytes => false,
                Some(_) => step.wanted.is_some() || in_the_way.binary_search(source).is_ok(),
                None => true,
            }
        };
        let contents = state
            .stage
            .below("")
            .filter_map(|(path, staged)| Some((path, staged.after.as_ref()?.content()?)));
        let at_risk =
            contents.filter(|(path, content)| content.sources().any(|source| is_at_risk(path, source)));
        at_risk.map(|(path, _)| path.clone()).collect()
    }

    /// Files first, and then directories from the deepest up.
    async fn remove(&self, paths: Vec<Key>) {
        let mut rounds = BTreeMap::<usize, Vec<Key>>::new();
        for path in paths {
            let is_dir =
                self.steps.lock().get(&path).is_some_and(|step| step.now.as_ref().is_some_and(Item::is_dir));
            rounds.entry(if is_dir { ancestors(&path).count() } else { usize::MAX }).or_default().push(path);
        }
        for round in rounds.into_values().rev() {
            self.each(Task::Remove, round).await;
        }
    }

    /// After a failure nothing more starts, but what has started is seen to its end.
    async fn each(&self, task: Task, paths: Vec<Key>) {
        let (mut waiting, mut running, mut lanes) = (paths.into_iter(), FuturesUnordered::new(), 0);
        loop {
            while lanes < LANES
                && !self.has_failed()
                && let Some(path) = waiting.next()
            {
                let size = self.steps.lock().get(&path).and_then(|step| step.wanted.as_ref().map(Item::size));
                let needs = lanes_for(size.unwrap_or(0));
                lanes += needs;
                running.push(self.attempt(task, path, needs));
            }
            let Some(freed) = running.next().await else { return };
            lanes -= freed;
        }
    }

    fn has_failed(&self) -> bool {
        let (applied, _) = &*self.outcome.lock();
        applied.error.is_some() || !applied.conflicts.is_empty()
    }

    async fn attempt(&self, task: Task, path: Key, lanes: u64) -> u64 {
        let result = Box::pin(self.perform(task, &path)).await;
        let saved = self.fs.state.lock().save();
        let (applied, _) = &mut *self.outcome.lock();
        let error: sandmount_spec::Error = match (result, saved) {
            (Ok(()), Ok(())) => return lanes,
            (Err(error), _) if is_gone(&error) => {
                applied.conflicts.extend(SandboxPath::new(self.fs.options.path.join(&*path)));
                return lanes;
            }
            (Err(error), _) => Error::into(error),
            (_, Err(error)) => error.into(),
        };
        applied
            .error
            .get_or_insert(error.context(format!("cannot apply {}", printable(&self.fs.path_of(&path)))));
        lanes
    }

    /// The source has `now` at `path`, which is part of the way.
    pub(super) fn progress(&self, path: &Key, now: Option<Item>) {
        let content = now.as_ref().and_then(Item::content).cloned();
        if let Some(step) = self.steps.lock().get_mut(path) {
            (step.now, step.has_bytes) = (now.clone(), content.is_some());
        }
        let mut state = self.fs.state.lock();
        state.stage.amend(path, |staged| (staged.before, staged.same_bytes) = (now, None));
        state.outbox.recent.touch(path);
        drop(state);
        content.into_iter().for_each(|content| self.set_content(path, content));
    }

    /// The staged file at `path` has the same bytes somewhere else.
    pub(super) fn set_content(&self, path: &Key, content: Content) {
        if let Some(wanted) = self.steps.lock().get_mut(path).and_then(|step| step.wanted.as_mut()) {
            wanted.shape = Shape::File(content.clone());
        }
        self.unlink_from_others(path);
        let mut state = self.fs.state.lock();
        state.stage.amend(path, |staged| {
            staged.after.iter_mut().for_each(|after| after.shape = Shape::File(content.clone()))
        });
        if let Some(file) = state.tree.find(path).and_then(|ino| state.tree.file_mut(ino).ok()) {
            file.read.forget_earlier();
            file.content = Some(content);
        }
    }

    /// The source has no hard links, so from here on this name is a node of its own.
    fn unlink_from_others(&self, path: &Key) {
        let state = &mut *self.fs.state.lock();
        let mut unlinked = None;
        state.stage.amend(path, |staged| {
            unlinked = staged.after.as_mut().and_then(|after| after.link.take().map(|_| after.clone()));
        });
        let (dir, name) = key::split(path);
        if let Some((item, dir)) = unlinked.zip(state.tree.find(dir))
            && state.tree.child(dir, name).is_some_and(|ino| state.tree.has_links(ino))
        {
            state.drop_name(dir, name, &mut self.outcome.lock().1);
            state.tree.add(dir, name.into(), item.body(), item.meta);
        }
    }

    /// The source has all that it is to have at `path`.
    pub(super) fn finish(&self, path: &Key) {
        let Some(step) = self.steps.lock().remove(path) else { return };
        if let Some(content) = step.now.as_ref().and_then(Item::content).filter(|_| step.wanted.is_some()) {
            self.set_content(path, content.clone());
        }
        self.unlink_from_others(path);
        let (state, (applied, stale)) = (&mut *self.fs.state.lock(), &mut *self.outcome.lock());
        state.stage.forget(path);
        // A listing that is on its way may be from before.
        let dir_key = key::join_dir(path, "");
        state.outbox.recent.touch(path);
        state.outbox.recent.touch(&dir_key);
        if let Some(dir) = state.tree.find(&dir_key).and_then(|ino| state.tree.dir_mut(ino).ok()) {
            dir.listed.set_ours(false, &mut state.outbox.recent);
        }
        let (dir, name) = key::split(path);
        if let Some(dir) =
            state.tree.find(dir).filter(|&dir| step.wanted.is_none() && state.tree.child(dir, name).is_none())
        {
            // A directory stays if others have added to it.
            state.drop_name(dir, name, stale);
        }
        applied.applied.extend(step.change);
    }
}

pub(super) fn is_in_the_way(steps: &BTreeMap<Key, Step>, path: &str) -> bool {
    let changes_kind = |path: &str| {
        let both = steps.get(path).and_then(|step| step.now.as_ref().zip(step.wanted.as_ref()));
        both.is_some_and(|(now, wanted)| now.kind() != wanted.kind())
    };
    let is_removal = steps.get(path).is_some_and(|step| step.wanted.is_none());
    changes_kind(path) || (is_removal && ancestors(path).any(changes_kind))
}

/// The keys of the directories that hold these paths.
fn parents(paths: &[Key]) -> Vec<Key> {
    let mut parents: Vec<Key> = paths.iter().map(|path| key::split(path).0.into()).collect();
    parents.sort();
    parents.dedup();
    parents
}
