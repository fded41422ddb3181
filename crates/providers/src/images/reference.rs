//! The names of images, read as Docker reads them.

use std::fmt;
use std::str::FromStr;

use sandmount_spec::{Error, Host, Result};

use super::digest::Digest;

pub(super) const DOCKER_HUB: &str = "docker.io";
const MAX_LEN: usize = 512;

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`. Each part is safe in a URL. It prints in its shortest form
/// that still has a tag or a digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Reference {
    pub(super) registry: String,
    pub(super) repository: String,
    pub(super) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Version {
    Tag(String),
    Digest(Digest),
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || {
            Error::invalid(format!("`{text:.80}` is not an image's name")).with_hint(
                "write it in lower case, like python:3.12 or ghcr.io/owner/name:tag; a folder starts with / or ./",
            )
        };
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let names_registry = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (registry, repository) =
            name.split_once('/').filter(names_registry).unwrap_or((DOCKER_HUB, name));
        let is_word = |word: &str| {
            let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
            word.starts_with(is_plain)
                && word.ends_with(is_plain)
                && word.chars().all(|c| is_plain(c) || "._-".contains(c))
        };
        let is_tag = (1..=128).contains(&tag.len())
            && !tag.starts_with(['.', '-'])
            && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        if text.len() > MAX_LEN
            || !is_tag
            || !repository.split('/').all(is_word)
            || host_of(registry).is_none()
        {
            return Err(invalid());
        }
        let registry = match &*registry.to_ascii_lowercase() {
            "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
            other => other.to_owned(),
        };
        let library = if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        let version = match digest {
            Some(digest) => Version::Digest(digest.to_owned().try_into()?),
            None => Version::Tag(tag.into()),
        };
        Ok(Self { registry, repository: format!("{library}{repository}"), version })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let official = self.repository.strip_prefix("library/").filter(|name| !name.contains('/'));
        let looks_like_registry = self
            .repository
            .split_once('/')
            .is_some_and(|(first, _)| first.contains('.') || first == "localhost");
        if self.registry == DOCKER_HUB && !looks_like_registry {
            f.write_str(official.unwrap_or(&self.repository))?;
        } else {
            write!(f, "{}/{}", self.registry, self.repository)?;
        }
        match &self.version {
            Version::Tag(tag) => write!(f, ":{tag}"),
            Version::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

/// The name under which `docker login` keeps a registry's login.
pub(super) fn login_server(registry: &str) -> String {
    if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry }.into()
}

/// Whether `HOST[:PORT]` is on this machine's loopback, where plain HTTP is safe.
pub(crate) fn is_loopback(authority: &str) -> bool {
    host_of(authority).is_some_and(|host| match host {
        Host::Name(name) => name == "localhost",
        Host::Address(address) => address.is_loopback(),
    })
}

fn host_of(authority: &str) -> Option<Host> {
    let with_port = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    with_port.map_or(authority, |(host, _)| host).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_image_has_one_name() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (text, repository, name) in [
            ("alpine", "library/alpine", "alpine:latest"),
            ("index.docker.io/library/alpine:3.20", "library/alpine", "alpine:3.20"),
            ("owner/tool", "owner/tool", "owner/tool:latest"),
            ("docker.io/a.b/c", "a.b/c", "docker.io/a.b/c:latest"),
            ("localhost/a", "a", "localhost/a:latest"),
            ("[::1]:5000/a/b:V1", "a/b", "[::1]:5000/a/b:V1"),
            (&format!("a.example/b:1@{digest}"), "b", &format!("a.example/b@{digest}")),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!((&*reference.repository, &*reference.to_string()), (repository, name));
            assert_eq!(name.parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn a_name_cannot_change_the_url_that_it_goes_into() {
        for text in
            ["", "Upper", "a/../b", "a?b", "a:b#", "a:..", "u:p@a.example/b", "a@sha256:1", "a.example/"]
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
