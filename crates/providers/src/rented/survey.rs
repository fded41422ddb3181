//! The first look at a new machine.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::*;
use sandmount_agent::inside::users;
use sandmount_agent::protocol::User;
use sandmount_spec::{Error, ErrorKind, Result, SandboxSpec};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::{IsolatedMachine, RemoteCommand, garbled};

/// What a machine was like before any workload ran on it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Survey {
    /// The sandbox's default user.
    pub(super) user: User,
    pub(super) env: BTreeMap<String, String>,
    pub(super) architecture: String,
    /// Steps start as root, and can become any user.
    pub(super) has_root: bool,
}

pub(super) async fn survey(machine: &Arc<dyn IsolatedMachine>, spec: &SandboxSpec) -> Result<Survey> {
    /// They describe the service's own command, and not the image.
    const PASSING: [&str; 8] = ["HOME", "USER", "LOGNAME", "PWD", "OLDPWD", "SHLVL", "TERM", "_"];
    let args = ["/bin/sh", "-c", include_str!("scripts/survey.sh")].map(Into::into).into();
    let command = RemoteCommand { args, repeatable: true, ..RemoteCommand::default() };
    let finished = Job::start(machine, command, None).finish().await?;
    let text = String::from_utf8_lossy(&finished.stdout);
    let (0, [uid, gid, architecture, env, passwd, group]) =
        (finished.code, &text.lines().collect::<Vec<_>>()[..])
    else {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format!("cannot use the image: {}", finished.complaint()),
        )
        .with_hint("it needs /bin/sh, and GNU's coreutils, findutils and grep"));
    };
    let decode = |line: &str| {
        let bytes = BASE64_STANDARD.decode(line).map_err(|_| garbled())?;
        Result::<_>::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let (env, passwd, group) = (decode(env)?, decode(passwd)?, decode(group)?);
    let env: BTreeMap<_, _> = env.split('\0').filter_map(|entry| entry.split_once('=')).collect();
    let mut user = users::find(spec.user.as_deref().unwrap_or(uid), &passwd, &group)
        .map_err(|error| Error::invalid(error.message()).with_hint(error.hint().unwrap_or_default()))?;
    if spec.user.is_none() {
        user.gid = gid.parse().map_err(|_| garbled())?;
        user.home = env.get("HOME").filter(|home| home.starts_with('/')).map_or(user.home, Into::into);
    }
    let kept = env.into_iter().filter(|(name, _)| !name.is_empty() && !PASSING.contains(name));
    Ok(Survey {
        user,
        env: kept.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
        architecture: format!("{:.40}", sandmount_spec::text::printable(architecture)),
        has_root: machine.grants_root(),
    })
}
