//! Records in a stream or a file: each is its length, and then that many bytes.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_RECORD_BYTES: usize = 16 << 10;

pub fn write(out: &mut impl Write, record: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(record).map_err(io::Error::other)?;
    let length = u32::try_from(bytes.len()).ok().filter(|_| bytes.len() <= MAX_RECORD_BYTES);
    out.write_all(&length.ok_or(io::ErrorKind::InvalidFilename)?.to_le_bytes())?;
    out.write_all(&bytes)
}

/// `None` if the record is cut short or malformed.
pub fn read<T: DeserializeOwned>(input: &mut impl Read) -> io::Result<Option<T>> {
    let mut read = || {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let mut bytes = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_RECORD_BYTES)];
        input.read_exact(&mut bytes).map(|()| postcard::from_bytes(&bytes).ok())
    };
    match read() {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        read => read,
    }
}
