//! The mount server as a root process on a rented machine, and the program that carries a request to it.
//!
//! It outlives the host's supervisor, goes on uploading, and flushes by itself before the service's deadline.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, process, thread};

use base64::prelude::*;
use ring::digest;
use sandmount_mounts::{Config, IdMap, Ids, MountServer};
use sandmount_providers::rented::{Placements, RESTARTED};
use sandmount_spec::{Context, Error, ErrorKind, MountSpec, Result, SandboxPath};
use serde::Serialize;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::protocol::{Answer, FOLDER, OWNER, Request, VERSION};
use crate::{blocking, lock};

pub(crate) const SERVER: &str = "__mount-server";
pub(crate) const MESSENGER: &str = "__ask-mount-server";
/// A rented machine has a small disk.
const CACHE_LIMIT: u64 = 2 << 30;

fn folder() -> Result<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from).ok_or_else(|| Error::invalid(format!("{FOLDER} is not set")))
}

/// Passes one line to the server, and its answer back.
pub(crate) fn messenger() -> Result<()> {
    // The host sends nothing to a command that it does not know has started.
    let (sender, request) = std::sync::mpsc::channel();
    thread::spawn(move || sender.send(io::stdin().lock().lines().next()));
    let request = request.recv_timeout(Duration::from_secs(120)).ok().flatten();
    let request = request.ok_or_else(|| Error::invalid("no request came"))??;
    let socket = folder()?.join("socket");
    let ask = || {
        let mut server = UnixStream::connect(socket)?;
        server.write_all(format!("{request}\n").as_bytes())?;
        io::read_to_string(server)
    };
    match ask() {
        Ok(answer) if !answer.is_empty() => Ok(io::stdout().write_all(answer.as_bytes())?),
        _ => process::exit(RESTARTED),
    }
}

/// Prints a line and lets go of its streams once a server is listening, which may be an earlier one.
pub(crate) fn main() -> Result<()> {
    sandmount_linux::process::daemonize()?;
    sandmount_linux::descriptors::raise_limit();
    let folder = folder()?;
    let (lock, socket) = (File::create(folder.join("lock"))?, folder.join("socket"));
    while lock.try_lock().is_err() {
        if UnixStream::connect(&socket).is_ok() {
            return Ok(writeln!(io::stdout(), "ready")?);
        }
        thread::sleep(Duration::from_millis(10));
    }
    let owner = env::var(OWNER).unwrap_or_default();
    let owner = owner.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    let (uid, gid) = owner.ok_or_else(|| Error::invalid(format!("{OWNER} is not UID:GID")))?;
    let daemon = Arc::new(Daemon {
        server: MountServer::new(Config {
            state_dir: folder.join("mounts"),
            cache_dir: folder.join("cache"),
            cache_limit: CACHE_LIMIT,
            spool_limit: Config::DEFAULT_SPOOL_LIMIT,
            ids: Ids { uid, gid, map: IdMap::Shifted { base: 0, count: u32::MAX } },
            is_relayed: false,
        }),
        placements: Arc::new(Mutex::new(Placements::new(&folder)?)),
        open: Mutex::default(),
        time_left: watch::Sender::new(None),
        lock,
    });
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        // It is there only if the last server was killed.
        let _ = fs::remove_file(&socket);
        let listener = tokio::net::UnixListener::bind(&socket).context("cannot listen")?;
        let mut terminate = signal(SignalKind::terminate())?;
        writeln!(io::stdout(), "ready")?;
        let (nothing, log) = (File::open("/dev/null")?, File::create(folder.join("log"))?);
        let streams = rustix::stdio::dup2_stdin(nothing).and(rustix::stdio::dup2_stdout(&log));
        streams.and(rustix::stdio::dup2_stderr(log)).map_err(io::Error::from)?;
        tokio::spawn(daemon.clone().flush_before_the_stop());
        loop {
            tokio::select! {
                _ = terminate.recv() => daemon.quit().await,
                // A request fails only when its messenger has gone.
                Ok((messenger, _)) = listener.accept() => drop(tokio::spawn(daemon.clone().answer(messenger))),
            }
        }
    })
}

struct Daemon {
    server: MountServer,
    placements: Arc<Mutex<Placements>>,
    open: Mutex<BTreeMap<SandboxPath, Open>>,
    time_left: watch::Sender<Option<Duration>>,
    /// Held for life, so that a script can tell that the server is there.
    lock: File,
}

struct Open {
    hash: String,
    read_only: bool,
    /// Found by a flush that nobody asked for.
    conflict: Option<Error>,
}

/// Of all that would need a new mount if it changed, which its keys would not.
fn hash(mount: &MountSpec) -> Result<String> {
    let settings =
        (mount.place(), mount.mode, mount.refresh, mount.sync, mount.metadata, &mount.hide, &mount.ignore);
    let json = serde_json::to_vec(&settings).map_err(io::Error::from)?;
    Ok(BASE64_STANDARD.encode(digest::digest(&digest::SHA256, &json)))
}

fn json(value: impl Serialize) -> Result<Value> {
    Ok(serde_json::to_value(value).map_err(io::Error::from)?)
}

impl Daemon {
    async fn answer(self: Arc<Self>, messenger: tokio::net::UnixStream) -> Result<()> {
        let (mut messenger, mut line) = (BufReader::new(messenger), String::new());
        messenger.read_line(&mut line).await?;
        // The parser's own message may quote a key.
        let garbled = |_| Error::invalid("the request makes no sense");
        let (version, request): (String, Value) = serde_json::from_str(&line).map_err(garbled)?;
        if version != VERSION {
            self.quit().await;
        }
        let request = serde_json::from_value(request).map_err(garbled)?;
        let quits = matches!(request, Request::Quit);
        let result = self.perform(request).await;
        let paths: Vec<_> = lock(&self.open).keys().cloned().collect();
        let activity =
            paths.into_iter().filter_map(|path| Some((path.clone(), self.server.activity(&path)?)));
        let answer = serde_json::to_vec(&Answer { result, activity: activity.collect() });
        let sent = messenger.write_all(&answer.map_err(io::Error::from)?).await;
        if quits {
            self.quit().await;
        }
        Ok(sent?)
    }

    async fn perform(&self, request: Request) -> Result<Value> {
        let server = &self.server;
        match request {
            Request::Look | Request::Quit => {}
            Request::Open(mount) => {
                let (path, hash) = (mount.path.clone(), hash(&mount)?);
                let open = Open { hash: hash.clone(), read_only: mount.read_only(), conflict: None };
                self.place(move |placements| placements.drop_changed(&path, &hash)).await?;
                server.open(&mount).await?;
                let mut all = lock(&self.open);
                let conflict = all.remove(&mount.path).and_then(|before| before.conflict);
                all.insert(mount.path, Open { conflict, ..open });
            }
            Request::CheckSource(path) => server.check_source(&path).await?,
            Request::Prepare { path, must_be_empty } => {
                let own = path.clone();
                self.place(move |placements| placements.prepare(&own, must_be_empty)).await?;
                server.keep_mount_point(&path).await?;
            }
            Request::Attach(path) => self.attach(path).await?,
            Request::Bar(path) => self.place(move |placements| placements.bar(&path)).await?,
            Request::Detach(path) => self.detach(&path).await?,
            Request::Flush(path) => {
                server.flush(Some(&path)).await?;
                lock(&self.open).get_mut(&path).and_then(|open| open.conflict.take()).map_or(Ok(()), Err)?;
            }
            Request::Rest(paths) => return self.rest(paths).await,
            Request::Drop(path) => {
                self.detach(&path).await?;
                lock(&self.open).remove(&path);
                server.close(&path, true).await?;
            }
            Request::ExpectStop(after) => drop(self.time_left.send_replace(Some(after))),
            Request::Changes(paths) => return json(server.changes(&paths).await?),
            Request::ReadChange(change, side, offset, len) => {
                return json(BASE64_STANDARD.encode(server.read_change(&change, side, offset, len).await?));
            }
            Request::ReadFile(path, len) => {
                return json(server.read_file(&path, len).await?.map(|bytes| BASE64_STANDARD.encode(bytes)));
            }
            Request::Apply(options) => return json(server.apply(&options).await?),
            Request::Discard(paths) => return json(server.discard(&paths).await?),
        }
        Ok(Value::Null)
    }

    /// Any path may be on a mount that we serve.
    async fn place<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Placements) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let placements = self.placements.clone();
        blocking(move || change(&mut lock(&placements))).await
    }

    async fn attach(&self, path: SandboxPath) -> Result<()> {
        let open = lock(&self.open).get(&path).map(|open| (open.hash.clone(), open.read_only));
        let (hash, read_only) =
            open.ok_or_else(|| Error::new(ErrorKind::NotReady, "its store is not open"))?;
        let own = path.clone();
        if let Some(device) = self.place(move |placements| placements.attach(&own, &hash, read_only)).await?
            && let Err(error) = self.server.serve(&path, device).await
        {
            return self.detach(&path).await.and(Err(error));
        }
        Ok(())
    }

    async fn detach(&self, path: &SandboxPath) -> Result<()> {
        let own = path.clone();
        self.place(move |placements| placements.detach(&own)).await?;
        self.server.disconnect(Some(path)).await;
        Ok(())
    }

    /// Gives how these mounts were doing.
    async fn rest(&self, paths: Vec<SandboxPath>) -> Result<Value> {
        let mut last = Vec::new();
        for path in paths {
            last.extend(self.server.activity(&path).map(|activity| (path.clone(), activity)));
            let own = path.clone();
            if !self.place(move |placements| Ok(placements.has_store(&own))).await? {
                lock(&self.open).remove(&path);
                self.server.close(&path, false).await?;
            }
        }
        // A service may keep the disk as it is, without what was on its way there.
        if last.iter().any(|(_, activity)| activity.pending_uploads + activity.staged_changes > 0) {
            let disk = self.lock.try_clone()?;
            blocking(move || Ok(rustix::fs::syncfs(disk).map_err(io::Error::from)?)).await?;
        }
        json(last)
    }

    /// What cannot be sent stays in the journal.
    async fn flush_unasked(&self) {
        let paths: Vec<_> = lock(&self.open).keys().cloned().collect();
        let flush = async |path| {
            if let Err(error) = self.server.flush(Some(&path)).await
                && error.kind() == ErrorKind::Conflict
                && let Some(open) = lock(&self.open).get_mut(&path)
            {
                open.conflict = Some(error);
            }
        };
        futures_util::future::join_all(paths.into_iter().map(flush)).await;
    }

    /// A host that is there moves the deadline before half of the time has passed.
    async fn flush_before_the_stop(self: Arc<Self>) {
        const MARGIN: Duration = Duration::from_secs(60);
        let mut time_left = self.time_left.subscribe();
        loop {
            let left = *time_left.borrow_and_update();
            let flush = async {
                let Some(left) = left else { return std::future::pending().await };
                let margin = MARGIN.min(left / 2);
                sleep(left - margin).await;
                loop {
                    // A flush that is dropped would forget its conflicts.
                    let daemon = self.clone();
                    let _ = tokio::spawn(async move { daemon.flush_unasked().await }).await;
                    sleep((margin / 8).max(Duration::from_secs(1))).await;
                }
            };
            tokio::select! {
                () = flush => {}
                _ = time_left.changed() => {}
            }
        }
    }

    async fn quit(&self) {
        let _ = timeout(Duration::from_secs(30), self.flush_unasked()).await;
        process::exit(0)
    }
}
