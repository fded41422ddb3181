//! Vercel Sandbox. The service's sandbox is named by the tag, and each boot of it is a session.

mod api;
mod command;
mod settings;

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use hyper::Method;
use sandmount_spec::{Error, ErrorKind, Result};
use serde_json::json;

use super::service::{Fault, LEASE, lease};
use super::{Egress, IsolatedMachine, IsolatedProvider, MachineSpec, RemoteCommand, RemoteStreams};
use crate::Feature;
use api::{Api, Session, Status, has_stopped};

pub(crate) struct Vercel;

impl IsolatedProvider for Vercel {
    fn name(&self) -> &'static str {
        "vercel"
    }

    fn machine(&self, spec: MachineSpec) -> Result<Box<dyn IsolatedMachine>> {
        Ok(Box::new(VercelMachine {
            lease: lease(&spec)?,
            vcpus: settings::vcpus(&spec.limits)?,
            api: Api::new(settings::Account::of(&spec)?, &spec.tag),
            network: Mutex::new(spec.network.clone()),
            session: tokio::sync::Mutex::default(),
            spec,
        }))
    }

    fn options(&self) -> &'static [&'static str] {
        &[LEASE, "project_id", "region", "team_id"]
    }

    fn variables(&self) -> &'static [&'static str] {
        settings::VARIABLES
    }

    fn features(&self) -> &'static [Feature] {
        use Feature::*;
        &[Users, MemoryLimit, CpuLimit, AllowedHosts, OpenNetwork, Ports, Pause]
    }
}

struct VercelMachine {
    spec: MachineSpec,
    lease: Duration,
    vcpus: Option<u64>,
    api: Api,
    network: Mutex<Egress>,
    /// The last one that was seen running. It is locked while it is being replaced.
    session: tokio::sync::Mutex<Option<Session>>,
}

impl VercelMachine {
    fn policy(&self) -> serde_json::Value {
        settings::policy(&self.network.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The id of a running session, other than one that has just been found `stopped`.
    async fn session(&self, stopped: Option<&str>) -> Result<String> {
        let mut known = self.session.lock().await;
        if let Some(session) = known.as_ref().filter(|session| Some(&*session.id) != stopped) {
            return Ok(session.id.clone());
        }
        *known = None;
        let session = self.api.resume().await?;
        // A new session has the policy that the sandbox was created with.
        self.api.set_policy(&session.id, &self.policy()).await?;
        Ok(known.insert(session).id.clone())
    }

    /// Does something that a stopped session refuses outright. After such a refusal it resumes, once.
    async fn in_session<T: Send, F>(&self, work: impl Fn(String) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let session = self.session(None).await?;
        match work(session.clone()).await {
            Err(fault) if has_stopped(&fault) => work(self.session(Some(&session)).await?).await,
            outcome => outcome,
        }
    }

    /// For work that ends with its session, and cannot be taken up in another.
    async fn cut_short(&self, fault: Fault) -> Error {
        if !has_stopped(&fault) {
            return fault.into();
        }
        match self.api.current().await {
            Err(gone) if gone.kind() == ErrorKind::NotFound => gone,
            _ => Error::new(ErrorKind::Unavailable, "the service stopped the machine")
                .with_hint("its files are kept; a plan limits how long a machine runs without a stop"),
        }
    }
}

#[async_trait]
impl IsolatedMachine for VercelMachine {
    async fn create(&self) -> Result<String> {
        let spec = &self.spec;
        let mut request = json!({
            "timeout": self.lease.as_secs() * 1000,
            "tags": { "sandmount": spec.tag },
            "networkPolicy": self.policy(),
            // Each stop saves the files in a snapshot, which would otherwise expire.
            "persistent": true,
            "snapshotExpiration": 0,
            "keepLastSnapshots": { "count": 1 },
        });
        let optional = [
            ("image", spec.image.as_deref().map(Into::into)),
            ("region", settings::region(spec).map(Into::into)),
            ("resources", self.vcpus.map(|vcpus| json!({ "vcpus": vcpus }))),
        ];
        for (name, value) in optional.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            request[name] = value;
        }
        *self.session.lock().await = Some(self.api.create(request).await?);
        Ok(spec.tag.clone())
    }

    async fn exec(&self, command: RemoteCommand, streams: RemoteStreams) -> Result<i32> {
        let request = command::Request::new(command, streams.input.is_some())?;
        let started = self.in_session(|session| request.start(&self.api, session)).await?;
        match started.follow(&self.api, streams).await {
            Ok(code) => Ok(code),
            Err(fault) => Err(self.cut_short(fault).await),
        }
    }

    async fn copy_in(&self, path: &str, contents: Vec<u8>) -> Result<()> {
        let archive = &Bytes::from(archive(path, &contents)?);
        drop(contents);
        let write = |session: String| async move {
            let call = self.api.in_session(Method::POST, &session, "fs/write").header("x-cwd", "/");
            self.api.client.done(&call.body("application/gzip", archive.clone())).await
        };
        Ok(self.in_session(write).await?)
    }

    async fn copy_out(&self, path: &str, max_len: usize) -> Result<Vec<u8>> {
        let read = |session: String| async move {
            let call = self.api.in_session(Method::POST, &session, "fs/read").json(&json!({ "path": path }));
            self.api.client.bytes(&call, max_len).await
        };
        Ok(self.in_session(read).await?)
    }

    async fn close(&self) -> Result<()> {
        self.api.delete().await
    }

    fn grants_root(&self) -> bool {
        true
    }

    async fn resume(&self) -> Result<()> {
        *self.session.lock().await = None;
        self.session(None).await.map(drop)
    }

    async fn suspend(&self) -> Result<()> {
        let mut known = self.session.lock().await;
        *known = None;
        match self.api.current().await? {
            session if matches!(session.status, Status::Running | Status::Pending) => {
                self.api.stop(&session.id).await
            }
            _ => Ok(()),
        }
    }

    async fn keep_alive(&self) -> Result<Option<Duration>> {
        let Some(session) = self.session.lock().await.clone() else { return Ok(Some(self.lease)) };
        // An extension that was sent again gave more. Counting that, the deadline would next seem to be stuck.
        let time_left = |session: &Session| session.time_left().min(self.lease);
        let missing = self.lease - time_left(&session);
        if missing < Duration::from_secs(1) {
            return Ok(Some(time_left(&session)));
        }
        match self.api.extend(&session.id, missing).await {
            Ok(extended) => {
                let (left, mut known) = (time_left(&extended), self.session.lock().await);
                if known.as_ref().is_some_and(|known| known.id == extended.id) {
                    *known = Some(extended);
                }
                Ok(Some(left))
            }
            // The plan allows no more, so the session ends when it must.
            Err(fault) if fault.status() == Some(400) => Ok(Some(time_left(&session))),
            Err(fault) => Err(self.cut_short(fault).await),
        }
    }

    fn account(&self) -> String {
        let settings::Account { url, team, project, .. } = &self.api.account;
        format!("{url} {team} {project}")
    }

    async fn set_network(&self, network: &Egress) -> Result<()> {
        let policy = &settings::policy(network);
        self.in_session(|session| async move { self.api.set_policy(&session, policy).await }).await?;
        *self.network.lock().unwrap_or_else(PoisonError::into_inner) = network.clone();
        Ok(())
    }
}

/// The service takes files only as a gzipped tar. Whatever is worth compressing has been already.
fn archive(path: &str, contents: &[u8]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
    let mut header = tar::Header::new_gnu();
    header.set_size(contents.len() as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, path.trim_start_matches('/'), contents)?;
    archive.into_inner()?.finish()
}
