//! The size of a virtual machine. The guest's cgroup applies the exact limits within it.

use sandmount_spec::Limits;
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
/// For a sandbox with no limit. The host gives a page only once the guest uses it.
const DEFAULT_MEMORY: u64 = 2048 * MIB;
/// Similar limits share a template.
const MEMORY_STEP: u64 = 256 * MIB;
/// What the guest's kernel and the agent need, besides a 32nd of the memory for tables of its pages.
const OVERHEAD: u64 = 128 * MIB;
/// Booting takes room for the executable, and for the kernel to unpack itself.
const LEAST_MEMORY: u64 = 512 * MIB;
const MAX_DEFAULT_CPUS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Accel {
    Kvm,
    /// Emulation.
    Tcg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Shape {
    pub(super) accel: Accel,
    /// In bytes.
    pub(super) memory: u64,
    pub(super) cpus: u32,
}

impl Shape {
    pub(super) fn new(limits: &Limits, accel: Accel) -> Self {
        let with_overhead = |bytes: u64| bytes.saturating_add(bytes / 31 + OVERHEAD).div_ceil(MEMORY_STEP);
        let memory = limits.memory.map(|bytes| with_overhead(bytes).saturating_mul(MEMORY_STEP));
        let on_host = std::thread::available_parallelism().map_or(1, |count| count.get() as u32);
        // An emulated processor is quickest alone, with no others to keep in step.
        let default = if accel == Accel::Tcg { 1 } else { MAX_DEFAULT_CPUS };
        let cpus = limits.cpus.map_or(default, |cpus| cpus.ceil() as u32).min(on_host);
        Self { accel, memory: memory.unwrap_or(DEFAULT_MEMORY).max(LEAST_MEMORY), cpus }
    }

    /// The limits for the guest's cgroup. Those that were not asked for keep the agent alive, and count usage.
    pub(super) fn inner_limits(&self, mut limits: Limits) -> Limits {
        limits.memory.get_or_insert(self.memory - self.memory / 32 - OVERHEAD);
        limits.pids.get_or_insert(1 << 22);
        limits
    }
}
