//! The files that a guest boots with: this executable, its libraries and the kernel's modules.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sandmount_spec::{Context, Result};

use crate::container::Kit;

pub(super) const KIT: &str = "/kit";
/// Their names sort in the order to load them.
pub(super) const MODULES: &str = "/modules";

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;
const DEVICE: u32 = 0o020_666;

pub(super) fn write(out: impl Write, kit: &Kit, modules: &[PathBuf]) -> Result<()> {
    let mut archive = Archive { out, count: 0 };
    for folder in [KIT, MODULES, "/dev"] {
        archive.add(folder, FOLDER, (0, 0), &[])?;
    }
    archive.add("/dev/console", DEVICE, (5, 1), &[])?;
    archive.add("/dev/null", DEVICE, (1, 3), &[])?;
    let kit = kit.files().map(|(name, path)| (format!("{KIT}/{name}"), path));
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let modules =
        modules.iter().enumerate().map(|(n, path)| (format!("{MODULES}/{n:02}-{}", name(path)), &**path));
    for (name, path) in kit.chain(modules) {
        let contents = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        archive.add(&name, PROGRAM, (0, 0), &contents)?;
    }
    Ok(archive.add("TRAILER!!!", 0, (0, 0), &[])?)
}

/// The `newc` form of cpio, which is the one that the kernel reads.
struct Archive<W> {
    out: W,
    count: u32,
}

impl<W: Write> Archive<W> {
    fn add(&mut self, path: &str, mode: u32, (major, minor): (u32, u32), contents: &[u8]) -> io::Result<()> {
        self.count += 1;
        let name = format!("{}\0", path.trim_start_matches('/'));
        let size = u32::try_from(contents.len()).map_err(io::Error::other)?;
        // The inode, mode, owner, group, links, time, size, two devices, the name's length and no checksum.
        let fields = [self.count, mode, 0, 0, 1, 0, size, 0, 0, major, minor, name.len() as u32, 0];
        let header = format!("070701{}{name}", fields.map(|field| format!("{field:08x}")).concat());
        for part in [header.as_bytes(), contents] {
            self.out.write_all(part)?;
            self.out.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])?;
        }
        Ok(())
    }
}
