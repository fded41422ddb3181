//! Many channels over one byte stream, each with its own flow control, by yamux.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use sandmount_spec::{Error, ErrorKind, Result};
use tokio::io::{AsyncRead, AsyncWrite, BufStream, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use yamux::{Config, Connection, Mode};

use crate::{CHUNK_LEN, Channel, gone};

/// Calls to the agent that may be open at once: commands, file calls and connections to ports.
const MAX_CALLS: usize = 1024;
/// Connections that the sandbox may have open through the host's proxy. It bounds what a hostile agent
/// can make the host buffer.
const MAX_EGRESS: usize = 256;

/// The channels that the other end opens. It ends when the link does.
pub type Incoming = mpsc::UnboundedReceiver<Channel>;

/// Opens channels to the other end.
#[derive(Clone)]
pub struct Link {
    opens: mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>,
    room: Arc<Semaphore>,
}

impl Link {
    /// The host's end.
    pub fn to_agent(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> (Self, Incoming) {
        Self::new(stream, Mode::Client, MAX_CALLS, MAX_EGRESS)
    }

    /// The end that answers calls.
    pub fn to_host(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> (Self, Incoming) {
        Self::new(stream, Mode::Server, MAX_EGRESS, MAX_CALLS)
    }

    fn new(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        mode: Mode,
        outbound: usize,
        inbound: usize,
    ) -> (Self, Incoming) {
        // Each end lets go of a stream a little after the other, so both leave slack: yamux ends the
        // whole connection at its own limit.
        let inbound = Arc::new(Semaphore::new(inbound + inbound / 2));
        let streams = 2 * (MAX_CALLS + MAX_EGRESS);
        let mut config = Config::default();
        config.set_max_num_streams(streams).set_split_send_size(2 * CHUNK_LEN);
        config.set_max_connection_receive_window(Some(streams * yamux::DEFAULT_CREDIT as usize + (16 << 20)));
        let mut connection = Connection::new(BufStream::new(stream).compat(), config, mode);

        let (opens, mut open_requests) = mpsc::unbounded_channel::<oneshot::Sender<_>>();
        let (arrivals, incoming) = mpsc::unbounded_channel();
        let mut waiting = None;
        tokio::spawn(poll_fn(move |cx| {
            loop {
                if waiting.is_none()
                    && let Poll::Ready(request) = open_requests.poll_recv(cx)
                {
                    waiting = request;
                }
                if waiting.is_some()
                    && let Poll::Ready(stream) = connection.poll_new_outbound(cx)
                {
                    // A caller that has left, or a failure, drops the other half, which says so.
                    let _ = waiting.take().zip(stream.ok()).map(|(caller, stream)| caller.send(stream));
                    continue;
                }
                let Some(Ok(stream)) = std::task::ready!(connection.poll_next_inbound(cx)) else {
                    return Poll::Ready(());
                };
                if let Ok(permit) = inbound.clone().try_acquire_owned() {
                    let _ = arrivals.send(counted(stream, permit));
                }
            }
        }));
        (Self { opens, room: Arc::new(Semaphore::new(outbound)) }, incoming)
    }

    /// Opens a channel, or refuses at once if too many are open.
    pub async fn open(&self) -> Result<Channel> {
        let permit = self.room.clone().try_acquire_owned().map_err(|_| {
            Error::new(
                ErrorKind::Limit,
                format!("the sandbox already has {MAX_CALLS} commands and calls open"),
            )
        })?;
        self.open_with(permit).await
    }

    /// Opens a channel once there is room for it.
    pub(crate) async fn open_in_turn(&self) -> Result<Channel> {
        self.open_with(self.room.clone().acquire_owned().await.map_err(|_| gone())?).await
    }

    async fn open_with(&self, permit: OwnedSemaphorePermit) -> Result<Channel> {
        let (request, stream) = oneshot::channel();
        self.opens.send(request).map_err(|_| gone())?;
        Ok(counted(stream.await.map_err(|_| gone())?, permit))
    }

    /// Whether any channel that the host's end opened is still open.
    pub fn has_open_channels(&self) -> bool {
        self.room.available_permits() < MAX_CALLS
    }

    /// Waits until the other end is gone.
    pub async fn closed(&self) {
        self.opens.closed().await;
    }
}

fn counted(stream: yamux::Stream, permit: OwnedSemaphorePermit) -> Channel {
    let (read, write) = tokio::io::split(stream.compat());
    Channel::new(tokio::io::join(Counted { read, _permit: permit }, write))
}

/// The reading half of a stream, which holds its place among the open ones.
struct Counted {
    read: tokio::io::ReadHalf<Compat<yamux::Stream>>,
    _permit: OwnedSemaphorePermit,
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.read).poll_read(cx, buffer)
    }
}
