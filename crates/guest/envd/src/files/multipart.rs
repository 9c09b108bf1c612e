//! Reading `multipart/form-data` in constant memory.

use std::io;
use std::io::{ErrorKind, Read};

use bytes::{Buf, BytesMut};
use memchr::memmem;

use crate::fields;

const CHUNK: usize = 64 << 10;
const LARGEST_HEAD: usize = 32 << 10;

/// Reads as the content of the current part.
pub(super) struct Parts<R> {
    source: R,
    buffer: BytesMut,
    delimiter: Vec<u8>,
    /// How many bytes at the front of `buffer` are known to be content.
    content: usize,
}

impl<R: Read> Parts<R> {
    pub fn new(source: R, boundary: &str) -> Self {
        // The first delimiter has no line break before it.
        Self { source, buffer: "\r\n".into(), delimiter: format!("\r\n--{boundary}").into(), content: 0 }
    }

    /// Moves to the next part, and returns its `Content-Disposition`.
    pub fn advance(&mut self) -> io::Result<Option<String>> {
        io::copy(self, &mut io::sink())?;
        self.buffer.advance(self.delimiter.len());
        loop {
            if self.buffer.starts_with(b"--") {
                return Ok(None);
            }
            if let Some(length) = memmem::find(&self.buffer, b"\r\n\r\n") {
                return Ok(Some(fields::disposition(&self.buffer.split_to(length + 4))));
            }
            if self.buffer.len() > LARGEST_HEAD {
                return Err(io::Error::new(ErrorKind::InvalidData, "a part's headers are too long"));
            }
            self.fill()?;
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut chunk = [0; CHUNK];
        let count = self.source.read(&mut chunk)?;
        if count == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the form has no closing boundary"));
        }
        self.buffer.extend_from_slice(&chunk[..count]);
        Ok(())
    }
}

impl<R: Read> Read for Parts<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.content == 0 {
            match memmem::find(&self.buffer, &self.delimiter) {
                Some(0) => return Ok(0),
                Some(length) => self.content = length,
                None if self.buffer.len() > self.delimiter.len() => {
                    self.content = self.buffer.len() - self.delimiter.len();
                }
                None => self.fill()?,
            }
        }
        let count = self.content.min(into.len());
        self.buffer.copy_to_slice(&mut into[..count]);
        self.content -= count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: &[u8] = b"--B\r\nContent-Disposition: form-data; name=file; filename=\"a;\\\"/b\"\r\n\r\n\
        one\r\n--A\r\n--B\r\n\r\n\r\n--B--\r\n";

    fn parse(source: impl Read) -> io::Result<Vec<(Option<String>, String)>> {
        let (mut parts, mut found) = (Parts::new(source, "B"), Vec::new());
        while let Some(disposition) = parts.advance()? {
            found.push((fields::parameter(&disposition, "filename"), io::read_to_string(&mut parts)?));
        }
        Ok(found)
    }

    #[test]
    fn parts_survive_any_split() {
        let expected = [(Some("a;\"/b".into()), "one\r\n--A".into()), (None, String::new())];
        for cut in 0..FORM.len() {
            assert_eq!(parse(Read::chain(&FORM[..cut], &FORM[cut..])).unwrap(), expected);
        }
    }

    #[test]
    fn a_truncated_form_is_refused() {
        assert!((0..FORM.len() - 2).all(|cut| parse(&FORM[..cut]).is_err()));
    }
}
