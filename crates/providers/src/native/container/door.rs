//! The outside's part in a container's start: it lets pid 1 in, and sees it through to being the agent.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, openat};
use sandmount_agent::protocol::User;
use sandmount_linux::namespace::IdMaps;
use sandmount_spec::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;

use super::guest::{Hello, Orders};
use super::machine::{Contained, Guest};
use super::{FITTER, user};
use crate::Boot;
use crate::native::control::{Control, Helper};
use crate::native::network::Gateway;
use crate::native::{machine, requirements, root};

/// How long pid 1 gets for a step that takes it a moment.
const PATIENCE: Duration = Duration::from_secs(60);

/// The socket that a container's pid 1 dials. Whoever can reach it may claim to be that, so it belongs in a
/// private folder. It is removed when dropped.
pub(crate) struct Door {
    listener: UnixListener,
    path: PathBuf,
}

impl Door {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            // It appears only once anyone may dial it. A socket's path can have only 108 bytes.
            let folder = File::open(path.parent().unwrap_or(path))?;
            let draft = PathBuf::from(format!("/proc/self/fd/{}/door.new", folder.as_raw_fd()));
            let _ = fs::remove_file(&draft);
            let listener = UnixListener::bind(&draft)?;
            fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
            fs::rename(draft, path).map(|()| listener)
        };
        let listener = open().with_context(|| format!("cannot listen at {}", path.display()))?;
        Ok(Self { listener, path: path.to_owned() })
    }

    /// Waits for pid 1, for as long as it takes.
    pub(crate) async fn arrival(self) -> Result<Arrival> {
        let (connection, _) = self.listener.accept().await?;
        let (peer, wanted) = (connection.peer_cred()?, user()?);
        if (peer.uid(), peer.gid()) != wanted {
            let (uid, gid) = wanted;
            let message = format!("the container runs as {}:{}, and not {uid}:{gid}", peer.uid(), peer.gid());
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_hint("its runtime must not put it in a user namespace"));
        }
        let connection = connection.into_std()?;
        connection.set_nonblocking(false)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        let control = Control::from(connection);
        let Hello { env, workdir } = reply(&control).await?;
        let (process, handle) = (control.receive_descriptor()?, control.receive_descriptor()?);
        // In any other folder, `ns/mnt` could be a link to a namespace of ours.
        if fstatfs(&process).map_err(io::Error::from)?.f_type != PROC_SUPER_MAGIC {
            return Err(Error::new(ErrorKind::Permission, "the container's pid 1 is not sandmount's agent"));
        }
        Ok(Arrival { env, workdir, guest: Guest::new(process, handle, &control)?, control })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // The next one replaces it.
        let _ = fs::remove_file(&self.path);
    }
}

/// What lies under the sandbox's own files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Base {
    /// The sandbox's image. The container's own files are not seen.
    Image,
    /// The container's own root. It needs the host's root outside.
    Container,
}

/// A pid 1 that waits to be made a sandbox. Dropping it ends it.
pub(crate) struct Arrival {
    /// What the runtime started it with: the image's, and the runtime's own.
    pub(crate) env: Vec<(String, String)>,
    pub(crate) workdir: Option<String>,
    control: Control,
    guest: Guest,
}

impl Arrival {
    pub(crate) async fn settle(self, boot: &Boot<'_>, base: Base) -> Result<Contained> {
        let Self { control, guest, .. } = self;
        let (id_range, own) = (requirements::id_range()?, user()?);
        if base == Base::Container && id_range.is_none() {
            return Err(Error::new(ErrorKind::Unsupported, "only root can use a container's own files"));
        }
        let fitter = Helper::spawn(boot.executable, FITTER).context("cannot start the root's builder")?;
        let mut handles = vec![guest.process.try_clone()?];
        if base == Base::Container {
            // In the copy that pid 1 is about to make, the root cannot be parted from the mounts on it.
            let original = openat(&guest.process, "ns/mnt", OFlags::CLOEXEC, Mode::empty());
            handles.push(original.map_err(io::Error::from)?);
        }
        let maps = id_range.map_or(IdMaps::single((0, 0), own), |ids| IdMaps::same(ids.base, ids.count));
        maps.write_for(guest.process.as_fd()).context("cannot map the container's ids")?;
        control.send(&(), None)?;

        let mut gateway = Gateway::new(boot.spec);
        root::prepare(boot.dir).with_context(|| format!("cannot prepare {}", boot.dir.display()))?;
        let mut plan = machine::plan(boot, id_range, &gateway);
        plan.host_account.take_if(|_| base == Base::Container);
        reply::<()>(&control).await?;
        fit(&fitter.control, &(&plan, base), &handles).await?;
        gateway.route(&fitter.control)?;

        let has_memory_limit = boot.spec.limits.memory.is_some();
        control
            .send(&Orders { id_range, user: plan.user, settings: plan.settings, has_memory_limit }, None)?;
        // It holds a copy of the root, which must go with the sandbox.
        drop(fitter);
        let user: User = reply(&control).await?;
        Contained::new(boot, guest, control, gateway, user, id_range)
    }
}

async fn fit(fitter: &Control, plan: &impl Serialize, handles: &[OwnedFd]) -> Result<()> {
    fitter.send(plan, None)?;
    fitter.send_descriptors(handles)?;
    fitter.reply().await.map(|((), _)| ())
}

async fn reply<T: DeserializeOwned>(guest: &Control) -> Result<T> {
    match tokio::time::timeout(PATIENCE, guest.reply()).await {
        Ok(Err(error)) if error.kind() == ErrorKind::Unavailable => {
            Err(Error::new(ErrorKind::Unavailable, "the container ended while it was starting"))
        }
        Ok(reply) => reply.map(|(reply, _)| reply),
        Err(_) => Err(Error::new(ErrorKind::Timeout, "the container's pid 1 does not answer")),
    }
}
