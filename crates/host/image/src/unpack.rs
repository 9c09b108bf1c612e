//! Starts a jailed unpacker, and feeds it layers.

use std::io;
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use cofferdam_jail::{Access, Enforce, Entry, Filter, Jail, JailPlan, Kind, Launcher, Limit, Notice};
use cofferdam_unpacker::{Answer, Applied, BUFFER_BYTES, Limits, ROLE, SITE, UnpackRequest};
use cofferdam_wire::{Channel, ChannelError, Owner, Result, Step};

use crate::{Progress, invalid, shown};

const MEMORY_BYTES: u64 = 1 << 30;
const MAX_OWNERS_BYTES: usize = 512 << 20;
/// How long the unpacker may go without taking input or answering.
const PATIENCE: Duration = Duration::from_mins(10);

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

    /// Returns what the layers say of the files that are not simply root's.
    pub fn finish(self) -> io::Result<Vec<Owner>> {
        let _ = self.channel.send(&UnpackRequest::Finish);
        let (mut owners, mut bytes) = (Vec::new(), 0);
        loop {
            match self.answer()? {
                Answer::Owner(_) if bytes > MAX_OWNERS_BYTES => {
                    return Err(invalid("too many of its files have owners"));
                }
                Answer::Owner(owner) => {
                    bytes += size_of::<Owner>() + owner.path.len() + owner.capability.len();
                    owners.push(owner);
                }
                Answer::Finished => return Ok(owners),
                _ => return Err(invalid("the unpacker answered out of turn")),
            }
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
