//! Reads a tar stream. The `tar` crate only decodes single headers here: its own reader holds an extended
//! header of any size in memory.

use std::io;
use std::io::{BufRead, Read};

use rustix::fs::Timespec;
use tar::{EntryType, Header};

use crate::{invalid, shown};

/// The PAX key of a file's capabilities.
pub(crate) const CAPABILITY: &str = "SCHILY.xattr.security.capability";
const NOBODY: u32 = 65_534;
const BLOCK: u64 = 512;
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// From this size on, a POSIX header cannot hold it.
const LARGE: u64 = 8 << 30;

pub(crate) enum Kind {
    File,
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A device or FIFO.
    Special,
}

pub(crate) struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub modified: Timespec,
    pub uid: u32,
    pub gid: u32,
    pub capability: Vec<u8>,
}

/// What extended headers say about the next entry.
#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    modified: Option<Timespec>,
    uid: Option<u64>,
    gid: Option<u64>,
    capability: Vec<u8>,
}

/// Hands over each entry with its content. Returns whether the archive had its end marker.
pub(crate) fn read(
    stream: &mut impl BufRead,
    mut add: impl FnMut(&Entry, &mut dyn Read) -> io::Result<()>,
) -> io::Result<bool> {
    let mut overrides = Overrides::default();
    while !stream.fill_buf()?.is_empty() {
        let Some(header) = next_header(stream)? else { return Ok(true) };
        let size = header.entry_size()?;
        match header.entry_type() {
            EntryType::XHeader => overrides.read_pax(&extension(stream, size)?)?,
            EntryType::GNULongName => overrides.path = Some(until_nul(extension(stream, size)?)),
            EntryType::GNULongLink => overrides.target = Some(until_nul(extension(stream, size)?)),
            EntryType::XGlobalHeader => drop(extension(stream, size)?),
            _ => {
                let (entry, size) = std::mem::take(&mut overrides).apply(&header)?;
                let mut content = stream.by_ref().take(size);
                add(&entry, &mut content)
                    .map_err(|error| invalid(format!("{error}, at {}", shown(&entry.path))))?;
                skip_rest(content, size)?;
            }
        }
    }
    Ok(false)
}

fn next_header(stream: &mut impl Read) -> io::Result<Option<Header>> {
    let mut header = Header::new_old();
    let not_tar = || invalid("it is not a tar archive, or is damaged");
    stream.read_exact(header.as_mut_bytes()).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => not_tar(),
        _ => error,
    })?;
    if header.as_bytes().iter().all(|byte| *byte == 0) {
        return Ok(None);
    }
    // The checksum's own field counts as spaces.
    let summand =
        |(index, byte): (usize, &u8)| u32::from(if (148..156).contains(&index) { b' ' } else { *byte });
    let sum = header.as_bytes().iter().enumerate().map(summand).sum();
    if header.cksum().ok() == Some(sum) { Ok(Some(header)) } else { Err(not_tar()) }
}

fn extension(stream: &mut impl Read, size: u64) -> io::Result<Vec<u8>> {
    if size > MAX_EXTENSION_BYTES {
        return Err(invalid(format!("an extended header is over {MAX_EXTENSION_BYTES} bytes")));
    }
    let (mut bytes, mut content) = (Vec::new(), stream.take(size));
    content.read_to_end(&mut bytes)?;
    skip_rest(content, size)?;
    Ok(bytes)
}

/// Skips what is left of an entry's content, and its padding, which some writers omit after the last entry.
fn skip_rest(mut content: io::Take<impl Read>, size: u64) -> io::Result<()> {
    io::copy(&mut content, &mut io::sink())?;
    if content.limit() > 0 {
        return Err(invalid("the archive is cut short"));
    }
    content.set_limit(size.wrapping_neg() % BLOCK);
    io::copy(&mut content, &mut io::sink()).map(drop)
}

fn until_nul(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
    bytes
}

impl Overrides {
    fn read_pax(&mut self, mut records: &[u8]) -> io::Result<()> {
        let malformed = || invalid("a PAX header is malformed");
        while !records.is_empty() {
            let (key, value, rest) = split_record(records).ok_or_else(malformed)?;
            match key {
                _ if value.is_empty() => {}
                b"path" => self.path = Some(value.into()),
                b"linkpath" => self.target = Some(value.into()),
                b"size" => self.size = Some(number(value).ok_or_else(malformed)?),
                b"mtime" => self.modified = Some(time(value).ok_or_else(malformed)?),
                b"uid" => self.uid = Some(number(value).ok_or_else(malformed)?),
                b"gid" => self.gid = Some(number(value).ok_or_else(malformed)?),
                // No version of the kernel's structure is longer.
                _ if key == CAPABILITY.as_bytes() && value.len() <= 24 => self.capability = value.into(),
                _ if key.starts_with(b"GNU.sparse.") => return Err(sparse()),
                _ => {}
            }
            records = rest;
        }
        Ok(())
    }

    /// The entry, and the size of its content.
    fn apply(self, header: &Header) -> io::Result<(Entry, u64)> {
        let path = self.path.unwrap_or_else(|| header.path_bytes().into());
        let target = self.target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        if path.len().max(target.len()) > MAX_PATH_BYTES {
            return Err(invalid(format!("a path is over {MAX_PATH_BYTES} bytes")));
        }
        // Readers disagree on which size to believe, so such an archive shows a scanner other files than these.
        let size = match (header.entry_size()?, self.size) {
            (0, Some(extended @ LARGE..)) => extended,
            (plain, Some(extended)) if plain != extended => {
                return Err(invalid(format!("the PAX and header sizes differ, at {}", shown(&path))));
            }
            (plain, _) => plain,
        };
        let kind = match header.entry_type() {
            EntryType::Regular if size == 0 && path.ends_with(b"/") => Kind::Directory,
            EntryType::Regular | EntryType::Continuous => Kind::File,
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(target),
            EntryType::Link => Kind::HardLink(target),
            EntryType::Char | EntryType::Block | EntryType::Fifo => Kind::Special,
            EntryType::GNUSparse => return Err(sparse()),
            _ => return Err(invalid(format!("an entry is of an unknown type, at {}", shown(&path)))),
        };
        let size = if matches!(kind, Kind::File) { size } else { 0 };
        let plain_time = || Timespec { tv_sec: header.mtime().unwrap_or(0).cast_signed(), tv_nsec: 0 };
        // Some writers leave these blank.
        let id = |id: Option<u64>| {
            u32::try_from(id.unwrap_or(0)).ok().filter(|id| *id != u32::MAX).unwrap_or(NOBODY)
        };
        let (uid, gid) = (id(self.uid.or(header.uid().ok())), id(self.gid.or(header.gid().ok())));
        let (mode, modified) = (header.mode()?, self.modified.unwrap_or_else(plain_time));
        Ok((Entry { path, kind, mode, modified, uid, gid, capability: self.capability }, size))
    }
}

fn sparse() -> io::Error {
    invalid("it holds a sparse file; make the archive without --sparse")
}

/// Splits `LENGTH KEY=VALUE\n` from the records after it. A value may hold any byte.
fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = records.split_at_checked(number(&records[..space])?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn time(text: &[u8]) -> Option<Timespec> {
    let mut parts = text.splitn(2, |byte| *byte == b'.');
    let tv_sec = number(parts.next()?)?;
    let fraction: Vec<u8> = parts.flatten().chain(b"000000000").take(9).copied().collect();
    Some(Timespec { tv_sec, tv_nsec: number::<u32>(&fraction)?.into() })
}
