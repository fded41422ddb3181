//! Turns what a caller asked for into what a sandbox needs, in the caller's own folder and environment.
//!
//! Afterwards a record stands alone: another process can start it, tomorrow.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, io};

use sandmount_providers::DEFAULT_PROVIDER;
use sandmount_providers::images::Image;
use sandmount_spec::assignments::MAX_FILE_LEN;
use sandmount_spec::{Context, Error, ErrorKind, GitSpec, MountSpec, Name, Result, SandboxSpec, Source};

use crate::git::Checkout;
use crate::host_path;
use crate::state::{Home, Record};

pub(crate) fn record(home: &Home, spec: SandboxSpec, image: Image) -> Result<Record> {
    let mut spec = resolve(home, spec)?;
    spec.image = Some(image.name.clone());
    Ok(Record {
        named: spec.name.is_some(),
        name: spec.name.take().map_or_else(generate_name, Ok)?,
        created_at: SystemTime::now(),
        spec,
        image,
        user: None,
        git: None,
        added: Default::default(),
        assigned_ports: Default::default(),
        untold: Vec::new(),
        disposable: false,
        failure: None,
        processes_kept: false,
        processes_lost: None,
        term: None,
    })
}

/// Finds the repository that the record's options name. A fork passes its source's.
pub(crate) async fn repository(home: &Home, record: &mut Record, inherited: Option<&Checkout>) -> Result<()> {
    let worktree = record.worktree();
    let Some(git) = &mut record.spec.git else { return Ok(()) };
    let mut checkout = match inherited {
        Some(source) => source.forked(home, &record.name, git).await?,
        None => Checkout::plan(home, &record.name, git, &record.spec.mounts).await?,
    };
    checkout.worktree = worktree.map_or(checkout.worktree, str::to_owned);
    checkout.check_mounts(&record.spec.mounts)?;
    *git = GitSpec::from_parts(
        checkout.top().to_owned(),
        Some(git.strategy()),
        git.branch().map(str::to_owned),
    )?;
    record.git = Some(checkout);
    Ok(())
}

/// Where a sandbox runs that names no provider, if not on `native`.
pub fn default_provider() -> Option<String> {
    env::var("SANDMOUNT_PROVIDER").ok().filter(|name| !name.is_empty())
}

/// The checks that need no I/O, so that they come before an image is pulled.
pub(crate) fn check(spec: &SandboxSpec) -> Result<()> {
    sandmount_providers::provider(spec.provider.as_deref())?.check(spec)?;
    spec.validate()
}

pub(crate) fn resolve(home: &Home, mut spec: SandboxSpec) -> Result<SandboxSpec> {
    check(&spec)?;
    spec.provider.get_or_insert_with(|| DEFAULT_PROVIDER.to_owned());
    let resolved = spec.mounts.iter().map(|mount| self::mount(home, mount.clone(), &spec.mounts));
    spec.mounts = resolved.collect::<Result<_>>()?;
    Ok(spec)
}

fn generate_name() -> Result<Name> {
    format!("sb-{:010x}", fastrand::u64(..1 << 40)).try_into()
}

/// `others` are mounted along with it. An earlier workload may have planted links in them.
pub(crate) fn mount(home: &Home, mut mount: MountSpec, others: &[MountSpec]) -> Result<MountSpec> {
    let context = cannot_mount(&mount);
    let mut resolve = || {
        mount.validate()?;
        if let Source::Host(path) = &mut mount.source {
            *path = host_source(home, path, others)?;
        }
        if mount.source.is_store() {
            home.make_cache()?;
        }
        crate::sandbox_source::resolve(home, &mut mount)?;
        sandmount_store::resolve_keys(&mut mount, &|name| env::var(name).ok())
    };
    resolve().context(context)?;
    Ok(mount)
}

pub(crate) fn cannot_mount(mount: &MountSpec) -> String {
    format!("cannot mount {} at {}", mount.source, mount.path)
}

fn host_source(home: &Home, path: &Path, others: &[MountSpec]) -> Result<PathBuf> {
    let real = host_path::resolve(home, path, others).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            Error::new(ErrorKind::NotFound, format!("there is no such folder or file: {}", path.display()))
                .with_hint("create it first; for a folder that sandmount keeps, use volume://NAME")
        }
        _ => error,
    })?;
    if home.owns(&real) {
        return Err(Error::new(
            ErrorKind::Permission,
            "it holds sandmount's own state, and other sandboxes' keys",
        ));
    }
    let kind = fs::metadata(&real)?.file_type();
    if !(kind.is_dir() || kind.is_file() || kind.is_socket()) {
        return Err(Error::new(ErrorKind::Unsupported, "a device or a pipe cannot be mounted"));
    }
    if real.starts_with("/proc") || real.starts_with("/sys") {
        return Err(Error::new(ErrorKind::Permission, "it would show the host's processes and kernel"));
    }
    Ok(real)
}

/// Reads a file that a person wrote, up to just past the size that its parser refuses.
pub fn read_small_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_LEN as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
