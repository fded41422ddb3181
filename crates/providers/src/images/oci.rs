//! The documents of the OCI image format and of Docker's, as far as a sandbox needs them.

use std::collections::HashMap;

use sandmount_spec::{Error, ErrorKind, Result, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::disk::{Contents, MAX_LAYERS};

/// The largest manifest, index or configuration.
pub(super) const MAX_DOCUMENT_LEN: usize = 8 << 20;
/// How many indexes may lead to a manifest.
pub(super) const MAX_NESTING: usize = 4;
pub(super) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Deserialize)]
#[serde(untagged, expecting = "an OCI or Docker schema 2 manifest, with sha256 digests")]
pub(super) enum Manifest {
    Index { manifests: Vec<Descriptor> },
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub(super) digest: Digest,
    pub(super) size: u64,
    pub(super) platform: Option<Platform>,
    #[serde(default)]
    pub(super) annotations: HashMap<String, String>,
}

#[derive(Deserialize)]
pub(super) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == architecture()
    }
}

/// Picks this machine's entry of an index, preferring the variant that asks least of the processor.
pub(super) fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let fitting = entries.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    let rank = |entry: &&Descriptor| {
        (entry.platform.is_none(), entry.platform.as_ref().map(|it| it.variant.clone()))
    };
    fitting
        .min_by_key(rank)
        .ok_or_else(|| foreign(entries.iter().filter_map(|entry| entry.platform.as_ref())))
}

fn foreign<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    let offered = offered.filter(|platform| platform.os != "unknown").take(16);
    let offered: Vec<_> = offered.map(|it| format!("{:.20}/{:.20}", it.os, it.architecture)).collect();
    let message =
        format!("the image is for {}, and this machine is linux/{}", offered.join(", "), architecture());
    Error::new(ErrorKind::Unsupported, message)
}

pub(super) fn too_nested() -> Error {
    Error::new(ErrorKind::Limit, format!("the image's indexes are nested more than {MAX_NESTING} deep"))
}

/// This machine's architecture, as images name it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, document: &[u8]) -> Result<T> {
    serde_json::from_slice(document)
        .map_err(|error| Error::invalid(format!("the image's {what} is malformed")).with_cause(error))
}

/// Reads the configuration of an image whose manifest lists `layer_count` layers.
pub(super) fn contents(config: &[u8], layer_count: usize) -> Result<Contents> {
    #[derive(Deserialize)]
    struct Config {
        #[serde(flatten)]
        platform: Platform,
        config: Option<Process>,
        rootfs: Rootfs,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Process {
        env: Option<Vec<String>>,
        user: Option<String>,
        working_dir: Option<String>,
    }
    #[derive(Deserialize)]
    struct Rootfs {
        diff_ids: Option<Vec<Digest>>,
    }

    let Config { platform, config, rootfs } = parse("configuration", config)?;
    if !platform.is_ours() {
        return Err(foreign([&platform].into_iter()));
    }
    let (process, layers) = (config.unwrap_or_default(), rootfs.diff_ids.unwrap_or_default());
    text::within_limit("layers", layers.len(), MAX_LAYERS)?;
    if layers.len() != layer_count {
        return Err(Error::invalid("the image's manifest and configuration list different layers"));
    }
    let env = process.env.iter().flatten().filter_map(|entry| entry.split_once('='));
    Ok(Contents {
        host: false,
        layers,
        env: env.filter(|(key, _)| !key.is_empty()).map(|(key, value)| (key.into(), value.into())).collect(),
        user: process.user.filter(|user| !user.is_empty()),
        workdir: process.working_dir.filter(|dir| !dir.is_empty()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_gives_this_machines_plainest_image_or_lists_the_others() {
        let platforms = [
            ("linux", "s390x", None),
            ("windows", architecture(), None),
            ("linux", architecture(), Some("v3")),
        ];
        let entries =
            platforms.into_iter().chain([("linux", architecture(), None)]).zip(0..).map(|(it, size)| {
                let platform = json!({"os": it.0, "architecture": it.1, "variant": it.2});
                serde_json::from_value(json!({"digest": Digest::of(b""), "size": size, "platform": platform}))
                    .unwrap()
            });
        let entries: Vec<Descriptor> = entries.collect();
        assert_eq!(choose(&entries).unwrap().size, 3);
        assert!(choose(&entries[..2]).err().unwrap().message().contains("linux/s390x, windows/"));
    }
}
