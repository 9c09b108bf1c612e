//! Two small jobs that most crates have.

use std::io;
use std::io::Read;

pub fn hex(bytes: &[u8]) -> String {
    let digit = |value: u8| char::from(b"0123456789abcdef"[usize::from(value)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}

/// Reads to the end, or gives `None` if there is more than `limit` bytes.
pub fn read_within(source: impl Read, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    Ok((source.take(limit + 1).read_to_end(&mut bytes)? as u64 <= limit).then_some(bytes))
}

/// Random hexadecimal digits: twice as many as `bytes`, which is at most 16.
pub fn random_hex(bytes: usize) -> crate::Result<String> {
    use crate::Step;
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random[..bytes], rustix::rand::GetRandomFlags::empty())
        .step("get random bytes")?;
    Ok(format!("{:01$x}", u128::from_le_bytes(random), 2 * bytes))
}
