//! Gives a machine its repository, and looks at it before the machine stops.

use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

use sandmount_agent::Call;
use sandmount_providers::Attachment;
use sandmount_spec::{Command, Context, Result, SandboxPath, WORKTREE};

use super::{Courier, Supervisor};
use crate::git::Checkout;
use crate::{Child, lock};

impl Supervisor {
    /// It comes before the mounts, so that no tracked file is written into one.
    pub(super) async fn provide_repository(&self, courier: Option<Courier>) -> Result<()> {
        let record = self.record();
        let Some(checkout) = &record.git else { return Ok(()) };
        let provide = async {
            checkout.check_mounts(&record.spec.mounts)?;
            if let Some(tree) = checkout.shared_tree() {
                self.share_working_tree(checkout, tree).await?;
            }
            match courier {
                _ if checkout.is_set_up => Ok(()),
                Some(courier) => courier(self.machine.link().open().await?).await,
                None => checkout.set_up(&record.spec.mounts, |command| self.run(command)).await,
            }
        };
        provide.await.with_context(|| format!("cannot put {} in the sandbox", checkout.top().display()))?;
        if let Some(checkout) = &mut lock(&self.record).git {
            (checkout.is_set_up, checkout.may_have_work) = (true, true);
        }
        Ok(())
    }

    /// No command runs until the host's `.git` is covered, and the start fails if it cannot be.
    async fn share_working_tree(&self, checkout: &Checkout, tree: &Path) -> Result<()> {
        let own = self.lease.folder.git();
        let give_to_user = |path: &Path| {
            let user = self.machine.user();
            self.machine.id_range().map_or(Ok(()), |_| chown(path, Some(user.uid), Some(user.gid)))
        };
        if !own.exists() {
            fs::create_dir(&own)?;
            give_to_user(&own)?;
        }
        let (dot_git, private) = (Path::new(WORKTREE).join(".git"), checkout.private_git_dir());
        let mut parts = vec![
            (WORKTREE.into(), true, Attachment::Host { source: tree.to_owned(), read_only: false }),
            (private.clone(), true, Attachment::Volume { source: own.clone(), read_only: false }),
        ];
        if private != dot_git {
            let link = own.with_extension("link");
            fs::write(&link, format!("gitdir: {}\n", private.display()))?;
            give_to_user(&link)?;
            parts.push((dot_git, false, Attachment::Volume { source: link, read_only: true }));
        }
        self.home.occupy(tree);
        let mut placer = self.machine.placer()?;
        for (path, is_dir, what) in parts {
            let path = SandboxPath::new(path)?;
            self.make_mount_point(&path, is_dir, false).await?;
            placer.attach(&path, what).await?;
        }
        Ok(())
    }

    /// Notes whether the repository holds anything that the host lacks.
    pub(super) async fn look_at_repository(&self) {
        let record = self.record();
        let Some(checkout) = &record.git else { return };
        let has_work = checkout.look_for_work(&record.spec.mounts, |command| self.run(command)).await;
        if let Some(checkout) = &mut lock(&self.record).git {
            checkout.may_have_work = has_work;
        }
    }

    async fn run(&self, command: Command) -> Result<Child> {
        command.validate()?;
        let mut channel = self.machine.link().open().await?;
        channel.writer.send(&Call::Exec(command)).await?;
        Child::started(channel).await
    }
}
