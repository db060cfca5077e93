//! Classifies IP addresses as public, internal or loopback, following IANA's registries of special-purpose
//! addresses. Egress rules and image pulls use this to keep connections away from internal networks.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = [
        // "This host", loopback and link-local. Most clouds have their metadata service in the link-local
        // range.
        "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16",
        // Private networks and carrier-grade NAT.
        "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10",
        // IETF protocol assignments and benchmarking.
        "192.0.0.0/24 192.88.99.0/24 198.18.0.0/15 2001::/23",
        // Documentation.
        "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20",
        // Multicast, reserved and broadcast.
        "224.0.0.0/3",
        // This address looks public, but every Azure machine uses it to reach its own hypervisor.
        "168.63.129.16/32",
        // 6to4, which can wrap any IPv4 address, and everything outside the global unicast range 2000::/3.
        "2002::/16 ::/3 4000::/2 8000::/1",
    ];
    ranges.iter().flat_map(|line| line.split(' ')).map(|range| range.parse().expect("a range")).collect()
});

const NAT64: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

/// Returns the IPv4 address inside an IPv4-mapped or NAT64 address. Any other address is returned unchanged.
pub fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64.to_bits() >> 32 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        other => other.to_canonical(),
    }
}

pub fn is_public(address: IpAddr) -> bool {
    !is_internal(unwrap_ipv4(address).into())
}

/// Returns whether the whole of `range` lies inside one of the ranges that are not public.
pub fn is_internal(range: IpNet) -> bool {
    NOT_PUBLIC.iter().any(|special| special.contains(&range))
}

/// Returns whether a connection to `address` goes to the machine that makes the connection.
pub fn is_loopback(address: IpAddr) -> bool {
    let address = unwrap_ipv4(address);
    address.is_loopback() || address.is_unspecified()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn public(text: &str) -> bool {
        is_public(text.parse().unwrap())
    }

    #[test]
    fn metadata_services_and_the_edges_of_private_ranges_are_not_public() {
        let metadata =
            "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254";
        let edges = "10.255.255.255 172.16.0.0 172.31.255.255 100.127.255.255 198.19.255.255 255.255.255.255";
        let wrapped =
            "::ffff:169.254.169.254 64:ff9b::a00:1 64:ff9b:1::808:808 2002:7f00:1:: ::127.0.0.1 2001::1";
        for text in [metadata, edges, wrapped].join(" ").split(' ') {
            assert!(!public(text), "{text}");
        }
        for text in
            "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 100.128.0.0 223.255.255.255 2600::1".split(' ')
        {
            assert!(public(text), "{text}");
        }
    }

    fn v4() -> impl Strategy<Value = Ipv4Addr> {
        let first = prop_oneof![
            any::<u8>(),
            proptest::sample::select(vec![0, 10, 100, 127, 169, 172, 192, 198, 224])
        ];
        (first, prop_oneof![any::<u8>(), Just(254), Just(168), Just(0)], any::<[u8; 2]>())
            .prop_map(|(a, b, [c, d])| Ipv4Addr::new(a, b, c, d))
    }

    proptest! {
        #[test]
        fn nothing_that_std_knows_as_special_is_public(v4 in v4(), first: u16, rest: u128) {
            let special = v4.is_private() || v4.is_loopback() || v4.is_link_local() || v4.is_multicast() || v4.is_documentation();
            prop_assert!(!(special && is_public(v4.into())));
            let v6 = Ipv6Addr::from_bits(u128::from(first) << 112 | rest >> 16);
            prop_assert!(!((v6.is_unique_local() || v6.is_unicast_link_local() || v6.is_multicast()) && is_public(v6.into())));
        }

        #[test]
        fn a_wrapped_address_counts_as_the_one_inside(v4 in v4()) {
            let nat64 = Ipv6Addr::from_bits(NAT64.to_bits() | u128::from(v4.to_bits()));
            for wrapped in [v4.to_ipv6_mapped(), nat64].map(IpAddr::V6) {
                prop_assert_eq!(unwrap_ipv4(wrapped), IpAddr::V4(v4));
                prop_assert_eq!((is_public(wrapped), is_loopback(wrapped)), (is_public(v4.into()), is_loopback(v4.into())));
            }
        }

        #[test]
        fn an_internal_range_has_no_public_address(v4 in v4(), length in 0..=32u8) {
            prop_assert!(!(is_internal(IpNet::new(v4.into(), length).unwrap().trunc()) && is_public(v4.into())));
        }
    }
}
