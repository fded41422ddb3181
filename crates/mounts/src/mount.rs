//! One open mount: its filesystem, and its connection to the kernel while it has one.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ring::digest;
use sandmount_fs::{Cache, Fs, Options, Staging, Stale};
use sandmount_spec::text::hex;
use sandmount_spec::{Error, ErrorKind, Globs, Mode, MountActivity, MountSpec, Result, SandboxPath};

use crate::folder::Backing;
use crate::fuse::Connection;
use crate::{Config, Ids};

/// How long the kernel may believe a host file's attributes. Opening it, or listing its folder, asks anew.
const FOLDER_REFRESH: Duration = Duration::from_secs(1);

pub(crate) struct Mount {
    spec: MountSpec,
    pub(crate) fs: Arc<Fs>,
    /// For a mount of one file, that file's name in the filesystem's root.
    file: Option<String>,
    /// How long the kernel may keep a name.
    name_life: Duration,
    connection: Mutex<Option<Arc<Connection>>>,
}

/// How many unsent changes a mount has that no server has open. It needs no network.
pub fn pending_work(state_dir: &Path, mount: &MountSpec) -> Result<u64> {
    if mount.mode == Mode::Scratch {
        Ok(0)
    } else {
        sandmount_fs::pending_work(&dir_of(state_dir, &mount.path))
    }
}

/// How many staged changes a mount has that no server has open. It needs no network.
pub fn staged_changes(state_dir: &Path, mount: &MountSpec) -> Result<u64> {
    if mount.mode == Mode::Staged {
        sandmount_fs::staged_changes(&dir_of(state_dir, &mount.path))
    } else {
        Ok(0)
    }
}

impl Mount {
    pub(crate) async fn open(
        spec: MountSpec,
        backing: Backing,
        config: &Config,
        cache: Arc<Cache>,
    ) -> Result<Self> {
        let Backing { store, file, private } = backing;
        let staging = Staging { ignore: Globs::new(&spec.ignore)?, scratch: spec.mode == Mode::Scratch };
        let path = spec.path.as_path();
        let options = Options {
            path: path.parent().filter(|_| file.is_some()).unwrap_or(path).to_owned(),
            target: target(&spec),
            state_dir: dir_of(&config.state_dir, &spec.path),
            spool_limit: config.spool_limit,
            cache,
            read_only: spec.read_only(),
            staging: matches!(spec.mode, Mode::Staged | Mode::Scratch).then_some(staging),
            hide: Globs::new(spec.hide.iter().chain(&private))?,
            refresh: if spec.source.is_store() { spec.refresh } else { FOLDER_REFRESH },
            sync: spec.sync,
            metadata: spec.metadata,
            owner: config.ids.default_owner(),
        };
        let fs = Fs::open(store, scope(&spec), options).await?;
        // A guest answers ESTALE by looking the name up again, and this kernel would give it the old inode.
        let name_life =
            if config.is_relayed && fs.checks_opens() { Duration::ZERO } else { fs.options().refresh };
        Ok(Self { spec, fs, file, name_life, connection: Mutex::new(None) })
    }

    /// Takes the keys of `spec` if that is all that differs, and says whether it was.
    pub(crate) async fn rotate(&self, spec: &MountSpec, backing: &Backing) -> Result<bool> {
        if self.spec.same_settings(spec) {
            self.fs.rotate(backing.store.clone(), scope(spec)).await?;
            return Ok(true);
        }
        let activity = self.activity();
        if target(&self.spec) != target(spec) && activity.pending_uploads + activity.staged_changes > 0 {
            let message = format!("{} has unsent changes to {}", spec.path, target(&self.spec));
            return Err(Error::new(ErrorKind::Conflict, message)
                .with_hint("flush or apply it first, or remove it by force"));
        }
        Ok(false)
    }

    pub(crate) async fn serve(&self, device: OwnedFd, ids: Ids) -> Result<()> {
        self.disconnect().await;
        self.fs.forget_all();
        let connection =
            Connection::start(self.fs.clone(), self.file.clone(), device, ids, self.name_life).await?;
        *self.connection.lock() = Some(Arc::new(connection));
        Ok(())
    }

    pub(crate) async fn flush(&self) -> Result<()> {
        let written_back = self.write_back().await;
        self.fs.flush().await.and(written_back)
    }

    /// Gives the filesystem what was written through mappings.
    pub(crate) async fn write_back(&self) -> Result<()> {
        let Some(connection) = self.connection.lock().clone() else { return Ok(()) };
        connection.write_back(self.fs.files_being_written()).await
    }

    pub(crate) async fn tell_kernel(&self, stale: Stale) {
        let Some(connection) = self.connection.lock().clone() else { return };
        connection.drop_cached(stale).await;
    }

    pub(crate) fn spec(&self) -> &MountSpec {
        &self.spec
    }

    pub(crate) fn activity(&self) -> MountActivity {
        self.fs.activity()
    }

    pub(crate) async fn disconnect(&self) {
        let connection = self.connection.lock().take();
        if let Some(connection) = connection {
            connection.end().await;
        }
    }

    pub(crate) async fn close(&self, discard: bool) -> Result<()> {
        self.disconnect().await;
        self.fs.close(discard).await
    }
}

/// The folder of the journal and spool of the mount at `path`.
pub(crate) fn dir_of(state_dir: &Path, path: &SandboxPath) -> PathBuf {
    let hash = digest::digest(&digest::SHA256, path.as_path().as_os_str().as_bytes());
    state_dir.join(hex(&hash.as_ref()[..12]))
}

/// What pending work is tied to.
fn target(spec: &MountSpec) -> String {
    format!("{} ({})", spec.place(), spec.mode)
}

/// What cached data is tied to: the source and every key, the endpoint among them.
fn scope(spec: &MountSpec) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    let source = spec.source.to_string();
    for text in spec.keys.iter().flat_map(<[&str; 2]>::from).chain([source.as_str()]) {
        context.update(&(text.len() as u64).to_le_bytes());
        context.update(text.as_bytes());
    }
    let mut scope = [0; 32];
    scope.copy_from_slice(context.finish().as_ref());
    scope
}
