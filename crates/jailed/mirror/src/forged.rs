//! A guest that has been taken over, and claims whatever it likes. The self-test and the fuzzer put it before a real host.

use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::FileType;

use crate::content;
use crate::files::Name;
use crate::protocol::{Chunk, Extent, FromGuest, How, Item, Line, Outcome, Seen, ToGuest, Urge};
use crate::stamp::Stamp;

/// A change to claim, with a file's content.
pub type Claim = (Name, Item, Vec<u8>);

fn stamp(number: usize, item: &Item) -> Option<Stamp> {
    let (kind, mode) = match item {
        Item::Absent => return None,
        Item::Directory { mode } => (FileType::Directory, *mode),
        Item::Symlink(_) => (FileType::Symlink, 0o777),
        Item::File { mode, .. } => (FileType::RegularFile, *mode),
    };
    Some(Stamp {
        mode: kind.as_raw_mode() | mode & 0o7777,
        identity: (number as u64, 0),
        links: 1,
        ..Stamp::default()
    })
}

/// Starts with an empty disk, takes all that the host sends, and then makes each claim in a round of its own. Returns what it
/// was sent, as far as it got.
pub fn play(socket: OwnedFd, claims: &[Claim]) -> Vec<(Name, Vec<u8>)> {
    let mut received = Vec::new();
    let _ = Line::new(socket).and_then(|mut line| answer(&mut line, claims, &mut received));
    received
}

fn answer(line: &mut Line, claims: &[Claim], received: &mut Vec<(Name, Vec<u8>)>) -> io::Result<()> {
    // Until the first rest, this is nothing.
    let mut current = None::<usize>;
    loop {
        let claim = current.and_then(|number| Some((number, claims.get(number)?)));
        match line.receive()? {
            ToGuest::Doubt(_) | ToGuest::Date(..) => {}
            ToGuest::Look(extent) => {
                if let Some((number, (name, item, _))) = claim.filter(|_| extent == Extent::News) {
                    line.send(&FromGuest::Seen(Seen::At(name.clone(), stamp(number, item))))?;
                }
                let urge = if current == Some(claims.len()) { Urge::Last } else { Urge::Waiting };
                line.send(&FromGuest::Looked { urge, now: 1, newest: 0 })?;
            }
            ToGuest::Get(_) => {
                let offer =
                    claim.and_then(|(number, (_, item, _))| Some((stamp(number, item)?, item.clone())));
                line.send(&FromGuest::Offer(offer, 1))?;
                if let Some((_, (_, Item::File { .. }, content))) = claim {
                    if !content.is_empty() {
                        line.send(&Chunk::Data { offset: 0, length: content.len().try_into().unwrap_or(0) })?;
                        line.output.write_all(content)?;
                    }
                    line.send(&Chunk::End { is_torn: false })?;
                }
            }
            ToGuest::Put(put) => {
                let (How::Replace(item) | How::InPlace(item)) = put.how else {
                    line.send(&FromGuest::Outcome(Outcome::Failed(1), 1))?;
                    continue;
                };
                let mut bytes = Vec::new();
                if let Item::File { size, .. } = item {
                    let file = rustix::fs::memfd_create("received", rustix::fs::MemfdFlags::CLOEXEC);
                    let file = content::receive(
                        line,
                        size,
                        file.map(Into::into).map_err(Into::into),
                        &mut (1 << 30),
                    )??;
                    file.map(|file| io::Read::read_to_end(&mut io::Read::take(file, 1 << 20), &mut bytes))
                        .transpose()?;
                }
                received.push((put.name, bytes));
                line.send(&FromGuest::Outcome(Outcome::Done(stamp(usize::MAX, &item)), 1))?;
            }
            ToGuest::Rest => {
                current = Some(current.map_or(0, |number| number + 1));
                line.send(&FromGuest::Bell(Urge::Waiting))?;
            }
            ToGuest::Leave => return line.send(&FromGuest::Left).and_then(|()| line.output.flush()),
        }
    }
}
