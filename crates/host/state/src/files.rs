//! Naming and replacing the small files of the state.

use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

/// A short name that stands for any text.
pub fn digest(text: &[u8], bytes: usize) -> String {
    cofferdam_wire::hex(&Sha256::digest(text)[..bytes])
}

/// A reader, or a crash, finds the old content or the new.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().ok_or(io::ErrorKind::NotFound)?)?;
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}
