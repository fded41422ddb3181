//! How staged changes are shown and checked. That is the mount server's work, whatever the provider.

mod apply;
mod diff;
