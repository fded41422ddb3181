//! The guest's end of a virtio serial port.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::thread::sleep;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sandmount_agent::inside::Duplex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::unix::pipe::{Receiver, Sender};

/// The host tells the guest about ports a little after the driver has loaded, or the machine was restored.
const PAUSE: Duration = Duration::from_millis(1);

/// Waits until the port exists.
pub(super) fn open(name: &str) -> io::Result<File> {
    loop {
        let mut ports = fs::read_dir("/sys/class/virtio-ports")?.flatten();
        let is_named = |port: &fs::DirEntry| {
            fs::read_to_string(port.path().join("name")).is_ok_and(|it| it.trim() == name)
        };
        match ports.find(is_named) {
            Some(port) => {
                return File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()));
            }
            None => sleep(PAUSE),
        }
    }
}

/// Until the host is at its other end, a port reads as ended.
pub(super) fn wait_for_host(port: &File) -> io::Result<()> {
    while is_hung_up(port)? {
        sleep(PAUSE);
    }
    Ok(())
}

/// Drops what is left to read on a port that a [`Stream`] was made of, and that so does not block.
pub(super) fn drain(mut port: &File) -> io::Result<()> {
    match io::copy(&mut port, &mut io::sink()) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

fn is_hung_up(port: impl AsFd) -> io::Result<bool> {
    let mut state = [PollFd::new(&port, PollFlags::empty())];
    poll(&mut state, Some(&Timespec::default()))?;
    Ok(state[0].revents().contains(PollFlags::HUP))
}

/// A port polls like a pipe, except that it may still be ready after a short read or write.
pub(super) struct Stream(Receiver, Sender);

impl Stream {
    pub(super) fn new(port: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&port, true)?;
        Ok(Self(
            Receiver::from_owned_fd_unchecked(port.try_clone()?)?,
            Sender::from_owned_fd_unchecked(port)?,
        ))
    }
}

impl Duplex for Stream {}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_read_buf(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(drop)),
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.1.poll_write_ready(cx))?;
            match self.1.try_write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return Poll::Ready(written),
            }
            // With the host gone, a write would only ever say to try again.
            if is_hung_up(&self.1)? {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
