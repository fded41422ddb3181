//! Keeps the agent alive where it shares a memory limit with its commands, as in a container.
//!
//! A process may always make itself the kernel's first choice to kill, and go back. So the agent is that
//! while it spawns a command, which inherits it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

pub struct OomScore {
    file: File,
    own: Vec<u8>,
}

impl OomScore {
    /// Call it before the process is closed to debuggers, which takes the file from it too.
    pub fn open() -> io::Result<Self> {
        let mut file = File::options().read(true).write(true).open("/proc/self/oom_score_adj")?;
        let mut own = Vec::new();
        file.read_to_end(&mut own)?;
        Ok(Self { file, own })
    }

    pub(super) fn set_expendable(&self, expendable: bool) {
        // Without it, the kernel kills the largest process, which is seldom the agent.
        let _ = self.file.write_at(if expendable { b"1000" } else { &self.own }, 0);
    }
}
