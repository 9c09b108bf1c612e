//! The service's command line.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::error::{Code, Result};

#[derive(Default)]
pub(crate) struct Options {
    /// Where to write a `sudo` script.
    pub sudo: Vec<PathBuf>,
    /// The words that start this program.
    pub launcher: Vec<OsString>,
}

impl Options {
    pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut options = Self::default();
        while let Some(word) = words.next() {
            let word = word.to_string_lossy();
            let mut value =
                || words.next().ok_or_else(|| Code::Invalid.because(format!("{word} needs a value")));
            match &*word {
                "--sudo" => options.sudo.push(value()?.into()),
                "--" => options.launcher.extend(words.by_ref()),
                _ => return Err(Code::Invalid.because(format!("unknown option {word}"))),
            }
        }
        Ok(options)
    }
}
