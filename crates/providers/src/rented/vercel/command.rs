//! A command runs once, and each byte of its input and output passes once, whatever happens to a request.
//!
//! A request to start a command that gets no answer may still have started it. So a command first waits for
//! a line of input, and only the one whose id came back is sent that line. The others have their input
//! closed, which ends them. Input has offsets, so it is safe to send again. Output is replayed from its start,
//! and what has passed already is skipped.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::Method;
use sandmount_spec::text::printable;
use sandmount_spec::{Error, ErrorKind, OutputStream, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::api::{Api, RULES, STREAM_CLOSED};
use crate::rented::service::{Call, Fault, Reply, Retries, Rules, escaped, gather};
use crate::rented::{RemoteCommand, RemoteInput, RemoteOutput, RemoteStreams};

const GATE: [&str; 3] = ["/bin/sh", "-c", r#"read -r _ && exec "$@""#];
const INPUT_RULES: Rules = Rules { retries: 5, ..RULES };
/// A stream that lasted this long has worked, even if the command said nothing.
const LASTING: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Command {
    id: String,
    #[serde(default)]
    args: Vec<String>,
    exit_code: Option<i32>,
}

#[derive(Deserialize)]
struct Listing {
    commands: Vec<Command>,
}

/// A line of a stream has a `command`, or else a `stream` and `data`.
#[derive(Deserialize)]
struct Record {
    command: Option<Command>,
    #[serde(default)]
    stream: String,
    #[serde(default)]
    data: Value,
}

async fn next_record(reply: &mut Reply) -> Result<Option<Record>, Fault> {
    while let Some(line) = reply.line().await? {
        let record: Record = match Reply::parse(&line) {
            Ok(record) => record,
            Err(_) if line.trim_ascii().is_empty() => continue,
            Err(_) if !line.ends_with(b"\n") => return Err(Fault::broken()),
            Err(error) => return Err(error.into()),
        };
        return match (&*record.stream, record.data["code"].as_str()) {
            // If the session has ended, the next request is told so.
            (
                "error",
                Some(STREAM_CLOSED | "sandbox_stopped" | "sandbox_stopping" | "sandbox_snapshotting"),
            ) => Err(Fault::broken()),
            ("error", _) => {
                let reason = printable(record.data["message"].as_str().unwrap_or_default());
                let message = format!("the service gave up on the command: {reason:.400}");
                Err(Error::new(ErrorKind::Unavailable, message).into())
            }
            _ => Ok(Some(record)),
        };
    }
    Ok(None)
}

pub(super) struct Request {
    body: Value,
    /// The name of the shell that waits at its gate, if it has one. No other request has that name.
    gate: Option<String>,
}

impl Request {
    pub(super) fn new(command: RemoteCommand, has_input: bool) -> Result<Self> {
        // A command with input waits for a request anyway.
        let gate = (has_input || !command.repeatable).then(|| format!("gate-{:016x}", fastrand::u64(..)));
        let waiting = gate.iter().flat_map(|name| GATE.into_iter().chain([&**name]));
        let mut args = waiting.chain(command.args.iter().map(String::as_str));
        let program = args.next().ok_or_else(|| Error::invalid("there is no command"))?;
        let body = json!({
            "command": program,
            "args": args.collect::<Vec<_>>(),
            "env": command.env,
            "sudo": command.as_root,
            "attachStdin": gate.is_some(),
            "wait": true,
            "logs": true,
        });
        Ok(Self { body, gate })
    }

    pub(super) async fn start(&self, api: &Api, session: String) -> Result<Started, Fault> {
        let call = api.in_session(Method::POST, &session, "cmd").json(&self.body);
        let send = || async {
            let mut reply = api.client.once(&call).await?;
            let first = next_record(&mut reply).await?.ok_or_else(Fault::broken)?;
            Ok((first.command.ok_or_else(Reply::malformed)?.id, reply))
        };
        let may_have_copies = AtomicBool::new(false);
        let note = |fault: &Fault| _ = may_have_copies.fetch_or(!fault.had_no_effect(), Ordering::Relaxed);
        let started = api.client.retrying(&call, || async { send().await.inspect_err(note) }).await;
        if let Some(gate) = self.gate.as_deref().filter(|_| may_have_copies.into_inner()) {
            // One that is missed does nothing, and ends with the session.
            let _ = dismiss_copies(api, &session, gate, started.as_ref().ok().map(|(id, _)| &**id)).await;
        }
        let (id, reply) = started?;
        Ok(Started { session, id, reply, is_gated: self.gate.is_some() })
    }
}

/// Ends each command that waits at this gate, but for the one that is `kept`.
async fn dismiss_copies(api: &Api, session: &str, gate: &str, kept: Option<&str>) -> Result<(), Fault> {
    let Listing { commands } = api.client.json(&api.in_session(Method::GET, session, "cmd")).await?;
    for Command { id, args, .. } in &commands {
        if Some(&**id) != kept && args.get(GATE.len() - 1).is_some_and(|name| name == gate) {
            Running { api, session, id }.write(&[], 0, true).await?;
        }
    }
    Ok(())
}

pub(super) struct Started {
    session: String,
    id: String,
    reply: Reply,
    is_gated: bool,
}

impl Started {
    /// Returns its exit code.
    pub(super) async fn follow(self, api: &Api, streams: RemoteStreams) -> Result<i32, Fault> {
        let running = Running { api, session: &self.session, id: &self.id };
        tokio::select! {
            code = running.read(self.reply, &streams.output) => code,
            Err(fault) = running.feed(streams.input), if self.is_gated => Err(fault),
        }
    }
}

struct Running<'a> {
    api: &'a Api,
    session: &'a str,
    id: &'a str,
}

impl Running<'_> {
    fn call(&self, method: Method, rest: &str) -> Call {
        self.api.in_session(method, self.session, &format!("cmd/{}{rest}", escaped(self.id)))
    }

    async fn read(&self, mut reply: Reply, output: &RemoteOutput) -> Result<i32, Fault> {
        let (mut passed, mut retries, mut is_replay) = ([0; 2], Retries::new(&RULES), false);
        loop {
            let (before, opened) = (passed, Instant::now());
            let fault = match pass_on(&mut reply, output, &mut passed).await {
                Ok(Some(code)) => return Ok(code),
                // Only the first stream has the exit code.
                Ok(None) if is_replay => break,
                Ok(None) => Fault::broken(),
                Err(fault) => fault,
            };
            if passed != before || opened.elapsed() > LASTING {
                retries = Retries::new(&RULES);
            }
            retries.pause(fault).await?;
            (reply, is_replay) =
                (self.api.client.open(&self.call(Method::GET, "/logs").unhurried()).await?, true);
        }
        let ended: Record = self.api.client.json(&self.call(Method::GET, "?wait=true").unhurried()).await?;
        Ok(ended.command.and_then(|command| command.exit_code).ok_or_else(Reply::malformed)?)
    }

    /// Opens the gate, passes on the input, and closes it.
    async fn feed(&self, mut input: Option<RemoteInput>) -> Result<(), Fault> {
        let (mut data, mut offset, mut is_read) = (vec![b'\n'], 0, true);
        while input.is_some() || !data.is_empty() {
            gather(&mut input, &mut data).await;
            is_read = is_read && self.write(&data, offset, input.is_none()).await?;
            offset += std::mem::take(&mut data).len();
        }
        Ok(())
    }

    /// Whether the command still takes input.
    async fn write(&self, data: &[u8], offset: usize, close: bool) -> Result<bool, Fault> {
        let mut body = json!({ "offset": offset });
        if !data.is_empty() {
            body["data"] = STANDARD.encode(data).into();
        }
        if close {
            body["close"] = true.into();
        }
        let call = self.call(Method::POST, "/stdin").json(&body);
        let mut retries = Retries::new(&INPUT_RULES);
        loop {
            let Err(fault) = self.api.client.once(&call).await else { return Ok(true) };
            if fault.status() == Some(404) || fault.said()["code"] == "command_stdin_unavailable" {
                return Ok(false);
            }
            // The command has read nothing for a while, as it may.
            if fault.status() == Some(504) && fault.said()["bytesWritten"].is_u64() {
                retries = Retries::new(&INPUT_RULES);
            }
            retries.pause(fault).await?;
        }
    }
}

/// Passes on a stream's output, but for the bytes that have `passed`. Returns the exit code, if it has one.
async fn pass_on(
    reply: &mut Reply,
    output: &RemoteOutput,
    passed: &mut [usize; 2],
) -> Result<Option<i32>, Fault> {
    let mut seen = [0; 2];
    while let Some(record) = next_record(reply).await? {
        let (which, stream) = match (&*record.stream, record.command) {
            (_, Some(Command { exit_code: Some(code), .. })) => return Ok(Some(code)),
            ("stdout", _) => (0, OutputStream::Stdout),
            ("stderr", _) => (1, OutputStream::Stderr),
            _ => continue,
        };
        let data = record.data.as_str().ok_or_else(Reply::malformed)?.as_bytes();
        let new = &data[(passed[which] - seen[which]).min(data.len())..];
        seen[which] += data.len();
        passed[which] += new.len();
        if !new.is_empty() {
            output.send(stream, new).await?;
        }
    }
    Ok(None)
}
