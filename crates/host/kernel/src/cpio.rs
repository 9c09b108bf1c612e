//! The "newc" cpio format, in which Linux takes an initramfs.

use std::io;
use std::io::Write;

const HEADER_SIZE: usize = 110;
const DIRECTORY: u32 = 0o040_000;
const REGULAR: u32 = 0o100_000;

/// Writes an archive whose entries belong to root and have no date.
///
/// Its length is a multiple of 4, so another archive can follow it.
pub struct Cpio<W: Write> {
    out: W,
    inode: u32,
}

impl<W: Write> Cpio<W> {
    pub fn new(out: W) -> Self {
        Self { out, inode: 0 }
    }

    pub fn directory(&mut self, name: &str) -> io::Result<()> {
        self.entry(name, DIRECTORY | 0o755, 2, &[])
    }

    /// Only the permission bits of `mode` count.
    pub fn file(&mut self, name: &str, mode: u32, content: &[u8]) -> io::Result<()> {
        self.entry(name, REGULAR | mode & 0o7777, 1, content)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.entry("TRAILER!!!", 0, 1, &[])?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn entry(&mut self, name: &str, mode: u32, links: u32, content: &[u8]) -> io::Result<()> {
        if name.is_empty() || name.contains('\0') {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a name is empty or holds a NUL"));
        }
        let field = |size: usize| u32::try_from(size).map_err(|_| io::ErrorKind::FileTooLarge);
        let (size, name_size) = (field(content.len())?, field(name.len() + 1)?);
        self.inode += 1;
        // The zeros are the owner, the group, the date, four device numbers and the checksum.
        let fields = [self.inode, mode, 0, 0, links, 0, size, 0, 0, 0, 0, name_size, 0];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        self.out.write_all(format!("070701{header}{name}\0").as_bytes())?;
        self.pad(HEADER_SIZE + name.len() + 1)?;
        self.out.write_all(content)?;
        self.pad(content.len())
    }

    fn pad(&mut self, written: usize) -> io::Result<()> {
        self.out.write_all(&[0; 3][..written.next_multiple_of(4) - written])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_contents_of_any_length_stay_aligned() {
        for (name, content) in (1..=4).flat_map(|name| (0..4).map(move |content| (name, content))) {
            let mut archive = Cpio::new(Vec::new());
            archive.file(&"n".repeat(name), 0o644, &b"xxx"[..content]).unwrap();
            let bytes = archive.finish().unwrap();
            assert_eq!(&bytes[..22], b"07070100000001000081a4");
            assert_eq!(bytes.len() % 4, 0);
            assert!(bytes.iter().position(|byte| *byte == b'x').is_none_or(|start| start % 4 == 0));
        }
    }

    #[test]
    fn a_name_that_the_format_cannot_hold_is_refused() {
        assert!(Cpio::new(Vec::new()).directory("a\0b").is_err());
        assert!(Cpio::new(Vec::new()).directory("").is_err());
    }
}
