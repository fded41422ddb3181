//! What a store needs of the machine that mounts it.

use sandmount_spec::{Error, ErrorKind, Host, MountSpec, Result, Source};
use sandmount_store::{Borrow, needs};

/// The hosts that it talks to. It refuses a mount that needs the host's own files or programs.
pub(super) fn of(mount: &MountSpec) -> Result<Vec<String>> {
    let needs = needs(mount)?;
    if let Some(borrowed) = needs.borrowed.iter().find(|it| matches!(it.what, Borrow::File | Borrow::Program))
    {
        let message =
            format!("`{}` names something on this host, which a rented machine lacks", borrowed.key);
        return Err(Error::new(ErrorKind::Unsupported, message).with_hint("give the store's keys by value"));
    }
    let key = |name| mount.keys.get(name).filter(|value| !value.is_empty());
    let mut hosts = Vec::new();
    for (host, _) in needs.endpoints {
        match (host, &mount.source) {
            (Host::Address(address), _) => hosts.push(address.to_string()),
            (Host::Name(name), Source::S3 { bucket, .. }) => hosts.extend([format!("{bucket}.{name}"), name]),
            (Host::Name(name), _) => hosts.push(name),
        }
    }
    if key("endpoint").is_none() {
        match &mount.source {
            Source::S3 { bucket, .. } => {
                let region = key("region").unwrap_or("us-east-1");
                let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
                let service = format!("s3.{region}.{domain}");
                hosts.extend([format!("{bucket}.{service}"), service]);
                hosts.extend(key("role_arn").map(|_| format!("sts.{region}.{domain}")));
            }
            Source::Gcs { .. } => {
                hosts.extend(["storage", "oauth2"].map(|service| format!("{service}.googleapis.com")));
            }
            Source::Azure { .. } => {
                hosts.extend(key("account").map(|account| format!("{account}.blob.core.windows.net")));
                hosts.extend(key("tenant").map(|_| "login.microsoftonline.com".to_owned()));
            }
            Source::Dropbox { .. } => {
                hosts.extend(["api", "content"].map(|service| format!("{service}.dropboxapi.com")));
            }
            _ => {}
        }
    }
    Ok(hosts)
}
