//! Copies of a sandbox's files, named by their digests, where it cannot change them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use crate::text::cannot;
use crate::version::Content;

#[derive(Clone)]
pub struct Blobs(pub PathBuf);

impl Blobs {
    pub fn add(&self, from: impl Read) -> io::Result<Content> {
        let incoming = self.0.join("incoming");
        let content = Content::copy(from, &mut File::create(&incoming)?)?;
        // A copy that is there may be on the disk already, which this one is not.
        if self.copy(&content, &mut io::sink()).is_err() {
            fs::rename(incoming, self.0.join(&content.digest))?;
        }
        Ok(content)
    }

    /// Fails in the end if the copy is damaged.
    pub fn copy(&self, content: &Content, to: &mut dyn Write) -> io::Result<()> {
        content.copy_checked(File::open(self.0.join(&content.digest))?, to)
    }

    pub fn sync<'a>(&self, contents: impl Iterator<Item = &'a Content>) -> io::Result<()> {
        let mut paths = contents.map(|content| self.0.join(&content.digest)).chain([self.0.clone()]);
        paths.try_for_each(|path| {
            File::open(&path).and_then(|file| file.sync_all()).map_err(cannot("write", &path))
        })
    }

    /// Removes all others. What stays by mistake goes the next time.
    pub fn retain<'a>(&self, contents: impl Iterator<Item = &'a Content>) {
        let wanted: HashSet<_> = contents.map(|content| OsStr::new(&content.digest)).collect();
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if !wanted.contains(&*entry.file_name()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
