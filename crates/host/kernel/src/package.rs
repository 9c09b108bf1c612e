//! Kernels and modules in Debian packages.

use std::fs::File;
use std::io;
use std::io::Read;
use std::path::Path;

use object::read::archive::ArchiveFile;
use tempfile::TempDir;

use crate::compression::MIB;
use crate::modules::{BUILT_IN_LIST, ENTRY_LIMIT, LIST_LIMIT, Modules};
use crate::{compression, image, modules};

const UNPACKED_LIMIT: u64 = 2048 * MIB;

pub fn is_package(file: &[u8]) -> bool {
    file.starts_with(b"!<arch>\n")
}

/// What one or more packages hold.
pub struct Contents {
    pub kernel: Option<Vec<u8>>,
    pub modules: Modules,
    /// Holds each module under its checked name. No path from a package reaches the file system.
    directory: TempDir,
}

impl Contents {
    pub fn new() -> io::Result<Self> {
        Ok(Self { kernel: None, modules: Modules::default(), directory: tempfile::tempdir()? })
    }

    pub fn unpack(&mut self, package: &[u8]) -> io::Result<()> {
        let mut stream = compression::reader(data(package)?)?.take(UNPACKED_LIMIT);
        // The decompressor verifies its checksum at the end of the stream, which is past the last entry.
        let result = self.read_entries(&mut stream).and_then(|()| io::copy(&mut stream, &mut io::sink()));
        if stream.limit() == 0 { Err(compression::over(UNPACKED_LIMIT)) } else { result.map(drop) }
    }

    fn read_entries(&mut self, stream: impl Read) -> io::Result<()> {
        for (index, entry) in tar::Archive::new(stream).entries()?.enumerate() {
            let mut entry = entry?;
            if index >= ENTRY_LIMIT {
                return Err(io::Error::other(format!("it has over {ENTRY_LIMIT} files")));
            }
            if !entry.header().entry_type().is_file() {
                continue;
            }
            let path = entry.path()?.into_owned();
            if is_kernel(&path) {
                if self.kernel.replace(compression::read_all(entry, image::SIZE_LIMIT)?).is_some() {
                    return Err(io::Error::other("it holds a second kernel"));
                }
            } else if path.ends_with(BUILT_IN_LIST) {
                self.modules.note_built_in(&compression::read_all(entry, LIST_LIMIT)?);
            } else if let Some(name) = modules::name_of(&path) {
                let copy = self.directory.path().join(&name);
                io::copy(&mut entry, &mut File::create(&copy)?)?;
                self.modules.files.insert(name, copy);
            }
        }
        Ok(())
    }
}

fn is_kernel(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name == "vmlinuz"
        || name.starts_with("vmlinuz-") && path.parent().is_some_and(|parent| parent.ends_with("boot"))
}

fn data(package: &[u8]) -> io::Result<&[u8]> {
    let damaged = |_| io::Error::other("it is truncated or damaged");
    for member in ArchiveFile::parse(package).map_err(damaged)?.members() {
        let member = member.map_err(damaged)?;
        if member.name().starts_with(b"data.tar") {
            return member.data(package).map_err(damaged);
        }
    }
    Err(io::Error::other("it is truncated, or not a Debian package"))
}
