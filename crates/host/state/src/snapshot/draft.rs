//! A snapshot that is being written. It gets its name only once all of it is on the disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use cofferdam_wire::{Result, Step, random_hex};
use rustix::fs::{CWD, RenameFlags};

use super::sparse::{Sum, scan};
use super::{FILES, MANIFEST, Manifest, VERSION};
use crate::registry::remove_tree;

/// Dropping it removes it.
pub struct Draft {
    pub path: PathBuf,
    /// Each with its sum, if that is known.
    parts: BTreeMap<String, (File, Option<Sum>)>,
    lock: File,
    archive_bytes: u64,
}

fn failed<T>(result: io::Result<T>) -> Result<T> {
    result
        .map_err(|error| cofferdam_policy::printable(error.to_string().as_bytes(), 300))
        .step("write the snapshot")
        .map_err(crate::name_full_disk)
}

impl Draft {
    /// `archive_bytes` bounds an archive, which may be far larger than the tree that it is of.
    pub fn new(parent: &Path, archive_bytes: u64) -> Result<Self> {
        let path = parent.join(format!(".{}", random_hex(6)?));
        let lock = failed(fs::create_dir_all(&path).and_then(|()| File::open(&path)))?;
        failed(lock.lock_shared())?;
        Ok(Self { path, parts: BTreeMap::new(), lock, archive_bytes })
    }

    /// An empty part. Whoever is given it must be gone before the draft is sealed.
    pub fn add(&mut self, name: &str) -> Result<File> {
        let file = failed(
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path.join(name)),
        )?;
        self.parts.insert(name.into(), (failed(file.try_clone())?, None));
        Ok(file)
    }

    pub fn copy(&mut self, name: &str, from: &File) -> Result<()> {
        let file = self.add(name)?;
        let sum = failed(scan(from, Some(&file)))?;
        self.parts.insert(name.into(), (file, Some(sum)));
        Ok(())
    }

    pub fn add_archive(&mut self, archive: impl Read) -> Result<()> {
        let mut file = self.add(FILES)?;
        failed(io::copy(&mut archive.take(self.archive_bytes), &mut file).and_then(|_| file.rewind()))?;
        failed(cofferdam_archive::hear_outcome(io::BufReader::new(file)))
    }

    /// `engine` is what can run the memory, if there is any.
    pub fn seal(&mut self, engine: Option<String>, is_durable: bool) -> Result<()> {
        let sync = |file: &File| if is_durable { file.sync_all() } else { Ok(()) };
        let mut manifest =
            Manifest { version: VERSION, created: SystemTime::now(), engine, parts: BTreeMap::new() };
        for (name, (file, sum)) in std::mem::take(&mut self.parts) {
            manifest
                .parts
                .insert(name, failed(sync(&file).and_then(|()| sum.map_or_else(|| scan(&file, None), Ok)))?);
        }
        let mut file = self.add(MANIFEST)?;
        failed(file.write_all(&serde_json::to_vec(&manifest).step("describe the snapshot")?))?;
        failed(sync(&file).and_then(|()| sync(&self.lock)))
    }

    pub fn publish(self, name: &str) -> Result<()> {
        let place = self.path.with_file_name(name);
        failed(
            rustix::fs::renameat_with(CWD, &self.path, CWD, &place, RenameFlags::NOREPLACE)
                .map_err(Into::into),
        )?;
        failed(place.ancestors().skip(1).take(2).try_for_each(|above| File::open(above)?.sync_all()))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = remove_tree(&self.path);
    }
}
