//! A container is on record in the sandbox's folder before it exists, so that anyone can remove it after a crash.
//!
//! Mostly nobody need: the agent ends when its supervisor does, and the engine then removes the container.
//! That leaves one that was frozen, or was never started. [`super::strays`] finds one whose record is gone.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, panic, thread};

use hyper::Method;
use sandmount_spec::{Context, ErrorKind, Name, Result};
use serde::{Deserialize, Serialize};

use super::create;
use super::engine::{self, Engine};
use crate::stored::{self, Stored};
use crate::{TRIES_AGAIN, tree};

const RECORD: &str = "container.json";
const PREFIX: &str = "sandmount-";

#[derive(Serialize, Deserialize)]
pub(super) struct Container {
    pub(super) engine: Engine,
    pub(super) name: String,
    /// Until the engine has answered, it may still be making the container.
    pub(super) is_answered: bool,
}

impl Stored for Container {
    const VERSION: u32 = 1;
}

impl Container {
    pub(super) fn plan(engine: Engine, sandbox: &Name) -> Result<Self> {
        let name = format!("{PREFIX}{}", crate::native::unique_name(sandbox)?);
        Ok(Self { engine, name, is_answered: false })
    }

    pub(super) fn is_our_name(name: &str) -> bool {
        name.starts_with(PREFIX) && engine::escape(name) == name
    }

    pub(super) fn on_record(dir: &Path) -> Result<Option<Self>> {
        stored::load(&dir.join(RECORD))
    }

    pub(super) fn save(&self, dir: &Path) -> Result<()> {
        // After a power cut the engine removes it unasked, so this needs no sync.
        stored::save(&dir.join(RECORD), self, false)
    }

    /// The path of one of its calls.
    pub(super) fn path(&self, call: &str) -> String {
        format!("/containers/{}{call}", self.name)
    }

    /// Returns once the container is gone, and cannot come.
    pub(super) async fn remove(&mut self, dir: &Path) -> Result<()> {
        let removed = self.ask_until_gone(dir).await;
        removed.with_context(|| format!("cannot remove the container {}", self.name))
    }

    async fn ask_until_gone(&mut self, dir: &Path) -> Result<()> {
        self.engine.clone().answering().await?;
        let (began, mut pause) = (Instant::now(), Duration::from_millis(2));
        while began.elapsed() < engine::PATIENCE {
            let removed = self.engine.call(Method::DELETE, &self.path("?force=true"), None).await;
            match removed.as_ref().map_err(|error| error.kind()) {
                Ok(_) => return Ok(()),
                Err(ErrorKind::NotFound) if self.is_answered => return Ok(()),
                // An engine takes the name at once, and shows the container only when it is made.
                Err(ErrorKind::NotFound) => self.is_answered = create::take_name(self, dir).await?,
                // The engine is removing it already.
                Err(ErrorKind::Conflict) => {}
                Err(_) => return removed.map(drop),
            }
            tokio::time::sleep(pause).await;
            pause = (pause + pause / 4).min(Duration::from_millis(100));
        }
        Err(engine::silent())
    }
}

/// Removes the container that is on record in `dir`, if any. It blocks.
pub(super) fn release(dir: &Path) -> Result<()> {
    let path = dir.join(RECORD);
    let mut container = match Container::on_record(dir) {
        Ok(Some(container)) => container,
        Ok(None) => return Ok(()),
        // Only a power cut leaves a damaged record.
        Err(error) if error.kind() == ErrorKind::Internal => return tree::remove(&path),
        Err(error) => return Err(error),
    };
    let remove = async {
        match container.remove(dir).await {
            // It removes the container when it starts again. The record stays, to make sure.
            Err(_) if container.engine.is_down().await => Ok(()),
            Err(error) if error.hint().is_some() => Err(error),
            Err(error) => Err(error.with_hint(TRIES_AGAIN)),
            Ok(()) => tree::remove(&path),
        }
    };
    // The caller's thread may be a runtime's, which cannot run a second one.
    thread::scope(|scope| {
        let run = || {
            io::Result::Ok(
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(remove),
            )
        };
        thread::Builder::new()
            .spawn_scoped(scope, run)?
            .join()
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
    })
    .context("cannot remove the container")?
}
