//! A command's pipes beyond its standard streams.

use std::io;
use std::os::fd::{OwnedFd, RawFd};

use cofferdam_wire::init::Pipe;
use rustix::io::fcntl_dupfd_cloexec;

#[derive(Default)]
pub(crate) struct Pipes {
    inside: Vec<(OwnedFd, RawFd)>,
    pub outside: Vec<OwnedFd>,
    /// They keep the pipes' numbers from whatever else is opened for the command.
    reserved: Vec<OwnedFd>,
}

impl Pipes {
    /// Call it before anything else is opened for the command.
    pub fn open(wanted: &[Pipe]) -> io::Result<Self> {
        let above = wanted.iter().map(|pipe| pipe.descriptor.saturating_add(1)).max().unwrap_or(0);
        let mut pipes = Self::default();
        for Pipe { descriptor, is_input } in wanted {
            let (reader, writer) = io::pipe()?;
            let [reader, writer] = [fcntl_dupfd_cloexec(reader, above)?, fcntl_dupfd_cloexec(writer, above)?];
            let (inner, outer) = if *is_input { (reader, writer) } else { (writer, reader) };
            pipes.reserved.push(fcntl_dupfd_cloexec(&inner, *descriptor)?);
            pipes.inside.push((inner, *descriptor));
            pipes.outside.push(outer);
        }
        Ok(pipes)
    }

    /// Keep what this returns until the process has started.
    pub fn give_to(self, process: &mut std::process::Command) -> Vec<OwnedFd> {
        cofferdam_sys::process::pass_descriptors(process, self.inside);
        self.reserved
    }
}
