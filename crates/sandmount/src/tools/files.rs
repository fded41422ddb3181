//! The tools that write, describe, copy, move and delete files.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use sandmount_spec::text::{printable, unknown};
use sandmount_spec::{Error, ErrorKind, FileKind, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::mounts::{absolute, explain_write};
use super::text::count;
use super::{Action, Effect, ToolResult, clip, edit, expand};
use crate::Sandbox;

/// Adds to a failed read what the model may have meant.
pub(super) async fn explain_read(sandbox: &Sandbox, path: &Path, error: Error) -> Error {
    const MAX_NAMES: usize = 40;
    if error.kind() != ErrorKind::NotFound {
        let is_folder = sandbox.files().stat(path).await.is_ok_and(|info| info.kind == FileKind::Directory);
        return if is_folder { error.with_hint("it is a folder: use list_files") } else { error };
    }
    let Ok(context) = sandbox.context().await else { return error };
    let path = absolute(&context, path);
    for (missing, folder) in path.ancestors().zip(path.ancestors().skip(1)).take(16) {
        let Ok(entries) = sandbox.files().list(folder).await else { continue };
        let names: Vec<_> = entries.iter().filter_map(|entry| entry.name.to_str()).collect();
        let missing = missing.file_name().unwrap_or_default().to_string_lossy();
        if names.contains(&&*missing) {
            break;
        }
        // The names that start most like it, since a folder may have millions.
        let start = names.partition_point(|name| *name < &*missing).saturating_sub(MAX_NAMES / 2);
        let near = &names[start..names.len().min(start + MAX_NAMES)];
        let choices = unknown("name", &missing, near);
        let choices = if near.is_empty() { "it is empty" } else { choices.hint().unwrap_or_default() };
        return error.with_hint(clip(&format!("{} has no `{missing}`; {choices}", folder.display()), 1500));
    }
    error
}

/// Write a text file, replacing what it held, or add to its end. Missing folders are made. To change a part
/// of a file, use edit_file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteFile {
    /// The file.
    path: String,
    /// The text, exactly as it is to be.
    content: String,
    /// Add to the end of the file instead.
    #[serde(default)]
    append: bool,
}

impl Action for WriteFile {
    const NAME: &'static str = "write_file";
    const EFFECT: Effect = Effect::Changes;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let (path, _turn) = (expand(sandbox, &self.path).await, edit::take_turn(sandbox).await);
        let (verb, written) = if self.append {
            ("Appended", sandbox.files().append(&path, &self.content).await)
        } else {
            ("Wrote", sandbox.files().write(&path, &self.content).await)
        };
        explain_write(sandbox, &[&path], written).await?;
        Ok(ToolResult::new(format!("{verb} {} to {}.", count(self.content.len(), "byte"), self.path)))
    }
}

/// Get the type, size, permissions and modification time of a file or folder, and the mount that it is in.
/// A symlink is described itself.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Stat {
    /// The file or folder.
    path: String,
}

impl Action for Stat {
    const NAME: &'static str = "stat";
    const EFFECT: Effect = Effect::Reads;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        /// The end of the year 9999, past which a time has no usual spelling.
        const LAST_MS: i64 = 253_402_300_799_000;
        let path = expand(sandbox, &self.path).await;
        let info = match sandbox.files().stat(&path).await {
            Ok(info) => info,
            Err(error) => return Err(explain_read(sandbox, &path, error).await),
        };
        let context = sandbox.context().await?;
        let path = absolute(&context, &path);
        let kind = match (info.kind, info.target()) {
            (_, Some(target)) => format!("symlink to {}", printable(&target.to_string_lossy())),
            (kind, None) => format!("{kind:?}").to_lowercase(),
        };
        let modified = UNIX_EPOCH + Duration::from_millis(info.modified_ms.clamp(0, LAST_MS) as u64);
        let mount =
            context.mount_at(&path).map(|mount| format!("\nmount: {} ({})", mount.path, mount.access().0));
        Ok(ToolResult::new(format!(
            "path: {}\ntype: {kind}\nsize: {}\nmode: {:04o}\nmodified: {}{}",
            path.display(),
            info.size,
            info.mode,
            humantime::format_rfc3339_seconds(modified),
            mount.unwrap_or_default()
        )))
    }
}

/// Make a folder, with any missing parents. It is fine if it exists.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Mkdir {
    /// The folder.
    path: String,
}

impl Action for Mkdir {
    const NAME: &'static str = "mkdir";
    const EFFECT: Effect = Effect::Adds;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let path = expand(sandbox, &self.path).await;
        explain_write(sandbox, &[&path], sandbox.files().mkdir(&path).await).await?;
        Ok(ToolResult::new(format!("The folder {} is there.", self.path)))
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Transfer {
    /// The file or folder.
    #[serde(alias = "source", alias = "from")]
    path: String,
    /// Its new path, with its name. Missing folders are made.
    #[serde(alias = "to")]
    destination: String,
    /// Go ahead even if the destination exists.
    #[serde(default)]
    overwrite: bool,
}

impl Transfer {
    async fn run(self, sandbox: &Sandbox, moves: bool) -> Result<ToolResult> {
        let (from, to) = (expand(sandbox, &self.path).await, expand(sandbox, &self.destination).await);
        let files = sandbox.files();
        if let Err(error) = files.stat(&from).await {
            return Err(explain_read(sandbox, &from, error).await);
        }
        if !self.overwrite && files.exists(&to).await? {
            return Err(Error::new(ErrorKind::AlreadyExists, format!("{} exists", self.destination))
                .with_hint("give the whole new path, with its name, or set `overwrite`"));
        }
        if moves {
            explain_write(sandbox, &[&from, &to], files.rename(&from, &to).await).await?;
        } else {
            explain_write(sandbox, &[&to], files.copy(&from, &to).await).await?;
        }
        let verb = if moves { "Moved" } else { "Copied" };
        Ok(ToolResult::new(format!("{verb} {} to {}.", self.path, self.destination)))
    }
}

/// Copy a file, or a folder with all that is in it, also from one mount to another. With `overwrite`, files
/// are replaced and folders are merged.
#[derive(Deserialize, JsonSchema)]
pub(super) struct CopyPath(Transfer);

impl Action for CopyPath {
    const NAME: &'static str = "copy";
    const EFFECT: Effect = Effect::Changes;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        self.0.run(sandbox, false).await
    }
}

/// Move or rename a file or folder, also from one mount to another.
#[derive(Deserialize, JsonSchema)]
pub(super) struct MovePath(Transfer);

impl Action for MovePath {
    const NAME: &'static str = "move";
    const EFFECT: Effect = Effect::Changes;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        self.0.run(sandbox, true).await
    }
}

/// Delete a file, a symlink or a folder. It cannot be undone.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Delete {
    /// The file or folder.
    path: String,
    /// Delete a folder with all that is in it.
    #[serde(default)]
    recursive: bool,
}

impl Action for Delete {
    const NAME: &'static str = "delete";
    const EFFECT: Effect = Effect::Changes;

    async fn run(self, sandbox: &Sandbox) -> Result<ToolResult> {
        let (path, files) = (expand(sandbox, &self.path).await, sandbox.files());
        let deleted = if self.recursive {
            // It would empty the mount, and only then find that the mount itself cannot go.
            let context = sandbox.context().await?;
            let whole = absolute(&context, &path);
            if let Some(mount) = context.mounts.iter().find(|mount| mount.path.as_path().starts_with(&whole))
            {
                let (mode, _) = mount.access();
                return Err(Error::invalid(format!(
                    "{} is a {mode} mount, so nothing was deleted",
                    mount.path
                ))
                .with_hint("a mount itself cannot be deleted, only what is in a writable one"));
            }
            files.delete_all(&path).await
        } else {
            files.delete(&path).await.map_err(|error| match error.kind() {
                ErrorKind::Conflict => error.with_hint("for a folder that is not empty, set `recursive`"),
                _ => error,
            })
        };
        explain_write(sandbox, &[&path], deleted).await?;
        Ok(ToolResult::new(format!("Deleted {}.", self.path)))
    }
}
