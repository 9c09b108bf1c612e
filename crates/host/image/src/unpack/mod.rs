//! The unpacker: its role inside the jail, and its owner's side.

mod archive;
mod cursor;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cofferdam_jail::{Access, Enforce, Entry, Filter, Jail, JailPlan, Kind, Launcher, Limit, Notice};
use cofferdam_wire::{Channel, ChannelError, Message, Result, Step};
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};
pub(crate) use tree::Tree;

use crate::digest::{Digest, Measured};
use crate::walk::open_directory;
use crate::{Progress, invalid, shown};

pub const ROLE: &str = "unpacker";

/// Where the jail sees the directory that it fills.
const SITE: &str = "/tree";
const MEMORY_BYTES: u64 = 1 << 30;
/// How long the unpacker may go without taking input or answering.
const PATIENCE: Duration = Duration::from_mins(10);
const BUFFER_BYTES: usize = 128 << 10;

/// What all of an image's layers may come to, including whatever a later layer removes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// After decompression, headers included.
    pub bytes: u64,
    /// Entries of any kind, and the directories that they imply.
    pub files: u64,
}

impl Limits {
    pub const DEFAULT: Self = Self { bytes: 32 << 30, files: 2_000_000 };
}

#[derive(Serialize, Deserialize)]
enum UnpackRequest {
    Begin(Limits),
    /// Carries the stream from which to read the layer.
    Layer,
    Finish,
}

impl Message for UnpackRequest {
    const MAX_BYTES: usize = 32;
}

/// The unpacker's claims about a layer.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Applied {
    /// Of the decompressed stream.
    pub digest: Digest,
    /// The archive had its end marker.
    pub terminated: bool,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Applied(Applied),
    Finished,
    Failed(String),
}

impl Message for Answer {
    const MAX_BYTES: usize = 16 << 10;
}

/// The role's entry point. Its one descriptor is the channel to its owner.
pub fn main(fds: Vec<OwnedFd>) -> i32 {
    let Ok([socket]) = <[OwnedFd; 1]>::try_from(fds) else { return 1 };
    let owner = Channel::new(socket);
    let last = serve(&owner).map_or_else(|error| Answer::Failed(error.to_string()), |()| Answer::Finished);
    i32::from(owner.send(&last).is_err())
}

fn serve(owner: &Channel<Answer, UnpackRequest>) -> io::Result<()> {
    let out_of_turn = || invalid("an order came out of turn");
    let UnpackRequest::Begin(mut limits) = owner.receive().map_err(io::Error::other)? else {
        return Err(out_of_turn());
    };
    let mut tree = Tree::new(open_directory(CWD, SITE)?, limits.files)?;
    loop {
        let (order, mut fds) = owner.receive_with().map_err(io::Error::other)?;
        match (order, fds.pop()) {
            (UnpackRequest::Layer, Some(stream)) => {
                let applied = apply(&mut tree, File::from(stream), &mut limits.bytes)?;
                owner.send(&Answer::Applied(applied)).map_err(io::Error::other)?;
            }
            (UnpackRequest::Finish, _) => return tree.finish(),
            _ => return Err(out_of_turn()),
        }
    }
}

pub(crate) fn apply(tree: &mut Tree, layer: impl Read, bytes_left: &mut u64) -> io::Result<Applied> {
    let measured = Measured::new(decompress(BufReader::with_capacity(BUFFER_BYTES, layer))?, *bytes_left);
    let mut stream = BufReader::with_capacity(BUFFER_BYTES, measured);
    let terminated = archive::read(&mut stream, |entry, content| tree.add(entry, content))?;
    tree.end_layer()?;
    // The padding counts towards the digest, and the compression's checksum comes after it.
    io::copy(&mut stream, &mut io::sink())?;
    let measured = stream.into_inner();
    *bytes_left -= measured.bytes;
    Ok(Applied { digest: measured.digest(), terminated })
}

fn decompress<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    source.by_ref().take(6).read_to_end(&mut magic)?;
    let whole = io::Cursor::new(magic.clone()).chain(source);
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // The second is a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, b'1', b'A'] => {
            return Err(invalid("it is compressed with xz or bzip2; decompress it first"));
        }
        _ => Box::new(whole),
    })
}

/// A jailed unpacker. Dropping it ends the jail, and waits until that is gone.
pub(crate) struct Unpacker {
    channel: Channel<UnpackRequest, Answer>,
    jail: Jail,
}

impl Unpacker {
    /// Makes the directory `root`, whose path must hold no symbolic link, and a jail that can fill it.
    pub fn start(root: &Path, limits: Limits) -> Result<Self> {
        let step = "start the image unpacker";
        std::fs::create_dir(root).step(step)?;
        let mut plan = JailPlan::closed(ROLE, Filter::Unpacker);
        plan.resources.memory_bytes = Some(Limit { value: MEMORY_BYTES, enforce: Enforce::Rlimit });
        plan.resources.file_bytes = limits.bytes;
        plan.entries =
            vec![Entry::new(SITE, Kind::Host { source: root.into(), access: Access::Write, as_owner: true })];

        let (channel, socket) = Channel::pair().step(step)?;
        let jail = Launcher::new(&plan.resources)?.launch(plan, &[socket.as_fd()])?;
        let channel = channel.with_patience(PATIENCE);
        channel.send(&UnpackRequest::Begin(limits)).step(step)?;
        Ok(Self { channel, jail })
    }

    /// Applies the layer that `write` yields. That runs to its end even if the unpacker gives up, and its error
    /// comes first, so a corrupt download is reported as one.
    pub fn apply(
        &self,
        progress: &dyn Progress,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Applied> {
        let (stream, theirs) = UnixStream::pair()?;
        stream.set_write_timeout(Some(PATIENCE))?;
        // If the unpacker has gone, its answer or its ending says why.
        let _ = self.channel.send_with(&UnpackRequest::Layer, &[theirs.as_fd()]);
        drop(theirs);
        let mut feed = BufWriter::with_capacity(BUFFER_BYTES, Feed { stream: Some(stream), progress });
        write(&mut feed)?;
        let was_taken = feed.into_inner().is_ok_and(|feed| feed.stream.is_some());
        match self.answer()? {
            Answer::Applied(applied) if was_taken => Ok(applied),
            _ => Err(invalid("the unpacker did not read all of it")),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        let _ = self.channel.send(&UnpackRequest::Finish);
        match self.answer()? {
            Answer::Finished => Ok(()),
            _ => Err(invalid("the unpacker answered out of turn")),
        }
    }

    fn answer(&self) -> io::Result<Answer> {
        match self.channel.receive() {
            Ok(Answer::Failed(cause)) => Err(invalid(shown(cause))),
            Ok(answer) => Ok(answer),
            Err(error) => {
                self.jail.stop();
                Err(match (error, self.jail.next_notice()) {
                    (ChannelError::Closed, Ok(Notice::Ended(ending))) => {
                        invalid(format!("the unpacker {ending}"))
                    }
                    (error, _) => io::Error::other(error),
                })
            }
        }
    }
}

/// The way into the jail. Once the unpacker stops reading, it discards what it is given.
struct Feed<'a> {
    stream: Option<UnixStream>,
    progress: &'a dyn Progress,
}

impl Write for Feed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.take_if(|stream| stream.write_all(bytes).is_err());
        self.progress.advance(bytes.len() as u64);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
