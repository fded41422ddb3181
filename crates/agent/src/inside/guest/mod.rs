//! Answers the calls of [`crate::guest`].

mod commands;
mod entries;
mod watches;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandmount_spec::{ErrorKind, Result};
use serde::Serialize;

use super::{Agent, blocking, files, users};
use crate::Channel;
use crate::guest::GuestCall;
use crate::protocol::User;

/// What the agent keeps for callers that have left.
#[derive(Default)]
pub(super) struct Kept {
    commands: commands::Commands,
    watches: watches::Watches,
}

pub(super) async fn answer(agent: Arc<Agent>, call: GuestCall, mut channel: Channel) -> Result<()> {
    let Kept { commands, watches } = agent.kept();
    match call {
        GuestCall::Enter(name) => {
            commands.set_clocks_stopped(false);
            reply(channel, find_user(&agent, name).await).await
        }
        GuestCall::StopClocks => {
            commands.set_clocks_stopped(true);
            reply(channel, Ok(())).await
        }
        GuestCall::Start(start) => commands::follow(commands::start(&agent, start).await, channel).await,
        GuestCall::Attach(selector) => commands::follow(commands.attach(&selector), channel).await,
        GuestCall::Commands => reply(channel, Ok(commands.list())).await,
        GuestCall::Write(selector) => {
            let written = commands.write(&selector, &mut channel.reader).await;
            reply(channel, written).await
        }
        GuestCall::Act(selector, action) => reply(channel, commands.act(&selector, action).await).await,
        GuestCall::File(owner, path, call) => files::answer(agent, Some(owner), path, call, channel).await,
        GuestCall::Inspect(path, depth) => entries::inspect(path, depth, channel).await,
        GuestCall::Annotate(path, prefix, notes) => {
            reply(channel, blocking(move || entries::annotate(&path, &prefix, &notes)).await).await
        }
        GuestCall::Watch(watch) => watches::stream(watch, channel).await,
        GuestCall::Gather(watch) => reply(channel, watches.gather(watch).await).await,
        GuestCall::TakeChanges(id) => reply(channel, watches.take(id).await).await,
        GuestCall::StopGathering(id) => reply(channel, watches.stop(id)).await,
    }
}

impl Agent {
    fn kept(&self) -> &Kept {
        self.kept.get_or_init(Kept::default)
    }
}

async fn find_user(agent: &Agent, name: Option<String>) -> Result<Option<User>> {
    let Some(name) = name else { return Ok(Some(agent.user.clone())) };
    match blocking(move || users::resolve(&name)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

async fn reply<T: Serialize>(mut channel: Channel, result: Result<T>) -> Result<()> {
    channel.writer.send(&result).await
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
