//! `filesystem.Filesystem`: all that is done to files, apart from reading and writing them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use sandmount::internal::Guest;
use sandmount::internal::guest::{Change, ChangeKind, Entry, Watch};
use sandmount::{Error, ErrorKind, FileKind, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Visit;
use super::connect::{Reply, Rpc};
use crate::compat::e2b::view;
use crate::web::Answer;

/// A file's metadata are its extended attributes that start with `user.` and this.
pub(super) const METADATA_PREFIX: &str = "e2b.";

/// Any of the service's requests. A field that has its default is not sent.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Request {
    path: String,
    source: String,
    destination: String,
    depth: usize,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

pub(super) async fn answer(method: &str, mut rpc: Rpc) -> Answer<Reply> {
    let request: Request = rpc.request().await?;
    let guest = &rpc.visit.guest;
    let path = guest.locate(&request.path)?;
    let watch =
        || Watch { folder: path.clone(), recursive: request.recursive, with_entries: request.include_entry };
    let watcher = || {
        u64::from_str_radix(&request.watcher_id, 16)
            .map_err(|_| Error::new(ErrorKind::NotFound, "there is no such watcher"))
    };
    Ok(Reply::One(match method {
        "Stat" => describe(guest, &path).await?,
        "MakeDir" => {
            make_folder(guest, &path).await?;
            describe(guest, &path).await?
        }
        "Move" => {
            let (from, to) = (
                named(guest, "source", &request.source)?,
                named(guest, "destination", &request.destination)?,
            );
            guest.files().rename(from, &to).await?;
            describe(guest, &to).await?
        }
        "ListDir" => {
            let entries = guest.list(&path, request.depth).await?;
            json!({ "entries": entries.into_iter().map(entry_json).collect::<Vec<_>>() })
        }
        "Remove" => match guest.files().delete_all(named(guest, "path", &request.path)?).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => json!({}),
        },
        "WatchDir" => return Ok(changes(&rpc.visit, watch()).await?),
        "CreateWatcher" => json!({ "watcherId": format!("{:x}", guest.gather(watch()).await?) }),
        "GetWatcherEvents" => {
            let changes = guest.take_changes(watcher()?).await?;
            json!({ "events": changes.into_iter().map(change_json).collect::<Vec<_>>() })
        }
        "RemoveWatcher" => guest.stop_gathering(watcher()?).await.map(|()| json!({}))?,
        _ => return Err(super::no_such_call()),
    }))
}

/// An empty path means the home folder, which nobody moves or removes by leaving a field out.
fn named(guest: &Guest, field: &str, path: &str) -> Result<PathBuf> {
    if path.is_empty() {
        return Err(Error::invalid(format!("`{field}` is empty")));
    }
    guest.locate(path)
}

async fn describe(guest: &Guest, path: &Path) -> Result<Value> {
    Ok(json!({ "entry": entry_json(guest.describe(path).await?) }))
}

async fn make_folder(guest: &Guest, path: &Path) -> Result<()> {
    match guest.files().stat_target(path).await {
        Ok(there) if there.kind == FileKind::Directory => {
            Err(Error::new(ErrorKind::AlreadyExists, format!("{} already exists", path.display())))
        }
        Ok(_) => Err(Error::invalid(format!("{} already exists, and is not a folder", path.display()))),
        Err(_) => guest.files().mkdir(path).await,
    }
}

async fn changes(visit: &Visit, watch: Watch) -> Result<Reply> {
    let state = (visit.guest.watch(watch).await?, visit.server.clone());
    let batches = stream::try_unfold(state, |(mut watching, server)| async move {
        let batch = server.until_stopping(watching.next()).await?;
        let messages = batch.into_iter().map(|change| Ok(json!({ "filesystem": change_json(change) })));
        Result::<_>::Ok(Some((stream::iter(messages), (watching, server))))
    });
    let start = stream::iter([Ok(json!({ "start": {} }))]);
    Ok(Reply::many(start.chain(batches.try_flatten()), json!({ "keepalive": {} })))
}

fn change_json(change: Change) -> Value {
    let kind = match change.kind {
        ChangeKind::Created => "EVENT_TYPE_CREATE",
        ChangeKind::Written => "EVENT_TYPE_WRITE",
        ChangeKind::Removed => "EVENT_TYPE_REMOVE",
        ChangeKind::Renamed => "EVENT_TYPE_RENAME",
        ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
    };
    json!({ "name": change.path, "type": kind, "entry": change.entry.map(entry_json) })
}

fn entry_json(entry: Entry) -> Value {
    let Entry { path, info, target_kind, owner, group, notes } = entry;
    let kind = match target_kind.unwrap_or(info.kind) {
        FileKind::File => "FILE_TYPE_FILE",
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        FileKind::Other => "FILE_TYPE_UNSPECIFIED",
    };
    let metadata =
        notes.iter().filter_map(|(name, value)| Some((name.strip_prefix(METADATA_PREFIX)?, value)));
    json!({
        "name": info.name.to_string_lossy(),
        "path": path,
        "type": kind,
        "size": info.size.min(i64::MAX.unsigned_abs()).to_string(),
        "mode": info.mode & 0o777,
        "permissions": permissions(info.kind, info.mode),
        "owner": owner,
        "group": group,
        "modifiedTime": view::time(SystemTime::UNIX_EPOCH + Duration::from_millis(info.modified_ms.max(0).unsigned_abs())),
        "isSymlink": info.kind == FileKind::Symlink,
        "symlinkTarget": info.target().map(Path::to_string_lossy),
        "metadata": metadata.collect::<BTreeMap<_, _>>(),
    })
}

/// As Go prints a mode.
fn permissions(kind: FileKind, mode: u32) -> String {
    let first = match kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if mode >> bit & 1 == 1 { letter } else { '-' });
    [first].into_iter().chain(bits).collect()
}
