//! The `channel` fuzz target.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use cofferdam_wire::init::{Event, Request};
use cofferdam_wire::{Channel, ChannelError, Message};

use crate::{FromGuest, Mux, ToGuest};

/// A socket holds this much, so no write blocks.
const MAX_INPUT_BYTES: usize = 64 << 10;
/// Whether the host sends and receives on each stream, by number.
const STREAMS: [(bool, bool); 3] = [(false, true), (true, true), (true, false)];

/// The first byte is the size of the pieces in which the rest arrives on a link. With 0, it arrives on a channel.
pub fn channel(input: &[u8]) {
    match &input[..input.len().min(MAX_INPUT_BYTES)] {
        [] => {}
        [0, bytes @ ..] => events(bytes),
        [piece, bytes @ ..] => frames(bytes, usize::from(*piece).max(bytes.len() / 32)),
    }
}

/// Whatever the supervisor accepts from an init is the same after another hop.
fn events(bytes: &[u8]) {
    let (host, init) = Channel::<Request, Event>::pair().unwrap();
    let mut init = UnixStream::from(init);
    init.write_all(bytes).unwrap();
    init.shutdown(Shutdown::Write).unwrap();
    while let Ok(event) = host.receive() {
        pass_on(&event);
    }
}

fn pass_on(event: &Event) {
    let (shim, supervisor) = Channel::<Event, Request>::pair().unwrap();
    shim.send(event).unwrap();
    assert_eq!(Channel::<Request, Event>::new(supervisor).receive().unwrap(), *event);
}

/// What a link holds, by a reader that sees it whole.
#[derive(Default)]
struct Model {
    messages: Vec<Vec<u8>>,
    data: [Vec<u8>; STREAMS.len()],
    /// How much of each stream came before its end. The rest may be dropped.
    ends: [Option<usize>; STREAMS.len()],
    is_malformed: bool,
}

impl Model {
    fn of(mut bytes: &[u8]) -> Self {
        let mut model = Self::default();
        model.is_malformed = loop {
            let Some((&[kind, a, b, c, d, e, f, g, h], rest)) = bytes.split_first_chunk() else {
                break false;
            };
            let [id, count] = [[a, b, c, d], [e, f, g, h]].map(|word| u32::from_le_bytes(word) as usize);
            let size = match kind {
                0 if count <= FromGuest::MAX_BYTES => count,
                1 if count <= 32 << 10 => count,
                2..=4 if count <= 256 << 10 => 0,
                _ => break true,
            };
            let Some((body, rest)) = rest.split_at_checked(size) else { break false };
            match (kind, STREAMS.get(id)) {
                (0, _) => match postcard::from_bytes::<FromGuest>(body) {
                    Ok(message) => model.messages.push(postcard::to_stdvec(&message).unwrap()),
                    Err(_) => break true,
                },
                (1, Some((_, true))) => model.data[id].extend(body),
                (3, Some(_)) => drop(model.ends[id].get_or_insert(model.data[id].len())),
                _ => {}
            }
            bytes = rest;
        };
        model
    }
}

/// However the bytes are cut, the messages and each stream's data are those of the model.
fn frames(bytes: &[u8], piece: usize) {
    let (link, mut guest) = UnixStream::pair().unwrap();
    let mut host = Mux::<ToGuest, FromGuest>::new(link.into()).unwrap();
    let readers = [0u8, 1, 2].map(|id| {
        let ((inner, mut outer), (sending, receiving)) =
            (UnixStream::pair().unwrap(), STREAMS[usize::from(id)]);
        outer.write_all(if sending { b"from the host" } else { b"" }).unwrap();
        host.add(id.into(), inner.into(), sending, receiving).unwrap();
        outer
    });
    let mut messages = Vec::new();
    let outcome = bytes.chunks(piece).try_for_each(|piece| {
        guest.write_all(piece).unwrap();
        host.turn([], true, Duration::ZERO)?;
        while let Some(message) = host.next_message()? {
            messages.push(postcard::to_stdvec(&message).unwrap());
            if let FromGuest::Event(event) = message {
                pass_on(&event);
            }
        }
        Ok::<_, ChannelError>(())
    });
    while !host.has_written(0..u32::MAX) {
        host.turn([], false, Duration::ZERO).unwrap();
    }
    drop(host);

    let model = Model::of(bytes);
    assert_eq!((outcome.is_err(), messages), (model.is_malformed, model.messages));
    for ((mut reader, data), end) in readers.into_iter().zip(model.data).zip(model.ends) {
        let mut arrived = Vec::new();
        // A stream that was closed with bytes unread ends in a reset.
        let _ = reader.read_to_end(&mut arrived);
        assert!(data.starts_with(&arrived) && arrived.len() >= end.unwrap_or(data.len()));
    }
}
