//! What a test needs to know about any kind of store, to mount it and to make it fail.

use std::sync::Arc;

use rustix::process::Signal;

use crate::{Bucket, FileServer, Share, on_path};

pub(crate) type Keys = Vec<(&'static str, String)>;

/// A fresh, empty root on a server of this machine. In its sources and keys, `{port}` stands for the port.
pub struct Backend {
    pub port: u16,
    pub source: String,
    pub keys: Keys,
    /// Keys to lay over the right ones, and the cause that the failure must name.
    pub wrong_keys: (Keys, &'static str),
    /// A root that does not exist, and the cause that the failure must name.
    pub missing_source: (String, &'static str),
    /// Ends the server and starts it again. A stand-in only forgets its tokens.
    pub restart: Box<dyn Fn()>,
    /// Gives other keys that work, and revokes the first if the server can.
    pub rotate: Box<dyn Fn() -> Keys>,
}

impl Backend {
    /// The fields of a mount of `source` at that port. Later keys win.
    pub fn fields(
        &self,
        source: &str,
        more_keys: &[(&'static str, String)],
        port: u16,
    ) -> Vec<(&'static str, String)> {
        let keys = self.keys.iter().filter(|(name, _)| more_keys.iter().all(|(other, _)| other != name));
        let fields = [("source", source.to_owned())].into_iter().chain(keys.chain(more_keys).cloned());
        fields.map(|(name, value)| (name, value.replace("{port}", &port.to_string()))).collect()
    }

    pub fn minio() -> Option<Self> {
        let (bucket, server) = Bucket::on_own_minio()?;
        let credentials = |bucket: &Bucket| -> Keys {
            bucket.mount_keys().into_iter().filter(|(name, _)| *name != "endpoint").collect()
        };
        let mut keys = credentials(&bucket);
        keys.push(("endpoint", "http://127.0.0.1:{port}".into()));
        Some(Self {
            port: bucket.port(),
            source: bucket.url(),
            keys,
            wrong_keys: (vec![("secret_access_key", "wrong".into())], "secret"),
            missing_source: ("s3://no-such-bucket".into(), "no-such-bucket"),
            restart: Box::new(move || server.restart(Signal::KILL)),
            rotate: Box::new(move || credentials(&bucket.with_temporary_keys())),
        })
    }

    pub fn share(server: FileServer) -> Option<Self> {
        Share::start(server).map(|share| Self::of(Arc::new(share)))
    }

    pub fn of(share: Arc<Share>) -> Self {
        let (restarted, rotated) = (share.clone(), share.clone());
        Self {
            port: share.port,
            source: share.source("root"),
            keys: share.keys(),
            wrong_keys: (share.wrong_keys(), "refused the"),
            missing_source: (share.source("missing"), "no folder"),
            restart: Box::new(move || restarted.restart()),
            rotate: Box::new(move || rotated.rotate()),
        }
    }

    /// An SFTP server, reached through rclone with a plain password.
    pub fn rclone() -> Option<Self> {
        let direct = Self::share(FileServer::RcloneSftp).filter(|_| on_path("rclone"))?;
        let options = [
            ("type", "sftp"),
            ("host", "127.0.0.1"),
            ("port", "{port}"),
            ("user", Share::USER),
            ("shell_type", "none"),
        ];
        let mut keys: Keys = options.map(|(name, value)| (name, value.into())).into();
        keys.extend(direct.keys.iter().filter(|(name, _)| *name == "pass").cloned());
        Some(Self {
            source: "rclone://box/root".into(),
            keys,
            wrong_keys: (direct.wrong_keys.0.clone(), "unable to authenticate"),
            missing_source: ("rclone://box/missing".into(), "no folder"),
            ..direct
        })
    }
}
