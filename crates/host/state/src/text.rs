//! Names for things that are stored, and paths as a person reads them.

use cofferdam_wire::{Result, Step};

/// A path as it may be shown on a terminal, and pasted into a shell.
pub fn quoted(path: &std::path::Path) -> String {
    let text = cofferdam_policy::printable(path.as_os_str().as_encoded_bytes(), 300);
    shlex::try_quote(&text).map_or_else(|_| text.clone(), Into::into)
}

/// Twice as many digits as `bytes`, which is at most 16.
pub fn random_hex(bytes: usize) -> Result<String> {
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random[..bytes], rustix::rand::GetRandomFlags::empty())
        .step("get random bytes")?;
    Ok(format!("{:01$x}", u128::from_le_bytes(random), 2 * bytes))
}
