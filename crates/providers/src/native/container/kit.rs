//! The executable with all that it takes to run it in a root that has nothing else.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandmount_spec::{Context, Result};

use super::GUEST;

const PROGRAM: &str = "sandmount";
const LOADER: &str = "loader";
/// A static executable stands in for the loader, so that one command starts either kind.
const LOADER_OPTION: &str = "--library-path";

pub struct Kit(Vec<(String, PathBuf)>);

impl Kit {
    /// Asks the executable's loader, if it has one, what it loads. It blocks for a millisecond or two.
    pub fn of(executable: &Path) -> Result<Self> {
        let mut command = Command::new(executable);
        command.arg("--version").env_clear().env("LD_TRACE_LOADED_OBJECTS", "1").stdin(Stdio::null());
        let listed = command.output().with_context(|| format!("cannot run {}", executable.display()))?;
        Ok(Self::from_listing(executable, &String::from_utf8_lossy(&listed.stdout)))
    }

    pub fn of_static(executable: &Path) -> Self {
        Self::from_listing(executable, "")
    }

    /// A line is `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`, as from `ldd`.
    fn from_listing(executable: &Path, listing: &str) -> Self {
        let library = |line: &str| {
            let line = line.trim().rsplit_once(" (0x")?.0;
            let (name, path) = line.split_once(" => ").unwrap_or((line, line));
            Some((name.rsplit('/').next()?.to_owned(), PathBuf::from(path))).filter(|it| it.1.is_absolute())
        };
        let (mut loaders, mut files): (Vec<_>, Vec<_>) =
            listing.lines().filter_map(library).partition(|(name, _)| name.starts_with("ld-"));
        let loader = loaders.pop().map(|(_, path)| path);
        files.extend(loader.is_some().then(|| (PROGRAM.to_owned(), executable.to_owned())));
        files.push((LOADER.to_owned(), loader.unwrap_or_else(|| executable.to_owned())));
        Self(files)
    }

    /// Each file's name in the kit's folder, and its path here.
    pub fn files(&self) -> impl Iterator<Item = (&str, &Path)> {
        self.0.iter().map(|(name, path)| (name.as_str(), path.as_path()))
    }

    /// Copies the files into a folder. [`Self::command`] finds no program there until all are whole.
    pub fn copy_to(&self, dir: &Path) -> Result<()> {
        let draft = dir.join(".draft");
        self.files().try_for_each(|(name, path)| {
            fs::copy(path, &draft)
                .and_then(|_| fs::set_permissions(&draft, Permissions::from_mode(0o755)))
                .and_then(|()| fs::rename(&draft, dir.join(name)))
                .with_context(|| format!("cannot copy {} to {}", path.display(), dir.display()))
        })
    }

    /// The words that run the executable from the files in `dir`. One of its own programs must be named next.
    pub fn program(dir: &str) -> Vec<String> {
        vec![format!("{dir}/{LOADER}"), LOADER_OPTION.into(), dir.into(), format!("{dir}/{PROGRAM}")]
    }

    /// If this process's first argument shows that it stands in for the loader, the one that names its program.
    pub fn past_the_loader(first: &str) -> Option<String> {
        (first == LOADER_OPTION).then(|| env::args_os().nth(4)?.into_string().ok())?
    }

    /// The command of a container that has the files in `dir`, read-only, and the door at `socket`.
    pub fn command(dir: &str, socket: &str) -> Vec<String> {
        [Self::program(dir), vec![GUEST.into(), socket.into()]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(listing: &str) -> Vec<String> {
        let kit = Kit::from_listing("/bin/s".as_ref(), listing);
        kit.files().map(|(name, path)| format!("{name}={}", path.display())).collect()
    }

    #[test]
    fn the_loader_comes_last_and_a_static_executable_is_its_own() {
        for loader in ["/l/ld-linux.so.2", "/lib64/ld-linux.so.2 => /l/ld-linux.so.2"] {
            let listing = format!("\tlinux-vdso.so.1 (0x1)\n\t{loader} (0x2)\n\tlibc.so.6 => /a b/c (0x3)\n");
            assert_eq!(files(&listing), ["libc.so.6=/a b/c", "sandmount=/bin/s", "loader=/l/ld-linux.so.2"]);
        }
        assert_eq!(files("sandmount 0.1.0\n"), ["loader=/bin/s"]);
    }
}
