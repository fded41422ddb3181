//! A test's own bucket, and another client's view of it.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::process::Restartable;
use crate::s3_client::{Client, Reply};
use crate::s3_servers::{LIMITED, own_minio};
use crate::signing::Pairs;
use crate::{Credentials, Server};

impl Credentials {
    /// Unlike any other text, so that a test can search for a leak.
    pub(crate) fn random() -> Self {
        let word = |len| std::iter::repeat_with(fastrand::alphanumeric).take(len).collect();
        Self { access_key_id: word(20), secret_access_key: word(40), session_token: None }
    }
}

#[derive(Clone)]
pub struct Bucket {
    pub name: String,
    /// Where the product is sent. [`Bucket::through`] changes it.
    pub endpoint: String,
    /// What the product is given. The methods here always act as the server's administrator.
    pub credentials: Credentials,
    pub server: Server,
    admin: &'static Client,
}

impl Bucket {
    /// An empty bucket. `None` means that the server cannot be used, and the skip has been reported.
    pub fn new(server: Server) -> Option<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        crate::can_reach_servers().then_some(())?;
        let bucket = Self::named(server, &format!("test-{}", COUNT.fetch_add(1, Ordering::Relaxed)))?;
        bucket.send("PUT", "", &[], &[], b"").ok();
        server.running()?.set_up(&bucket.name);
        Some(bucket)
    }

    pub fn minio() -> Option<Self> {
        Self::new(Server::Minio)
    }

    pub(crate) fn on_own_minio() -> Option<(Self, Restartable)> {
        let (admin, server) = own_minio()?;
        let bucket = Self::of(admin, Server::Minio, "test");
        bucket.send("PUT", "", &[], &[], b"").ok();
        Some((bucket, server))
    }

    /// An empty bucket on each server.
    pub fn on_each_server() -> impl Iterator<Item = Self> {
        Server::ALL.into_iter().filter_map(Self::new)
    }

    /// A bucket that tests share, with keys that may only list and read under `allowed/`.
    pub fn with_limited_keys(server: Server) -> Option<Self> {
        Some(Self { credentials: server.running()?.limited.clone(), ..Self::named(server, LIMITED.0)? })
    }

    /// The same bucket with keys that have a session token. Only MinIO makes them.
    pub fn with_temporary_keys(&self) -> Self {
        let policy = r#"{"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Action": ["s3:*"], "Resource": ["arn:aws:s3:::*"]}]}"#;
        Self { credentials: self.admin.assume_role(policy), ..self.clone() }
    }

    /// Lets anyone list and read it.
    pub fn make_public(&self) {
        let policy = format!(
            r#"{{"Version": "2012-10-17", "Statement": [{{"Effect": "Allow", "Principal": "*",
                "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::{0}", "arn:aws:s3:::{0}/*"]}}]}}"#,
            self.name
        );
        self.send("PUT", "", &[("policy", "")], &[], policy.as_bytes()).ok();
    }

    fn named(server: Server, name: &str) -> Option<Self> {
        Some(Self::of(&server.running()?.admin, server, name))
    }

    fn of(admin: &'static Client, server: Server, name: &str) -> Self {
        let endpoint = crate::process::endpoint(admin.port);
        Self { name: name.to_owned(), endpoint, credentials: admin.credentials.clone(), server, admin }
    }

    pub(crate) fn port(&self) -> u16 {
        self.admin.port
    }

    /// The same bucket, which the product reaches through a proxy.
    pub fn through(&self, proxy: &crate::Proxy) -> Self {
        Self { endpoint: proxy.endpoint(), ..self.clone() }
    }

    /// `s3://NAME`
    pub fn url(&self) -> String {
        format!("s3://{}", self.name)
    }

    /// The endpoint and credentials, as a mount's keys.
    pub fn mount_keys(&self) -> Vec<(&'static str, String)> {
        let Credentials { access_key_id, secret_access_key, session_token } = self.credentials.clone();
        let keys = [
            ("endpoint", self.endpoint.clone()),
            ("access_key_id", access_key_id),
            ("secret_access_key", secret_access_key),
        ];
        keys.into_iter().chain(session_token.map(|token| ("session_token", token))).collect()
    }

    /// The endpoint and credentials, as the AWS variables.
    pub fn env(&self) -> Vec<(String, String)> {
        let variable =
            |name: &str| format!("AWS_{}", name.replace("endpoint", "endpoint_url").to_uppercase());
        self.mount_keys().into_iter().map(|(name, value)| (variable(name), value)).collect()
    }

    /// The value of `--mount` for this bucket with its keys, then `fields`, such as `path=/data,mode=rw`.
    pub fn mount(&self, prefix: &str, fields: &str) -> String {
        let keys: String = self.mount_keys().iter().map(|(name, value)| format!("{name}={value},")).collect();
        format!("source={}/{prefix},{keys}{fields}", self.url())
    }

    #[track_caller]
    pub fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        self.put_with(key, bytes, &[]);
    }

    /// Header names are in lower case.
    #[track_caller]
    pub fn put_with(&self, key: &str, bytes: impl AsRef<[u8]>, headers: &[(&str, &str)]) {
        self.send("PUT", key, &[], headers, bytes.as_ref()).ok();
    }

    /// Whether the server took the key.
    pub fn try_put(&self, key: &str, bytes: impl AsRef<[u8]>) -> bool {
        self.send("PUT", key, &[], &[], bytes.as_ref()).status == 200
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        Some(self.send("GET", key, &[], &[], b""))
            .filter(|reply| reply.status != 404)
            .map(|reply| reply.ok().body)
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.get(key).map(|bytes| String::from_utf8(bytes).unwrap())
    }

    /// One of an object's headers, by its name in lower case.
    pub fn header(&self, key: &str, name: &str) -> Option<String> {
        self.send("HEAD", key, &[], &[], b"").ok().headers.remove(name)
    }

    pub fn delete(&self, key: &str) {
        self.send("DELETE", key, &[], &[], b"").ok();
    }

    /// Every key, in byte order.
    pub fn list(&self) -> Vec<String> {
        let (mut keys, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut query = vec![("list-type", "2")];
            query.extend(token.as_deref().map(|token| ("continuation-token", token)));
            let page = self.send("GET", "", &query, &[], b"").ok();
            keys.extend(page.texts("Key"));
            token = page.texts("NextContinuationToken").pop();
            if page.texts("IsTruncated") != ["true"] {
                keys.sort();
                return keys;
            }
        }
    }

    /// How many uploads in parts to this key are neither complete nor aborted.
    pub fn open_uploads(&self, key: &str) -> usize {
        self.upload_ids(key).len()
    }

    /// How many parts those uploads have.
    pub fn parts_stored(&self, key: &str) -> usize {
        let parts =
            |id: &String| self.send("GET", key, &[("uploadId", id)], &[], b"").ok().texts("PartNumber");
        self.upload_ids(key).iter().flat_map(parts).count()
    }

    fn upload_ids(&self, key: &str) -> Vec<String> {
        self.send("GET", "", &[("uploads", ""), ("prefix", key)], &[], b"").ok().texts("UploadId")
    }

    fn send(&self, method: &str, key: &str, query: Pairs, headers: Pairs, body: &[u8]) -> Reply {
        let path = if key.is_empty() { self.name.clone() } else { format!("{}/{key}", self.name) };
        self.admin.try_send(method, &path, query, headers, body).unwrap()
    }
}
