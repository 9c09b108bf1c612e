//! The unpacker: it decompresses and parses an image's layers, in a jail that holds only the directory to fill.

mod archive;
mod cursor;
pub mod digest;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod pack;
#[cfg(test)]
mod tests;
mod tree;
pub mod walk;

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;

use cofferdam_wire::{Channel, Message};
use rustix::fs::CWD;
use serde::{Deserialize, Serialize};
use tree::Tree;

use crate::digest::{Digest, Measured};
use crate::walk::open_directory;

pub const ROLE: &str = "unpacker";
/// Where the jail sees the directory that it fills.
pub const SITE: &str = "/tree";
pub const BUFFER_BYTES: usize = 128 << 10;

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
pub enum UnpackRequest {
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
pub struct Applied {
    /// Of the decompressed stream.
    pub digest: Digest,
    /// The archive had its end marker.
    pub terminated: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Applied(Applied),
    /// Any number of these come before `Finished`.
    Owner(cofferdam_wire::Owner),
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
            (UnpackRequest::Finish, _) => {
                return tree.finish(|file| owner.send(&Answer::Owner(file)).map_err(io::Error::other));
            }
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

/// Untrusted bytes as one short line that cannot drive a terminal.
pub fn shown(bytes: impl AsRef<[u8]>) -> String {
    cofferdam_policy::printable(bytes.as_ref(), 400)
}

pub fn invalid(problem: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, problem.into())
}
