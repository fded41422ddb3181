//! The S3 servers that tests run against. Each starts at first use, and serves the whole test executable.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use crate::process::Restartable;
use crate::s3_client::Client;
use crate::signing::REGION;
use crate::{Credentials, Daemon, free_port, tool};

/// The bucket and prefix that `Bucket::with_limited_keys` may read.
pub(crate) const LIMITED: (&str, &str) = ("limited", "allowed/");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Server {
    Minio,
    SeaweedFs,
}

pub(crate) struct Running {
    pub(crate) admin: Client,
    pub(crate) limited: Credentials,
    /// The port of SeaweedFS's filer.
    filer: Option<u16>,
    _daemon: Daemon,
}

impl Running {
    /// Gives a new bucket the settings that `docs/stores/s3.md` asks for.
    pub(crate) fn set_up(&self, bucket: &str) {
        if let Some(port) = self.filer {
            let request = self.admin.agent.put(format!("http://127.0.0.1:{port}/buckets/{bucket}?tagging"));
            let reply = request.header("Seaweed-X-Amz-Allow-Empty-Folders", "true").send_empty().unwrap();
            assert!(reply.status().is_success(), "{reply:?}");
        }
    }
}

impl Server {
    pub const ALL: [Self; 2] = [Self::Minio, Self::SeaweedFs];

    pub(crate) fn running(self) -> Option<&'static Running> {
        static RUNNING: [OnceLock<Running>; 2] = [const { OnceLock::new() }; 2];
        let (name, start): (_, fn(&Path, Client) -> Running) = match self {
            Self::Minio => ("minio", minio),
            Self::SeaweedFs => ("weed", seaweedfs),
        };
        let program = tool(name)?;
        Some(
            RUNNING[self as usize]
                .get_or_init(|| start(&program, Client::new(free_port(), Credentials::random()))),
        )
    }
}

/// Waits until the server can store an object in a new bucket, which comes later than its first answer.
fn wait_until_usable(daemon: &Daemon, admin: &Client, bucket: &str) {
    let succeeds =
        |path: &str, body| admin.try_send("PUT", path, &[], &[], body).is_ok_and(|reply| reply.status == 200);
    daemon.wait_until(|| succeeds(bucket, b""));
    daemon.wait_until(|| succeeds(&format!("{bucket}/ready"), &[0; 4096]));
}

/// A MinIO that no other test uses.
pub(crate) fn own_minio() -> Option<(&'static Client, Restartable)> {
    let program = tool("minio")?;
    let admin = &*Box::leak(Box::new(Client::new(free_port(), Credentials::random())));
    let server = Restartable::new(move |data| {
        let daemon = start_minio(&program, admin, data);
        wait_until_usable(&daemon, admin, &format!("probe-{}", fastrand::u32(..)));
        daemon
    });
    Some((admin, server))
}

fn start_minio(program: &Path, admin: &Client, data: &Path) -> Daemon {
    Daemon::start(program, |_, command| {
        command.args(["server", "--quiet", "--address", &format!("127.0.0.1:{}", admin.port)]);
        command.arg(data).envs([
            ("MINIO_ROOT_USER", admin.credentials.access_key_id.as_str()),
            ("MINIO_ROOT_PASSWORD", &admin.credentials.secret_access_key),
            ("MINIO_SITE_REGION", REGION),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            // It lets objects ask for encryption.
            ("MINIO_KMS_SECRET_KEY", "test:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA="),
            // By default it queues all but a few requests on a small machine.
            ("MINIO_API_REQUESTS_MAX", "1000"),
        ]);
    })
}

fn minio(program: &Path, admin: Client) -> Running {
    let daemon = start_minio(program, &admin, Path::new("data"));
    wait_until_usable(&daemon, &admin, LIMITED.0);
    let (bucket, prefix) = LIMITED;
    let limited = admin.assume_role(&format!(
        r#"{{"Version": "2012-10-17", "Statement": [
            {{"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": ["arn:aws:s3:::{bucket}/{prefix}*"]}},
            {{"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": ["arn:aws:s3:::{bucket}"],
              "Condition": {{"StringLike": {{"s3:prefix": ["{prefix}*"]}}}}}}]}}"#
    ));
    Running { admin, limited, filer: None, _daemon: daemon }
}

fn seaweedfs(program: &Path, admin: Client) -> Running {
    let (limited, filer) = (Credentials::random(), free_port());
    let identity = |name, keys: &Credentials, actions: &[&str]| {
        let (id, secret) = (&keys.access_key_id, &keys.secret_access_key);
        format!(
            r#"{{"name": "{name}", "credentials": [{{"accessKey": "{id}", "secretKey": "{secret}"}}], "actions": {actions:?}}}"#
        )
    };
    let (bucket, prefix) = LIMITED;
    let identities = [
        identity("admin", &admin.credentials, &["Admin", "Read", "List", "Tagging", "Write"]),
        identity(
            "limited",
            &limited,
            &[&format!("Read:{bucket}/{prefix}*"), &format!("List:{bucket}/{prefix}*")],
        ),
    ];
    let daemon = Daemon::start(program, |folder, command| {
        fs::write(folder.join("s3.json"), format!(r#"{{"identities": [{}]}}"#, identities.join(", ")))
            .unwrap();
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]);
        command.args(["-master.peers=none", "-master.volumeSizeLimitMB=1000", "-volume.max=1000"]);
        command.args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            &format!("-s3.port={}", admin.port),
        ]);
        command.args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);
        command.args(["master", "volume"].map(|part| format!("-{part}.port={}", free_port())));
        command.arg(format!("-filer.port={filer}"));
        let parts = ["master", "volume", "filer", "s3"].map(|part| (part, free_port()));
        command.args(parts.map(|(part, port)| format!("-{part}.port.grpc={port}")));
        let sockets = parts.map(|(part, port)| format!("/tmp/seaweedfs-{part}-grpc-{port}.sock"));
        fs::write(folder.join("litter"), sockets.join("\n")).unwrap();
        command.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
    });
    // Each bucket needs a volume, and for 15 seconds after making the first, the server makes no other.
    wait_until_usable(&daemon, &admin, "first");
    wait_until_usable(&daemon, &admin, LIMITED.0);
    Running { admin, limited, filer: Some(filer), _daemon: daemon }
}
