//! A server's life, from listening to a graceful end. Sandboxes have supervisors of their own and outlive it.

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use sandmount::{Client, Result};
use sandmount_spec::Context;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::capacity::Capacity;
use crate::connections::Connections;
use crate::expiry::{close_unnamed, expire};
use crate::policy::{Allowed, Policy};
use crate::server::Server;
use crate::web::ErrorInfo;
use crate::{api_key, logs};

/// How a shared server runs.
pub struct Settings {
    /// `HOST:PORT`.
    pub listen: String,
    /// The file of profiles.
    pub config: Option<PathBuf>,
    pub allowed: Allowed,
    pub max_sandboxes: usize,
    pub max_commands: usize,
    pub max_connections: usize,
    /// How long a client may make no progress.
    pub stall: Duration,
    /// How long requests have to finish at a shutdown.
    pub grace: Duration,
}

/// Serves callers who have the API key, until SIGTERM or SIGINT. It blocks.
pub fn serve(client: Client, settings: Settings) -> Result<()> {
    let _logs = logs::start();
    block_on(async {
        let (key, key_file) = api_key::find(&client)?;
        let capacity = Capacity::new(settings.max_sandboxes, settings.max_commands, settings.max_connections);
        let policy = Policy::confined(settings.allowed, settings.config.as_deref())?;
        let server = Server::new(client, key, settings.config, policy, capacity, Some(settings.stall))?;
        let mut signals = Signals::new()?;
        let listener = TcpListener::bind(&settings.listen).await;
        let listener = listener.with_context(|| format!("cannot listen on {}", settings.listen))?;
        let key_from = key_file.map_or(api_key::VARIABLE.into(), |file| file.display().to_string());
        tracing::info!(url = format!("http://{}", listener.local_addr()?), key_from, "listening");

        let mut connections = Connections::new(&server);
        tokio::select! {
            () = connections.accept(listener) => {}
            () = expire(&server) => {}
            () = signals.next() => {}
        }
        server.stopping.cancel();
        tracing::info!("stopping");
        tokio::select! {
            () = connections.finished() => {}
            () = tokio::time::sleep(settings.grace) => {}
            () = signals.next() => {}
        }
        tracing::info!(cut_off = connections.cut().await, "stopped");
        Ok(())
    })
}

/// Serves the parent process with full authority, until standard input ends. It blocks.
///
/// The first line of standard output says where the server is, or why it could not start.
pub fn serve_privately(client: Result<Client>, config: Option<PathBuf>) -> Result<()> {
    block_on(async {
        let start = async {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen")?;
            Ok((client?, api_key::generate()?, listener.local_addr()?, listener, Signals::new()?))
        };
        let started: Result<_> = start.await;
        let greeting = match &started {
            Ok((_, key, address, ..)) => {
                json!({ "url": format!("http://{address}"), "apiKey": key.expose(), "pid": std::process::id() })
            }
            Err(error) => json!({ "error": ErrorInfo::from(error) }),
        };
        writeln!(io::stdout(), "{greeting}")?;
        let (client, key, _, listener, mut signals) = started?;
        let server = Server::new(client, key, config, Policy::Trusting, Capacity::unlimited(), None)?;

        let mut connections = Connections::new(&server);
        let parent_ends = tokio::task::spawn_blocking(|| io::copy(&mut io::stdin(), &mut io::sink()));
        tokio::select! {
            () = connections.accept(listener) => {}
            () = expire(&server) => {}
            _ = parent_ends => {}
            () = signals.next() => {}
        }
        connections.cut().await;
        close_unnamed(&server).await;
        Ok(())
    })
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    sandmount_linux::descriptors::raise_limit();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A thread may be waiting for standard input.
    runtime.shutdown_background();
    result
}

struct Signals([Signal; 2]);

impl Signals {
    fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
