//! Reads what `command.sh` prints: a command's start, its output and its exit.

use std::collections::VecDeque;
use std::io::{self, BufRead};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use base64::prelude::*;
use regex::bytes::Regex;
use sandmount_spec::{Error, ErrorKind, Exit, OutputStream, Result};
use tokio::task::JoinSet;

use super::job::{Finished, Job, Piece};
use super::{Remote, garbled};

/// A pipe holds a mebibyte at most.
const MAX_LINE_LEN: usize = 2 << 20;
const MAX_NOISE_LEN: usize = 4 << 10;

#[allow(clippy::expect_used, reason = "the pattern is fixed")]
static MARK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x01end ([0-9a-f]{32}) ([0-9]{1,3}) ([01])\n").expect("it is valid"));

pub(super) enum Event {
    Started(u32),
    /// Why its folder cannot be entered.
    Refused(io::Error),
    NoTerminal,
    Output(OutputStream, Vec<u8>),
    /// The last event of a command that ended.
    Exit(Exit),
    /// The last event otherwise: the script around the command has ended.
    Broken(Finished),
}

pub(super) struct Output {
    remote: Arc<Remote>,
    job: Job,
    mark: String,
    /// For each stream, the start of a line, and whether the mark has come.
    streams: [(Vec<u8>, bool); 2],
    events: VecDeque<Event>,
    /// What the service or the shell had to say.
    noise: Vec<u8>,
    receipts: JoinSet<()>,
}

impl Output {
    pub(super) fn new(remote: Arc<Remote>, job: Job, mark: String) -> Self {
        let (streams, events, noise, receipts) = Default::default();
        Self { remote, job, mark, streams, events, noise, receipts }
    }

    /// It is safe to cancel, and must not be called after the last event or an error.
    pub(super) async fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Ok(event);
            }
            match self.job.next().await.map_err(|error| self.remote.explain(&error))? {
                Piece::Output(stream, bytes) => self.take(stream, &bytes)?,
                Piece::Exit(code) => {
                    let stderr = String::from_utf8_lossy(&self.noise).into_owned();
                    return Ok(Event::Broken(Finished { code, stdout: Vec::new(), stderr }));
                }
            }
        }
    }

    /// The script is about to end too, unless the command has left a process behind. Its connection can then
    /// be used again.
    pub(super) fn linger(self) {
        tokio::spawn(tokio::time::timeout(Duration::from_secs(2), self.job.finish()));
    }

    fn take(&mut self, stream: OutputStream, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (line, has_ended) = &mut self.streams[stream as usize - 1];
            if *has_ended {
                break;
            }
            bytes.read_until(b'\n', line)?;
            if line.len() > MAX_LINE_LEN {
                return Err(garbled());
            }
            if line.ends_with(b"\n") {
                let line = std::mem::take(line);
                self.take_line(stream, line.trim_ascii_end());
            }
        }
        Ok(())
    }

    fn take_line(&mut self, stream: OutputStream, line: &[u8]) {
        if let Some(bytes) = line.strip_suffix(b".").and_then(|text| BASE64_STANDARD.decode(text).ok()) {
            return self.take_output(stream, bytes);
        }
        let text = String::from_utf8_lossy(line);
        let (word, number) = text.split_once(' ').unwrap_or((&text, ""));
        match (word, number.parse::<u32>()) {
            ("!started", Ok(pid @ 2..)) => self.events.push_back(Event::Started(pid)),
            ("!refused", Ok(errno)) => {
                self.events.push_back(Event::Refused(io::Error::from_raw_os_error(errno as i32)));
            }
            ("!no-terminal", _) => self.events.push_back(Event::NoTerminal),
            ("!more", Ok(relay @ 2..)) => self.ask_for_more(relay),
            _ if self.noise.len() < MAX_NOISE_LEN => self.noise.extend(line.iter().chain(b"\n")),
            _ => {}
        }
    }

    fn take_output(&mut self, stream: OutputStream, mut bytes: Vec<u8>) {
        let end = MARK.captures_iter(&bytes).find(|found| found[1] == *self.mark.as_bytes()).map(|found| {
            let code = String::from_utf8_lossy(&found[2]).parse().unwrap_or(u8::MAX);
            (found.get(0).map_or(0, |whole| whole.start()), exit(code, found[3] == *b"1"))
        });
        bytes.truncate(end.map_or(usize::MAX, |(start, _)| start));
        if !bytes.is_empty() {
            self.events.push_back(Event::Output(stream, bytes));
        }
        self.streams[stream as usize - 1].1 = end.is_some();
        if let Some((_, exit)) = end.filter(|_| self.streams.iter().all(|(_, has_ended)| *has_ended)) {
            self.events.push_back(Event::Exit(exit));
        }
    }

    fn ask_for_more(&mut self, relay: u32) {
        while self.receipts.try_join_next().is_some() {}
        // Each relay waits for one at most.
        if self.receipts.len() < 8 {
            let remote = self.remote.clone();
            self.receipts.spawn(async move {
                while remote.run(&["more", &relay.to_string()]).await.is_err() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            });
        }
    }

    pub(super) fn broken(&self, finished: &Finished) -> Error {
        let message = format!("the command was cut off: {}", finished.complaint());
        self.remote.provider.blame(&Error::new(ErrorKind::Unavailable, message))
    }
}

/// A shell does not complain of SIGINT or SIGPIPE.
fn exit(code: u8, was_signalled: bool) -> Exit {
    match code {
        129..=192 if was_signalled => Exit::with_signal(i32::from(code - 128)),
        130 | 141 => Exit::with_signal(i32::from(code - 128)),
        _ => Exit::with_code(code),
    }
}
