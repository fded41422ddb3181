//! The socket on which the supervisor instructs `init` and the placer. Neither has run any of the workload
//! by then, so what they say is trusted.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use sandmount_linux::descriptors;
use sandmount_spec::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::unix::pipe::Receiver;

use crate::Executable;

/// A library may find an executable of another version, and these messages have no promise of stability.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A way to wait until any descriptor is readable, which leaves the descriptor blocking.
pub(super) fn readiness(descriptor: impl AsFd) -> io::Result<Receiver> {
    Receiver::from_owned_fd_unchecked(descriptor.as_fd().try_clone_to_owned()?)
}

pub(crate) struct Control(UnixStream);

/// The executable as one of the short-lived privileged programs. Dropping it kills it.
pub(super) struct Helper {
    pub(super) control: Control,
    child: Child,
}

impl Helper {
    pub(super) fn spawn(executable: &Executable, program: &str) -> io::Result<Self> {
        let (control, theirs) = Control::pair()?;
        let mut command = Command::new(executable.pinned());
        command.arg(program).env_clear().stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { control, child: command.spawn()? })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // It holds the sandbox's mounts for as long as it lives. Neither call fails on a child of ours.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl From<UnixStream> for Control {
    fn from(socket: UnixStream) -> Self {
        Self(socket)
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Control {
    /// Our end, and the one to give the program as its standard input.
    pub(crate) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(ours), theirs.into()))
    }

    /// The program's end.
    pub(crate) fn from_stdin() -> io::Result<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(crate) fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(io::Error::from)?;
        Ok(descriptors::send(&self.0, &[VERSION.as_bytes(), &json].join(&b' '), descriptor)?)
    }

    pub(crate) fn receive<T: DeserializeOwned>(&self) -> Result<(T, Option<OwnedFd>)> {
        let (message, descriptor) = descriptors::receive(&self.0)?;
        let json = message
            .strip_prefix(VERSION.as_bytes())
            .filter(|rest| rest.starts_with(b" "))
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Unsupported,
                    format!("the sandmount executable is not version {VERSION}"),
                )
                .with_hint("install the same version as the library, or point SANDMOUNT_BIN at it")
            })?;
        Ok((serde_json::from_slice(json).map_err(io::Error::from)?, descriptor))
    }

    pub(crate) fn send_descriptors(&self, descriptors: &[OwnedFd]) -> Result<()> {
        descriptors.iter().try_for_each(|descriptor| self.send(&(), Some(descriptor.as_fd())))
    }

    /// Receives the next one from [`Self::send_descriptors`].
    pub(crate) fn receive_descriptor(&self) -> Result<OwnedFd> {
        let ((), descriptor) = self.receive()?;
        descriptor.ok_or_else(|| Error::new(ErrorKind::Limit, "too many files are open"))
    }

    /// Waits for a `Result<T>` without blocking the runtime.
    pub(crate) async fn reply<T: DeserializeOwned>(&self) -> Result<(T, Option<OwnedFd>)> {
        // A message is sent in one go, so the rest is close behind its first byte.
        readiness(&self.0)?.readable().await?;
        let (reply, descriptor) = self.receive::<Result<T>>()?;
        Ok((reply?, descriptor))
    }

    /// The socket, to go on as the agent's link.
    pub(super) fn into_socket(self) -> UnixStream {
        self.0
    }
}
