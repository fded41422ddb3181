//! The guest's pid 1. It does for the sandbox what the supervisor does for a native one, as it is told to:
//! mounts, limits and the freezer. When it or the agent ends, so does the machine.

pub(super) mod agent;
pub(super) mod boot;
mod memory;
mod mounts;
mod port;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, pidfd_open, setpriority_process, setrlimit};
use sandmount_agent::protocol::User;
use sandmount_linux::cgroup::Cgroup;
use sandmount_linux::{guest, namespace, tun};
use sandmount_spec::{Context, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::mounts::Mounts;
use super::orders::{self, AGENT_PORT, EXECUTABLE, ORDERS_PORT, OWN, Order, Sandbox};
use super::{GUEST_AGENT, initramfs};
use crate::container::Kit;
use crate::native::control::Control;

struct Guest {
    agent: Pid,
    /// A pidfd, which is readable once the agent has ended.
    agent_end: OwnedFd,
    control: Control,
    /// Whether the agent has said that it waits for a link.
    agent_waits: bool,
    /// It serves every link. A port opens only once at a time, and a command that is frozen on its way to
    /// `exec` still has it open.
    agent_port: Option<File>,
    cgroup: Cgroup,
    mounts: Mounts,
    /// How many files of the shares it may remember, and how many it had before any of those.
    max_inodes: u64,
    own_inodes: u64,
    counted_at: Instant,
}

pub(super) fn main() -> Result<()> {
    let mut guest = Guest::new()?;
    let port = port::open(ORDERS_PORT)?;
    port::wait_for_host(&port)?;
    let mut orders = BufReader::new(&port);
    loop {
        guest.wait_for(&port)?;
        let answer = guest.obey(receive(&mut orders)?)?;
        // A frame as on the agent's channels: its length, the tag of a message, and JSON.
        (&port).write_all(&[&(answer.len() as u32 + 1).to_be_bytes()[..], &[0], &answer].concat())?;
    }
}

fn receive(port: &mut impl Read) -> io::Result<Order> {
    let mut length = [0; 4];
    port.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    port.read_exact(&mut frame)?;
    Ok(serde_json::from_slice(frame.get(1..).unwrap_or_default())?)
}

impl Guest {
    fn new() -> Result<Self> {
        const MAX_FILES: Option<u64> = Some(1 << 19);
        setrlimit(Resource::Nofile, Rlimit { current: MAX_FILES, maximum: MAX_FILES })
            .map_err(io::Error::from)?;
        let ((control, theirs), words) = (Control::pair()?, Kit::program(initramfs::KIT));
        let args: Vec<_> = words.iter().map(String::as_str).chain([GUEST_AGENT]).collect();
        let agent =
            namespace::launch(args[0].as_ref(), &args, theirs.as_fd(), false).map_err(io::Error::other)?;
        drop(theirs);
        let agent_end = pidfd_open(agent, PidfdFlags::empty()).map_err(io::Error::from)?;
        // However busy the workload is, the host is to get its answers.
        setpriority_process(None, -15).map_err(io::Error::from)?;
        let (cgroup, mounts) = (Cgroup::default(), Mounts::new(agent)?);
        let guest = Self {
            agent,
            agent_end,
            control,
            agent_waits: false,
            agent_port: None,
            cgroup,
            mounts,
            max_inodes: u64::MAX,
            own_inodes: memory::inodes()?,
            counted_at: Instant::now(),
        };
        guest.hear_from_agent::<()>().map(|()| guest)
    }

    fn hear_from_agent<T: DeserializeOwned>(&self) -> Result<T> {
        self.control.receive::<Result<T>>().context("the agent has ended")?.0
    }

    fn wait_for(&mut self, port: &File) -> Result<()> {
        // A workload that makes 50,000 files a second is still caught in time.
        let interval = Duration::from_millis((self.max_inodes / 50).clamp(200, 10_000));
        loop {
            // Orders may come more often than that.
            if self.counted_at.elapsed() >= interval {
                self.counted_at = Instant::now();
                if memory::inodes()?.saturating_sub(self.own_inodes) > self.max_inodes {
                    memory::drop_caches()?;
                }
            }
            let left = interval.saturating_sub(self.counted_at.elapsed());
            let left = Timespec::try_from(left).map_err(io::Error::other)?;
            let mut watched =
                [port.as_fd(), self.agent_end.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut watched, Some(&left))).map_err(io::Error::from)?;
            if !watched[1].revents().is_empty() {
                return Err(Error::new(ErrorKind::Unavailable, "the agent has ended"));
            }
            if !watched[0].revents().is_empty() {
                return Ok(());
            }
        }
    }

    fn obey(&mut self, order: Order) -> io::Result<Vec<u8>> {
        fn answer(result: Result<impl Serialize>) -> io::Result<Vec<u8>> {
            Ok(serde_json::to_vec(&result)?)
        }
        match order {
            Order::Rehearse => answer(rehearse()),
            Order::Wake { now, seed, max_inodes } => {
                self.max_inodes = max_inodes;
                answer(
                    guest::set_clock(now)
                        .and_then(|()| guest::reseed(&seed))
                        .context("cannot wake the guest"),
                )
            }
            Order::Start(sandbox) => answer(self.start(&sandbox)),
            Order::Link(env) => answer(self.link(env)),
            Order::Attach { slot, path, what } => answer(self.mounts.attach(slot, &path, what)),
            Order::Detach(slot) => answer(self.mounts.detach(slot)),
            Order::CatchUp { now } => answer(self.catch_up(now)),
            Order::SetFrozen(true) => answer(self.cgroup.freeze(Vec::new)),
            Order::SetFrozen(false) => answer(self.cgroup.thaw()),
            Order::Usage => answer(Ok(self.cgroup.usage())),
            Order::WriteBack => answer(memory::write_back()),
            Order::Sleep => answer(self.sleep()),
        }
    }

    fn start(&mut self, sandbox: &Sandbox) -> Result<User> {
        self.cgroup = Cgroup::plan("sandbox", &sandbox.limits)?;
        let entrance = self.cgroup.create(&sandbox.limits)?.pop();
        if sandbox.open_network {
            tun::Device::find()
                .and_then(|device| device.give_to(self.agent))
                .context("the guest has no network")?;
        }
        self.control.send(sandbox, entrance.as_ref().map(AsFd::as_fd))?;
        self.hear_from_agent()
    }

    fn wait_for_the_link_to_end(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.agent_waits, true) { self.hear_from_agent() } else { Ok(()) }
    }

    fn link(&mut self, env: BTreeMap<String, String>) -> Result<()> {
        self.wait_for_the_link_to_end()?;
        self.agent_waits = false;
        let port = self.agent_port.take().map_or_else(|| port::open(AGENT_PORT), Ok)?;
        port::wait_for_host(&port)?;
        self.control.send(&Result::<_>::Ok(env), Some(self.agent_port.insert(port).as_fd()))
    }

    fn catch_up(&self, now: Duration) -> Result<u64> {
        // The host may have slept. An order that merely waited must not turn the clock back.
        let own = orders::now();
        if own < now || own > now + Duration::from_secs(120) {
            guest::set_clock(now)?;
        }
        self.mounts.refresh();
        Ok(self.cgroup.oom_kills())
    }

    fn sleep(&mut self) -> Result<impl Serialize + use<>> {
        self.wait_for_the_link_to_end()?;
        self.agent_port.iter().try_for_each(port::drain)?;
        memory::write_back()?;
        memory::shed()?;
        Ok(memory::programs_in_use())
    }
}

/// Clears what booting left in memory: the initramfs, its files, and the kernel before it was unpacked.
fn rehearse() -> Result<()> {
    let executable = fs::metadata(Path::new("/").join(OWN).join(EXECUTABLE))?.len();
    Ok(memory::clear(executable + (128 << 20))?)
}
