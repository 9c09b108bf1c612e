//! The least of DNS: one question, and an answer with one address or none (RFC 1035).

use std::net::Ipv4Addr;

const HEADER_BYTES: usize = 12;
const MAX_NAME_BYTES: usize = 255;
const A: u16 = 1;
const AAAA: u16 = 28;
const HTTPS: u16 = 65;
const NO_SUCH_NAME: u8 = 3;
/// Short, so that a name whose listeners have gone is asked for again.
const SECONDS_TO_LIVE: u8 = 30;

pub(crate) struct Query {
    /// In lower case, with no final dot. It may not be a valid name.
    pub name: String,
    kind: u16,
    /// The header and the question, which the answer repeats.
    echo: Vec<u8>,
}

impl Query {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let (header, mut rest) = packet.split_first_chunk::<HEADER_BYTES>()?;
        // A standard query, with one question.
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut labels = Vec::new();
        while let (length @ 1..64, after) =
            rest.split_first().map(|(length, after)| (usize::from(*length), after))?
        {
            labels.push(String::from_utf8_lossy(after.get(..length)?).to_ascii_lowercase());
            rest = &after[length..];
        }
        let [0, high, low, _, _] = *rest.first_chunk()? else { return None };
        let end = packet.len() - rest.len() + 5;
        (end <= HEADER_BYTES + MAX_NAME_BYTES + 4).then(|| Self {
            name: labels.join("."),
            kind: u16::from_be_bytes([high, low]),
            echo: packet[..end].into(),
        })
    }

    /// Clients send these beside their real question, or to name an address. They get an empty answer, unlogged.
    pub fn is_routine(&self) -> bool {
        matches!(self.kind, AAAA | HTTPS) || self.name.ends_with(".arpa")
    }

    /// `None` says that there is no such name.
    pub fn answer(&self, address: Option<Ipv4Addr>) -> Vec<u8> {
        let (mut packet, record) = (self.echo.clone(), address.filter(|_| self.kind == A));
        let code = if address.is_some() || matches!(self.kind, AAAA | HTTPS) { 0 } else { NO_SUCH_NAME };
        // An authoritative answer, from a server that offers recursion.
        (packet[2], packet[3]) = (0x84 | packet[2] & 1, 0x80 | code);
        packet[6..HEADER_BYTES].copy_from_slice(&[0, record.is_some().into(), 0, 0, 0, 0]);
        if let Some(address) = record {
            packet.extend(
                [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, SECONDS_TO_LIVE, 0, 4].into_iter().chain(address.octets()),
            );
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const HEADER: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01";

    #[test]
    fn answers_the_question_that_was_asked() {
        let query = Query::parse(&[HEADER, b"\x01A\x04test\0\0\x01\0\x01options"].concat()).unwrap();
        assert_eq!(query.name, "a.test");
        let answer = query.answer(Some([127, 1, 2, 3].into()));
        assert!(
            answer.starts_with(b"\x12\x34\x85\x80\0\x01\0\x01\0\0\0\0\x01A\x04test")
                && answer.ends_with(&[4, 127, 1, 2, 3])
        );
        assert_eq!(query.answer(None)[3], 0x83);
        assert!(Query::parse(&[HEADER, b"\xc0\x0c\0\x01\0\x01"].concat()).is_none());
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 5000, ..Config::default() })]

        #[test]
        fn any_packet_gets_a_small_answer_or_none(rest in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 0..400)) {
            let answer = Query::parse(&[HEADER, &rest].concat()).map(|query| query.answer(Some(Ipv4Addr::LOCALHOST)));
            prop_assert!(answer.is_none_or(|answer| answer.len() <= 512));
        }
    }
}
