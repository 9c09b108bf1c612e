//! Writes a directory as a tar stream, so that it reaches the store the way that a layer does.

use std::io;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;

use tar::{EntryType, Header};

use crate::invalid;
use crate::walk::{Found, walk};

pub fn pack(directory: BorrowedFd<'_>, output: &mut dyn Write) -> io::Result<()> {
    walk(directory, |path, stat, found| {
        let (kind, target, file): (_, &[u8], _) = match found {
            Found::Directory => (EntryType::Directory, b"", None),
            Found::File(file) => (EntryType::Regular, b"", Some(file)),
            Found::Symlink(target) => (EntryType::Symlink, target, None),
            Found::HardLink(target) => (EntryType::Link, target, None),
            Found::Special => return Ok(()),
        };
        let time = format!("{}.{:09}", stat.st_mtime, stat.st_mtime_nsec);
        let mut capability = [0; 24];
        let read = |file| rustix::fs::fgetxattr(file, "security.capability", &mut capability[..]).ok();
        let length = file.as_ref().and_then(read).unwrap_or(0);
        let records = [
            record("path", path),
            record("linkpath", target),
            record("mtime", time.as_bytes()),
            record("uid", stat.st_uid.to_string().as_bytes()),
            record("gid", stat.st_gid.to_string().as_bytes()),
            record(crate::archive::CAPABILITY, &capability[..length]),
        ]
        .concat();
        append(output, EntryType::XHeader, 0, records.len() as u64, records.as_slice())?;
        match file {
            Some(file) => append(output, kind, stat.st_mode, stat.st_size.unsigned_abs(), file),
            None => append(output, kind, stat.st_mode, 0, io::empty()),
        }
    })?;
    output.write_all(&[0; 1024])
}

/// A PAX record, whose length counts its own digits.
pub fn record(key: &str, value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + 3;
    let digits = |number: usize| number.to_string().len();
    [format!("{} {key}=", rest + digits(rest + digits(rest))).as_bytes(), value, b"\n"].concat()
}

pub fn append(
    output: &mut dyn Write,
    kind: EntryType,
    mode: u32,
    size: u64,
    content: impl Read,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode & 0o7777);
    header.set_size(size);
    header.set_cksum();
    output.write_all(header.as_bytes())?;
    if io::copy(&mut content.take(size), output)? != size {
        return Err(invalid("it shrank while it was being read"));
    }
    io::copy(&mut io::repeat(0).take(size.wrapping_neg() % 512), output).map(drop)
}
