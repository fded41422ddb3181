//! The staged changes of a sandbox's mounts. Each call opens the mounts that it needs, so for a sandbox
//! that is not running the caller closes them afterwards.

use std::path::Path;
use std::slice;

use sandmount_spec::text::printable;
use sandmount_spec::{
    Applied, ApplyOptions, Change, Context, Diff, Error, ErrorKind, Mode, MountSpec, Result, SandboxPath,
    Side,
};

use super::Stores;
use super::rented::{RentedStores, Request};
use crate::supervisor::protocol::Ending;

impl Stores {
    pub(crate) async fn changes(&self, mounts: &[MountSpec], paths: &[SandboxPath]) -> Result<Diff> {
        check_staged(mounts, paths)?;
        self.open_staged(mounts, paths).await?;
        self.open_changes(paths).await
    }

    async fn open_changes(&self, paths: &[SandboxPath]) -> Result<Diff> {
        match self.rented_in_use() {
            Some(rented) => rented.ask(Request::Changes(paths.to_vec())).await,
            None => self.server.changes(paths).await,
        }
    }

    pub(crate) async fn read_change(
        &self,
        mounts: &[MountSpec],
        change: &Change,
        side: Side,
        offset: u64,
        len: u32,
    ) -> Result<Vec<u8>> {
        self.open_staged(mounts, slice::from_ref(&change.path)).await?;
        let Some(rented) = &self.rented else {
            return self.server.read_change(change, side, offset, len).await;
        };
        rented
            .read(Request::ReadChange(Box::new(change.clone()), side, offset, len))
            .await
            .map(Option::unwrap_or_default)
    }

    pub(crate) async fn read_file(
        &self,
        mounts: &[MountSpec],
        path: &SandboxPath,
        len: u32,
    ) -> Result<Option<Vec<u8>>> {
        self.open_staged(mounts, slice::from_ref(path)).await?;
        match self.rented_in_use() {
            Some(rented) => rented.read(Request::ReadFile(path.clone(), len)).await,
            None => self.server.read_file(path, len).await,
        }
    }

    pub(crate) async fn apply(&self, mounts: &[MountSpec], options: &ApplyOptions) -> Result<Applied> {
        check_staged(mounts, &options.paths)?;
        self.open_staged(mounts, if options.digest.is_some() { &[] } else { &options.paths }).await?;
        match self.rented_in_use() {
            Some(rented) => rented.ask(Request::Apply(options.clone())).await,
            None => self.server.apply(options).await,
        }
    }

    pub(crate) async fn discard_changes(
        &self,
        mounts: &[MountSpec],
        paths: &[SandboxPath],
    ) -> Result<Vec<Change>> {
        check_staged(mounts, paths)?;
        self.open_staged(mounts, paths).await?;
        match self.rented_in_use() {
            Some(rented) => rented.ask(Request::Discard(paths.to_vec())).await,
            None => self.server.discard(paths).await,
        }
    }

    /// It opens no mount, and so needs no network for those that are closed.
    pub(crate) async fn count_changes(&self, mounts: &[MountSpec]) -> Result<u64> {
        let mut count = 0;
        for mount in mounts.iter().filter(|mount| mount.mode == Mode::Staged) {
            count += if self.is_open(mount) {
                // This takes in the files that are open, and leaves out those that kept their bytes.
                self.open_changes(slice::from_ref(&mount.path)).await?;
                self.activity(mount).staged_changes
            } else if let Some(rented) = &self.rented {
                // Where only the machine knows, there may be one.
                rented.counts(&mount.path)?.map_or(1, |(_, staged)| staged)
            } else {
                sandmount_mounts::staged_changes(&self.dir, mount)?
            };
        }
        Ok(count)
    }

    /// Refuses to let a mount's staged changes go with it, unless the end is forced.
    pub(crate) async fn check_reviewed(&self, ending: Ending, mount: &MountSpec) -> Result<()> {
        if ending == (Ending::Remove { force: true })
            || self.count_changes(slice::from_ref(mount)).await? == 0
        {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Conflict, format!("{} has staged changes", mount.path))
            .with_hint("apply or discard them first, or drop them with --force"))
    }

    /// Copies what these mounts hold back to `to`, the folder of another sandbox's mounts.
    pub(crate) async fn copy_staged(&self, mounts: &[MountSpec], to: &Path) -> Result<()> {
        for mount in mounts.iter().filter(|mount| matches!(mount.mode, Mode::Staged | Mode::Scratch)) {
            self.server.copy_staged(&mount.path, to).await?;
        }
        Ok(())
    }

    /// With no mount open there are no changes, which is not worth starting a machine to hear.
    fn rented_in_use(&self) -> Option<&RentedStores> {
        self.rented.as_deref().filter(|rented| rented.is_in_use())
    }

    async fn open_staged(&self, mounts: &[MountSpec], paths: &[SandboxPath]) -> Result<()> {
        for mount in mounts.iter().filter(|mount| mount.mode == Mode::Staged && mount.is_reached_by(paths)) {
            if !self.is_open(mount) {
                self.open(mount)
                    .await
                    .with_context(|| format!("cannot open {} for {}", mount.source, mount.path))?;
            }
        }
        Ok(())
    }
}

fn check_staged(mounts: &[MountSpec], paths: &[SandboxPath]) -> Result<()> {
    let is_staged = |path: &&SandboxPath| {
        mounts.iter().any(|mount| mount.mode == Mode::Staged && mount.is_reached_by(slice::from_ref(path)))
    };
    paths.iter().find(|path| !is_staged(path)).map_or(Ok(()), |path| {
        Err(Error::invalid(format!("{} is not in a staged mount", printable(&path.to_string())))
            .with_hint("name paths as the sandbox sees them, such as /workspace/README.md"))
    })
}
