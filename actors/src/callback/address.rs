//! The address guard: which IP addresses a callback may have.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// The blocks that IANA's special-purpose registries do not list as globally reachable, with multicast.
/// IPv6 outside 2000::/3 is refused as a whole and needs no entry.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 \
     192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split(' ')
        .map(|block| block.parse().expect("the list holds valid blocks"))
        .collect()
});

pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        // NAT64 (64:ff9b::/96) reaches the IPv4 address in its last four bytes.
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            is_public(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
        }
        IpAddr::V6(v6) if v6.segments()[0] >> 13 != 1 => false,
        address => !NOT_PUBLIC.iter().any(|block| block.contains(&address)),
    }
}

#[derive(Clone, Debug, Default)]
pub struct AddressGuard {
    pub allow_networks: Vec<IpNet>,
    pub allow_http: bool,
}

impl AddressGuard {
    /// For addresses that the operator chose.
    pub fn open() -> Self {
        Self {
            allow_networks: vec![ipnet::Ipv4Net::default().into(), ipnet::Ipv6Net::default().into()],
            allow_http: true,
        }
    }

    pub fn allows(&self, address: IpAddr, is_tls: bool) -> bool {
        let is_listed = self.allow_networks.iter().any(|network| network.contains(&address.to_canonical()));
        if is_tls { is_listed || is_public(address) } else { is_listed && self.allow_http }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(list: &str) -> impl Iterator<Item = IpAddr> {
        list.split_whitespace().map(|address| address.parse().unwrap())
    }

    #[test]
    fn special_purpose_addresses_are_not_public() {
        for address in addresses(
            "0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 169.254.0.1 172.31.255.255 192.0.0.8 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1
             198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::7f00:1 fc00::1 fe81::1 fec0::1 ff02::1 ::ffff:7f00:1
             64:ff9b::7f00:1 64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:7f00:1::1 3fff::1 5f00::1",
        ) {
            assert!(!is_public(address), "{address}");
        }
    }

    #[test]
    fn their_neighbours_are_public() {
        for address in addresses(
            "1.0.0.1 11.0.0.1 100.128.0.1 172.32.0.1 198.20.0.1 223.255.255.1 2001:200::1 2a00::1 ::ffff:100:1 64:ff9b::100:1",
        ) {
            assert!(is_public(address), "{address}");
        }
    }

    #[test]
    fn plain_http_goes_only_into_listed_networks() {
        let guard = AddressGuard { allow_networks: vec!["127.0.0.0/8".parse().unwrap()], allow_http: true };
        let allowed = |is_tls| {
            addresses("127.0.0.1 ::ffff:7f00:1 10.0.0.1 1.0.0.1")
                .map(|address| guard.allows(address, is_tls))
                .collect::<Vec<_>>()
        };
        assert_eq!(allowed(false), [true, true, false, false]);
        assert_eq!(allowed(true), [true, true, false, true]);
    }
}
