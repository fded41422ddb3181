//! Buckets in PyPI's gcp-storage-emulator. It takes any token, and has neither conditions nor pages.

use std::path::Path;
use std::sync::OnceLock;

use super::{agent, word};
use crate::process::Restartable;
use crate::{Daemon, free_port, tool};

pub struct EmulatedBucket {
    pub name: String,
    pub port: u16,
}

impl EmulatedBucket {
    /// An empty bucket. `None` means that the server is not installed, and the skip has been reported.
    pub fn new() -> Option<Self> {
        static RUNNING: OnceLock<(u16, Daemon)> = OnceLock::new();
        let program = tool("gcp-storage-emulator")?;
        let (port, _) = RUNNING.get_or_init(|| {
            let port = free_port();
            (port, serve(&program, port, None))
        });
        Some(Self::at(*port))
    }

    /// One on a server that no other test uses.
    pub(crate) fn on_own_server(on_disk: bool) -> Option<(Self, Restartable)> {
        let (program, port) = (tool("gcp-storage-emulator")?, free_port());
        let server = Restartable::new(move |data| serve(&program, port, on_disk.then_some(data)));
        Some((Self::at(port), server))
    }

    fn at(port: u16) -> Self {
        let name = word().to_lowercase();
        let request = agent().post(format!("http://127.0.0.1:{port}/storage/v1/b?project=tests"));
        request.content_type("application/json").send(format!(r#"{{"name": "{name}"}}"#)).unwrap();
        Self { name, port }
    }
}

fn serve(program: &Path, port: u16, data: Option<&Path>) -> Daemon {
    let daemon = Daemon::start(program, |_, command| {
        command.args(["start", "--host", "127.0.0.1", "--port", &port.to_string()]);
        match data {
            Some(data) => command.env("STORAGE_BASE", data),
            None => command.arg("--in-memory"),
        };
    });
    daemon.wait_until(|| answers(port));
    daemon
}

pub(super) fn answers(port: u16) -> bool {
    agent().get(format!("http://127.0.0.1:{port}/")).call().is_ok()
}
