//! The supervisor's side of a native sandbox.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::OnceLock;

use async_trait::async_trait;
use sandmount_agent::protocol::{Settings, User};
use sandmount_agent::{Call, Link};
use sandmount_linux::descriptors;
use sandmount_linux::namespace::{self, IdMaps};
use sandmount_spec::os_text::OsText;
use sandmount_spec::{Context, HostRule, Network, Result, Usage, WORKTREE};

use super::init::{Plan, Who};
use super::network::Gateway;
use super::pid1::Pid1;
use super::placer::{PlacerProcess, Target};
use super::resources::Resources;
use super::{host_image, privileged, requirements, root};
use crate::{Boot, Executable, IdRange, Machine, Placer};

pub(super) struct NativeMachine {
    init: Pid1,
    link: Link,
    user: User,
    id_range: Option<IdRange>,
    executable: Executable,
    private: Vec<OsText>,
    gateway: Gateway,
    resources: Resources,
    /// The mount namespace of a doomed sandbox. Undoing it is a fifth of a short run, and nobody need wait.
    doomed_mounts: OnceLock<File>,
    /// Where mounts are placed, if the workload's mount namespace is only a copy of it.
    original_mounts: Option<OwnedFd>,
}

impl Drop for NativeMachine {
    fn drop(&mut self) {
        // If this fails, it has been closed here and now.
        let _ = self.doomed_mounts.take().map(|mounts| descriptors::close_in_background(mounts.into()));
    }
}

impl NativeMachine {
    pub(super) async fn start(boot: Boot<'_>) -> Result<Self> {
        let (init, control, id_range) = Pid1::start(boot.executable)?;
        let mut gateway = Gateway::new(boot.spec);

        // Pid 1 is still loading, so this work is free.
        root::prepare(boot.dir).with_context(|| format!("cannot prepare {}", boot.dir.display()))?;
        let resources = Resources::new(&boot, init.pid());
        let mut plan = plan(&boot, id_range, &gateway);
        let ready = async {
            plan.privileged = privileged::is_wanted(boot.spec, id_range)?;
            let cgroups = resources.enforce_limits()?;
            plan.cgroups = cgroups.len();
            let workload = id_range.map(|ids| namespace::create_user(&IdMaps::range(ids.base, ids.count)));
            let workload = workload.transpose().context("cannot create the workload's user namespace")?;
            control.send(&plan, workload.as_ref().map(AsFd::as_fd))?;
            control.send_descriptors(&cgroups)?;
            let (user, _) = control.reply::<User>().await?;
            gateway.route(&control)?;
            Ok((user, plan.privileged.then(|| control.receive_descriptor()).transpose()?))
        };
        let (user, original_mounts) = match ready.await {
            Ok(ready) => ready,
            Err(error) => {
                init.kill();
                init.exited().await;
                return Err(requirements::explain(error));
            }
        };

        let socket = control.into_socket();
        socket.set_nonblocking(true)?;
        let (link, connections) = Link::to_agent(tokio::net::UnixStream::from_std(socket)?);
        gateway.serve(connections);
        let executable = boot.executable.clone();
        Ok(Self {
            init,
            link,
            user,
            id_range,
            executable,
            private: plan.private,
            gateway,
            resources,
            doomed_mounts: OnceLock::new(),
            original_mounts,
        })
    }
}

pub(crate) fn plan(boot: &Boot<'_>, id_range: Option<IdRange>, gateway: &Gateway) -> Plan {
    let image = boot.image;
    let wanted = boot.spec.user.as_deref().or(image.user.as_deref()).filter(|user| !user.is_empty());
    let host_account = image.host.then(|| boot.user.cloned().unwrap_or_else(|| host_image::account(wanted)));
    let user = match (boot.user, wanted) {
        (Some(known), _) => Who::Known(known.clone()),
        (None, Some(wanted)) => Who::Named(wanted.to_owned()),
        (None, None) => host_account.clone().map_or(Who::Named("0".to_owned()), Who::Known),
    };
    let env = gateway.environment(&image.env, &boot.spec.env);
    let workdir = image.workdir.as_deref().filter(|dir| !dir.is_empty() && boot.spec.git.is_none());
    let workdir = workdir.unwrap_or(WORKTREE);
    Plan {
        hostname: boot.name.clone(),
        dir: boot.dir.to_owned(),
        layers: image.layers.iter().map(OsText::from).collect(),
        host_account,
        etc: gateway.files(boot.name),
        private: boot.private.iter().map(OsText::from).collect(),
        volatile: boot.disposable,
        open_network: gateway.is_open,
        privileged: false,
        cgroups: 0,
        id_range,
        user,
        settings: Settings {
            env,
            workdir: Path::new("/").join(workdir),
            install_in_home: image.host,
            proxy_port: gateway.proxy_port(),
        },
    }
}

#[async_trait]
impl Machine for NativeMachine {
    fn link(&self) -> &Link {
        &self.link
    }

    fn user(&self) -> &User {
        &self.user
    }

    fn id_range(&self) -> Option<IdRange> {
        self.id_range
    }

    fn placer(&self) -> Result<Box<dyn Placer>> {
        let mounts = self.original_mounts.as_ref().map(privileged::path_to);
        // We have not reaped it, so the number is still its own.
        let (init, rootless) = (File::open(format!("/proc/{}", self.init.pid()))?, self.id_range.is_none());
        Ok(Box::new(PlacerProcess::spawn(
            &self.executable,
            &Target { rootless, private: self.private.clone(), mounts },
            init.as_fd(),
        )?))
    }

    async fn set_frozen(&self, frozen: bool) -> Result<()> {
        if self.resources.set_frozen(frozen).await? {
            return Ok(());
        }
        let mut channel = self.link.open().await?;
        channel.writer.send(&if frozen { Call::Pause } else { Call::Resume }).await?;
        channel.reader.reply().await
    }

    async fn usage(&self) -> Usage {
        self.resources.usage().await
    }

    fn oom_kills(&self) -> u64 {
        self.resources.oom_kills()
    }

    fn refused_hosts(&self) -> Vec<String> {
        self.gateway.refused_hosts()
    }

    fn set_network(&self, network: Network, rules: &[HostRule]) -> Result<()> {
        self.gateway.replace_rules(network, rules)
    }

    fn doom(&self) {
        // It fails if pid 1 has ended, and its mounts with it.
        let mounts = File::open(format!("/proc/{}/ns/mnt", self.init.pid()));
        let _ = mounts.map(|mounts| self.doomed_mounts.set(mounts));
    }

    fn kill(&self) {
        self.init.kill();
        self.resources.let_die();
    }

    async fn exited(&self) {
        self.init.exited().await;
    }
}
