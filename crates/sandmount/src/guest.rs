//! Acts in a sandbox within its term, as one of its users. The agent holds the commands and the watches.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use sandmount_agent::guest::{Action, Change, Entry, GuestCall, Held, Selector, Start, Watch};
use sandmount_agent::protocol::{Attributes, BYTES, User, WriteMode};
use sandmount_agent::{Call, Channel, Event, Frame, gone};
use sandmount_spec::text::within_limit;
use sandmount_spec::{Context, Error, OutputStream, Result};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::files::checked;
use crate::{Files, Sandbox};

/// From [`Sandbox::enter`].
#[derive(Clone)]
pub struct Guest {
    sandbox: Sandbox,
    user: User,
    other_user: Option<String>,
}

impl Sandbox {
    /// `None` if it has no such user. It is `NotReady` while paused, and `NotFound` once its term is over.
    #[doc(hidden)]
    pub async fn enter(&self, user: Option<&str>) -> Result<Option<Guest>> {
        let as_guest = |ids| Sandbox { guest: Some(ids), ..self.clone() };
        let other_user = user.map(str::to_owned);
        let found: Option<User> = ask(&as_guest((0, 0)), GuestCall::Enter(other_user.clone())).await?;
        Ok(found.map(|user| Guest { sandbox: as_guest((user.uid, user.gid)), user, other_user }))
    }
}

async fn call(sandbox: &Sandbox, call: GuestCall) -> Result<Channel> {
    Ok(sandbox.call_agent(&Call::Guest(Box::new(call))).await?.0)
}

async fn ask<T: DeserializeOwned>(sandbox: &Sandbox, question: GuestCall) -> Result<T> {
    call(sandbox, question).await?.reader.reply().await
}

impl Guest {
    /// Its user's name, unless that is the default one.
    pub fn other_user(&self) -> Option<&str> {
        self.other_user.as_deref()
    }

    /// What these calls make is the user's, and no permission bit stops them.
    pub fn files(&self) -> Files<'_> {
        self.sandbox.files()
    }

    pub async fn start(&self, start: Start) -> Result<Attached> {
        start.command.validate()?;
        Attached::new(call(&self.sandbox, GuestCall::Start(start)).await?).await
    }

    pub async fn attach(&self, selector: Selector) -> Result<Attached> {
        Attached::new(call(&self.sandbox, GuestCall::Attach(selector)).await?).await
    }

    pub async fn commands(&self) -> Result<Vec<Held>> {
        ask(&self.sandbox, GuestCall::Commands).await
    }

    /// Writes to a command's input, as fast as it reads.
    pub async fn write(&self, selector: Selector, bytes: &[u8]) -> Result<()> {
        let mut channel = call(&self.sandbox, GuestCall::Write(selector)).await?;
        // If the agent has refused already, its reply says why.
        if channel.writer.send_data(BYTES, bytes).await.is_ok() {
            let _ = channel.writer.send(&()).await;
        }
        channel.reader.reply().await
    }

    pub async fn act(&self, selector: Selector, action: Action) -> Result<()> {
        ask(&self.sandbox, GuestCall::Act(selector, action)).await
    }

    /// Streams a file in, in place, as `>` in a shell would.
    pub async fn overwrite(&self, path: &Path, contents: impl AsyncRead + Unpin) -> Result<()> {
        self.files().send(path, WriteMode::Truncate, Attributes::default(), contents).await
    }

    /// Replaces a file's extended attributes below `user.` that start with `prefix`.
    pub async fn annotate(&self, path: &Path, prefix: &str, notes: BTreeMap<String, String>) -> Result<()> {
        let annotated = ask(&self.sandbox, GuestCall::Annotate(checked(path)?.into(), prefix.into(), notes));
        annotated.await.with_context(|| format!("cannot set the metadata of {}", path.display()))
    }

    pub async fn describe(&self, path: &Path) -> Result<Entry> {
        let entries = self.inspect(path, 0).await.with_context(|| format!("cannot find {}", path.display()));
        entries?.pop().ok_or_else(gone)
    }

    /// What is in a folder, down to `depth` levels. It follows no link below the folder.
    pub async fn list(&self, folder: &Path, depth: usize) -> Result<Vec<Entry>> {
        self.inspect(folder, depth.max(1)).await.with_context(|| format!("cannot list {}", folder.display()))
    }

    async fn inspect(&self, path: &Path, depth: usize) -> Result<Vec<Entry>> {
        const MAX_ENTRIES: usize = 200_000;
        const MAX_TEXT_LEN: usize = 64 << 20;
        let mut channel = call(&self.sandbox, GuestCall::Inspect(checked(path)?.into(), depth)).await?;
        let (mut all, mut text_len) = (Vec::new(), 0);
        loop {
            let batch: Vec<Entry> = channel.reader.reply().await?;
            if batch.is_empty() {
                return Ok(all);
            }
            text_len += batch.iter().map(length_of_text).sum::<usize>();
            all.extend(batch);
            within_limit("entries in a listing", all.len(), MAX_ENTRIES)?;
            within_limit("bytes of text in a listing", text_len, MAX_TEXT_LEN)?;
        }
    }

    pub async fn watch(&self, watch: Watch) -> Result<Watching> {
        checked(&watch.folder)?;
        let mut channel = call(&self.sandbox, GuestCall::Watch(watch)).await?;
        channel.reader.reply::<()>().await?;
        Ok(Watching(channel))
    }

    /// Starts a watch that gathers changes until they are taken, and returns its id.
    pub async fn gather(&self, watch: Watch) -> Result<u64> {
        checked(&watch.folder)?;
        ask(&self.sandbox, GuestCall::Gather(watch)).await
    }

    pub async fn take_changes(&self, id: u64) -> Result<Vec<Change>> {
        ask(&self.sandbox, GuestCall::TakeChanges(id)).await
    }

    pub async fn stop_gathering(&self, id: u64) -> Result<()> {
        ask(&self.sandbox, GuestCall::StopGathering(id)).await
    }

    /// A connection to a port on the sandbox's loopback.
    pub async fn connect(&self, port: u16) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>> {
        let (mut channel, _) = self.sandbox.call_agent(&Call::Connect(port)).await?;
        channel.reader.reply::<()>().await?;
        Ok(channel.into_bytes())
    }

    /// An absolute path. A relative one, and `~`, start from the user's home.
    pub fn locate(&self, path: &str) -> Result<PathBuf> {
        let path = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            _ => path,
        };
        if path.contains('\0') {
            return Err(Error::invalid("a path cannot contain a NUL byte"));
        }
        let mut located = PathBuf::from("/");
        for part in self.user.home.join(path).components() {
            match part {
                Component::ParentDir => drop(located.pop()),
                part => located.push(part),
            }
        }
        Ok(located)
    }
}

fn length_of_text(entry: &Entry) -> usize {
    let notes: usize = entry.notes.iter().map(|(name, value)| name.len() + value.len() + 64).sum();
    let target = entry.info.target().map_or(0, |target| target.as_os_str().len());
    entry.path.len() + entry.info.name.len() + entry.owner.len() + entry.group.len() + target + notes
}

/// A held command's output. Dropping it leaves the command running.
pub struct Attached {
    pub held: Held,
    channel: Channel,
}

impl Attached {
    async fn new(mut channel: Channel) -> Result<Self> {
        Ok(Self { held: channel.reader.reply().await?, channel })
    }

    pub async fn next(&mut self) -> Result<Event> {
        Ok(match self.channel.reader.next().await?.ok_or_else(gone)? {
            Frame::Message(exit) => Event::Exit(exit),
            Frame::Data(1, bytes) => Event::Output(OutputStream::Stdout, bytes),
            Frame::Data(_, bytes) => Event::Output(OutputStream::Stderr, bytes),
        })
    }
}

/// Dropping it ends the watch.
pub struct Watching(Channel);

impl Watching {
    pub async fn next(&mut self) -> Result<Vec<Change>> {
        self.0.reader.reply().await
    }
}
