//! A file's content: sent, received and compared, at a cost that its holes do not add to.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, UNIX_EPOCH};

use cofferdam_workspace::tree::link_target;
use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::Errno;

use crate::files::Files;
use crate::protocol::{Chunk, Item, Line, malformed};
use crate::stamp::Stamp;

const CHUNK_BYTES: usize = 64 << 10;
/// Two changes this close together may leave the same change time.
const CLOCK_STEP: Duration = Duration::from_millis(12);

/// A path, ready to be sent.
pub(crate) struct Offer {
    pub stamp: Stamp,
    pub item: Item,
    pub file: Option<File>,
}

impl Offer {
    /// `None` for a special file.
    pub fn open(files: &dyn Files, name: &[u8]) -> io::Result<Option<Self>> {
        let place = files.reach(name, OFlags::PATH)?;
        let mut stamp = Stamp::read(&place, "")?;
        let item = match stamp.kind() {
            FileType::Directory => Item::Directory { mode: stamp.mode },
            FileType::Symlink => Item::Symlink(link_target(place)?.into_encoded_bytes()),
            FileType::RegularFile => {
                let file = files.reach(name, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
                let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().cast_signed();
                let is_fresh = |stamp: Stamp| now().abs_diff(stamp.changed) < CLOCK_STEP.as_nanos();
                if is_fresh(stamp) {
                    cofferdam_sys::wait::readable([None], Some(2 * CLOCK_STEP))?;
                }
                stamp = Stamp::read(&file, "")?;
                stamp.is_doubtful = is_fresh(stamp);
                // A write through a memory map moves the file's times only if that page is clean.
                if stamp.size > 0 && cofferdam_sys::lease::has_writer(file.as_fd()) {
                    let _ = rustix::fs::fsync(&file);
                }
                let item = Item::File { mode: stamp.mode, modified: stamp.modified, size: stamp.size };
                return Ok(stamp.kind().is_file().then(|| Self { stamp, item, file: Some(file.into()) }));
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { stamp, item, file: None }))
    }

    /// A file that only grows meanwhile, as a log does, is sent as far as it went.
    pub fn send_content(&self, line: &mut Line) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        let (size, mut offset, mut is_torn) = (self.stamp.size, 0, false);
        let mut buffer = vec![0; chunk_length(0, size)];
        while let Some(start) = next_data(file, offset).filter(|start| *start < size && !is_torn) {
            let end = if size > 4096 { next_hole(file, start).min(size) } else { size };
            let part = &mut buffer[..chunk_length(start, end.max(start + 1))];
            is_torn = file.read_exact_at(part, start).is_err();
            line.send(&Chunk::Data { offset: start, length: part.len().try_into().unwrap_or(0) })?;
            line.output.write_all(part)?;
            offset = start + part.len() as u64;
        }
        let is_sound = |after: Stamp| after.modified == self.stamp.modified || after.size > size;
        line.send(&Chunk::End { is_torn: is_torn || !Stamp::read(file, "").is_ok_and(is_sound) })
    }
}

fn chunk_length(start: u64, end: u64) -> usize {
    usize::try_from(end - start).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES))
}

fn next_data(file: &File, offset: u64) -> Option<u64> {
    match rustix::fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => None,
        found => Some(found.unwrap_or(offset)),
    }
}

fn next_hole(file: &File, offset: u64) -> u64 {
    rustix::fs::seek(file, SeekFrom::Hole(offset)).unwrap_or(u64::MAX)
}

/// Reads a file's content to its end, even if there is no file to write it to. The outer error is the stream's. The
/// inner result is the file, unless the content was torn. `room` is how much more may come.
pub(crate) fn receive(
    line: &mut Line,
    size: u64,
    mut file: io::Result<File>,
    room: &mut u64,
) -> io::Result<io::Result<Option<File>>> {
    let (mut end, mut buffer) = (0, Vec::new());
    loop {
        match line.receive()? {
            Chunk::Data { offset, length } => {
                let after = offset.checked_add(length.into()).filter(|after| offset >= end && *after <= size);
                end =
                    after.filter(|_| (1..=CHUNK_BYTES).contains(&(length as usize))).ok_or_else(malformed)?;
                *room = room.checked_sub(u64::from(length).max(1024)).ok_or_else(malformed)?;
                buffer.resize(length as usize, 0);
                line.input.read_exact(&mut buffer)?;
                file = file.and_then(|file| file.write_all_at(&buffer, offset).map(|()| file));
            }
            Chunk::End { is_torn: true } => return Ok(Ok(None)),
            Chunk::End { .. } if end == size => return Ok(file.map(Some)),
            Chunk::End { .. } => return Ok(file.and_then(|file| file.set_len(size).map(|()| Some(file)))),
        }
    }
}

/// Calls `differs` with each part of `new` from `offset` on that `old` lacks, until that returns false.
fn compare(
    old: &File,
    new: &File,
    mut offset: u64,
    mut differs: impl FnMut(u64, &[u8]) -> io::Result<bool>,
) -> io::Result<()> {
    let size = new.metadata()?.len();
    let [mut had, mut has] = [(); 2].map(|()| vec![0; chunk_length(0, size)]);
    let next = |offset| [old, new].into_iter().filter_map(|file| next_data(file, offset)).min();
    while let Some(start) = next(offset).filter(|start| *start < size) {
        let length = chunk_length(start, size);
        new.read_exact_at(&mut has[..length], start)?;
        let count = old.read_at(&mut had[..length], start)?;
        if had[..count] != has[..length] {
            let alike = had[..count].iter().zip(&has).take_while(|(had, has)| had == has).count();
            if !differs(start + alike as u64, &has[alike..length])? {
                break;
            }
        }
        offset = start + length as u64;
    }
    Ok(())
}

pub(crate) fn starts_with(whole: &File, start: &File) -> io::Result<bool> {
    let mut is_alike = whole.metadata()?.len() >= start.metadata()?.len();
    let note = |_, _: &[u8]| {
        is_alike = false;
        Ok(false)
    };
    compare(whole, start, 0, note).map(|()| is_alike)
}

pub(crate) fn is_equal(one: &File, other: &File) -> io::Result<bool> {
    Ok(one.metadata()?.len() == other.metadata()?.len() && starts_with(one, other)?)
}

/// Gives `old` the content of `new`, and writes only what differs. The two are known to be alike up to `alike`.
pub(crate) fn overwrite(old: &File, new: &File, alike: u64) -> io::Result<()> {
    let (before, after) = (old.metadata()?, new.metadata()?);
    // Zeros that are written are no hole.
    if alike == 0 && after.blocks() * 512 < after.len() && after.blocks() < before.blocks() {
        old.set_len(0)?;
    }
    compare(old, new, alike, |offset, part| old.write_all_at(part, offset).map(|()| true))?;
    old.set_len(after.len())
}
