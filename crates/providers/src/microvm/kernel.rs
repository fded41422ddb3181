//! A distribution's kernel, installed or only unpacked, and the modules that a guest needs of it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sandmount_spec::{Context, Error, ErrorKind, Result};

/// In the order to load them. A kernel may have any of them built in.
const MODULES: &[(&str, &str)] = &[
    ("drivers/virtio", "virtio_ring"),
    ("drivers/virtio", "virtio"),
    ("drivers/virtio", "virtio_mmio"),
    ("drivers/virtio", "virtio_balloon"),
    ("drivers/char", "virtio_console"),
    ("net/core", "failover"),
    ("drivers/net", "net_failover"),
    ("drivers/net", "virtio_net"),
    ("fs/fuse", "fuse"),
    ("fs/fuse", "virtiofs"),
];

#[derive(Clone)]
pub(super) struct Kernel {
    pub(super) path: PathBuf,
    /// As `uname -r` would print it.
    pub(super) release: String,
}

impl Kernel {
    pub(super) fn at(path: &Path) -> Result<Self> {
        let (path, mut start) = (fs::canonicalize(path)?, Vec::new());
        File::open(&path)?.take(1 << 16).read_to_end(&mut start)?;
        let release = release(&start).ok_or_else(|| Error::invalid("it is not a Linux kernel for x86"))?;
        Ok(Self { path, release })
    }

    /// The newest in `/boot`. One for clouds comes first, since it has less to load.
    pub(super) fn installed() -> Result<Self> {
        let names = fs::read_dir("/boot").into_iter().flatten().flatten().map(|entry| entry.file_name());
        let mut names: Vec<_> = names
            .filter_map(|name| name.into_string().ok())
            .filter(|name| name.starts_with("vmlinuz-"))
            .collect();
        names.sort_by_cached_key(|name| {
            let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok());
            (name.contains("-cloud-"), numbers.collect::<Vec<u32>>())
        });
        let mut problem = Error::new(ErrorKind::Unavailable, "microvm needs a kernel, and /boot has none");
        for name in names.iter().rev() {
            match Self::at(&Path::new("/boot").join(name)) {
                Ok(kernel) => return Ok(kernel),
                Err(error) => problem = error.context(format!("cannot use the kernel /boot/{name}")),
            }
        }
        Err(problem)
    }

    /// The files to load, in order.
    pub(super) fn modules(&self) -> Result<Vec<PathBuf>> {
        let below =
            |top: &Path| ["lib", "usr/lib"].map(|lib| top.join(lib).join("modules").join(&self.release));
        let Some(folder) = self.path.ancestors().flat_map(below).find(|folder| folder.is_dir()) else {
            // It may have been built with none. If not, the guest says what it lacks.
            return Ok(Vec::new());
        };
        let built_in = fs::read_to_string(folder.join("modules.builtin"));
        let built_in =
            built_in.with_context(|| format!("cannot read the modules in {}", folder.display()))?;
        let find = |(place, name): &(&str, &str)| {
            let file = format!("kernel/{place}/{name}.ko");
            let packed = ["", ".xz", ".zst", ".gz"].map(|suffix| folder.join(format!("{file}{suffix}")));
            match packed.into_iter().find(|path| path.exists()) {
                None if built_in.lines().any(|line| line == file) => None,
                found => Some(found.ok_or_else(|| {
                    Error::new(ErrorKind::Unsupported, format!("{} lacks {name}", folder.display()))
                        .with_hint("install the kernel's modules, or choose another with SANDMOUNT_KERNEL")
                })),
            }
        };
        MODULES.iter().filter_map(find).collect()
    }

    /// Its bytes, with a header that asks for the initramfs low in memory. QEMU would put that at the very
    /// top, where its last page may overwrite the firmware's tables, and the kernel then hangs.
    pub(super) fn read(&self) -> io::Result<Vec<u8>> {
        const HIGHEST_ADDRESS: u32 = (448 << 20) - 1;
        const CAN_BE_ABOVE_4G: u8 = 2;
        let mut bytes = fs::read(&self.path)?;
        let header = bytes.get_mut(0x22c..=0x236).ok_or(io::ErrorKind::UnexpectedEof)?;
        header[..4].copy_from_slice(&HIGHEST_ADDRESS.to_le_bytes());
        header[10] &= !CAN_BE_ABOVE_4G;
        Ok(bytes)
    }
}

/// By the x86 boot protocol, the header has a mark and then the place of a text that starts with the release.
fn release(start: &[u8]) -> Option<String> {
    let [b'H', b'd', b'r', b'S', .., low, high] = start.get(0x202..0x210)? else { return None };
    let text = start.get(0x200 + usize::from(u16::from_le_bytes([*low, *high]))..)?;
    let word = text.split(|byte| !byte.is_ascii_graphic() || *byte == b'/').next()?;
    String::from_utf8(word.to_vec()).ok().filter(|word| word.starts_with(|c: char| c.is_ascii_digit()))
}
