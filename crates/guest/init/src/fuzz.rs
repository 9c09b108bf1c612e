//! The `dns` fuzz target.

use std::net::Ipv4Addr;

use crate::dns::Query;

/// An answer is small, repeats the question and nothing else of the packet, and is no query itself.
pub fn dns(packet: &[u8]) {
    let Some(query) = Query::parse(packet) else { return };
    let (mut end, mut labels) = (12, Vec::new());
    while packet[end] != 0 {
        let length = usize::from(packet[end]);
        assert!(length < 64, "a pointer was taken for a label");
        labels.push(&packet[end + 1..][..length]);
        end += 1 + length;
    }
    assert_eq!(query.name, String::from_utf8_lossy(&labels.join(&b'.')).to_ascii_lowercase());
    let (question, asks_for_address) = (&packet[12..end + 5], packet[end + 1..end + 3] == [0, 1]);
    std::hint::black_box(query.is_routine());

    for address in [None, Some(Ipv4Addr::new(127, 128, 0, 1))] {
        let (answer, given) = (query.answer(address), address.filter(|_| asks_for_address));
        assert!(answer.len() <= 512 && Query::parse(&answer).is_none());
        assert_eq!(answer[..2], packet[..2]);
        assert_eq!(answer[4..12], [0, 1, 0, given.is_some().into(), 0, 0, 0, 0]);
        let record = answer[12..].strip_prefix(question).expect("the question is repeated");
        assert!(given.map_or(record.is_empty(), |given| record.get(12..) == Some(&given.octets())));
    }
}
