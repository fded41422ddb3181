//! The HTTP proxy: `CONNECT` tunnels and plain `http://` requests, from a client that is not trusted.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::{TokioIo, TokioTimer};
use sandmount_spec::{Error, ErrorKind, Host, Result};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use super::{BUFFER, Egress};

const MAX_HEADERS_LEN: usize = 64 << 10;
/// How long a client may take to send a request's headers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

type Reply = Response<Either<Incoming, Full<Bytes>>>;

/// What one client's connection holds between requests.
#[derive(Default)]
struct Session {
    /// The server of the last plain request, for the next one to reuse.
    server: Option<(Host, u16, SendRequest<Incoming>)>,
    tunnel: Option<(OnUpgrade, TcpStream)>,
}

impl Egress {
    /// Serves one connection to the proxy, until it ends. The caller bounds how many there are.
    pub(crate) async fn serve(&self, connection: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let session = Mutex::new(Session::default());
        let service = service_fn(|request| async {
            let reply = self.answer(request, &mut *session.lock().await).await;
            Ok::<_, Infallible>(reply.unwrap_or_else(|error| explain(&error)))
        });
        // A connection that breaks concerns only the client, who has seen it break.
        let _ = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADERS_LEN)
            .half_close(true)
            .preserve_header_case(true)
            .title_case_headers(true)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(connection), service)
            .with_upgrades()
            .await;
        if let Some((upgrade, mut server)) = session.into_inner().tunnel
            && let Ok(client) = upgrade.await
        {
            let _ =
                copy_bidirectional_with_sizes(&mut TokioIo::new(client), &mut server, BUFFER, BUFFER).await;
        }
    }

    async fn answer(&self, request: Request<Incoming>, session: &mut Session) -> Result<Reply> {
        let (host, port) = destination(request.method(), request.uri())?;
        if request.method() == Method::CONNECT {
            let server = self.connect(&host, port).await?;
            *session = Session { server: None, tunnel: Some((hyper::upgrade::on(request), server)) };
            return Ok(Response::new(Either::Right(Full::default())));
        }
        let failed = |error| {
            Error::new(ErrorKind::Unavailable, format!("no valid reply from {host}:{port}")).with_cause(error)
        };
        let mut request = for_server(request, &host, port)?;
        let mut last = session.server.take().filter(|last| (&last.0, last.1) == (&host, port));
        let mut reply = loop {
            let (mut server, reused) = match last.take() {
                Some((_, _, server)) if server.is_ready() => (server, true),
                _ => {
                    let stream = TokioIo::new(self.connect(&host, port).await?);
                    let (server, connection) = handshake(stream).await.map_err(failed)?;
                    tokio::spawn(connection);
                    (server, false)
                }
            };
            match server.try_send_request(request).await {
                Ok(reply) => {
                    session.server = Some((host.clone(), port, server));
                    break reply;
                }
                Err(mut error) => match error.take_message() {
                    // The server closed the idle connection before the request went out.
                    Some(unsent) if reused => request = unsent,
                    _ => return Err(failed(error.into_error())),
                },
            }
        };
        strip_hop_headers(reply.headers_mut());
        *reply.version_mut() = Version::HTTP_11;
        Ok(reply.map(Either::Left))
    }
}

fn destination(method: &Method, uri: &Uri) -> Result<(Host, u16)> {
    let port = match uri.scheme_str() {
        None if method == Method::CONNECT => uri.port_u16(),
        Some("http") if method != Method::CONNECT => uri.port_u16().or(Some(80)),
        _ => None,
    };
    let (host, port) = uri.host().zip(port).ok_or_else(|| {
        Error::invalid("this proxy takes `CONNECT HOST:PORT`, and requests for whole http:// URLs")
    })?;
    Ok((host.parse()?, port))
}

/// Rewrites a request to a proxy as one to the server itself.
fn for_server(mut request: Request<Incoming>, host: &Host, port: u16) -> Result<Request<Incoming>> {
    let path = request.uri().path_and_query().map_or("/".into(), ToString::to_string);
    *request.uri_mut() = path.parse().map_err(|_| Error::invalid("the URL's path is malformed"))?;
    strip_hop_headers(request.headers_mut());
    // The client's own `Host` could name another site on the same server.
    let name = if port == 80 { host.to_string() } else { format!("{host}:{port}") };
    let name = HeaderValue::try_from(name).map_err(|_| Error::invalid("the URL's host is malformed"))?;
    request.headers_mut().insert(header::HOST, name);
    Ok(request)
}

/// Removes the headers that describe one connection and not the message (RFC 9110, 7.6.1).
fn strip_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|names| names.to_str().ok());
    let listed: Vec<_> =
        listed.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    let always = ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "upgrade"];
    for name in listed.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
}

fn explain(error: &Error) -> Reply {
    let hint = error.hint().map(|hint| format!("hint: {hint}\n")).unwrap_or_default();
    let mut reply = Response::new(Either::Right(format!("sandmount: {error:#}\n{hint}").into()));
    *reply.status_mut() = match error.kind() {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Permission => StatusCode::FORBIDDEN,
        ErrorKind::Timeout => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::BAD_GATEWAY,
    };
    // Of a failed CONNECT, most clients show the status line alone.
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(format!("sandmount: {}", error.message())) {
        reply.extensions_mut().insert(reason);
    }
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    reply
}

#[cfg(test)]
mod tests {
    use sandmount_spec::Network;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::net::TcpListener;

    use super::*;

    /// Starts a server that answers each request with the request itself.
    async fn mirror() -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            loop {
                let (mut stream, _) = listener.accept().await.unwrap();
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(stream.read_u8().await.unwrap());
                }
                let status = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", head.len());
                stream.write_all(&[status.as_bytes(), &head].concat()).await.unwrap();
            }
        });
        port
    }

    fn allowing(rule: &str) -> Egress {
        Egress::new(Network::None, &[rule.parse().unwrap()])
    }

    async fn exchange(egress: &Egress, sent: &str) -> String {
        let (mut client, proxy) = duplex(1 << 20);
        client.write_all(sent.as_bytes()).await.unwrap();
        client.shutdown().await.unwrap();
        egress.serve(proxy).await;
        let mut received = String::new();
        client.read_to_string(&mut received).await.unwrap();
        received
    }

    #[tokio::test]
    async fn a_tunnel_carries_bytes_that_were_sent_before_it_opened() {
        let port = mirror().await;
        let sent = format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\nearly\r\n\r\n");
        let received = exchange(&allowing(&format!("localhost:{port}")), &sent).await;
        assert!(received.starts_with("HTTP/1.1 200") && received.ends_with("early\r\n\r\n"), "{received}");
    }

    #[tokio::test]
    async fn each_request_on_a_connection_is_judged_and_rewritten() {
        let (open, closed) = (mirror().await, mirror().await);
        let egress = allowing(&format!("127.0.0.1:{open}"));
        let headers = "Host: other.invalid\r\nProxy-Authorization: x\r\nConnection: hop\r\nHop: 1\r\n\r\n";
        let request = |port| format!("GET http://127.0.0.1:{port}/a?b HTTP/1.1\r\n{headers}");
        let received = exchange(&egress, &[open, closed, open].map(request).concat()).await;
        let forwarded = format!("GET /a?b HTTP/1.1\r\nHost: 127.0.0.1:{open}\r\n\r\n");
        assert_eq!(received.matches(&forwarded).count(), 2, "{received}");
        assert_eq!(received.matches("HTTP/1.1 403").count(), 1, "{received}");
        assert_eq!(egress.refused(), [format!("127.0.0.1:{closed}")]);
    }

    #[tokio::test]
    async fn a_refusal_gives_the_reason_and_the_fix() {
        let port = mirror().await;
        let received = exchange(&allowing("*"), &format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n")).await;
        assert!(received.starts_with("HTTP/1.1 403"), "{received}");
        assert!(received.contains("127.0.0.1 is an address of the host itself"), "{received}");
        assert!(received.contains(&format!("--allow-host 127.0.0.1:{port}")), "{received}");
    }

    #[tokio::test]
    async fn malformed_and_oversized_requests_are_refused() {
        let egress = Egress::new(Network::None, &[]);
        let huge = format!("GET http://a.invalid/ HTTP/1.1\r\nA: {}", "a".repeat(4 * MAX_HEADERS_LEN));
        for (sent, status) in [
            ("GET / HTTP/1.1\r\n\r\n", "400"),
            ("GET ftp://a.invalid/ HTTP/1.1\r\n\r\n", "400"),
            ("CONNECT a.invalid HTTP/1.1\r\n\r\n", "400"),
            ("CONNECT 2130706433:80 HTTP/1.1\r\n\r\n", "400"),
            (&huge, "431"),
        ] {
            assert_eq!(&exchange(&egress, sent).await[9..12], status, "{sent:.40}");
        }
    }
}
