//! State files: versioned JSON, replaced whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::{fs, io};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::paths::parent;
use crate::text::cannot;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    state: T,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

pub fn load<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(cannot("read", path))?,
    };
    let bad = |cause: String| cannot("read", path)(io::Error::new(io::ErrorKind::InvalidData, cause));
    let corrupt = |error| {
        bad(format!("it is corrupt ({error}); the changes are safe, so delete that file and take a new diff"))
    };
    let Header { version } = serde_json::from_slice(&bytes).map_err(corrupt)?;
    if version != VERSION {
        return Err(bad(format!("it has version {version}, not {VERSION}; use the Cofferdam that wrote it")));
    }
    Ok(Some(serde_json::from_slice::<Stored<T>>(&bytes).map_err(corrupt)?.state))
}

pub fn save(path: &Path, state: &impl Serialize) -> io::Result<()> {
    let write = || {
        let mut out = BufWriter::new(File::create(path.with_extension("new"))?);
        serde_json::to_writer(&mut out, &Stored { version: VERSION, state })?;
        out.flush()?;
        out.get_ref().sync_all()?;
        fs::rename(path.with_extension("new"), path)?;
        File::open(parent(path))?.sync_all()
    };
    write().inspect_err(|_| clear_leftover(path)).map_err(cannot("write", path))
}

/// As [`save`], but a full disk is no error. Says whether it was saved.
pub fn save_if_room(path: &Path, state: &impl Serialize) -> io::Result<bool> {
    match save(path, state) {
        Err(error) if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            Ok(false)
        }
        saved => saved.map(|()| true),
    }
}

pub fn clear_leftover(path: &Path) {
    let _ = fs::remove_file(path.with_extension("new"));
}
