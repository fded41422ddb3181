//! Sandboxes, through the real executable and the library.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../common/mod.rs"]
mod common;

mod agents;
mod confinement;
mod conformance;
mod examples;
mod features;
mod formats;
mod full_disk;
mod git;
mod images;
mod interpreters;
mod keys;
mod library;
mod limits;
mod native;
mod network;
mod newcomer;
mod promises;
mod providers;
mod review;
mod run;
mod server;
mod supervisor;
mod terminal;
