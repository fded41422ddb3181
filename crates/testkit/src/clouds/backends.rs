//! The clouds, as the tests that run on every kind of store need them.

use rustix::process::Signal;

use super::gcs_emulator::answers;
use super::{Container, DropboxStandIn, EmulatedBucket, GcsStandIn, Tokens};
use crate::Backend;

const ENDPOINT: &str = "http://127.0.0.1:{port}";

impl Backend {
    /// It rotates to the account's second key.
    pub fn azurite() -> Option<Self> {
        let (Container { name, port, keys: [first, second] }, server) = Container::on_own_server()?;
        Some(Self {
            port,
            source: format!("az://{name}"),
            keys: vec![("endpoint", ENDPOINT.into()), ("account", Container::ACCOUNT.into()), ("key", first)],
            wrong_keys: (vec![("key", "d3Jvbmc=".into())], "did not accept the account's key"),
            missing_source: ("az://missing".into(), "no container `missing`"),
            // Killed outright, Azurite itself loses its last five seconds.
            restart: Box::new(move || server.restart(Signal::TERM)),
            rotate: Box::new(move || vec![("key", second.clone())]),
        })
    }

    /// The emulator takes any token, so a wrong key is one that is not well formed. Only `on_disk` does
    /// it outlast a restart, but there it cannot have both `a` and `a/b`, even in turn.
    pub fn gcs_emulator(on_disk: bool) -> Option<Self> {
        let (EmulatedBucket { name, port }, server) = EmulatedBucket::on_own_server(on_disk)?;
        Some(Self {
            port,
            source: format!("gs://{name}"),
            keys: vec![("endpoint", ENDPOINT.into()), ("token", "the-first-one".into())],
            wrong_keys: (vec![("token", "{".into())], "not valid JSON"),
            missing_source: ("gs://missing".into(), "no bucket `missing`"),
            restart: Box::new(move || {
                // It rewrites its index in place, and takes requests in turn. So after this one it is safe to kill.
                assert!(answers(port));
                server.restart(Signal::KILL);
            }),
            rotate: Box::new(|| vec![("token", "the-second-one".into())]),
        })
    }

    pub fn gcs_stand_in() -> Option<Self> {
        const KEY: &str = "service_account_credentials";
        let GcsStandIn { server, tokens } = GcsStandIn::start();
        let account = |tokens: &Tokens| Some((KEY, tokens.service_account(&format!("{ENDPOINT}/token"))?));
        let expiring = tokens.clone();
        Some(Self {
            port: server.port,
            source: "gs://bucket".into(),
            keys: vec![("endpoint", ENDPOINT.into()), account(&tokens)?],
            wrong_keys: (vec![account(&Tokens::default())?], "invalid_grant"),
            missing_source: ("gs://missing".into(), "no bucket `missing`"),
            restart: Box::new(move || expiring.expire()),
            rotate: Box::new(move || {
                let _running = &server;
                tokens.revoke();
                account(&tokens).into_iter().collect()
            }),
        })
    }

    pub fn dropbox_stand_in() -> Option<Self> {
        let DropboxStandIn { server, tokens } = DropboxStandIn::start();
        let token =
            |tokens: &Tokens| ("token", format!(r#"{{"refresh_token": "{}"}}"#, tokens.refresh_token()));
        let mut keys = vec![("endpoint", ENDPOINT.into()), token(&tokens)];
        keys.extend(Tokens::CLIENT.map(|(name, value)| (name, value.into())));
        let expiring = tokens.clone();
        Some(Self {
            port: server.port,
            source: "dropbox:///Work".into(),
            keys,
            wrong_keys: (vec![token(&Tokens::default())], "invalid_grant"),
            missing_source: ("dropbox:///missing".into(), "no folder /missing"),
            restart: Box::new(move || expiring.expire()),
            rotate: Box::new(move || {
                let _running = &server;
                tokens.revoke();
                vec![token(&tokens)]
            }),
        })
    }
}
