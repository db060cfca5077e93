//! The addresses of private networks. Each network has one /25 of 198.19.0.0/16. Networks are not connected,
//! so their subnets need to differ only among those that one Run could join.

use std::net::Ipv4Addr;

pub(crate) const RANGE: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);
pub(crate) const RANGE_LENGTH: u8 = 16;
pub(crate) const PREFIX_LENGTH: u8 = 25;
const SIZE: u32 = 1 << (32 - PREFIX_LENGTH);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Subnet(u32);

impl Subnet {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..1 << (PREFIX_LENGTH - RANGE_LENGTH)).map(|index| Self(RANGE.to_bits() + index * SIZE))
    }

    pub fn of(member: Ipv4Addr) -> Self {
        Self(member.to_bits() / SIZE * SIZE)
    }

    /// Returns the addresses that members can have. They leave out the first, the router's and the last.
    pub fn member_addresses(self) -> impl Iterator<Item = Ipv4Addr> + Clone {
        (self.0 + 2..self.0 + SIZE - 1).map(Ipv4Addr::from_bits)
    }

    pub(crate) fn first(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0)
    }

    pub(crate) fn router(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0 + 1)
    }

    pub(crate) fn mask() -> [u8; 4] {
        (!(SIZE - 1)).to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_address_is_synthetic_and_in_its_own_subnet() {
        assert_eq!(Subnet::all().count(), 512);
        for subnet in Subnet::all() {
            assert_eq!(subnet.member_addresses().count(), 125);
            let is_right =
                |address: Ipv4Addr| Subnet::of(address) == subnet && crate::is_synthetic(address.into());
            assert!(subnet.member_addresses().all(is_right), "{subnet:?}");
        }
    }
}
