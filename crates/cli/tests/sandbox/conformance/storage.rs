//! Something to mount, for tests that do not mind what it is.

use std::fs;

use sandmount::MountSpec;
use sandmount_testkit::Bucket;

use super::{Feature, can};
use crate::common::Host;

/// A host folder where the provider can mount one, and otherwise a bucket.
pub(crate) enum Storage<'a> {
    Folder(&'a Host, &'a str),
    Bucket(Bucket),
}

impl<'a> Storage<'a> {
    pub(crate) fn new(host: &'a Host, name: &'a str) -> Option<Self> {
        if !can(Feature::HostFolders) {
            return Bucket::minio().map(Self::Bucket);
        }
        host.mkdir(name);
        Some(Self::Folder(host, name))
    }

    /// The value of `--mount`.
    pub(crate) fn mount(&self, path: &str, mode: &str) -> String {
        let fields = format!("path={path},mode={mode}");
        match self {
            Self::Folder(host, name) => format!("source={},{fields}", host.path(name).display()),
            Self::Bucket(bucket) => bucket.mount("", &format!("{fields},refresh=0s")),
        }
    }

    pub(crate) fn spec(&self, path: &str, mode: &str) -> MountSpec {
        MountSpec::parse_long(self.mount(path, mode)).unwrap()
    }

    pub(crate) fn write(&self, path: &str, text: &str) {
        match self {
            Self::Folder(host, name) => drop(host.write(format!("{name}/{path}"), text)),
            Self::Bucket(bucket) => bucket.put(path, text),
        }
    }

    pub(crate) fn mkdir(&self, path: &str) {
        match self {
            Self::Folder(host, name) => drop(host.mkdir(format!("{name}/{path}"))),
            Self::Bucket(bucket) => bucket.put(&format!("{path}/"), ""),
        }
    }

    pub(crate) fn read(&self, path: &str) -> Option<String> {
        match self {
            Self::Folder(host, name) => fs::read_to_string(host.path(name).join(path)).ok(),
            Self::Bucket(bucket) => bucket.text(path),
        }
    }
}
