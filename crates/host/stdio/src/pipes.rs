//! The caller's pipes that a command line names, as a shell writes for `<(...)` and `>(...)`.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;

use cofferdam_wire::init::{MAX_PIPES, Pipe};
use rustix::fs::{FileType, OFlags};

/// Each pipe as the command is to have it, and the caller's end.
#[derive(Default)]
pub struct NamedPipes(pub(crate) Vec<(Pipe, OwnedFd)>);

/// The number at the end of a word such as `/dev/fd/63` or `--file=/proc/self/fd/11`. A script's text names none.
fn descriptor_in(word: &OsString) -> Option<i32> {
    let (path, number) =
        word.to_str().filter(|word| !word.contains(char::is_whitespace))?.rsplit_once('/')?;
    number
        .parse()
        .ok()
        .filter(|number| *number > 2 && (path.ends_with("/dev/fd") || path.ends_with("/proc/self/fd")))
}

impl NamedPipes {
    pub fn find(words: &[OsString]) -> io::Result<Self> {
        let numbers: std::collections::BTreeSet<_> = words.iter().filter_map(descriptor_in).collect();
        let open = |descriptor| {
            let fd = cofferdam_sys::process::copy_inherited(descriptor)?;
            let is_input = rustix::fs::fcntl_getfl(&fd).ok()? & OFlags::ACCMODE != OFlags::WRONLY;
            (super::file_type(std::os::fd::AsFd::as_fd(&fd)) == FileType::Fifo)
                .then_some((Pipe { descriptor, is_input }, fd))
        };
        let pipes: Vec<_> = numbers.into_iter().filter_map(open).collect();
        if pipes.len() > MAX_PIPES {
            return Err(io::Error::other(format!(
                "there are more than {MAX_PIPES}; write some to files first"
            )));
        }
        Ok(Self(pipes))
    }

    pub fn plan(&self) -> Vec<Pipe> {
        self.0.iter().map(|(pipe, _)| *pipe).collect()
    }
}
