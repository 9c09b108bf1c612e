//! Paths as people type them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};
use cofferdam_policy::{InvalidValue, PolicyPath};
use cofferdam_state::caller_home;
use cofferdam_wire::Step;

/// The parser of every argument that is a path on the host.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().try_map(|text| match text.is_empty() {
        true => Err("it is empty".into()),
        false => typed_path(text).map_err(|error| error.to_string()),
    })
}

/// Expands `~`, which a shell leaves alone after `--flag=`, and which a program that starts us has no shell for.
pub fn typed_path(text: OsString) -> Result<PathBuf, InvalidValue> {
    let mut path = PolicyPath(text.into());
    if path.0.starts_with("~") {
        path.anchor(Path::new("/"), caller_home().as_deref())?;
    }
    Ok(path.0)
}

pub fn absolute(path: &Path) -> cofferdam_wire::Result<PathBuf> {
    std::path::absolute(path).step(format_args!("find {}", path.display()))
}
