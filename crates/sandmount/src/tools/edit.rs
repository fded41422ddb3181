//! The tool that replaces text in a file. When the text does not match, it shows why.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use sandmount_spec::text::within_limit;
use sandmount_spec::{Error, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::OwnedMutexGuard;

use super::text::count;
use super::{Action, Effect, ToolResult, clip, expand, files, mounts};
use crate::{Sandbox, lock};

const MAX_FILE_LEN: usize = 16 << 20;
/// Lines that are shown on each side of an edit.
const AROUND: usize = 3;

/// Replace exact text in a file. `old_string` must match the file to the character, indentation included,
/// and in just one place: add the lines around it until it does, or set `replace_all`. Read the file first.
/// You get the edited lines back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditFile {
    /// The file.
    path: String,
    /// The text to replace.
    #[serde(alias = "old", alias = "old_str", alias = "old_text", alias = "oldText")]
    old_string: String,
    /// The text to put in its place. It may be empty.
    #[serde(alias = "new", alias = "new_str", alias = "new_text", alias = "newText")]
    new_string: String,
    /// Replace every occurrence.
    #[serde(default)]
    replace_all: bool,
}

impl Action for EditFile {
    const NAME: &'static str = "edit_file";
    const EFFECT: Effect = Effect::Changes;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let (path, turn, mut bytes) =
            (expand(sandbox, &self.path).await, take_turn(sandbox).await, Vec::new());
        if let Err(error) = sandbox.files().read_to(&path, 0, Some(MAX_FILE_LEN as u64 + 1), &mut bytes).await
        {
            return Err(files::explain_read(sandbox, &path, error).await);
        }
        within_limit("bytes in a file to edit", bytes.len(), MAX_FILE_LEN)?;
        let before = String::from_utf8(bytes).map_err(|_| {
            Error::invalid(format!("{} is not UTF-8 text", self.path)).with_hint("change it with run_code")
        })?;
        let (after, summary) = self.apply(&before)?;

        // It is written in place, which keeps its owner, links and content type. So the write must not be
        // cancelled halfway, and one that fails, as on a full disk, is undone.
        let (owner, target) = (sandbox.clone(), path.clone());
        let write = tokio::spawn(async move {
            let _turn = turn;
            let written = owner.files().write(&target, after).await;
            if written.is_err() {
                let _ = owner.files().write(&target, before).await;
            }
            written
        });
        mounts::explain_write(sandbox, &[&path], write.await.map_err(std::io::Error::other)?).await?;
        Ok(ToolResult::new(summary))
    }
}

impl EditFile {
    /// The new text, and what to tell the model.
    fn apply(&self, text: &str) -> Result<(String, String)> {
        if self.old_string.is_empty() {
            return Err(Error::invalid("`old_string` is empty").with_hint("to make a file, use write_file"));
        }
        if self.old_string == self.new_string {
            return Err(Error::invalid("`old_string` and `new_string` are the same"));
        }
        // A model writes `\n`, whatever the file has.
        let with_crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
        let is_crlf = text.contains("\r\n") && text.contains(&with_crlf(&self.old_string));
        let spell = |text: &str| if is_crlf { with_crlf(text) } else { text.to_owned() };
        let (old, new) = (spell(&self.old_string), spell(&self.new_string));

        let line_of = |text: &str, index: usize| text[..index].matches('\n').count() + 1;
        let first = text.find(&old).ok_or_else(|| self.no_match(text))?;
        let places = text.matches(&old).count();
        if places > 1 && !self.replace_all {
            let lines = text.match_indices(&old).take(10).map(|(index, _)| line_of(text, index).to_string());
            let lines = lines.collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format!("`old_string` is in {places} places, from lines {lines}"))
                .with_hint("add the lines around it so that it is in one, or set `replace_all`"));
        }
        let length = text.len() - places * old.len() + places.saturating_mul(new.len());
        within_limit("bytes in the edited file", length, MAX_FILE_LEN)?;
        let after = text.replace(&old, &new);
        let shown = excerpt(&after, line_of(text, first), new.lines().count(), AROUND);
        Ok((after, format!("Made {} in {}:\n{shown}", count(places, "replacement"), self.path)))
    }

    fn no_match(&self, text: &str) -> Error {
        const MAX_COMPARED: usize = 20;
        let error = Error::invalid(format!("`old_string` is not in {}", self.path));
        let wanted: Vec<_> = self.old_string.lines().map(str::trim).collect();
        let lines: Vec<_> = text.lines().map(str::trim).collect();
        let likeness = |window: &[&str]| -> usize {
            let pairs = window.iter().zip(&wanted).take(MAX_COMPARED);
            pairs.filter(|(line, wanted)| line == wanted).map(|(line, _)| line.len()).sum()
        };
        let windows = lines.windows(wanted.len().clamp(1, lines.len().max(1))).enumerate().rev();
        match windows.map(|(index, window)| (likeness(window), index)).max_by_key(|(likeness, _)| *likeness) {
            Some((4.., index)) => error.with_hint(format!(
                "the nearest text is below, after each line's number and a tab. Check the white space too.\n{}",
                excerpt(text, index + 1, wanted.len(), 0)
            )),
            _ => error.with_hint("read the file again, and copy the text exactly"),
        }
    }
}

fn excerpt(text: &str, first: usize, length: usize, around: usize) -> String {
    let start = first.saturating_sub(around + 1);
    let lines = text.lines().zip(1..).skip(start).take(first - 1 - start + length + around);
    clip(&lines.map(|(line, number)| format!("{number}\t{line}")).collect::<Vec<_>>().join("\n"), 4000)
}

/// A model sends several edits of one file at once, and each must see the one before it.
pub(super) async fn take_turn(sandbox: &Sandbox) -> OwnedMutexGuard<()> {
    static TURNS: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let turn = {
        let mut turns = lock(&TURNS);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let slot = turns.entry(sandbox.name().to_string()).or_default();
        let turn = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&turn);
        turn
    };
    turn.lock_owned().await
}
