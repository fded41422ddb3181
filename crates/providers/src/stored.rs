//! Small JSON files that carry a version, are private to the user, and are replaced whole.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sandmount_spec::{Context, Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub trait Stored: Serialize + DeserializeOwned {
    const VERSION: u32;
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    value: &'a T,
}

#[derive(Deserialize)]
struct Version {
    version: u32,
}

/// `None` if there is no such file. A newer format is `Unsupported`.
pub fn load<T: Stored>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    decode(&bytes, &path.display()).map(Some)
}

/// `place` is where the bytes came from, for errors.
pub fn decode<T: Stored>(bytes: &[u8], place: &dyn Display) -> Result<T> {
    // The parser's own message may quote the file, which may hold keys.
    let damaged = |error: serde_json::Error| {
        Error::new(ErrorKind::Internal, format!("{place} is damaged at byte {}", error.column()))
    };
    if serde_json::from_slice::<Version>(bytes).map_err(damaged)?.version > T::VERSION {
        return Err(Error::new(ErrorKind::Unsupported, format!("a newer sandmount wrote {place}"))
            .with_hint("upgrade sandmount"));
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

pub fn encode<T: Stored>(value: &T) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { version: T::VERSION, value })?)
}

/// With `durable`, the file survives a power loss once this returns.
pub fn save<T: Stored>(path: &Path, value: &T, durable: bool) -> Result<()> {
    let draft = path.with_extension("new");
    let write = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&encode(value)?)?;
        if durable {
            file.sync_data()?;
        }
        fs::rename(&draft, path)?;
        match path.parent() {
            Some(folder) if durable => File::open(folder)?.sync_all(),
            _ => Ok(()),
        }
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
