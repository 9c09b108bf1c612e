//! Compares a tree with what it was, in the guest, once the workload is gone.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Operation, Record};

pub struct Writer<W>(W);

/// What can be copied back. Pipes, sockets and devices cannot.
fn look(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        found => Ok(Some(found?).filter(|file| file.is_file() || file.is_dir() || file.is_symlink())),
    }
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self(out)
    }

    /// Writes what turns `old` into `new`, as changes to `path`. `layer` is where an overlay keeps all that
    /// was touched, which spares reading the rest.
    pub fn compare(&mut self, path: &Path, old: &Path, new: &Path, layer: Option<&Path>) -> io::Result<()> {
        self.step(path, Some(old), Some(new), layer)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.record(&Record::End)?;
        self.0.flush()
    }

    fn step(
        &mut self,
        path: &Path,
        old: Option<&Path>,
        new: Option<&Path>,
        layer: Option<&Path>,
    ) -> io::Result<()> {
        let (before, after) = (old.map_or(Ok(None), look)?, new.map_or(Ok(None), look)?);
        let [was_directory, is_directory] =
            [&before, &after].map(|file| file.as_ref().is_some_and(Metadata::is_dir));
        let stamp =
            |file: &Option<Metadata>| file.as_ref().map(|file| (file.ino(), file.ctime(), file.ctime_nsec()));
        if stamp(&before) == stamp(&after) && (!is_directory || layer.is_some_and(|layer| !layer.exists())) {
            return Ok(());
        }
        if was_directory && !is_directory {
            self.children(path, old, None, None)?;
        }
        if before.is_some() && (after.is_none() || was_directory != is_directory) {
            self.change(path, Operation::Remove)?;
        }
        let Some((after, new)) = after.zip(new) else { return Ok(()) };
        let mode = after.mode();
        if is_directory {
            if before.is_none_or(|before| before.mode() != mode) {
                self.change(path, Operation::Directory { mode })?;
            }
            self.children(path, old.filter(|_| was_directory), Some(new), layer)
        } else if after.is_symlink() {
            self.change(path, Operation::Symlink(fs::read_link(new)?.into()))
        } else {
            let modified = (after.mtime(), after.mtime_nsec().try_into().unwrap_or(0));
            self.change(path, Operation::File { mode, modified, size: after.len() })?;
            io::copy(&mut File::open(new)?.take(after.len()), &mut self.0).map(drop)
        }
    }

    fn children(
        &mut self,
        path: &Path,
        old: Option<&Path>,
        new: Option<&Path>,
        layer: Option<&Path>,
    ) -> io::Result<()> {
        let mut names = BTreeSet::new();
        for entry in old
            .into_iter()
            .chain(new)
            .map(fs::read_dir)
            .collect::<io::Result<Vec<_>>>()?
            .into_iter()
            .flatten()
        {
            names.insert(entry?.file_name());
        }
        names.iter().try_for_each(|name| {
            let [old, new, layer] = [old, new, layer].map(|parent| parent.map(|parent| parent.join(name)));
            self.step(&path.join(name), old.as_deref(), new.as_deref(), layer.as_deref())
        })
    }

    fn change(&mut self, path: &Path, operation: Operation) -> io::Result<()> {
        self.record(&Record::Change(path.into(), operation))
    }

    pub(super) fn record(&mut self, record: &Record) -> io::Result<()> {
        let bytes = postcard::to_stdvec(record).map_err(io::Error::other)?;
        self.0.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.0.write_all(&bytes)
    }
}
