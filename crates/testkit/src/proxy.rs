//! An HTTP proxy on loopback that records each request, and spoils those that a test's rule picks.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;

use crate::Bucket;
use crate::listener::Listener;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The object's key, decoded. It is empty for a request to the bucket, such as a listing.
    pub key: String,
    pub query: String,
    /// By name in lower case.
    pub headers: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// Closes the connection. The server hears nothing.
    Drop,
    /// Stays silent until the client gives up. The server hears nothing.
    Stall,
    /// Answers with this status and body. The server hears nothing.
    Reply(u16, String),
    /// Lets the server do the work, and closes the connection in place of its reply.
    LoseReply,
    /// Passes on half of the reply, and closes the connection.
    CutReply,
    /// Passes on half of the reply, and stays silent.
    StallReply,
}

impl Fault {
    /// An error in S3's form.
    pub fn error(status: u16, code: &str) -> Self {
        Self::Reply(status, format!("<Error><Code>{code}</Code><Message>from the proxy</Message></Error>"))
    }
}

type Rule = Arc<dyn Fn(&Request) -> Option<Fault> + Send + Sync>;

pub struct Proxy {
    listener: Listener,
    shared: Arc<Shared>,
}

struct Shared {
    target: u16,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<Request>>,
    is_closed: AtomicBool,
}

impl Proxy {
    /// A proxy to the bucket's server, with no faults yet.
    pub fn to(bucket: &Bucket) -> Self {
        Self::to_port(bucket.port())
    }

    pub fn to_port(target: u16) -> Self {
        let shared = Arc::new(Shared {
            target,
            rule: Mutex::new(Arc::new(|_| None)),
            requests: Mutex::default(),
            is_closed: AtomicBool::new(false),
        });
        let served = shared.clone();
        Self { listener: Listener::start(move |client| served.serve(client)), shared }
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    pub fn endpoint(&self) -> String {
        crate::process::endpoint(self.listener.port)
    }

    /// The rule runs before each request is passed on. It may block, or act as another client, to stage a race.
    pub fn set_rule(&self, rule: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static) {
        *self.shared.rule.lock().unwrap() = Arc::new(rule);
    }

    /// Like `set_rule`, for the first request that `picks` picks.
    pub fn once(
        &self,
        picks: impl Fn(&Request) -> bool + Send + Sync + 'static,
        act: impl FnOnce() -> Option<Fault> + Send + 'static,
    ) {
        let act = Mutex::new(Some(act));
        self.set_rule(move |request| picks(request).then(|| act.lock().unwrap().take())??());
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
    }
}

impl Shared {
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut input = BufReader::new(client);
        while !self.is_closed.load(Ordering::SeqCst) {
            let (request, target, body) = read_request(&mut input)?;
            // In this order, a request that a test has seen is beyond the reach of its next rule.
            let rule = self.rule.lock().unwrap().clone();
            self.requests.lock().unwrap().push(request.clone());
            let fault = rule(&request);
            let reply = match &fault {
                Some(Fault::Drop | Fault::Stall) => Vec::new(),
                Some(Fault::Reply(status, text)) => {
                    let body = if request.method == "HEAD" { "" } else { text };
                    format!("HTTP/1.1 {status} Fault\r\ncontent-length: {}\r\n\r\n{body}", text.len()).into()
                }
                _ => self.forward(&request, &target, &body)?,
            };
            match fault {
                None | Some(Fault::Reply(..)) => client.write_all(&reply)?,
                Some(Fault::Drop | Fault::LoseReply) => break,
                Some(Fault::CutReply) => return client.write_all(&reply[..reply.len() / 2]),
                Some(Fault::Stall | Fault::StallReply) => {
                    client.write_all(&reply[..reply.len() / 2])?;
                    return io::copy(&mut input, &mut io::sink()).map(drop);
                }
            }
        }
        Ok(())
    }

    /// Uses a new connection.
    fn forward(&self, request: &Request, target: &str, body: &[u8]) -> io::Result<Vec<u8>> {
        const CLOSE: &str = "\r\nConnection: close";
        let mut server = TcpStream::connect(("127.0.0.1", self.target))?;
        server.set_nodelay(true)?;
        let headers: String =
            request.headers.iter().map(|(name, value)| format!("\r\n{name}: {value}")).collect();
        server
            .write_all(format!("{} {target} HTTP/1.1{headers}{CLOSE}\r\n\r\n", request.method).as_bytes())?;
        server.write_all(body)?;
        let mut reply = read_reply(&mut BufReader::new(server), &request.method)?;
        if let Some(start) = reply.windows(CLOSE.len()).position(|bytes| bytes == CLOSE.as_bytes()) {
            reply.drain(start..start + CLOSE.len());
        }
        Ok(reply)
    }
}

/// Adds lines to `text` until it ends with an empty one.
fn read_section(input: &mut impl BufRead, text: &mut Vec<u8>) -> io::Result<()> {
    while !text.ends_with(b"\r\n\r\n") {
        if input.read_until(b'\n', text)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

/// A reply as it was sent. It goes by the reply's own length, since SeaweedFS is now and then slow to hang up.
fn read_reply(input: &mut impl BufRead, method: &str) -> io::Result<Vec<u8>> {
    let mut reply = Vec::new();
    read_section(input, &mut reply)?;
    let head = String::from_utf8_lossy(&reply).to_lowercase();
    let header = |name| head.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    if method == "HEAD" || matches!(head.split(' ').nth(1), Some("204" | "304")) {
        return Ok(reply);
    }
    if header("transfer-encoding:") != Some("chunked") {
        let len = header("content-length:").map_or(u64::MAX, |len| len.parse().unwrap());
        return input.take(len).read_to_end(&mut reply).map(|_| reply);
    }
    loop {
        let start = reply.len();
        input.read_until(b'\n', &mut reply)?;
        match httparse::parse_chunk_size(&reply[start..]) {
            Ok(httparse::Status::Complete((_, 0))) => return read_section(input, &mut reply).map(|()| reply),
            Ok(httparse::Status::Complete((_, len))) => input.take(len + 2).read_to_end(&mut reply)?,
            // The server broke it off, which is for the client to notice.
            _ => return Ok(reply),
        };
    }
}

/// A request, its target as it was sent, and its body.
pub(crate) fn read_request(input: &mut impl BufRead) -> io::Result<(Request, String, Vec<u8>)> {
    let mut head = Vec::new();
    read_section(input, &mut head)?;
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let target = parsed.path.unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let headers = parsed
        .headers
        .iter()
        .map(|header| (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into()));
    let request = Request {
        method: parsed.method.unwrap().to_owned(),
        key: percent_decode_str(path.splitn(3, '/').nth(2).unwrap_or_default()).decode_utf8_lossy().into(),
        query: query.to_owned(),
        headers: headers.collect(),
    };
    let mut body = vec![0; request.headers.get("content-length").map_or(0, |len| len.parse().unwrap())];
    input.read_exact(&mut body)?;
    Ok((request, target.to_owned(), body))
}
