//! A log's files. The first is `NAME.jsonl` and the next `NAME_0001.jsonl`; the chain runs on through them all.

use std::fs::File;
use std::io;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;

pub(super) const SUFFIX: &str = ".jsonl";
const SEGMENT_BYTES: u64 = 16 << 20;

fn segment_path(first: &Path, number: u32) -> PathBuf {
    let name = first.file_name().unwrap_or_default().to_string_lossy();
    first.with_file_name(format!("{}_{number:04}{SUFFIX}", name.trim_end_matches(SUFFIX)))
}

/// The name of the log that a file in the store is a segment of, if it is one.
pub(super) fn log_of(file: &str) -> Option<&str> {
    let name =
        file.strip_suffix(SUFFIX).filter(|name| name.starts_with(|first: char| first.is_ascii_digit()))?;
    name.split('_').next()
}

#[derive(serde::Deserialize)]
struct Numbered {
    seq: usize,
}

/// Reads all the segments of a log as one stream.
pub struct Reader {
    first: PathBuf,
    number: u32,
    file: File,
}

impl Reader {
    pub fn open(first: &Path) -> io::Result<Self> {
        Ok(Self { file: File::open(first)?, first: first.into(), number: 0 })
    }

    /// Passes over the segments that end before the record `seq`, and returns the number of the next record.
    pub fn skip_towards(&mut self, seq: usize) -> usize {
        let mut reached = 0;
        while let Ok(next) = File::open(segment_path(&self.first, self.number + 1)) {
            let first = serde_json::Deserializer::from_reader(io::BufReader::new(&next))
                .into_iter::<Numbered>()
                .next();
            match first {
                Some(Ok(first)) if first.seq <= seq && (&next).rewind().is_ok() => reached = first.seq,
                _ => break,
            }
            (self.file, self.number) = (next, self.number + 1);
        }
        reached
    }

    /// Passes over all that has been written so far.
    pub fn skip_to_end(&mut self) -> io::Result<()> {
        self.skip_towards(usize::MAX);
        self.file.seek(io::SeekFrom::End(0)).map(drop)
    }

    /// Another reader of the same log, at its start.
    pub fn reopen(&self) -> io::Result<Self> {
        Self::open(&self.first)
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.file.read(into)?;
            if count > 0 || into.is_empty() {
                return Ok(count);
            }
            let next = match File::open(segment_path(&self.first, self.number + 1)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
                next => next?,
            };
            // The writer may have added a last record just before it began the next segment.
            match self.file.read(into)? {
                0 => (self.file, self.number) = (next, self.number + 1),
                count => return Ok(count),
            }
        }
    }
}

/// One file of a log. Dropping it gives back the room that was set aside.
struct Segment {
    file: File,
    bytes: u64,
    reserved_to: u64,
}

impl Segment {
    fn create(path: &Path) -> io::Result<Self> {
        let flags = OFlags::NOFOLLOW.bits().cast_signed();
        let file = File::options().write(true).create_new(true).mode(0o600).custom_flags(flags).open(path)?;
        Ok(Self { file, bytes: 0, reserved_to: 0 })
    }

    fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.bytes, bytes) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => return Err(errno.into()),
            // On a filesystem that cannot set room aside, the write itself tells.
            _ => self.reserved_to = self.bytes + bytes,
        }
        Ok(())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.reserved_to > self.bytes {
            let _ = self.file.set_len(self.bytes);
        }
    }
}

pub(super) struct Writer {
    pub first: PathBuf,
    number: u32,
    segment: Segment,
    /// A lock on the first segment keeps the log from being pruned.
    _lock: File,
}

impl Writer {
    pub fn create(first: PathBuf) -> io::Result<Self> {
        let segment = Segment::create(&first)?;
        segment.file.lock()?;
        Ok(Self { _lock: segment.file.try_clone()?, first, number: 0, segment })
    }

    /// How much can be written even if the disk is full.
    pub fn reserved(&self) -> u64 {
        self.segment.reserved_to.saturating_sub(self.segment.bytes)
    }

    /// Sets this much room aside on the disk.
    pub fn reserve(&mut self, bytes: u64) -> io::Result<()> {
        if self.reserved() >= bytes { Ok(()) } else { self.segment.reserve(bytes) }
    }

    pub fn write(&mut self, line: &[u8]) -> io::Result<()> {
        if self.segment.bytes >= SEGMENT_BYTES {
            self.roll();
        }
        self.segment.file.write_all(line)?;
        self.segment.bytes += line.len() as u64;
        Ok(())
    }

    /// On a full disk, the present segment goes on, with the room that it has.
    fn roll(&mut self) {
        let path = segment_path(&self.first, self.number + 1);
        let Ok(mut next) = Segment::create(&path) else { return };
        if self.reserved() == 0 || next.reserve(self.reserved()).is_ok() {
            (self.segment, self.number) = (next, self.number + 1);
        } else {
            let _ = std::fs::remove_file(path);
        }
    }
}
