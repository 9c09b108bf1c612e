//! What git needs for a binary file: its object id, and its content deflated in base 85. Both are streamed.

use std::io;
use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha1::{Digest, Sha1};

use super::Side;
use crate::text::hex;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the letter for its number of bytes.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

pub fn object_id(side: &Side) -> io::Result<String> {
    if !side.version.is_leaf() {
        return Ok("0".repeat(40));
    }
    let mut hash = Sha1::new_with_prefix(format!("blob {}\0", side.size()));
    side.copy(&mut Each(|bytes: &[u8]| {
        hash.update(bytes);
        Ok(())
    }))?;
    Ok(hex(&hash.finalize()))
}

pub fn write_literal(side: &Side, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "literal {}", side.size())?;
    let mut pending = Vec::new();
    let lines = Each(|bytes: &[u8]| {
        pending.extend_from_slice(bytes);
        let whole = pending.len() - pending.len() % LENGTHS.len();
        write_lines(pending.drain(..whole).as_slice(), out)
    });
    let mut deflater = ZlibEncoder::new(lines, Compression::fast());
    side.copy(&mut deflater)?;
    deflater.finish()?;
    write_lines(&pending, out)?;
    writeln!(out)
}

fn write_lines(bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let mut text = Vec::new();
    for line in bytes.chunks(LENGTHS.len()) {
        text.push(LENGTHS[line.len() - 1]);
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let value = u32::from_be_bytes(padded);
            text.extend((0..5).rev().map(|place| DIGITS[(value / 85u32.pow(place) % 85) as usize]));
        }
        text.push(b'\n');
    }
    out.write_all(&text)
}

/// Hands all that is written to a function.
struct Each<F>(F);

impl<F: FnMut(&[u8]) -> io::Result<()>> Write for Each<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
