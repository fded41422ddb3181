//! The `host` image: the machine's programs and libraries, read-only, and none of its users' files.
//!
//! `/etc` is made up. Only the parts of the host's that programs need, and that hold no secrets, are in it.

use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown, symlink};
use std::path::{Component, Path, PathBuf};
use std::{env, fs, io};

use rustix::fs::CWD;
use rustix::process::{getegid, geteuid};
use sandmount_agent::protocol::User;
use sandmount_linux::accounts::{self, Account};
use sandmount_linux::mount::{Attributes, Tree};
use sandmount_spec::{Context, Result};

use super::host_tree;
use super::root::{create_file, make_dir, make_file, open_in};
use crate::IdRange;

/// The skeleton's place among the root's layers.
const BASE: &str = "base";

/// A folder is bound, and a file or link is copied. What the host lacks is left out.
pub(crate) const SYSTEM: &[&str] = &["usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32", "nix/store"];
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "debian_version",
    "fonts",
    "inputrc",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "localtime",
    "os-release",
    "pki/ca-trust",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
    "texmf",
    "R",
];
/// Folders in `/etc` whose names go on with a version.
const ETC_PREFIXES: &[&str] = &["java", "ImageMagick-"];

/// The account to make for `USER[:GROUP]`, or for the caller.
pub(super) fn account(wanted: Option<&str>) -> User {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let account = match wanted.map(|text| text.split_once(':').map_or(text, |(user, _)| user)) {
        None => accounts::by_uid(uid)
            .map(|account| Account { gid, ..account })
            .unwrap_or_else(|| stranger(uid, gid)),
        Some(user) => match user.parse() {
            Ok(uid) => accounts::by_uid(uid).unwrap_or_else(|| stranger(uid, uid)),
            // Programs written for E2B expect this account.
            Err(_) if user == "user" => accounts::by_name(user).unwrap_or_else(|| stranger(1000, 1000)),
            // The search for that name inside the image then fails, and says so.
            Err(_) => accounts::by_name(user).unwrap_or_else(|| stranger(0, 0)),
        },
    };
    let name = account.name.replace([':', '/', '\n'], "_");
    let own_home = env::var_os("HOME").filter(|_| account.uid == uid).map(PathBuf::from);
    let home = own_home.into_iter().chain([account.home]).find(|home| can_be_home(home));
    let home = home.unwrap_or_else(|| Path::new("/home").join(&name));
    User { name, uid: account.uid, gid: account.gid, groups: Vec::new(), home }
}

fn stranger(uid: u32, gid: u32) -> Account {
    let (name, home) = if uid == 0 { ("root", "/root") } else { ("user", "/home/user") };
    Account { name: name.into(), uid, gid, home: home.into() }
}

fn can_be_home(home: &Path) -> bool {
    let mut taken = SYSTEM.iter().chain(&["etc", "proc", "sys", "dev", "nonexistent"]);
    let Ok(relative) = home.strip_prefix("/") else { return false };
    home.to_str().is_some_and(|text| !text.contains([':', '\n']))
        && relative.components().all(|part| matches!(part, Component::Normal(_)))
        && !["", "tmp", "var", "var/tmp", "home"].iter().any(|shared| relative == Path::new(shared))
        && !taken.any(|folder| relative.starts_with(folder))
}

/// Writes the skeleton, and returns the folders that are still to be bound from the host.
pub(super) fn build(user: &User, ids: Option<IdRange>) -> io::Result<Vec<PathBuf>> {
    let base = Path::new(BASE);
    for (folder, mode) in [
        ("etc", 0o755),
        ("home", 0o755),
        ("root", 0o700),
        ("run", 0o755),
        ("var", 0o755),
        ("var/tmp", 0o1777),
    ] {
        make_dir(base.join(folder), mode)?;
    }
    for folder in [user.home.strip_prefix("/").unwrap_or(&user.home), "workspace".as_ref()] {
        make_dirs(&base.join(folder))?;
        // An id outside the range is refused when a command starts, with a clearer message than chown's.
        if let Some(ids) = ids.filter(|ids| user.uid.max(user.gid) < ids.count) {
            chown(base.join(folder), Some(ids.base + user.uid), Some(ids.base + user.gid))?;
        }
    }
    let (passwd, group) = account_tables(user);
    make_file(base.join("etc/passwd"), passwd.as_bytes())?;
    make_file(base.join("etc/group"), group.as_bytes())?;
    make_file(base.join("etc/nsswitch.conf"), b"passwd: files\ngroup: files\nhosts: files dns\n")?;
    symlink("/proc/self/mounts", base.join("etc/mtab"))?;

    let names = fs::read_dir("/etc")?.flatten().map(|entry| PathBuf::from(entry.file_name()));
    let is_wanted = |name: &PathBuf| {
        ETC_PREFIXES.iter().any(|start| name.as_os_str().as_encoded_bytes().starts_with(start.as_bytes()))
    };
    let etc =
        ETC.iter().map(PathBuf::from).chain(names.filter(is_wanted)).map(|name| Path::new("etc").join(name));
    let mut binds = Vec::new();
    for path in SYSTEM.iter().map(PathBuf::from).chain(etc) {
        if borrow(&path)? {
            binds.push(path);
        }
    }
    Ok(binds)
}

/// Puts a host path in the skeleton. Returns whether it is a folder, and so still to be bound.
fn borrow(path: &Path) -> io::Result<bool> {
    let (source, target) = (Path::new("/").join(path), Path::new(BASE).join(path));
    let Ok(metadata) = fs::symlink_metadata(&source) else { return Ok(false) };
    // We may be root, and the workload is to see only what anyone may.
    if metadata.mode() & 0o004 == 0 {
        return Ok(false);
    }
    if path.components().count() > 2 || path.starts_with("nix") {
        target.parent().map_or(Ok(()), make_dirs)?;
    }
    if metadata.is_dir() {
        make_dir(&target, 0o755)?;
    } else if metadata.is_symlink() {
        symlink(fs::read_link(&source)?, &target)?;
    } else if metadata.is_file() {
        io::copy(&mut fs::File::open(&source)?, &mut create_file(&target)?)?;
    }
    Ok(metadata.is_dir())
}

pub(crate) fn make_dirs(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o755).create(path)
}

fn account_tables(user: &User) -> (String, String) {
    let User { name, uid, gid, home, .. } = user;
    let mut passwd = format!("{name}:x:{uid}:{gid}::{}:/bin/sh\n", home.display());
    let mut group = String::new();
    for (id, user_name, group_name, home) in
        [(0, "root", "root", "/root"), (65534, "nobody", "nogroup", "/nonexistent")]
    {
        if id != *uid {
            passwd += &format!("{user_name}:x:{id}:{id}::{home}:/bin/sh\n");
        }
        group += &format!("{group_name}:x:{id}:\n");
    }
    if ![0, 65534].contains(gid) {
        group += &format!("{name}:x:{gid}:\n");
    }
    (passwd, group)
}

pub(crate) fn bind(root: BorrowedFd<'_>, folders: &[PathBuf], private: &[PathBuf]) -> Result<()> {
    for folder in folders {
        let source = Path::new("/").join(folder);
        let bind = || {
            // The workload may have removed a parent, or put a link in its place. That is its own loss.
            let Ok(target) = open_in(root, folder) else { return Ok(()) };
            let parts: Vec<_> =
                private.iter().filter(|own| own.starts_with(&source) && own.is_dir()).cloned().collect();
            host_tree::hide(&parts, &source, false)?;
            // The system's own links are followed.
            let tree = Tree::clone_at(CWD, &CString::new(source.as_os_str().as_encoded_bytes())?, true)?;
            tree.restrict(Attributes::READ_ONLY)?;
            tree.attach(target)
        };
        bind().with_context(|| format!("cannot mount the host's {}", source.display()))?;
    }
    Ok(())
}

/// Whether every sandbox with this image can read a host path, which has no links in it.
pub fn is_in_host_image(path: &Path) -> bool {
    SYSTEM.iter().any(|folder| path.starts_with(Path::new("/").join(folder)))
}
