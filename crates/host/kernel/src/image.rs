//! The ELF kernel, and the bzImage around it.

use std::io;

use object::LittleEndian;
use object::elf::{ELFMAG, EM_X86_64, ET_EXEC, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::compression;
use crate::compression::{GZIP, MIB};

pub const SIZE_LIMIT: u64 = 512 * MIB;

// Offsets in the header of the x86 boot protocol.
const SETUP_SECTORS: usize = 0x1f1;
const SIGNATURE: usize = 0x202;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

pub struct Image {
    /// What `uname -r` prints in the guest.
    pub version: String,
    pub elf: Vec<u8>,
}

impl Image {
    pub fn parse(file: Vec<u8>) -> io::Result<Self> {
        let elf = if file.starts_with(&ELFMAG) { file } else { unwrap(&file)? };
        check(&elf)?;
        let version = version(&elf).ok_or_else(|| io::Error::other("it has no Linux version in it"))?;
        Ok(Self { version: version.into(), elf })
    }
}

/// Whether the text is fit to be part of a file's or a package's name.
pub fn is_version(text: &str) -> bool {
    text.len() <= 64
        && text.starts_with(|first: char| first.is_ascii_digit())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+_~".contains(&byte))
}

fn damaged() -> io::Error {
    io::Error::other("it is truncated or damaged")
}

fn unwrap(file: &[u8]) -> io::Result<Vec<u8>> {
    if !file.get(SIGNATURE..).is_some_and(|rest| rest.starts_with(b"HdrS")) {
        return Err(io::Error::other("it is not a bzImage, an ELF kernel or a Debian package"));
    }
    let payload = payload(file).ok_or_else(damaged)?;
    // Every payload ends with its uncompressed size, but only in gzip is that part of the stream.
    let (stream, size) = payload.split_last_chunk().ok_or_else(damaged)?;
    let elf = compression::decompress(if payload.starts_with(GZIP) { payload } else { stream }, SIZE_LIMIT)?;
    if !elf.starts_with(&ELFMAG) {
        return Err(io::Error::other("its payload is not a kernel compressed with gzip, xz, lz4 or zstd"));
    }
    if elf.len() == u32::from_le_bytes(*size) as usize { Ok(elf) } else { Err(damaged()) }
}

fn payload(file: &[u8]) -> Option<&[u8]> {
    let number = |offset: usize| Some(u32::from_le_bytes(*file.get(offset..)?.first_chunk()?) as usize);
    let sectors = match *file.get(SETUP_SECTORS)? {
        0 => 4,
        sectors => usize::from(sectors),
    };
    file.get((sectors + 1) * 512..)?.get(number(PAYLOAD_OFFSET)?..)?.get(..number(PAYLOAD_LENGTH)?)
}

fn check(elf: &[u8]) -> io::Result<()> {
    let header = FileHeader64::<LittleEndian>::parse(elf)
        .ok()
        .filter(|header| {
            header.e_machine(LittleEndian) == EM_X86_64 && header.e_type(LittleEndian) == ET_EXEC
        })
        .ok_or_else(|| io::Error::other("it is not an x86-64 kernel"))?;
    let segments = header.program_headers(LittleEndian, elf).map_err(|_| damaged())?;
    let is_whole = !segments.is_empty()
        && segments.iter().all(|segment| segment.data(LittleEndian, elf).is_ok())
        && header.section_headers(LittleEndian, elf).is_ok();
    if is_whole { Ok(()) } else { Err(damaged()) }
}

/// Reads the banner that `/proc/version` shows.
fn version(elf: &[u8]) -> Option<&str> {
    memchr::memmem::find_iter(elf, b"Linux version ").find_map(|start| {
        let banner = elf.get(start..)?.get(..128)?;
        str::from_utf8(banner.split(|byte| *byte == b' ').nth(2)?).ok().filter(|word| is_version(word))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_version_comes_from_the_banner_and_is_no_path() {
        let find = |text: &str| version(format!("{text:300}").as_bytes()).map(String::from);
        assert_eq!(find("Linux version %s (\0Linux version 6.1.0-5+b (a@b)").unwrap(), "6.1.0-5+b");
        assert_eq!(find("Linux version 6/../../x (a@b)"), None);
    }

    proptest! {
        #[test]
        fn any_header_is_refused_without_a_panic(mut file in prop::collection::vec(0..3u8, 0x206..0x1000)) {
            file[SIGNATURE..][..4].copy_from_slice(b"HdrS");
            prop_assert!(Image::parse(file.clone()).is_err());
            file[..20].copy_from_slice(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0");
            prop_assert!(Image::parse(file).is_err());
        }
    }
}
