//! The program inside a sandbox, its protocol and its client.
//!
//! A [`Link`] carries many [`Channel`]s over one byte stream, and each channel carries one [`Call`].
//! The agent shares its sandbox with a hostile workload, so the client trusts nothing that it says.
//!
//! Internal to sandmount: use the `sandmount` crate instead.

pub mod guest;
pub mod inside;
mod link;
pub mod protocol;
mod running;
mod wire;

pub use link::{Incoming, Link};
pub use protocol::Call;
pub use running::{Control, Event, Running};
pub use wire::{CHUNK_LEN, Channel, Frame, Reader, Writer, gone};
