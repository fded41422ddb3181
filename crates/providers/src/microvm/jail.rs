//! The place where QEMU and virtiofsd run: the namespaces, user and seccomp filter of a native sandbox.
//!
//! Its root is read-only, and has the host's programs and the two shares. The supervisor's placer attaches
//! mounts below one of those. It ends, and so do they all, as soon as one of them has.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{WaitOptions, fchdir, wait};
use sandmount_agent::protocol::User;
use sandmount_linux::descriptors;
use sandmount_linux::mount::{Attributes, Tree};
use sandmount_spec::os_text::OsText;
use sandmount_spec::{Context, Result};
use serde::{Deserialize, Serialize};

use super::orders::{EXECUTABLE, MOUNTS, OWN, ROOT};
use super::programs::Programs;
use super::shape::Accel;
use crate::native::control::Control;
use crate::native::host_image::{self, SYSTEM, make_dirs};
use crate::native::init::{self, Plan};
use crate::native::kernel_files::host_device;
use crate::native::root::{self, make_file, open_in};
use crate::native::{host_tree, is_in_host_image};

/// What a program that is installed outside the system's folders may need of its prefix.
const IN_PREFIX: &[&str] = &["lib", "lib64", "libexec", "share/qemu", "share/seabios"];

/// With ids of its own, the jail's user namespace comes with it.
#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    /// The sandbox's root. A template has none.
    pub(super) root: Option<Plan>,
    pub(super) executable: OsText,
    pub(super) programs: Programs,
}

struct Running {
    console: OwnedFd,
    processes: [(&'static str, Child); 3],
    /// The folder for mounts, writable, and then the descriptors of an open network.
    for_supervisor: Vec<OwnedFd>,
}

pub(super) fn main() -> Result<()> {
    let control = Control::from_stdin()?;
    let started = start(&control);
    control.send(&started.as_ref().map(drop), None)?;
    let Running { console, processes, for_supervisor } = started?;
    control.send_descriptors(&for_supervisor)?;
    drop(for_supervisor);
    loop {
        let Some((pid, status)) =
            rustix::io::retry_on_intr(|| wait(WaitOptions::empty())).map_err(io::Error::from)?
        else {
            continue;
        };
        if let Some((name, _)) = processes.iter().find(|(_, child)| child.id() as i32 == pid.as_raw_pid()) {
            let status = ExitStatus::from_raw(status.as_raw());
            // virtiofsd ends quietly when QEMU has, and may be the first that we hear of.
            if !status.success() {
                writeln!(File::from(console), "{name} ended with {status}")?;
                return Ok(());
            }
            if *name == "QEMU" {
                return Ok(());
            }
        }
    }
}

fn start(control: &Control) -> Result<Running> {
    let (id_range, _) = control.receive()?;
    let (layout, workload): (Layout, _) = control.receive()?;
    let passed = layout.programs.receive_descriptors(control)?;
    descriptors::raise_limit();
    root::make_private().context("cannot make the mounts private")?;
    rustix::process::umask(Mode::empty());

    let executable = host_tree::clone(layout.executable.0.as_ref(), Attributes::READ_ONLY);
    let executable = executable.context("cannot bind the executable")?;
    let (_, way_out, kernel_files) = init::kernel_half(id_range, || layout.programs.open_network)?;
    let files = layout.root.as_ref().map(|plan| root::build(plan, workload.as_ref().map(AsFd::as_fd)));
    let files = files.transpose()?.map(|files| Tree::clone_of(files, true)).transpose()?;
    let (jail, slots) = build(&layout, &executable, files.as_ref()).context("cannot build QEMU's jail")?;
    kernel_files.attach(jail.as_fd())?;
    if layout.programs.shape.accel == Accel::Kvm {
        add_kvm(&jail).context("cannot give QEMU /dev/kvm")?;
    }
    root::enter(jail).context("cannot enter QEMU's jail")?;

    let root = User { name: String::new(), uid: 0, gid: 0, groups: Vec::new(), home: PathBuf::new() };
    init::confine(workload, &root).context("cannot drop privileges")?;
    let (console, processes) = layout.programs.start(passed, id_range)?;
    Ok(Running { console, processes, for_supervisor: [slots].into_iter().chain(way_out).collect() })
}

/// Returns the root, and a way to write to the folder for mounts that nothing inside has.
fn build(layout: &Layout, executable: &Tree, files: Option<&Tree>) -> Result<(Tree, OwnedFd)> {
    let new = || Tree::create("tmpfs", &["mode=755"], Attributes::WRITABLE);
    let (jail, slots, own) = (new()?, new()?, Path::new(OWN));
    // Any folder would do that is sure to be there, and that nothing below needs.
    jail.attach(open_in(CWD, "/proc".as_ref())?)?;
    fchdir(&jail).map_err(io::Error::from)?;
    ["dev", "etc", "proc", "sys", MOUNTS].iter().try_for_each(|folder| make_dirs(folder.as_ref()))?;
    make_dirs(&own.join(ROOT))?;
    make_file(own.join(EXECUTABLE), &[])?;
    // Only libraries outside the usual folders need it.
    let _ = fs::copy("/etc/ld.so.cache", "etc/ld.so.cache");

    let mut folders = Vec::new();
    for path in host_paths(&layout.programs) {
        let inside = path.strip_prefix("/").unwrap_or(&path).to_owned();
        if let Ok(target) = fs::read_link(&path) {
            inside.parent().map_or(Ok(()), make_dirs)?;
            symlink(target, inside)?;
        } else if path.is_dir() {
            make_dirs(&inside)?;
            folders.push(inside);
        }
    }
    jail.restrict(Attributes::READ_ONLY)?;
    let private = layout.root.iter().flat_map(|plan| &plan.private).map(|path| PathBuf::from(&path.0));
    host_image::bind(jail.as_fd(), &folders, &private.collect::<Vec<_>>())?;
    executable.attach(open_in(&jail, &own.join(EXECUTABLE))?)?;
    files.map_or(Ok(()), |files| files.attach(open_in(&jail, &own.join(ROOT))?))?;
    slots.attach_at(&jail, MOUNTS)?;
    let writable = Tree::clone_of(&slots, false)?;
    slots.restrict(Attributes::READ_ONLY)?;
    Ok((jail, writable.as_fd().try_clone_to_owned()?))
}

/// The host's root makes a node that the jail's user may open. Anyone else keeps their own right to the host's.
fn add_kvm(jail: &Tree) -> io::Result<()> {
    let (place, number) = (Path::new("dev/kvm"), fs::metadata("/dev/kvm")?.rdev());
    if mknodat(jail, place, FileType::CharacterDevice, 0o666.into(), number).is_ok() {
        return Ok(());
    }
    mknodat(jail, place, FileType::RegularFile, Mode::RUSR, 0)?;
    host_device("kvm")?.attach(open_in(jail, place)?)
}

/// What the programs need of the host. None is inside another.
fn host_paths(programs: &Programs) -> Vec<PathBuf> {
    let mut paths: Vec<_> = SYSTEM.iter().map(|folder| Path::new("/").join(folder)).collect();
    for folder in [&programs.qemu, &programs.virtiofsd].map(|program| Path::new(&program.0).parent()) {
        let Some((folder, prefix)) = folder.and_then(|folder| Some((folder, folder.parent()?))) else {
            continue;
        };
        if !is_in_host_image(folder) {
            paths.extend(IN_PREFIX.iter().map(|part| prefix.join(part)).chain([folder.to_owned()]));
        }
    }
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}
