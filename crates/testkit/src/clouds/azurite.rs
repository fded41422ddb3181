//! Containers in Azurite, and another client's view of them.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ring::hmac;

use super::{agent, word};
use crate::process::Restartable;
use crate::{Daemon, free_port, tool};

const VERSION: &str = "2021-12-02";

fn programs() -> Option<[PathBuf; 2]> {
    Some([tool("node")?, tool("azurite-blob")?])
}

#[derive(Clone)]
pub struct Container {
    pub name: String,
    pub port: u16,
    /// The account's two.
    pub keys: [String; 2],
}

impl Container {
    pub const ACCOUNT: &str = "tests";
    pub const FAR_OFF: &str = "2100-01-01T00:00:00Z";

    /// An empty container. `None` means that the server is not installed, and the skip has been reported.
    pub fn new() -> Option<Self> {
        Self::with(&[])
    }

    /// One that anyone may list and read.
    pub fn public() -> Option<Self> {
        Self::with(&[("x-ms-blob-public-access", "container")])
    }

    /// One on a server that no other test uses.
    pub(crate) fn on_own_server() -> Option<(Self, Restartable)> {
        let (programs, first) = (programs()?, Self::first());
        let container = first.another();
        let server =
            Restartable::new(move |data| first.serve(&programs, &["--location".as_ref(), data.as_ref()]));
        container.send("?restype=container&", &[], b"").unwrap();
        Some((container, server))
    }

    fn with(headers: &[(&str, &str)]) -> Option<Self> {
        static RUNNING: OnceLock<(Container, Daemon)> = OnceLock::new();
        let programs = programs()?;
        let (first, _) = RUNNING.get_or_init(|| {
            let first = Self::first();
            let daemon = first.serve(&programs, &["--inMemoryPersistence".as_ref()]);
            (first, daemon)
        });
        let container = first.another();
        container.send("?restype=container&", headers, b"").unwrap();
        Some(container)
    }

    fn first() -> Self {
        Self {
            name: "first".into(),
            port: free_port(),
            keys: [(); 2].map(|()| BASE64_STANDARD.encode(word())),
        }
    }

    fn another(&self) -> Self {
        Self { name: word().to_lowercase(), ..self.clone() }
    }

    fn serve(&self, [node, script]: &[PathBuf; 2], storage: &[&OsStr]) -> Daemon {
        let daemon = Daemon::start(node, |_, command| {
            command.arg(script).args(["--blobHost", "127.0.0.1", "--blobPort", &self.port.to_string()]);
            command.args(storage).args(["--disableTelemetry", "--silent"]);
            command.env("AZURITE_ACCOUNTS", format!("{}:{}", Self::ACCOUNT, self.keys.join(":")));
        });
        daemon.wait_until(|| self.another().send("?restype=container&", &[], b"").is_ok());
        daemon
    }

    pub fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}/{}", self.port, Self::ACCOUNT)
    }

    /// The query of a SAS for this container alone.
    pub fn sas(&self, permissions: &str, end: &str) -> String {
        let resource = format!("/blob/{}/{}", Self::ACCOUNT, self.name);
        let signature = self.sign(&[
            permissions,
            "",
            end,
            &resource,
            "",
            "",
            "",
            VERSION,
            "c",
            "",
            "",
            "",
            "",
            "",
            "",
            "",
        ]);
        format!("sv={VERSION}&sr=c&sp={permissions}&se={end}&sig={signature}")
    }

    #[track_caller]
    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>, headers: &[(&str, &str)]) {
        self.send(
            &format!("/{key}?"),
            &[headers, &[("x-ms-blob-type", "BlockBlob")]].concat(),
            bytes.as_ref(),
        )
        .unwrap();
    }

    #[track_caller]
    pub fn set_tier(&self, key: &str, tier: &str) {
        self.send(&format!("/{key}?comp=tier&"), &[("x-ms-access-tier", tier)], b"").unwrap();
    }

    fn sign(&self, lines: &[&str]) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(&self.keys[0]).unwrap());
        let signature = BASE64_STANDARD.encode(hmac::sign(&key, lines.join("\n").as_bytes()));
        utf8_percent_encode(&signature, NON_ALPHANUMERIC).to_string()
    }

    /// A `PUT`, with a SAS for the whole account.
    fn send(&self, target: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<(), ureq::Error> {
        let signature =
            self.sign(&[Self::ACCOUNT, "rwdlac", "b", "sco", "", Self::FAR_OFF, "", "", VERSION, "", ""]);
        let sas = format!("sv={VERSION}&ss=b&srt=sco&sp=rwdlac&se={}&sig={signature}", Self::FAR_OFF);
        let request = agent().put(format!("{}/{}{target}{sas}", self.endpoint(), self.name));
        headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send(body)
            .map(drop)
    }
}
