//! What a diff showed, on a disk with no room for the manifest. An empty file needs no room, so its name holds the
//! manifest's digest. An `apply` makes the manifest again, and trusts it only if it has that digest.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::manifest::Manifest;
use crate::text::cannot;
use crate::version::Content;

const PREFIX: &str = "shown-";

fn path(directory: &Path, layer: &str, manifest: &Manifest) -> io::Result<PathBuf> {
    let content = Content::of(&*serde_json::to_vec(&(layer, manifest))?)?;
    Ok(directory.join(format!("{PREFIX}{}", content.digest)))
}

fn all(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    let marks = entries.iter().filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
    Ok(marks.map(fs::DirEntry::path).collect())
}

pub fn add(directory: &Path, layer: &str, manifest: &Manifest) -> io::Result<()> {
    let path = path(directory, layer, manifest)?;
    File::create(&path).and_then(|_| File::open(directory)?.sync_all()).map_err(cannot("write", &path))
}

pub fn has(directory: &Path, layer: &str, manifest: &Manifest) -> io::Result<bool> {
    path(directory, layer, manifest)?.try_exists()
}

pub fn any(directory: &Path) -> io::Result<bool> {
    Ok(!all(directory)?.is_empty())
}

pub fn clear(directory: &Path) -> io::Result<()> {
    all(directory)?.iter().try_for_each(fs::remove_file)
}
