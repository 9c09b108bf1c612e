//! Which addresses are on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SPECIAL_V4: &[([u8; 4], u32)] = &[
    ([0, 0, 0, 0], 8),        // "this network", which Linux routes to the host itself
    ([10, 0, 0, 0], 8),       // private
    ([100, 64, 0, 0], 10),    // carrier-grade NAT, and some overlay networks
    ([127, 0, 0, 0], 8),      // loopback
    ([168, 63, 129, 16], 32), // Azure's platform endpoint: a public number, but local to each host
    ([169, 254, 0, 0], 16),   // link-local, with cloud metadata
    ([172, 16, 0, 0], 12),    // private
    ([192, 0, 0, 0], 24),     // protocol assignments
    ([192, 0, 2, 0], 24),     // documentation
    ([192, 88, 99, 0], 24),   // 6to4 relays
    ([192, 168, 0, 0], 16),   // private
    ([198, 18, 0, 0], 15),    // benchmarking
    ([198, 51, 100, 0], 24),  // documentation
    ([203, 0, 113, 0], 24),   // documentation
    ([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
];

/// Everything outside 2000::/3 is special too, which covers the IPv4-mapped and NAT64 forms.
const SPECIAL_V6: &[([u16; 2], u32)] = &[
    ([0x2001, 0], 23),     // protocol assignments, with Teredo
    ([0x2001, 0xdb8], 32), // documentation
    ([0x2002, 0], 16),     // 6to4, which embeds an IPv4 address
    ([0x3fff, 0], 20),     // documentation
];

/// Whether `address` is in a range for a company's own network. Loopback and a cloud's metadata service are not.
pub fn is_internal(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local() && address.segments()[..2] != [0xfd00, 0xec2],
    }
}

/// Whether an allowed name may lead to `address` without being pinned to it.
pub fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => !SPECIAL_V4.iter().any(|(base, length)| {
            (address.to_bits() ^ Ipv4Addr::from(*base).to_bits()).leading_zeros() >= *length
        }),
        IpAddr::V6(address) => {
            address.segments()[0] >> 13 == 1
                && !SPECIAL_V6.iter().any(|([first, second], length)| {
                    let base = Ipv6Addr::new(*first, *second, 0, 0, 0, 0, 0, 0);
                    (address.to_bits() ^ base.to_bits()).leading_zeros() >= *length
                })
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn special_addresses_are_not_public() {
        let special = "0.0.0.0 0.1.2.3 :: ::1 127.0.0.1 127.255.0.1 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 \
            100.64.0.1 100.127.255.255 169.254.169.254 168.63.129.16 192.0.0.192 198.19.0.1 224.0.0.1 \
            255.255.255.255 ::ffff:127.0.0.1 ::ffff:8.8.8.8 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b::8.8.8.8 \
            64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for text in special.split_whitespace() {
            assert!(!is_public(text.parse().unwrap()), "{text}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 \
            223.255.255.255 2001:200::1 2606:4700::1 2a00::1";
        for text in public.split_whitespace() {
            assert!(is_public(text.parse().unwrap()), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_the_standard_library(first in prop::sample::select(vec![10u8, 127, 169, 172, 192, 230]), rest: [u8; 3]) {
            let address = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
            if address.is_private() || address.is_loopback() || address.is_link_local() || address.is_multicast() {
                prop_assert!(!is_public(address.into()));
            }
            prop_assert!(!is_public(address.to_ipv6_mapped().into()));
        }
    }
}
