//! Accepts connections and speaks HTTP/1.1 on them. Dropping a connection cancels all that it asked for.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::server::Server;
use crate::web::{self, Failure};

/// How long a kept connection stays open at a shutdown. Its client may be sending a request at this very moment,
/// and could not tell whether that had run.
const LAST_CALL: Duration = Duration::from_secs(1);

pub(crate) struct Connections {
    server: Arc<Server>,
    router: Router,
    tasks: JoinSet<()>,
}

impl Connections {
    pub(crate) fn new(server: &Arc<Server>) -> Self {
        Self { server: server.clone(), router: web::router(server), tasks: JoinSet::new() }
    }

    /// It never returns.
    pub(crate) async fn accept(&mut self, listener: TcpListener) {
        loop {
            let accepted = listener.accept().await;
            while self.tasks.try_join_next().is_some() {}
            match accepted {
                Ok((stream, _)) => {
                    _ = self.tasks.spawn(talk(self.server.clone(), self.router.clone(), stream))
                }
                Err(error) => {
                    // Out of descriptors or memory, for now.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    pub(crate) async fn finished(&mut self) {
        while self.tasks.join_next().await.is_some() {}
    }

    /// Closes those that are left, and says how many there were.
    pub(crate) async fn cut(mut self) -> usize {
        let count = self.tasks.len();
        self.tasks.shutdown().await;
        // A start takes milliseconds, unless it is pulling an image, which leaves nothing half done.
        self.server.starts.close();
        let _ = tokio::time::timeout(Duration::from_secs(5), self.server.starts.wait()).await;
        count
    }
}

async fn talk(server: Arc<Server>, router: Router, stream: TcpStream) {
    if tune(&stream, server.stall).is_err() {
        return;
    }
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(server.stall);
    let slot = server.capacity.connection();
    let router = match &slot {
        Ok(_) => router,
        Err(refusal) => {
            http.keep_alive(false).header_read_timeout(Duration::from_secs(1));
            let refusal: Failure = refusal.clone();
            Router::new().fallback(async move || refusal)
        }
    };
    let connection =
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).with_upgrades();
    let mut connection = std::pin::pin!(connection);
    // An error here is the client's own, and it is gone.
    if server.stopping.run_until_cancelled(connection.as_mut()).await.is_none()
        && tokio::time::timeout(LAST_CALL, connection.as_mut()).await.is_err()
    {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// Has the kernel drop a peer that reads nothing for `stall`, or that vanishes without a word.
fn tune(socket: impl AsFd, stall: Option<Duration>) -> rustix::io::Result<()> {
    const PROBE_EVERY: Duration = Duration::from_secs(15);
    sockopt::set_tcp_nodelay(&socket, true)?;
    let Some(stall) = stall else { return Ok(()) };
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(&socket, PROBE_EVERY)?;
    sockopt::set_tcp_user_timeout(&socket, stall.as_millis().min(i32::MAX as u128) as u32)
}
