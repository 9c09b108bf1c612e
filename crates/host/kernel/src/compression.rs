//! Bounded reading of files and compressed streams.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::{fs, io};

use liblzma::stream::{CONCATENATED, Stream};

pub const MIB: u64 = 1 << 20;
const XZ_MEMORY_LIMIT: u64 = 256 * MIB;
const LZ4_BLOCK_SIZE: usize = 8 << 20;

pub const GZIP: &[u8] = b"\x1f\x8b";
const XZ: &[u8] = b"\xfd7zXZ\0";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// The legacy framing, which is the one that Linux uses.
const LZ4: &[u8] = b"\x02\x21\x4c\x18";

/// Reads `bytes`, decompressing them if they start as gzip, xz, zstd or lz4 does.
pub fn reader(bytes: &[u8]) -> io::Result<Box<dyn Read + '_>> {
    Ok(if bytes.starts_with(GZIP) {
        Box::new(flate2::bufread::MultiGzDecoder::new(bytes))
    } else if bytes.starts_with(XZ) {
        let stream = Stream::new_stream_decoder(XZ_MEMORY_LIMIT, CONCATENATED)?;
        Box::new(liblzma::bufread::XzDecoder::new_stream(bytes, stream))
    } else if bytes.starts_with(ZSTD) {
        Box::new(zstd::Decoder::with_buffer(bytes)?)
    } else if let Some(blocks) = bytes.strip_prefix(LZ4) {
        Box::new(Lz4 { blocks, current: io::Cursor::default() })
    } else {
        Box::new(bytes)
    })
}

pub fn decompress(bytes: &[u8], limit: u64) -> io::Result<Vec<u8>> {
    read_all(reader(bytes)?, limit)
}

pub fn read_all(input: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    cofferdam_wire::read_within(input, limit)?.ok_or_else(|| over(limit))
}

pub fn read_file(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a pipe could wait for ever.
    match fs::metadata(path)? {
        found if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        found if found.len() > limit => Err(over(limit)),
        _ => read_all(File::open(path)?, limit),
    }
}

pub fn over(limit: u64) -> io::Error {
    io::Error::other(format!("it is over the limit of {}MiB", limit / MIB))
}

struct Lz4<'a> {
    blocks: &'a [u8],
    current: io::Cursor<Vec<u8>>,
}

impl Read for Lz4<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 && !self.blocks.is_empty() {
            let (block, rest) = self
                .blocks
                .split_first_chunk()
                .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize))
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            let bytes = lz4_flex::block::decompress(block, LZ4_BLOCK_SIZE).map_err(io::Error::other)?;
            (self.blocks, self.current) = (rest, io::Cursor::new(bytes));
        }
        self.current.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn in_every_format(plain: &[u8]) -> [Vec<u8>; 4] {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(plain).unwrap();
        let block = lz4_flex::block::compress(plain);
        [
            gzip.finish().unwrap(),
            liblzma::encode_all(plain, 0).unwrap(),
            zstd::encode_all(plain, 1).unwrap(),
            [LZ4, &u32::try_from(block.len()).unwrap().to_le_bytes(), &block].concat(),
        ]
    }

    #[test]
    fn every_format_is_read_whole_or_refused() {
        let plain = b"kernel".repeat(1000);
        for packed in in_every_format(&plain) {
            assert_eq!(decompress(&packed, 6000).unwrap(), plain);
            assert!(decompress(&packed, 5999).unwrap_err().to_string().contains("over the limit"));
            assert!((6..packed.len()).all(|length| decompress(&packed[..length], MIB).is_err()));
        }
    }
}
