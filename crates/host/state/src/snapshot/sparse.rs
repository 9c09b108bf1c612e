//! Copies and checksums files that are mostly holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const BLOCK: usize = 4096;
const CHUNK: usize = 256 * BLOCK;

/// The checksum is CRC-32 over each 4 KiB block that is not all zeros, after its offset as 8 little-endian bytes.
/// So it does not depend on where the holes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sum {
    pub bytes: u64,
    pub crc32: u32,
}

/// Sums a file, and copies it into `copy`, which is empty.
pub fn scan(file: &File, copy: Option<&File>) -> io::Result<Sum> {
    let bytes = file.metadata()?.len();
    let copy = copy.filter(|copy| rustix::fs::ioctl_ficlone(copy, file).is_err());
    copy.map(|copy| copy.set_len(bytes)).transpose()?;
    let (mut hasher, mut buffer, mut offset, mut end) = (crc32fast::Hasher::new(), vec![0; CHUNK], 0, 0);
    while offset < bytes {
        if offset >= end {
            let start = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            offset = start - start % BLOCK as u64;
            end = rustix::fs::seek(file, SeekFrom::Hole(start))?.next_multiple_of(BLOCK as u64).min(bytes);
        }
        let chunk = &mut buffer[..usize::try_from(end.saturating_sub(offset)).unwrap_or(CHUNK).min(CHUNK)];
        if chunk.is_empty() {
            break;
        }
        file.read_exact_at(chunk, offset)?;
        let blocks: Vec<_> =
            chunk.chunks(BLOCK).map(|block| (block, *block == [0; BLOCK][..block.len()])).collect();
        let mut at = 0;
        for run in blocks.chunk_by(|one, next| one.1 == next.1) {
            let length: usize = run.iter().map(|(block, _)| block.len()).sum();
            if !run[0].1 {
                for (index, (block, _)) in run.iter().enumerate() {
                    hasher.update(&(offset + (at + index * BLOCK) as u64).to_le_bytes());
                    hasher.update(block);
                }
                copy.map(|copy| copy.write_all_at(&chunk[at..at + length], offset + at as u64))
                    .transpose()?;
            }
            at += length;
        }
        offset += at as u64;
    }
    Ok(Sum { bytes, crc32: hasher.finalize() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sum_sees_content_and_not_holes() {
        let [dense, copy] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        dense.write_all_at(&vec![0; 3 * CHUNK + 5], 0).unwrap();
        dense.write_all_at(b"across", CHUNK as u64 - 3).unwrap();
        dense.write_all_at(b"end", 3 * CHUNK as u64 + 1).unwrap();
        let sum = scan(&dense, Some(&copy)).unwrap();
        assert_eq!(scan(&copy, None).unwrap(), sum);
        copy.write_all_at(b"x", 2 * CHUNK as u64).unwrap();
        assert_ne!(scan(&copy, None).unwrap(), sum);
    }
}
