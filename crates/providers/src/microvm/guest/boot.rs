//! The guest's first program. It mounts the shares, and then runs the executable anew from one of them, so
//! that only the pages in use take up the guest's memory.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::CWD;
use rustix::mount::{MountFlags, mount};
use rustix::process::{chroot, fchdir};
use sandmount_linux::mount::Tree;
use sandmount_linux::namespace;
use sandmount_spec::{Context, Result};

use crate::container::Kit;
use crate::microvm::orders::{EXECUTABLE, MOUNTS, OWN};
use crate::microvm::{GUEST, initramfs};
use crate::native::root::open_in;

pub(in crate::microvm) fn main() -> Result<()> {
    leave_first_root().context("cannot mount the guest's root")?;
    load_modules()?;
    for (kind, path) in [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")] {
        mount_at(path, kind, kind, c"")?;
    }
    // Without the option, which came in Linux 6.0, each command waits some milliseconds to join its cgroup.
    let cgroups = |options| mount_at("/sys/fs/cgroup", "cgroup2", "cgroup2", options);
    cgroups(c"favordynmods").or_else(|_| cgroups(c""))?;
    for tag in [OWN, MOUNTS] {
        mount_at(&format!("/{tag}"), "virtiofs", tag, c"")?;
    }

    // A static executable is its own loader.
    let words = Kit::program(initramfs::KIT);
    let own = words.last().filter(|program| Path::new(program).exists()).unwrap_or(&words[0]);
    fs::remove_file(own)?;
    symlink(Path::new("/").join(OWN).join(EXECUTABLE), own)?;
    Err(Command::new(&words[0]).args(&words[1..]).arg(GUEST).exec())
        .context("cannot run the host's executable")
}

/// The agent could not `pivot_root` from the very first root, but can from a bind mount of it.
fn leave_first_root() -> io::Result<()> {
    // Until then we share our root with the kernel's threads, and could enter no other namespace.
    namespace::copy_mounts()?;
    let first = open_in(CWD, "/".as_ref())?;
    let root = Tree::clone_of(&first, false)?;
    root.attach(first)?;
    fchdir(&root)?;
    Ok(chroot(".")?)
}

fn load_modules() -> Result<()> {
    const IS_COMPRESSED: i32 = 4;
    let mut paths: Vec<_> = fs::read_dir(initramfs::MODULES)?.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    let load = |path: &PathBuf| {
        let flags = if path.extension() == Some("ko".as_ref()) { 0 } else { IS_COMPRESSED };
        let loaded = rustix::system::finit_module(File::open(path)?, c"", flags).map_err(io::Error::from);
        loaded.with_context(|| format!("cannot load {}", path.display()))
    };
    // Kernels differ in which of the first two needs the other.
    for pair in paths.chunks(2) {
        let failed: Vec<_> = pair.iter().filter(|path| load(path).is_err()).collect();
        failed.into_iter().try_for_each(load)?;
    }
    Ok(fs::remove_dir_all(initramfs::MODULES)?)
}

fn mount_at(path: &str, kind: &str, source: &str, options: &CStr) -> Result<()> {
    let mounted =
        fs::create_dir_all(path).and_then(|()| Ok(mount(source, path, kind, MountFlags::NOSUID, options)?));
    mounted.with_context(|| format!("the guest cannot mount {kind}"))
}
