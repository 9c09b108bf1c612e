//! The part of `sudo`'s command line that scripts use.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use crate::error::{Code, Result};

const LONG: [(&str, char); 10] = [
    ("non-interactive", 'n'),
    ("preserve-env", 'E'),
    ("set-home", 'H'),
    ("login", 'i'),
    ("shell", 's'),
    ("user", 'u'),
    ("stdin", 'S'),
    ("prompt", 'p'),
    ("validate", 'v'),
    ("reset-timestamp", 'k'),
];

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Flags {
    pub user: Option<String>,
    pub keep_home: bool,
    pub login: bool,
    pub shell: bool,
    /// Whether the command may be missing, as when only refreshing credentials.
    pub validate: bool,
    pub variables: Vec<(String, String)>,
    pub command: Vec<OsString>,
}

impl Flags {
    pub fn parse(words: impl Iterator<Item = OsString>) -> Result<Self> {
        let (mut flags, mut words, mut set_home) = (Self::default(), words.peekable(), false);
        while let Some(word) = words.next_if(|word| word.as_bytes().starts_with(b"-")) {
            let word = word.to_string_lossy();
            let unsupported =
                || Code::Invalid.because(format_args!("Cofferdam's sudo does not support {word}"));
            let letters = match word.strip_prefix("--") {
                Some("") => break,
                Some(long) => {
                    let (name, value) = long.split_once('=').unwrap_or((long, ""));
                    let letter = LONG.iter().find(|known| known.0 == name).ok_or_else(unsupported)?.1;
                    format!("{letter}{}", if letter == 'E' { "" } else { value })
                }
                None => word[1..].into(),
            };
            let mut letters = letters.chars();
            while let Some(letter) = letters.next() {
                match letter {
                    'n' | 'S' => {}
                    'E' => flags.keep_home = true,
                    'H' => set_home = true,
                    'i' => flags.login = true,
                    's' => flags.shell = true,
                    'v' | 'k' | 'K' => flags.validate = true,
                    'u' | 'p' => {
                        let joined =
                            Some(letters.by_ref().collect::<String>()).filter(|rest| !rest.is_empty());
                        let value = joined.or_else(|| Some(words.next()?.to_string_lossy().into()));
                        let value =
                            value.ok_or_else(|| Code::Invalid.because(format!("{word} needs a value")))?;
                        if letter == 'u' {
                            flags.user = Some(value);
                        }
                    }
                    _ => return Err(unsupported()),
                }
            }
        }
        while let Some(variable) = words.peek().and_then(assignment) {
            flags.variables.push(variable);
            words.next();
        }
        flags.command = words.collect();
        flags.keep_home &= !set_home && !flags.login;
        if flags.command.is_empty() && !(flags.login || flags.shell || flags.validate) {
            return Err(Code::Invalid.because("usage: sudo [-nEHis] [-u USER] [NAME=VALUE]... COMMAND..."));
        }
        Ok(flags)
    }
}

fn assignment(word: &OsString) -> Option<(String, String)> {
    let (name, value) = word.to_str()?.split_once('=')?;
    (!name.is_empty() && !name.contains('/')).then(|| (name.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Flags> {
        Flags::parse(line.split_whitespace().map(OsString::from))
    }

    #[test]
    fn flags_end_at_the_command() {
        let expected = Flags {
            user: Some("bob".into()),
            keep_home: true,
            variables: vec![("A".into(), "b=c".into())],
            command: vec!["ls".into(), "-i".into(), "X=y".into()],
            ..Flags::default()
        };
        for flags in ["-nE -u bob", "-nEubob --", "--preserve-env=A --user=bob", "-E --user bob"] {
            assert_eq!(parse(&format!("{flags} A=b=c ls -i X=y")).unwrap(), expected);
        }
    }

    #[test]
    fn bad_lines_are_refused() {
        assert!(parse("-i").unwrap().login);
        assert!(["", "-u", "-n", "-é ls", "--edit x"].iter().all(|line| parse(line).is_err()));
    }
}
