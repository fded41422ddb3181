//! QEMU's control socket: a JSON object to a line. QEMU faces the guest, so it is not trusted either.

use futures_util::StreamExt;
use sandmount_agent::gone;
use sandmount_spec::{Error, ErrorKind, Result};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::{FramedRead, LinesCodec};

const MAX_LINE_LEN: usize = 1 << 16;

pub(super) struct Qmp {
    lines: FramedRead<UnixStream, LinesCodec>,
    /// The status in the last event about a migration.
    migration: Value,
}

impl Qmp {
    pub(super) fn new(socket: UnixStream) -> Self {
        let lines = FramedRead::new(socket, LinesCodec::new_with_max_length(MAX_LINE_LEN));
        Self { lines, migration: Value::Null }
    }

    /// Waits for QEMU to start. From then on a migration leaves out the memory, which we copy ourselves.
    pub(super) async fn greet(&mut self) -> Result<()> {
        self.next().await?;
        self.run("qmp_capabilities", json!({})).await?;
        let wanted = ["events", "x-ignore-shared"].map(|name| json!({"capability": name, "state": true}));
        self.run("migrate-set-capabilities", json!({"capabilities": wanted})).await.map(drop)
    }

    pub(super) async fn run(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.lines.get_mut().write_all(line.as_bytes()).await.map_err(|_| gone())?;
        loop {
            let mut message = self.next().await?;
            if let Some(value) = message.get_mut("return") {
                return Ok(value.take());
            }
            if let Some(error) = message.get("error") {
                return Err(refusal(command, &error["desc"]));
            }
        }
    }

    /// Runs `migrate` or `migrate-incoming` to its end.
    pub(super) async fn migrate(&mut self, command: &str, path: &str) -> Result<()> {
        self.migration = Value::Null;
        self.run(command, json!({"uri": format!("file:{path}")})).await?;
        while self.migration != "completed" {
            if self.migration == "failed" {
                return Err(refusal(command, &self.run("query-migrate", json!({})).await?["error-desc"]));
            }
            self.next().await?;
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Value> {
        let line = self.lines.next().await.and_then(Result::ok).ok_or_else(gone)?;
        let message: Value = serde_json::from_str(&line).map_err(|error| gone().with_cause(error))?;
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].clone();
        }
        Ok(message)
    }
}

fn refusal(command: &str, reason: &Value) -> Error {
    let reason = reason.as_str().unwrap_or("it gave no reason");
    Error::new(ErrorKind::Internal, format!("QEMU could not `{command}`: {reason:.300}"))
}
