//! Gives a container's pid 1 the sandbox's root and network, from a process that steps into its namespaces.
//!
//! It builds the root as `init` does, in a copy of the host's mounts, and then carries it across.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, openat};
use sandmount_linux::mount::Tree;
use sandmount_linux::namespace::{self, IdMaps};
use sandmount_spec::{Context, Result};

use super::Base;
use crate::native::control::Control;
use crate::native::init::{self, Plan};
use crate::native::kernel_files::KernelFiles;
use crate::native::{network, root};
use crate::tree;

/// In the sandbox's folder: where the container's own root is mounted, or is being copied to.
const CONTAINER_ROOT: &str = "container-root";
/// The copy, once it is whole.
const COPIED_ROOT: &str = "image";

/// The plan comes with pid 1's folder in `/proc`, and with [`Base::Container`], its first mount namespace follows.
pub(super) fn main() -> Result<()> {
    let control = Control::from_stdin()?;
    let way_out = fit(&control);
    control.send(&way_out.as_ref().map(drop), None)?;
    control.send_descriptors(&way_out?)
}

/// Returns the descriptors of an open network.
fn fit(control: &Control) -> Result<Vec<OwnedFd>> {
    let ((mut plan, base), _): ((Plan, Base), _) = control.receive()?;
    let guest = control.receive_descriptor()?;
    let original = (base == Base::Container).then(|| control.receive_descriptor()).transpose()?;
    rustix::process::umask(Mode::empty());
    let spaces = Spaces::enter(&guest, plan.id_range.is_none()).context("cannot enter the container")?;

    let ids = plan.id_range.map(|ids| namespace::create_user(&IdMaps::range(ids.base, ids.count)));
    let ids = ids.transpose().context("cannot create a user namespace")?;
    if let Some((original, ids)) = original.zip(ids.as_ref()) {
        let own = spaces.take(&original, "/", false).map_err(Into::into);
        let layer = own.and_then(|own| as_layer(&own, &plan.dir, ids));
        plan.layers = vec![layer.context("cannot use the container's own root")?.into()];
    }
    // Only a process of its pid namespace could make another. The runtime's has its masks, too.
    let proc = spaces.take(&spaces.guest, "/proc", true).context("cannot take the container's /proc")?;
    init::tune_network(plan.id_range, File::open("/proc")?).context("cannot set up the network namespace")?;
    let way_out = if plan.open_network { network::open()? } else { Vec::new() };

    let root = root::build(&plan, ids.as_ref().map(AsFd::as_fd))?;
    KernelFiles::new(proc)?.attach(root.as_fd())?;
    spaces.replace_root(&root).context("cannot give the container its root")?;
    Ok(way_out)
}

/// Two mount namespaces.
struct Spaces {
    /// A private copy of the host's.
    own: File,
    guest: OwnedFd,
}

impl Spaces {
    /// Moves into `own`, and into the guest's network.
    fn enter(guest: &OwnedFd, rootless: bool) -> io::Result<Self> {
        let open = |path: &str| openat(guest, path, OFlags::CLOEXEC, Mode::empty());
        let (mounts, network) = (open("ns/mnt")?, open("ns/net")?);
        if rootless {
            namespace::enter(namespace::owner(&mounts)?)?;
        }
        namespace::enter(network)?;
        namespace::copy_mounts()?;
        root::make_private()?;
        Ok(Self { own: File::open("/proc/self/ns/mnt")?, guest: mounts })
    }

    /// A bind mount of a path in another namespace.
    fn take(&self, from: &OwnedFd, path: &str, with_submounts: bool) -> io::Result<Tree> {
        namespace::enter(from)?;
        let tree = root::open_in(CWD, path.as_ref()).and_then(|path| Tree::clone_of(path, with_submounts));
        namespace::enter(&self.own).and(tree)
    }

    /// `pivot_root` takes along every process that has the old root, and so pid 1.
    fn replace_root(&self, root: &OwnedFd) -> io::Result<()> {
        let root = Tree::clone_of(root, true)?;
        namespace::enter(&self.guest)?;
        root::make_private()?;
        root.attach(root::open_in(CWD, "/".as_ref())?)?;
        root::enter(root)
    }
}

/// Returns a folder with the container's files whose ids can be mapped. A runtime's root is mostly an
/// overlay, on which only recent kernels can do that. Elsewhere it is copied, once.
fn as_layer(own: &Tree, dir: &Path, ids: &OwnedFd) -> Result<PathBuf> {
    let (mounted, copied) = (dir.join(CONTAINER_ROOT), dir.join(COPIED_ROOT));
    if copied.is_dir() {
        return Ok(copied);
    }
    fs::create_dir_all(&mounted)?;
    own.attach(root::open_in(CWD, &mounted)?)?;
    if Tree::clone_of(own, false)?.map_ids(ids.as_fd(), false).is_ok() {
        return Ok(mounted);
    }
    let draft = copied.with_extension("new");
    tree::remove(&draft)?;
    tree::copy(&mounted, &draft)?;
    rustix::fs::syncfs(File::open(&draft)?).map_err(io::Error::from)?;
    fs::rename(draft, &copied)?;
    Ok(copied)
}
