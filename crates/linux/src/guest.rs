//! What a virtual machine needs, since it may be a copy of another that was saved long ago.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use crate::checked;

/// Sets the time of day.
pub fn set_clock(since_epoch: Duration) -> io::Result<()> {
    let time =
        libc::timespec { tv_sec: since_epoch.as_secs() as _, tv_nsec: since_epoch.subsec_nanos() as _ };
    // SAFETY: the kernel reads one `timespec`.
    checked(unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &time) })?;
    Ok(())
}

/// Makes every random number from now on depend on `seed`.
pub fn reseed(seed: &[u8]) -> io::Result<()> {
    const RNDRESEEDCRNG: u32 = 0x5207;
    let mut pool = File::options().write(true).open("/dev/urandom")?;
    pool.write_all(seed)?;
    // SAFETY: this request takes no argument.
    checked(unsafe { libc::ioctl(pool.as_raw_fd(), RNDRESEEDCRNG as _) })?;
    Ok(())
}

/// How fast the processor's cycle counter runs. An emulated guest reads the same counter, and is too slow
/// to measure it. This blocks for a moment.
#[cfg(target_arch = "x86_64")]
pub fn cycle_counter_khz() -> u64 {
    use std::time::Instant;

    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    let cycles = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of many readings, the quickest is one that nothing interrupted.
    let reading = || {
        let readings = (0..100).map(|_| (cycles(), Instant::now(), cycles()));
        readings.min_by_key(|(before, _, after)| after.wrapping_sub(*before))
    };
    let first = reading();
    std::thread::sleep(Duration::from_millis(50));
    first.zip(reading()).map_or(0, |((from, began, _), (to, ended, _))| {
        (to.wrapping_sub(from) as f64 / (ended - began).as_secs_f64() / 1e3).round() as u64
    })
}

/// Other processors tell their counter's rate themselves.
#[cfg(not(target_arch = "x86_64"))]
pub fn cycle_counter_khz() -> u64 {
    0
}
