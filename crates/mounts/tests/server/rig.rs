//! A mount server, and FUSE mounts that are attached nowhere and so vanish with their descriptors.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag, fsconfig_set_string,
    fsmount, fsopen,
};
use sandmount_mounts::{Config, IdMap, Ids, MountServer};
use sandmount_spec::{MountSpec, Result, SandboxPath};
use sandmount_testkit::{Bucket, skip};
use tempfile::TempDir;
use tokio::runtime::{self, Runtime};

const PATH: &str = "/data";

pub(crate) struct Rig {
    pub(crate) server: MountServer,
    runtime: Runtime,
    home: TempDir,
}

pub(crate) struct Mounted {
    pub(crate) spec: MountSpec,
    root: OwnedFd,
}

impl Rig {
    pub(crate) fn new() -> Option<Self> {
        if let Err(error) = mount_fuse() {
            skip(
                "the mount server without a sandbox",
                &format!("only root can mount FUSE directly: {error}"),
            );
            return None;
        }
        let home = TempDir::new().unwrap();
        let server = MountServer::new(Config {
            state_dir: home.path().join("state"),
            cache_dir: home.path().join("cache"),
            cache_limit: Config::DEFAULT_CACHE_LIMIT,
            spool_limit: Config::DEFAULT_SPOOL_LIMIT,
            ids: Ids { uid: 0, gid: 0, map: IdMap::Single },
            is_relayed: false,
        });
        Some(Self { server, runtime: runtime::Builder::new_current_thread().build().unwrap(), home })
    }

    pub(crate) fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    pub(crate) fn state_dir(&self) -> PathBuf {
        self.home.path().join("state")
    }

    pub(crate) fn open(&self, bucket: &Bucket, fields: &str) -> Result<MountSpec> {
        let spec = MountSpec::parse_long(bucket.mount("", &format!("path={PATH},{fields}"))).unwrap();
        self.block_on(self.server.open(&spec)).map(|()| spec)
    }

    pub(crate) fn serve(&self, bucket: &Bucket, fields: &str) -> Mounted {
        self.attach(self.open(bucket, fields).unwrap())
    }

    /// It is staged.
    pub(crate) fn serve_folder(&self, source: &Path, path: &str) -> Mounted {
        let spec = MountSpec::parse_short(format!("{}:{path}:staged", source.display())).unwrap();
        self.block_on(self.server.open_folder(&spec, source, Vec::new())).unwrap();
        self.attach(spec)
    }

    fn attach(&self, spec: MountSpec) -> Mounted {
        self.block_on(self.server.check_source(&spec.path)).unwrap();
        let (device, root) = mount_fuse().unwrap();
        self.block_on(self.server.serve(&spec.path, device)).unwrap();
        Mounted { spec, root }
    }

    pub(crate) fn flush(&self) -> Result<()> {
        self.block_on(self.server.flush(None))
    }

    pub(crate) fn close(&self, discard: bool) {
        self.block_on(self.server.close(&SandboxPath::new(PATH).unwrap(), discard)).unwrap();
    }
}

impl Mounted {
    /// Only children touch the mount: a process that waits for itself could not be killed.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new("env");
        command.env("PATH", "/usr/bin:/bin");
        command
            .arg(format!("--chdir=/proc/{}/fd/{}", std::process::id(), self.root.as_raw_fd()))
            .arg(program);
        command
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Returns the device and the mount's root.
fn mount_fuse() -> std::io::Result<(OwnedFd, OwnedFd)> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let fd = device.as_raw_fd().to_string();
    for (name, value) in [("fd", &*fd), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0")] {
        fsconfig_set_string(&context, name, value)?;
    }
    fsconfig_set_flag(&context, "default_permissions")?;
    fsconfig_create(&context)?;
    Ok((device.into(), fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
}
