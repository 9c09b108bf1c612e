//! Paths as a person reads them.

/// A path as it may be shown on a terminal, and pasted into a shell.
pub fn quoted(path: &std::path::Path) -> String {
    let text = cofferdam_policy::printable(path.as_os_str().as_encoded_bytes(), 300);
    shlex::try_quote(&text).map_or_else(|_| text.clone(), Into::into)
}
